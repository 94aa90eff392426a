"""Where a fit begins: k-means on a whitened sample, or a model that the user gives."""

import dataclasses
from typing import NamedTuple, Self

import jax
import numpy as np

from cemjax._backend import xp
from cemjax._backend.keys import Key, uniform
from cemjax._backend.linalg import matmul, sandwich
from cemjax._backend.trees import cast
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.model.architecture import Architecture
from cemjax.model.components import Components
from cemjax.model.gates import ABSENT
from cemjax.model.model import Model
from cemjax.model.whitening import Inputs, Whitening
from cemjax.preparation.outliers import far_when_whitened
from cemjax.preparation.regression import LinearFit, fit_line, regress, residual_factor

MOST_STARTS = 12
N_CANDIDATES = 6
"""Rows tried for each seed of k-means, each of which takes one uniform number."""

N_LLOYD_STEPS = 5
SOFTNESS = 1.5
"""Widens the first components, so that the first passes can still move rows between them."""


TURN, PULL = 0.7, 4.0
"""In random starts: the slopes' spread, in residual deviations; and the gates' sharpness, over M.
Half or twice either missed the best optimum of small problems more often."""


class _Points(NamedTuple):
    values: Array  # (C, N)
    squares: Array  # (1, N)

    def distances(self, centres: Array) -> Array:
        """Squared, from (C, K) centres: (K, N)."""
        lengths = xp.square(centres).sum(0)[:, None] + self.squares
        return xp.maximum(lengths - 2 * matmul(centres.T, self.values), 0)


def _seeds(uniforms: Array, sample: Rows, points: _Points) -> Array:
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
    return xp.iterate(n_components, add_seed, (xp.full_like(sample.counts, 1e6), blank))[1]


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

    centres = xp.iterate(N_LLOYD_STEPS, lloyd, _seeds(uniforms, sample, points))
    members, counts, closest = assign(centres)
    dimensions = shares.sum() / (xp.square(shares).sum() + 1e-30) + n_outputs
    variance = SOFTNESS * xp.maximum(sample.mean(closest), 0.02) / dimensions

    # The gates share one Sigma, so its quadratic cancels and they start out linear.
    mu = centres[: len(x)].T
    pull = mu / variance * float(architecture.n_gate_terms > 1)
    height = xp.where(active, xp.log(counts) - (pull * mu).sum(-1) / 2, ABSENT)
    linear = xp.concatenate([height[:, None], pull * stretch[: len(x)].T], -1)
    experts = architecture.experts.from_factor(*_moved(sample, line, members, counts))
    return cast(Components(experts, architecture.gates.from_linear(linear)), x.dtype)


def _moved(sample: Rows, line: LinearFit, members: Array, counts: Array) -> tuple[Array, Array]:
    """Copies of `line` through each cluster, and the factor of the residuals about them."""
    shifts = sample.across(matmul(members, line.residuals.T)) / counts[:, None]
    # A little of the shift is left in, lest clusters of one row have no spread at all.
    share = (members > 0).astype(members.dtype)
    within = line.residuals - 0.9 * matmul(shifts.T, share)
    factor = residual_factor(sample, within) / SOFTNESS**0.5
    moves = xp.pad(shifts[..., None], ((0, 0), (0, 0), (0, len(sample.x.experts))))
    factors = xp.broadcast_to(factor, (len(counts), *factor.shape))
    return line.coefficients[None] + moves, factors


def at_random_rows(
    architecture: Architecture, uniforms: Array, sample: Rows, line: LinearFit, active: Array
) -> Components:
    """A stack of K starts of other kinds than k-means gives, from (K, M, 1 + Dy Dx) `uniforms`.

    Each expert passes through a random row. In every other start the experts have random slopes
    under level gates, which finds lines that cross. In the rest, gates divide x among the rows.
    """
    (n_starts, size, _), (n_outputs, n_slopes) = uniforms.shape, line.coefficients[:, 1:].shape
    columns = xp.concatenate([line.residuals, sample.x.experts, sample.x.for_gates])
    rows = sample.draw(columns, sample.counts, uniforms[..., 0].ravel()).T.reshape(
        n_starts, size, -1
    )
    residuals, x, mu = xp.split(rows, [n_outputs, n_outputs + n_slopes], -1)
    divides = (np.arange(n_starts) % 2 == 1)[:, None, None] & (architecture.n_gate_terms > 1)

    turns = (uniforms[..., 1:] - 0.5).reshape(n_starts, size, n_slopes, n_outputs).mT
    sizes = xp.sqrt(12 * line.variance[:, None] * line.shares.experts[None])
    turns = xp.where(divides[..., None], 0, TURN * turns * sizes[None, None])
    shifts = xp.where(divides, 0, residuals) - (turns * x[:, :, None]).sum(-1)
    coefficients = line.coefficients[None, None] + xp.concatenate([shifts[..., None], turns], -1)
    factor = residual_factor(sample, line.residuals)
    factors = xp.broadcast_to(factor, (size, *factor.shape))

    pull = xp.where(divides, PULL * size * mu * line.shares.for_gates[None, None], 0)
    height = xp.where(active[None], -(pull * mu).sum(-1) / 2, ABSENT)
    gates = architecture.gates.from_linear(xp.concatenate([height[..., None], pull], -1))
    experts = architecture.experts.from_factor(coefficients[0], factors)
    experts = jax.tree.map(lambda leaf: xp.broadcast_to(leaf, (n_starts, *leaf.shape)), experts)
    return Components(dataclasses.replace(experts, coefficients=coefficients), gates)


