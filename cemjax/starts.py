"""Where a fit begins: k-means on a whitened sample, or a model that the user gives."""

import numpy as np
from jax import Array

from cemjax import xp
from cemjax.components import ABSENT, Components, Experts, GateKind, Gates
from cemjax.linalg import matmul, sandwich
from cemjax.model import Model
from cemjax.pilot import regress, relevance
from cemjax.table import Table
from cemjax.trees import cast
from cemjax.whitening import Whitening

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
    key: Array, index: Array, sample: Table, active: Array, gate: GateKind, emphasis: Array
) -> Components:
    """The spherical joint mixture that k-means finds, conditioned on x.

    Args:
        index: the number of the start.
        active: (M,) false for components that are only padding.
        emphasis: how much all of y counts in a distance, against all of x.
    """
    n_inputs, n_outputs = sample.n_inputs, len(sample.y)
    shares = relevance(sample)
    stretch = xp.sqrt(xp.concatenate([shares, xp.full(n_outputs, emphasis / n_outputs)]))[:, None]
    # Clipping keeps seeds from being spent on single rows in a heavy tail.
    points = xp.clip(sample.values, -4, 4) * stretch

    def lloyd(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        centres, *_ = carry
        distances = xp.where(active[:, None], _distances(centres, points), np.inf)
        closest = distances.min(0, keepdims=True)
        members = xp.where(distances == closest, sample.counts[None], 0)
        counts = sample.across(members.sum(-1)) + 1e-3
        sums = sample.across(matmul(points, members.T)) + 1e-3 * centres
        return sums / counts[None], counts, sample.sum(closest[0]) / sample.sum()

    centres = _seeds(key, index, sample, points, len(active))
    centres, counts, scatter = xp.iterate(
        N_LLOYD_STEPS, lloyd, (centres, xp.zeros_like(centres[0]), np.zeros((), points.dtype))
    )
    dimensions = 1 / xp.square(shares).sum() + n_outputs
    variance = SOFTNESS * xp.maximum(scatter, 0.02) / dimensions
    mu, nu = centres[:n_inputs].T, (centres / stretch)[n_inputs:].T

    # The gates share one Sigma, so its quadratic cancels and they start out linear.
    pull = mu / variance * (gate != "constant")
    height = xp.where(active, xp.log(counts) - (pull * mu).sum(-1) / 2, ABSENT)
    pull *= stretch[:n_inputs].T
    linear = Gates(xp.concatenate([height[:, None], pull], -1))
    experts = Experts(
        xp.pad(nu[..., None], ((0, 0), (0, 0), (0, n_inputs))),
        xp.full_like(nu, -0.5) * xp.log(variance * n_outputs / emphasis),
        xp.zeros((*nu.shape, n_outputs), nu.dtype),
    )
    gates = Gates.from_quadratic(linear.quadratic(n_inputs), gate)
    return cast(Components(experts, gates), sample.values.dtype)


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
    affine += regress(whitened, old_x - affine[:, :1] - matmul(affine[:, 1:], whitened.x))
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
