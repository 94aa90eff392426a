"""Where a fit begins: k-means on a whitened sample, or a model that the user gives."""

import numpy as np

from cemjax import xp
from cemjax.components import ABSENT, Components, Experts, GateKind, Gates
from cemjax.linalg import (
    matmul,
    sandwich,
)
from cemjax.model import Model
from cemjax.pilot import Line, regress, residual_factor
from cemjax.table import Table
from cemjax.trees import cast
from cemjax.whitening import Whitening
from cemjax.xp import Array

N_CANDIDATES = 6
N_LLOYD_STEPS = 5
SOFTNESS = 1.5
"""Widens the first components, so that the first passes can still move rows between them."""


def _distances(centres: Array, points: Array) -> Array:
    """Squared distances from (C, K) centres to (C, N) points: (K, N)."""
    lengths = xp.square(centres).sum(0)[:, None] + xp.square(points).sum(0)[None]
    return xp.maximum(lengths - 2 * matmul(centres.T, points), 0)


def _uniform(key: Array, index: Array, count: int) -> Array:
    """`count` numbers in (0, 1] for start `index`: a hash, so that the host can run it too."""
    bits = np.arange(count, dtype=np.uint32)
    for word in (key[0], key[1], index.astype(np.uint32)):
        bits = bits + word
        for multiplier in (0x85EBCA6B, 0xC2B2AE35):
            bits = (bits ^ (bits >> 16)) * np.uint32(multiplier)
    return ((bits >> 8) + 1).astype(np.float32) / 2**24


def _seeds(key: Array, index: Array, sample: Table, points: Array, n_components: int) -> Array:
    """Greedy k-means++: (C, M) centres. The first few do not depend on M."""
    uniform = _uniform(key, index, n_components * N_CANDIDATES).reshape(n_components, -1)

    def add_seed(m: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        nearest, centres = carry
        odds = sample.counts * (nearest + 1e-4)
        candidates = sample.draw(points, odds, uniform[m].astype(points.dtype))
        outcomes = xp.minimum(nearest[None], _distances(candidates, points))
        best = sample.sum(outcomes).argmin()
        slot = np.arange(n_components)[None] == m
        return outcomes[best], xp.where(slot, candidates[:, best, None], centres)

    blank = np.zeros((len(points), n_components), points.dtype)
    return xp.iterate(n_components, add_seed, (xp.full_like(sample.counts, 1e6), blank))[1]


def from_clusters(
    key: Array,
    index: Array,
    sample: Table,
    line: Line,
    active: Array,
    gate: GateKind,
    emphasis: Array,
) -> Components:
    """A gate on each cluster that k-means finds, and an expert that is `line` moved onto it.

    Args:
        index: the number of the start.
        active: (M,) false for components that are only padding.
        emphasis: how much all of y counts in a distance, against all of x.
    """
    n_inputs, n_outputs = sample.n_inputs, len(sample.y)
    shares = line.relevance
    stretch = xp.sqrt(xp.concatenate([shares, xp.full(n_outputs, emphasis / n_outputs)]))[:, None]
    # Clipping keeps seeds from being spent on single rows in a heavy tail.
    points = xp.clip(sample.values, -4, 4) * stretch

    def assign(centres: Array) -> tuple[Array, Array, Array]:
        """(M, N) weights of the rows in each cluster, their (M,) sums, and (N,) distances."""
        distances = xp.where(active[:, None], _distances(centres, points), np.inf)
        closest = distances.min(0)
        members = xp.where(distances == closest[None], sample.counts[None], 0)
        return members, sample.across(members.sum(-1)) + 1e-3, closest

    def lloyd(_: Array, centres: Array) -> Array:
        members, counts, _ = assign(centres)
        return (sample.across(matmul(points, members.T)) + 1e-3 * centres) / counts[None]

    centres = xp.iterate(N_LLOYD_STEPS, lloyd, _seeds(key, index, sample, points, len(active)))
    members, counts, closest = assign(centres)
    dimensions = 1 / xp.square(shares).sum() + n_outputs
    variance = SOFTNESS * xp.maximum(sample.sum(closest) / sample.sum(), 0.02) / dimensions

    # The gates share one Sigma, so its quadratic cancels and they start out linear.
    mu = centres[:n_inputs].T
    pull = mu / variance * (gate != "constant")
    height = xp.where(active, xp.log(counts) - (pull * mu).sum(-1) / 2, ABSENT)
    linear = Gates(xp.concatenate([height[:, None], pull * stretch[:n_inputs].T], -1))
    gates = Gates.from_quadratic(linear.quadratic(n_inputs), gate)
    return cast(Components(_moved(sample, line, members, counts), gates), sample.values.dtype)


def _moved(sample: Table, line: Line, members: Array, counts: Array) -> Experts:
    """Copies of `line` through each cluster, with the covariance of the residuals about them."""
    shifts = sample.across(matmul(members, line.residuals.T)) / counts[:, None]
    # A little of the shift is left in, lest clusters of one row have no spread at all.
    share = (members > 0).astype(members.dtype)
    within = line.residuals - 0.9 * matmul(shifts.T, share)
    factor = residual_factor(sample, within) / SOFTNESS**0.5
    moves = xp.pad(shifts[..., None], ((0, 0), (0, 0), (0, sample.n_inputs)))
    factors = xp.broadcast_to(factor, (len(counts), *factor.shape))
    return Experts.from_factor(line.coefficients[None] + moves, factors)


def from_model(
    model: Model, centred: Table, whitened: Table, whitening: Whitening, gate: GateKind
) -> Components:
    """`model` in the units of a new `whitening`, given one sample both `centred` and `whitened`.

    The old inputs are an affine function of the new ones, which regression recovers even where a
    rotation has no inverse.
    """
    old, new = model.whitening, whitening
    old_x = old.inputs(centred.x + (new.x.origin - old.x.origin)[:, None])
    old_x = xp.where(whitened.counts[None] > 0, old_x, 0)
    affine = regress(whitened, old_x)
    intercept = np.eye(1, affine.shape[-1], dtype=affine.dtype)
    lift = xp.concatenate([intercept, affine])

    ratio = old.y.scale / new.y.scale
    shift = ((old.y.origin - new.y.origin) + (old.y.offset - new.y.offset)) / new.y.scale
    coefficients = matmul(model.experts.coefficients, lift[None]) * ratio[None, :, None]
    experts = Experts.from_factor(
        coefficients + (shift[:, None] * intercept)[None], model.factor / ratio[None, None]
    )
    quadratic = sandwich(lift.T[None], model.components.quadratic)
    return Components(experts, Gates.from_quadratic(quadratic, gate))
