"""What a whitened sample says about y before any mixture is fitted."""

from typing import NamedTuple

import numpy as np

from cemjax._backend import xp
from cemjax._backend.linalg import (
    add_diagonal,
    diagonal,
    identity_like,
    inverse_cholesky,
    jitter,
    matmul,
    with_intercept,
)
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.model.whitening import Inputs

N_PROBES = 16


def regress(sample: Rows, x: Array, targets: Array) -> Array:
    """The (C, 1 + Dx) least-squares coefficients of (C, N) `targets` on (Dx, N) `x`."""
    xt = with_intercept(x)
    moments = sample.products(xt)
    ridge = jitter(xt.dtype) * (diagonal(moments) + 0.01 * moments[0, 0])
    whitener = inverse_cholesky(add_diagonal(moments, ridge))

    def solve(targets: Array) -> Array:
        return matmul(matmul(sample.products(targets, xt), whitener.T), whitener)

    # A second step, on the residuals, takes back what the ridge and rounding took.
    rough = solve(targets)
    return rough + solve(targets - matmul(rough, xt))


class LinearFit(NamedTuple):
    """The regression of y on the experts' inputs, and which inputs shape what it leaves over."""

    coefficients: Array  # (Dy, 1 + Dx)
    residuals: Array  # (Dy, N)
    variance: Array  # (Dy,): of each residual, given those before it
    shares: Inputs  # (Dx,) for each part, adding up to 1; 0 for inputs that are ignored


def fit_line(sample: Rows, variances: Inputs) -> LinearFit:
    """Where the rows are too few to pin a line down, it is flat, and the variance is y's own."""
    x, size = sample.x.experts, 1 + count_used(variances.experts)
    spare = sample.sum() - size
    is_pinned = spare > size
    coefficients = xp.where(is_pinned, regress(sample, x, sample.y), 0)
    residuals = sample.y - coefficients[:, :1] - matmul(coefficients[:, 1:], x)
    factor = residual_factor(sample, residuals)
    variance = xp.where(is_pinned, sample.sum() / spare / xp.square(diagonal(factor)), 1)

    def shares(x: Array, variances: Array) -> Array:
        """Chance alone explains about 6, and without evidence the shares are equal."""
        evidence = xp.maximum(dependence(sample, x, residuals) - 6, 0)
        evidence += (30 + 1e-3 * sample.sum()) / xp.maximum(count_used(variances), 1)
        evidence = xp.where(variances > 0, evidence, 0)
        return evidence / (evidence.sum() + 1e-6)

    for_gates = None if variances.gates is None else shares(sample.x.for_gates, variances.gates)
    return LinearFit(
        coefficients, residuals, variance, Inputs(shares(x, variances.experts), for_gates)
    )


def count_used(variances: Array) -> Array:
    """How many inputs are not ignored."""
    return (variances > 0).sum(dtype=variances.dtype)


def residual_factor(sample: Rows, residuals: Array) -> Array:
    """The lower-triangular U that whitens (Dy, N) `residuals`."""
    least = jitter(residuals.dtype)

    def whiten(_: Array, factor: Array) -> Array:
        spread = sample.products(matmul(factor, residuals)) / sample.sum()
        ridge = 100 * least * diagonal(spread) + least**2 * xp.square(factor).sum(-1)
        return matmul(inverse_cholesky(add_diagonal(spread, ridge)), factor)

    # Each step resolves another three digits of an output that nearly repeats another.
    identity = identity_like(xp.diag(residuals[:, 0]))
    return xp.iterate(1 if len(residuals) == 1 else 4, whiten, identity)


def dependence(sample: Rows, x: Array, residuals: Array) -> Array:
    """(Dx,) how much of `residuals` and their sizes a smooth function of each input explains."""
    deviation = xp.sqrt(sample.mean(xp.square(residuals)) + 1e-8)
    residuals = xp.clip(residuals / deviation[:, None], -4, 4)
    targets = xp.concatenate([residuals, abs(residuals)])
    targets -= sample.mean(targets)[:, None]
    targets /= xp.sqrt(sample.mean(xp.square(targets)) + 1e-2)[:, None]
    targets, places = with_intercept(targets), xp.clip(1.75 * x, -3, 3)

    def sums_on_ramp(knot: Array) -> Array:
        return sample.products(targets, xp.maximum(places, knot))

    # The sums under a hat at each knot are second differences of those on ramps, which cost less.
    ramps = xp.stack_map(sums_on_ramp, np.arange(-4, 5, dtype=x.dtype), xp.on_device(x))
    hats = xp.diff(ramps, 2, axis=0)
    return (xp.square(hats[:, 1:]).mean(1) / (hats[:, 0] + 1 + 1e-4 * sample.sum())).sum(0)


def rounding_variance(sample: Rows, line: LinearFit) -> Array:
    """(Dy,) variances of the rounding that ties among exact values of y reveal; 0 without ties.

    It is that of the finest step between values. A heap is no sign of a coarse step, so the values
    off the heaps are looked at too.
    """
    y, levels = sample.y, ((np.arange(N_PROBES) + 0.4142) / N_PROBES).astype(sample.y.dtype)
    is_exact = xp.ones_like(y, bool)
    if sample.observed and sample.observed.below is not None:
        is_exact = sample.observed.below + sample.observed.above == 0

    def of_output(k: Array) -> Array:
        values, exact = xp.take(y, k, 0)[None], xp.take(is_exact, k, 0)

        def probe(among: Array) -> tuple[Array, Array]:
            """(P, N) distances from each of P values drawn from `among`, and which are ties."""
            drawn = sample.draw(values, xp.where(among, sample.counts, 0), levels)
            distance = abs(values - drawn.T)
            return distance, (distance <= 8 * np.finfo(y.dtype).eps) & exact[None]

        def least_step(among: Array) -> Array:
            distance, is_same = probe(among)
            step = sample.min(distance, ~is_same & exact[None]).min()
            return xp.where(sample.sum(among) > 0, step, np.inf)

        def variance() -> Array:
            step = xp.minimum(least_step(exact), least_step(exact & ~is_same.any(0)))
            return xp.where(xp.isfinite(step), tied * xp.square(step) / 12, 0)

        _, is_same = probe(exact)
        tied = (sample.sum(is_same) >= 2).mean(dtype=y.dtype)
        return xp.only_if(tied > 0, variance, tied)

    each = xp.stack_map(of_output, np.arange(len(y), dtype=np.int32), xp.on_device(y))
    # Rounding is part of what any fit leaves over, so it cannot exceed what the line leaves.
    return xp.minimum(each, line.variance)
