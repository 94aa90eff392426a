"""L-BFGS over experts and gates together, with the CEM step as its initial inverse Hessian."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from cemjax._backend import xp
from cemjax._backend.linalg import matmul
from cemjax._backend.trees import add, blend, put
from cemjax._backend.xp import Array
from cemjax.methods.base import Evaluation, Method
from cemjax.model.components import Components

N_PAIRS = 10
LEAST_CURVATURE = 0.2
LEAST_FRACTION = 0.02
N_PLAIN_STEPS = 4
"""The first steps move rows between components, and say little about the curvature ahead."""

SCALES = 0.5, 100
"""The range of L-BFGS's factor on the CEM step, which is seldom too long. A short step's fall in
gradient is mostly rounding, which would shrink the next, until the fit seemed to have converged."""

STALE_GAIN, STALE_AGE = 0.005, 16
"""Curvatures are renewed after a gain of so many nats a row, or else after so many steps. They
follow the responsibilities, which cannot move far while the objective does not."""


class Pairs(NamedTuple):
    """The latest pairs (s, y) of steps and falls in gradient, in a ring, for P parameters."""

    point: Array  # (P,) the last accepted parameters
    gradient: Array  # (P,) there
    fraction: Array  # how much of its full length the present trial has
    steps: Array  # (N_PAIRS, P): s
    falls: Array  # (N_PAIRS, P): y
    curvatures: Array  # (N_PAIRS,): s'y
    inverse: Array  # (N_PAIRS, N_PAIRS): of s_i'y_j over i no later than j
    age: Array  # accepted steps


class Memory(NamedTuple):
    pairs: Pairs
    curvatures: tuple[Any, Any]  # of the experts and of the gates
    renewed_at: Array  # the objective where they were taken
    is_stale: Array


def _remember(pairs: Pairs, point: Array, gradient: Array) -> tuple[Pairs, Array, Array]:
    """Put the newest pair in place of the oldest. Also returns its y and s'y, 0 if unusable."""
    step, fall = point - pairs.point, pairs.gradient - gradient
    # Powell's damping: too little curvature is made up with the fall that the step expected.
    expected = pairs.fraction * pairs.gradient
    curvature, hoped = matmul(step, fall), matmul(step, expected)
    lack = LEAST_CURVATURE * hoped - curvature
    fall += jnp.where(lack > 0, lack / (hoped - curvature), 0) * (expected - fall)
    # Where that takes nearly all of the fall, rounding is what remains.
    usable = (hoped > 1e-10 + 1e-3 * lack) & (pairs.age >= N_PLAIN_STEPS)
    curvature = jnp.where(usable, jnp.maximum(curvature, LEAST_CURVATURE * hoped), 0)
    # Pairs that led so far astray describe a place that the fit has left.
    older = jnp.where(pairs.fraction > LEAST_FRACTION, pairs.inverse, 0)
    slot = lax.rem(pairs.age, np.int32(N_PAIRS))
    steps = put(pairs.steps, slot, jnp.where(usable, step, 0))
    falls = put(pairs.falls, slot, jnp.where(usable, fall, 0))

    # A triangular inverse loses its oldest row and gains a column, so none is ever solved for.
    newest = np.arange(N_PAIRS, dtype=np.int32) == slot
    inverse = jnp.where(newest[:, None] | newest[None], 0, older)
    column = jnp.where(newest, 1, -matmul(inverse, matmul(steps, fall)))
    inverse = jnp.where(newest[None] & usable, column[:, None] / curvature, inverse)
    curvatures = jnp.where(newest, curvature, pairs.curvatures)
    whole = jnp.ones_like(curvature)
    pairs = Pairs(point, gradient, whole, steps, falls, curvatures, inverse, pairs.age + 1)
    return pairs, fall, curvature


@dataclasses.dataclass(frozen=True)
class Accelerated(Method):
    exact = False

    def start(self, components: Components) -> tuple[Components, Memory]:
        point = xp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(components)])
        ring = xp.zeros_like(point, shape=(N_PAIRS, len(point)))
        square = xp.zeros_like(point, shape=(N_PAIRS, N_PAIRS))
        pairs = Pairs(point, ring[0], square[0, 0], ring, ring, square[0], square, np.int32(0))
        experts, gates = components
        curvatures = experts.blank_curvature(), gates.blank_curvature()
        return components, Memory(pairs, curvatures, pairs.fraction, np.True_)

    def needs_moments(self, memory: Memory) -> Array:
        return memory.is_stale

    def advance(self, memory: Memory, evaluation: Evaluation) -> tuple[Components, Memory]:
        trial, statistics, gradient, objective, prior, _ = evaluation
        curvatures = lax.cond(
            memory.is_stale, lambda: trial.curvatures(statistics, prior), lambda: memory.curvatures
        )
        pinned = trial.experts.pinned(gradient.experts, prior.experts)
        step = trial.stepper(gradient, curvatures, statistics, prior)

        def cem_step(flat: Array) -> Array:
            return ravel_pytree(step(unravel(flat)))[0]

        point, unravel = ravel_pytree(trial)
        slope, _ = ravel_pytree(gradient.masked(pinned=pinned))
        pairs, fall, curvature = _remember(memory.pairs, point, slope)

        # The two-loop recursion, as products with all pairs at once (Byrd, Nocedal, Schnabel).
        alpha = matmul(pairs.inverse, matmul(pairs.steps, slope))
        inner, unit = jax.vmap(cem_step)(jnp.stack([slope - matmul(alpha, pairs.falls), fall]))
        inner *= jnp.where(curvature > 0, jnp.clip(curvature / matmul(fall, unit), *SCALES), 1)
        beta = matmul(pairs.curvatures * alpha - matmul(pairs.falls, inner), pairs.inverse)
        direction = unravel(inner + matmul(beta, pairs.steps)).masked(pinned=pinned)

        renewed_at = jnp.where(memory.is_stale, objective, memory.renewed_at)
        promised = matmul(ravel_pytree(direction)[0], slope) / (2 * statistics.weight[0])
        is_stale = (pairs.age < N_PLAIN_STEPS) | (lax.rem(pairs.age, np.int32(STALE_AGE)) == 0)
        is_stale |= objective + promised - renewed_at > STALE_GAIN
        return add(trial, direction), Memory(pairs, curvatures, renewed_at, is_stale)

    def retreat(
        self, memory: Memory, evaluation: Evaluation, current: Components, shortfall: Array
    ) -> tuple[Components, Memory]:
        # The top of the parabola through both objectives and the slope at `current`.
        pairs = memory.pairs
        slope = matmul(ravel_pytree(evaluation.trial)[0] - pairs.point, pairs.gradient)
        fraction = jnp.clip(jnp.nan_to_num(slope / (2 * (slope + shortfall))), 0.1, 0.45)
        shorter = memory._replace(pairs=pairs._replace(fraction=pairs.fraction * fraction))
        return blend(current, evaluation.trial, fraction), shorter
