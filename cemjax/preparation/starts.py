"""Where a fit begins: on clusters or on random rows, with a component for any far ones."""

import dataclasses
from typing import NamedTuple, Self

import jax
import numpy as np

from cemjax._backend import xp
from cemjax._backend.keys import Key, uniform
from cemjax._backend.linalg import matmul
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.model.architecture import Architecture
from cemjax.model.components import Components
from cemjax.model.gates import ABSENT
from cemjax.model.whitening import Inputs
from cemjax.preparation.clusters import N_CANDIDATES, from_clusters
from cemjax.preparation.outliers import far_when_whitened
from cemjax.preparation.regression import LinearFit, fit_line, residual_factor

TURN, PULL = 0.7, 4.0
"""In random starts: the slopes' spread, in residual deviations; and the gates' sharpness, over M.
Half or twice either missed the best optimum of small problems more often."""


def at_random_rows(
    architecture: Architecture, uniforms: Array, sample: Rows, line: LinearFit, active: Array
) -> Components:
    """A stack of K starts of other kinds than k-means gives, from (K, M, 1 + Dy Dx) `uniforms`.

    Each expert passes through a random row. In every other start the experts have random slopes
    under level gates, which finds lines that cross. In the rest, gates divide x among the rows.
    """
    (n_starts, size, _), (n_outputs, n_slopes) = uniforms.shape, line.coefficients[:, 1:].shape
    columns = xp.concatenate([line.residuals, sample.x.experts, sample.x.for_gates])
    rows = sample.draw(columns, sample.counts, uniforms[..., 0].ravel()).T
    residuals, x, mu = xp.split(
        rows.reshape(n_starts, size, -1), [n_outputs, n_outputs + n_slopes], -1
    )
    divides = (np.arange(n_starts) % 2 == 1)[:, None, None] & (architecture.n_gate_terms > 1)

    turns = (uniforms[..., 1:] - 0.5).reshape(n_starts, size, n_slopes, n_outputs).mT
    sizes = xp.sqrt(12 * line.variance[:, None] * line.shares.experts[None])
    turns = xp.where(divides[..., None], 0, TURN * turns * sizes[None, None])
    shifts = xp.where(divides, 0, residuals) - (turns * x[:, :, None]).sum(-1)
    coefficients = line.coefficients[None, None] + xp.concatenate([shifts[..., None], turns], -1)
    factor = residual_factor(sample, line.residuals)
    factors = xp.broadcast_to(factor, (size, *factor.shape))

    pull = xp.where(
        divides, PULL * active.sum(dtype=mu.dtype) * mu * line.shares.for_gates[None, None], 0
    )
    height = xp.where(active[None], -(pull * mu).sum(-1) / 2, ABSENT)
    gates = architecture.linear_gates(xp.concatenate([height[..., None], pull], -1))
    experts = architecture.new_experts(coefficients[0], factors)
    experts = jax.tree.map(lambda leaf: xp.broadcast_to(leaf, (n_starts, *leaf.shape)), experts)
    return Components(dataclasses.replace(experts, coefficients=coefficients), gates)


def from_far_rows(architecture: Architecture, far: Rows, line: LinearFit) -> Components:
    """One component that covers all the `far` rows, under a level gate.

    Its expert has the slopes of `line` if they carry that far, and is otherwise level.
    """
    count, along = xp.maximum(far.sum(), 1e-30), matmul(line.coefficients[:, 1:], far.x.experts)
    carries = (far.sum(abs(far.y - along)) < far.sum(abs(far.y)) / 2)[:, None]
    residuals = far.y - xp.where(carries, along, 0)
    mean = far.sum(residuals) / count
    spread = far.sum(xp.square(residuals - mean[:, None])) / count + line.variance
    slopes = xp.where(carries, line.coefficients[:, 1:], 0)
    coefficients = xp.concatenate([mean[:, None], slopes], -1)[None]
    experts = architecture.new_experts(coefficients, xp.diag(1 / xp.sqrt(spread))[None])
    gate = xp.zeros_like(mean, shape=(1, 1 + architecture.n_gate_inputs))
    return Components(experts, architecture.linear_gates(gate))


def _with_last(start: Components, last: Components, is_last: Array) -> Components:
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
        bulk, far = sample.only(~is_far).masked(), sample.only(is_far)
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
        shape = count, len(self.active), 1 + self.line.coefficients[:, 1:].size
        uniforms = uniform(key, np.int32(-1), shape).astype(self.bulk.y.dtype)
        starts = at_random_rows(self.architecture, uniforms, self.bulk, self.line, self.active)
        return self._with_far(starts, self._is_last[None] & (np.arange(count) % 4 < 2)[:, None])

    @property
    def _is_last(self) -> Array:
        """(M,) true for the component that takes the far rows, if there are any."""
        numbers = np.arange(len(self.active), dtype=np.int32)
        last = self.active.sum(dtype=np.int32) - 1
        return (numbers == last) & (last > 0) & (self.far.sum() > 0)

    def _with_far(self, start: Components, is_last: Array) -> Components:
        def replaced() -> Components:
            return _with_last(start, from_far_rows(self.architecture, self.far, self.line), is_last)

        return xp.only_if(is_last.any(), replaced, start)
