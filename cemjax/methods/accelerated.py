"""L-BFGS over experts and gates together, with the CEM step as its initial inverse Hessian."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from cemjax import xp
from cemjax.components import Components
from cemjax.linalg import matmul
from cemjax.methods.protocol import Method, Outcome
from cemjax.methods.steps import preconditioner
from cemjax.priors import Penalty
from cemjax.trees import blend, put
from cemjax.xp import Array

N_PAIRS = 10
LEAST_CURVATURE = 0.2
N_PLAIN_STEPS = 4
"""The first steps move rows between components, and say little about the curvature ahead."""


class Memory(NamedTuple):
    """The latest pairs (s, y) of steps and falls in gradient, in a ring, for P parameters."""

    point: Array  # (P,) the last accepted parameters
    gradient: Array  # (P,) there
    fraction: Array  # how much of its full length the present trial has
    steps: Array  # (N_PAIRS, P): s
    falls: Array  # (N_PAIRS, P): y
    curvatures: Array  # (N_PAIRS,): s'y
    inverse: Array  # (N_PAIRS, N_PAIRS): of s_i'y_j over i no later than j
    age: Array  # accepted steps


def _remember(memory: Memory, point: Array, gradient: Array) -> tuple[Memory, Array, Array]:
    """Put the newest pair in place of the oldest. Also returns its y and s'y, 0 if unusable."""
    step, fall = point - memory.point, memory.gradient - gradient
    # Powell's damping: too little curvature is made up with the fall that the step expected.
    expected = memory.fraction * memory.gradient
    curvature, hoped = matmul(step, fall), matmul(step, expected)
    lack = LEAST_CURVATURE * hoped - curvature
    fall += jnp.where(lack > 0, lack / (hoped - curvature), 0) * (expected - fall)
    usable = (hoped > 1e-10) & (memory.age >= N_PLAIN_STEPS)
    curvature = jnp.where(usable, curvature + jnp.maximum(lack, 0), 0)
    slot = lax.rem(memory.age, np.int32(N_PAIRS))
    steps = put(memory.steps, slot, jnp.where(usable, step, 0))
    falls = put(memory.falls, slot, jnp.where(usable, fall, 0))

    # A triangular inverse loses its oldest row and gains a column, so none is ever solved for.
    newest = jnp.arange(N_PAIRS) == slot
    inverse = jnp.where(newest[:, None] | newest[None], 0, memory.inverse)
    column = jnp.where(newest, 1, -matmul(inverse, matmul(steps, fall)))
    inverse = jnp.where(newest[None] & usable, column[:, None] / curvature, inverse)
    curvatures = jnp.where(newest, curvature, memory.curvatures)
    whole = jnp.ones_like(curvature)
    memory = Memory(point, gradient, whole, steps, falls, curvatures, inverse, memory.age + 1)
    return memory, fall, curvature


@dataclasses.dataclass(frozen=True)
class Accelerated(Method):
    def start(self, components: Components, penalty: Penalty) -> tuple[Components, Memory]:
        point = xp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(components)])
        pairs = xp.zeros_like(point, shape=(N_PAIRS, len(point)))
        square = xp.zeros_like(point, shape=(N_PAIRS, N_PAIRS))
        zero, row = square[0, 0], square[0]
        return components, Memory(point, pairs[0], zero, pairs, pairs, row, square, np.int32(0))

    def advance(self, memory: Memory, outcome: Outcome) -> tuple[Components, Memory]:
        trial, (experts, gates), penalty = outcome.trial, outcome.gradient, outcome.penalty
        # A variance that presses on its floor is no longer free.
        pinned = (trial.experts.sharpness >= penalty.max_sharpness[None]) & (experts.sharpness > 0)

        def free(experts_and_gates: Components) -> Components:
            experts, gates = experts_and_gates
            sharpness = jnp.where(pinned, 0, experts.sharpness)
            return Components(experts._replace(sharpness=sharpness), gates)

        point, unravel = ravel_pytree(trial)
        gradient, _ = ravel_pytree(free(Components(experts, gates)))
        memory, fall, curvature = _remember(memory, point, gradient)

        # The two-loop recursion, as products with all pairs at once (Byrd, Nocedal, Schnabel).
        alpha = matmul(memory.inverse, matmul(memory.steps, gradient))
        precondition = preconditioner(trial, outcome.statistics, penalty)
        inner, unit = jax.vmap(lambda flat: ravel_pytree(precondition(unravel(flat)))[0])(
            jnp.stack([gradient - matmul(alpha, memory.falls), fall])
        )
        inner *= jnp.where(curvature > 0, jnp.minimum(curvature / matmul(fall, unit), 100), 1)
        beta = matmul(memory.curvatures * alpha - matmul(memory.falls, inner), memory.inverse)
        direction = free(unravel(inner + matmul(beta, memory.steps)))
        return jax.tree.map(jnp.add, trial, direction), memory

    def retreat(
        self, memory: Memory, outcome: Outcome, current: Components, shortfall: Array
    ) -> tuple[Components, Memory]:
        # The top of the parabola through both objectives and the slope at `current`.
        slope = matmul(ravel_pytree(outcome.trial)[0] - memory.point, memory.gradient)
        fraction = jnp.clip(jnp.nan_to_num(slope / (2 * (slope + shortfall))), 0.1, 0.45)
        shorter = memory._replace(fraction=memory.fraction * fraction)
        return blend(current, outcome.trial, fraction), shorter
