"""The plain start: k-means on x and y together."""

from typing import NamedTuple

import numpy as np

from cemjax._backend import xp
from cemjax._backend.linalg import matmul
from cemjax._backend.trees import cast
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.model.architecture import Architecture
from cemjax.model.components import Components
from cemjax.model.gates import ABSENT
from cemjax.preparation.regression import LinearFit, residual_factor

N_CANDIDATES = 6
"""Rows tried for each seed of k-means, each of which takes one uniform number."""

N_LLOYD_STEPS = 5
SOFTNESS = 1.5
"""Widens the first components, so that the first passes can still move rows between them."""


class _Points(NamedTuple):
    values: Array  # (C, N)
    squares: Array  # (1, N)

    def distances(self, centres: Array) -> Array:
        """Squared, from (C, K) centres: (K, N)."""
        lengths = xp.square(centres).sum(0)[:, None] + self.squares
        return xp.maximum(lengths - 2 * matmul(centres.T, self.values), 0)


def _seeds(uniforms: Array, sample: Rows, points: _Points, active: Array) -> Array:
    """Greedy k-means++: (C, M) centres. The first few do not depend on M."""
    n_components = len(uniforms)

    def add_seed(m: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        nearest, centres = carry
        odds = sample.counts * (nearest + 1e-4)
        candidates = sample.draw(points.values, odds, uniforms[m].astype(odds.dtype))
        outcomes = xp.minimum(nearest[None], points.distances(candidates))
        best = sample.sum(outcomes).argmin()
        slot = np.arange(n_components)[None] == m
        return outcomes[best], xp.where(slot, candidates[:, best, None], centres)

    blank = np.zeros((len(points.values), n_components), sample.y.dtype)
    count = n_components if xp.on_device(active) else int(active.sum())
    return xp.iterate(count, add_seed, (xp.full_like(sample.counts, 1e6), blank))[1]


def from_clusters(
    architecture: Architecture,
    uniforms: Array,
    sample: Rows,
    line: LinearFit,
    active: Array,
    emphasis: Array,
) -> Components:
    """A gate on each cluster that k-means finds, and an expert that is `line` moved onto it.

    Args:
        uniforms: (M, `N_CANDIDATES`) random numbers.
        active: (M,) false for components that are only padding.
        emphasis: how much all of y counts in a distance, against all of x.
    """
    x, shares, n_outputs = sample.x.for_gates, line.shares.for_gates, len(sample.y)
    stretch = xp.sqrt(xp.concatenate([shares, xp.ones_like(line.variance) * emphasis / n_outputs]))
    stretch = stretch[:, None]
    # Clipping keeps seeds from being spent on single rows in a heavy tail.
    values = xp.clip(xp.concatenate([x, sample.y]), -4, 4) * stretch
    points = _Points(values, xp.square(values).sum(0, keepdims=True))

    def assign(centres: Array) -> tuple[Array, Array, Array]:
        """(M, N) weights of the rows in each cluster, their (M,) sums, and (N,) distances."""
        distances = xp.where(active[:, None], points.distances(centres), np.inf)
        closest = distances.min(0)
        members = xp.where(distances == closest[None], sample.counts[None], 0)
        return members, sample.across(members.sum(-1)) + 1e-3, closest

    def lloyd(_: Array, centres: Array) -> Array:
        members, counts, _ = assign(centres)
        return (sample.across(matmul(values, members.T)) + 1e-3 * centres) / counts[None]

    centres = xp.iterate(N_LLOYD_STEPS, lloyd, _seeds(uniforms, sample, points, active))
    members, counts, closest = assign(centres)
    dimensions = shares.sum() / (xp.square(shares).sum() + 1e-30) + n_outputs
    variance = SOFTNESS * xp.maximum(sample.mean(closest), 0.02) / dimensions

    # The gates share one Sigma, so its quadratic cancels and they start out linear.
    mu = centres[: len(x)].T
    pull = mu / variance * float(architecture.n_gate_terms > 1)
    height = xp.where(active, xp.log(counts) - (pull * mu).sum(-1) / 2, ABSENT)
    linear = xp.concatenate([height[:, None], pull * stretch[: len(x)].T], -1)
    experts = architecture.new_experts(*_moved(sample, line, members, counts))
    return cast(Components(experts, architecture.linear_gates(linear)), x.dtype)


def _moved(sample: Rows, line: LinearFit, members: Array, counts: Array) -> tuple[Array, Array]:
    """Copies of `line` through each cluster, and the factor of the residuals about them."""
    shifts = sample.across(matmul(members, line.residuals.T)) / counts[:, None]
    # A little of the shift is left in, lest clusters of one row have no spread at all.
    share = (members > 0).astype(members.dtype)
    within = line.residuals - 0.9 * matmul(shifts.T, share)
    factor = residual_factor(sample, within) / SOFTNESS**0.5
    moves = xp.pad(shifts[..., None], (0, len(sample.x.experts)))
    factors = xp.broadcast_to(factor, (len(counts), *factor.shape))
    return line.coefficients[None] + moves, factors
