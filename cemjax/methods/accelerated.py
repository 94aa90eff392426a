"""L-BFGS over experts and gates together, with the CEM step as its initial inverse Hessian."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from cemjax import xp
from cemjax.components import Components
from cemjax.linalg import matmul
from cemjax.methods.protocol import Method, Outcome
from cemjax.methods.steps import preconditioner
from cemjax.priors import Penalty
from cemjax.trees import blend, put

N_PAIRS = 10


class Memory(NamedTuple):
    """The latest pairs (s, y) of steps and falls in gradient, in a ring, for P parameters."""

    point: Array  # (P,) the last accepted parameters
    gradient: Array  # (P,) there
    steps: Array  # (N_PAIRS, P): s
    falls: Array  # (N_PAIRS, P): y
    curvatures: Array  # (N_PAIRS,): s'y
    inverse: Array  # (N_PAIRS, N_PAIRS): of s_i'y_j over i no later than j
    slot: Array


def _remember(memory: Memory, point: Array, gradient: Array) -> tuple[Memory, Array]:
    """Put the newest pair in place of the oldest; it is blank if its curvature is not positive."""
    step, fall = point - memory.point, memory.gradient - gradient
    curvature = matmul(step, fall)
    usable = curvature > 1e-12
    curvature = jnp.where(usable, curvature, 0)
    steps = put(memory.steps, memory.slot, jnp.where(usable, step, 0))
    falls = put(memory.falls, memory.slot, jnp.where(usable, fall, 0))

    # A triangular inverse loses its oldest row and gains a column, so none is ever solved for.
    newest = jnp.arange(N_PAIRS) == memory.slot
    inverse = jnp.where(newest[:, None] | newest[None], 0, memory.inverse)
    column = jnp.where(newest, 1, -matmul(inverse, matmul(steps, fall)))
    inverse = jnp.where(newest[None] & usable, column[:, None] / curvature, inverse)
    curvatures = jnp.where(newest, curvature, memory.curvatures)
    slot = jnp.where(newest[-1], 0, memory.slot + 1)
    return Memory(point, gradient, steps, falls, curvatures, inverse, slot), fall


@dataclasses.dataclass(frozen=True)
class Accelerated(Method):
    def start(self, components: Components, penalty: Penalty) -> tuple[Components, Memory]:
        point = xp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(components)])
        pairs = xp.zeros_like(point, shape=(N_PAIRS, len(point)))
        square = xp.zeros_like(point, shape=(N_PAIRS, N_PAIRS))
        return components, Memory(point, pairs[0], pairs, pairs, square[0], square, np.int32(0))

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
        slot = memory.slot
        memory, fall = _remember(memory, point, gradient)

        # The two-loop recursion, as products with all pairs at once (Byrd, Nocedal, Schnabel).
        alpha = matmul(memory.inverse, matmul(memory.steps, gradient))
        precondition = preconditioner(trial, outcome.statistics, penalty)
        inner, unit = jax.vmap(lambda flat: ravel_pytree(precondition(unravel(flat)))[0])(
            jnp.stack([gradient - matmul(alpha, memory.falls), fall])
        )
        curvature = memory.curvatures[slot]
        inner *= jnp.where(curvature > 0, jnp.minimum(curvature / matmul(fall, unit), 100), 1)
        beta = matmul(memory.curvatures * alpha - matmul(memory.falls, inner), memory.inverse)
        direction = free(unravel(inner + matmul(beta, memory.steps)))
        return jax.tree.map(jnp.add, trial, direction), memory

    def retreat(
        self, memory: Memory, outcome: Outcome, current: Components, shortfall: Array
    ) -> tuple[Components, Memory]:
        # The top of the parabola through both objectives and the slope at `current`.
        slope = matmul(ravel_pytree(outcome.trial)[0] - memory.point, memory.gradient)
        fraction = jnp.clip(jnp.nan_to_num(slope / (2 * (slope + shortfall))), 0.1, 0.5)
        return blend(current, outcome.trial, fraction), memory
