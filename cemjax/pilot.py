"""What a whitened sample says about y before any mixture is fitted."""

from typing import NamedTuple

import numpy as np

from cemjax import xp
from cemjax.components import with_intercept
from cemjax.linalg import (
    add_diagonal,
    diagonal,
    identity_like,
    inverse_cholesky,
    invert_definite,
    jitter,
    matmul,
)
from cemjax.table import Table
from cemjax.xp import Array


def regress(sample: Table, targets: Array) -> Array:
    """The (C, 1 + Dx) least-squares coefficients of (C, N) `targets` on the sample's inputs."""
    xt = with_intercept(sample.x)
    weighted = (xt * sample.counts[None]).T
    moments = sample.across(matmul(xt, weighted))
    ridge = jitter(xt.dtype) * (diagonal(moments) + 0.01 * moments[0, 0])
    inverse = invert_definite(add_diagonal(moments, ridge))
    rough = matmul(sample.across(matmul(targets, weighted)), inverse)
    # A second step, on the residuals, takes back what the ridge and rounding took.
    return rough + matmul(sample.across(matmul(targets - matmul(rough, xt), weighted)), inverse)


class Line(NamedTuple):
    """The linear regression of y on x."""

    coefficients: Array  # (Dy, 1 + Dx)
    residuals: Array  # (Dy, N)
    variance: Array  # (Dy,): of each residual, given those before it
    relevance: Array  # (Dx,)


def fit_line(sample: Table) -> Line:
    """Where the rows are too few to pin a line down, it is flat, and the variance is y's own."""
    spare = sample.sum() - (sample.n_inputs + 1)
    is_pinned = spare > sample.n_inputs + 1
    coefficients = xp.where(is_pinned, regress(sample, sample.y), 0)
    residuals = sample.y - matmul(coefficients, with_intercept(sample.x))
    factor = residual_factor(sample, residuals)
    variance = xp.where(is_pinned, sample.sum() / spare / xp.square(diagonal(factor)), 1)
    deviation = xp.sqrt(sample.sum(xp.square(residuals)) / sample.sum() + 1e-8)
    relevance = _relevance(sample, xp.clip(residuals / deviation[:, None], -4, 4))
    return Line(coefficients, residuals, variance, relevance)


def residual_factor(sample: Table, residuals: Array) -> Array:
    """The lower-triangular U that whitens (Dy, N) `residuals`."""
    least = jitter(residuals.dtype)

    def whiten(_: Array, factor: Array) -> Array:
        white = matmul(factor, residuals)
        spread = sample.across(matmul(white * sample.weights, white.T)) / sample.sum()
        ridge = 100 * least * diagonal(spread) + least**2 * xp.square(factor).sum(-1)
        return matmul(inverse_cholesky(add_diagonal(spread, ridge)), factor)

    # Each step resolves another three digits of an output that nearly repeats another.
    identity = identity_like(xp.diag(residuals[:, 0]))
    return xp.iterate(1 if len(residuals) == 1 else 4, whiten, identity)


def support(sample: Table) -> Array:
    """(Dx,) from 1 down to 0.001 for inputs, such as rare indicators, that few rows vary in."""
    enough = xp.minimum(50, sample.sum() / 2)
    return xp.clip(sample.sum(xp.square(sample.x)) / enough, 1e-3, 1)


def _relevance(sample: Table, residuals: Array) -> Array:
    """(Dx,) shares, adding up to 1, of how much each input shapes what the line leaves over.

    An input scores by the variance of the residuals, and of their sizes, that a smooth function
    of it explains beyond chance. Without evidence the shares are equal.
    """
    total = sample.sum()
    targets = xp.concatenate([residuals, abs(residuals)])
    targets -= (sample.sum(targets) / total)[:, None]
    targets /= xp.sqrt(sample.sum(xp.square(targets)) / total + 1e-2)[:, None]

    knots = np.arange(-3, 4, dtype=targets.dtype)[None, :, None]
    hats = xp.maximum(1 - abs(xp.clip(1.75 * sample.x, -3, 3)[:, None] - knots), 0)
    weighted = xp.concatenate([sample.weights, sample.weights * targets]).T
    sums = sample.across(matmul(hats.reshape(-1, hats.shape[-1]), weighted))
    explained = xp.square(sums[:, 1:]).mean(-1) / (sums[:, 0] + 1)
    evidence = xp.maximum(explained.reshape(sample.n_inputs, -1).sum(-1) - 6, 0)
    evidence += 30 / sample.n_inputs + 1e-3 * total / sample.n_inputs
    return evidence / evidence.sum()


def rounding_variance(sample: Table, line: Line) -> Array:
    """(Dy,) variances of the rounding that ties in y reveal; 0 without ties.

    The values at 16 quantiles stand for the column. A tied one covers a step of the grid, or, if
    rows are heaped on it, a width in proportion to its share.
    """
    y, total = sample.y[:, None, :], sample.sum()
    levels = ((np.arange(16) + 0.4142) / 16).astype(y.dtype)[None] * total

    def bisect(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low + high) / 2
        under = sample.sum(y < middle[..., None]) < levels
        return xp.where(under, middle, low), xp.where(under, high, middle)

    ends = (xp.broadcast_to(end, (len(y), 16)) for end in (sample.min(y), sample.max(y)))
    low, _ = xp.iterate(12, bisect, tuple(ends))
    distance = abs(y - sample.min(y, y >= low[..., None])[..., None])
    same = distance <= 8 * np.finfo(y.dtype).eps
    count = sample.sum(same)
    step = sample.min(distance, ~same).min(-1, keepdims=True)
    heap = xp.where(count >= xp.maximum(8, 0.03 * total), count / total, 0)
    width = xp.where((count >= 2) & xp.isfinite(step), xp.maximum(step, heap), 0)
    # Rounding is part of what any fit leaves over, so it cannot exceed what the line leaves.
    return xp.minimum(xp.square(width).mean(-1) / 12, line.variance)