def from_far_rows(architecture: Architecture, far: Rows, line: LinearFit) -> Components:
    """One component for the `far` rows: a level expert that covers them all, under a level gate."""
    mean = far.sum(far.y) / xp.maximum(far.sum(), 1e-30)
    spread = (
        far.sum(xp.square(far.y - mean[:, None])) / xp.maximum(far.sum(), 1e-30) + line.variance
    )
    coefficients = xp.pad(mean[:, None], ((0, 0), (0, len(far.x.experts))))[None]
    experts = architecture.experts.from_factor(coefficients, xp.diag(1 / xp.sqrt(spread))[None])
    gate = xp.zeros_like(mean, shape=(1, 1 + architecture.n_gate_inputs))
    return Components(experts, architecture.gates.from_linear(gate))


def from_model(
    architecture: Architecture, model: Model, centred: Rows, sample: Rows, whitening: Whitening
) -> Components:
    """`model` in the units of a new `whitening`, given a whitened `sample` and the same `centred`.

    The old inputs are an affine function of the new ones, which regression recovers even where a
    decorrelation has no inverse.
    """
    old, new = model.whitening._replace(gate_limit=None), whitening
    old_x = old.inputs(centred.x + (new.x.origin - old.x.origin)[:, None])
    old_x = sample.replace(x=old_x).masked().x

    def lift(old_x: Array, new_x: Array, guess: Array | None = None) -> Array:
        """The map from the new xt to the old, as a correction to any `guess` of its slopes."""
        affine = regress(sample, new_x, old_x if guess is None else old_x - matmul(guess, new_x))
        affine += 0 if guess is None else xp.pad(guess, ((0, 0), (1, 0)))
        return xp.concatenate([np.eye(1, 1 + len(new_x), dtype=new_x.dtype), affine])[None]

    for_experts = lift(old_x.experts, sample.x.experts)
    ratio = old.y.scale / new.y.scale
    shift = ((old.y.origin - new.y.origin) + (old.y.offset - new.y.offset)) / new.y.scale
    coefficients = matmul(model.experts.coefficients, for_experts) * ratio[None, :, None]
    coefficients += shift[None, :, None] * for_experts[:, :1]
    experts = architecture.experts.from_factor(coefficients, model.factor / ratio[None, None])
    for_gates = for_experts
    if old.gate_map is not None or new.gate_map is not None:
        guess = None
        if not architecture.gates.decorrelated:  # regression alone would mix collinear columns
            guess = matmul(old.for_gates * (new.x.scale / old.x.scale)[None], new.for_gates.T)
        for_gates = lift(old_x.for_gates, sample.x.for_gates, guess)
    quadratic = sandwich(for_gates.mT, model.gates.quadratic)
    return Components(experts, architecture.gates.from_quadratic(quadratic))


def with_last(start: Components, last: Components, is_last: Array) -> Components:
    """`start`, or a stack of them, with the one component of `last` where (..., M) `is_last`."""

    def replaced(leaf: Array, other: Array) -> Array:
        if leaf.shape[is_last.ndim - 1] != is_last.shape[-1]:  # all components share it
            return leaf
        where = is_last.reshape(is_last.shape + (1,) * (leaf.ndim - is_last.ndim))
        return xp.where(where, xp.broadcast_to(other, leaf.shape), leaf)

    return jax.tree.map(replaced, start, last)


class Starter(NamedTuple):
    """Makes starts from a whitened sample. If rows lie far out, the last component is for them.

    Attributes:
        bulk, far: the sample, with weight only on its ordinary rows and only on its far ones.
        active: (M,) false for components that are only padding.
    """

    architecture: Architecture
    bulk: Rows
    far: Rows
    line: LinearFit
    active: Array

    @classmethod
    def of(cls, architecture: Architecture, sample: Rows, variances: Inputs, active: Array) -> Self:
        is_far = far_when_whitened(sample)
        is_far &= sample.sum(is_far) < sample.sum() / 2
        bulk, far = (
            sample.replace(weights=xp.where(kept[None], sample.weights, 0))
            for kept in (~is_far, is_far)
        )
        bulk = bulk.masked()
        return cls(architecture, bulk, far, fit_line(bulk, variances), active)

    def clustered(self, key: Key, index: Array, emphasis: Array) -> Components:
        """Start number `index`, by `from_clusters`."""
        uniforms = uniform(key, index, (len(self.active), N_CANDIDATES)).astype(self.bulk.y.dtype)
        is_last = self._is_last
        start = from_clusters(
            self.architecture, uniforms, self.bulk, self.line, self.active & ~is_last, emphasis
        )
        return self._with_far(start, is_last)

    def assorted(self, key: Key, count: int) -> Components:
        """A stack of `count` starts, by `at_random_rows`. Half keep no component for far rows."""
        # Ignored inputs come last, so they leave the others' draws as they were.
        shape = 1 + self.line.coefficients[:, 1:].size, MOST_STARTS, len(self.active)
        uniforms = (
            uniform(key, np.int32(-1), shape).transpose(1, 2, 0)[:count].astype(self.bulk.y.dtype)
        )
        starts = at_random_rows(self.architecture, uniforms, self.bulk, self.line, self.active)
        return self._with_far(starts, self._is_last[None] & (np.arange(count) % 4 < 2)[:, None])

    @property
    def _is_last(self) -> Array:
        """(M,) true for the component that takes the far rows, if there are any."""
        numbers, last = (
            np.arange(len(self.active), dtype=np.int32),
            self.active.sum(dtype=np.int32) - 1,
        )
        return (numbers == last) & (last > 0) & (self.far.sum() > 0)

    def _with_far(self, start: Components, is_last: Array) -> Components:
        if not xp.on_device(is_last) and not is_last.any():
            return start
        return with_last(start, from_far_rows(self.architecture, self.far, self.line), is_last)
