"""CEM proper: a pass and a step for the experts, then a pass and a step for the gates."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from cemjax._backend import xp
from cemjax._backend.trees import add, select
from cemjax._backend.xp import Array
from cemjax.methods.base import Evaluation, Method
from cemjax.model.components import Components, Terms
from cemjax.model.gates import Gates


class GateStep(NamedTuple):
    """A change to the gates, and the gradient of Q plus the log prior where it starts."""

    change: Gates
    gradient: Gates

    @classmethod
    def newton(cls, evaluation: Evaluation) -> Self:
        gates, statistics = evaluation.trial.gates, evaluation.statistics
        curvature = gates.curvature(
            statistics.gates, statistics.gate_moments, evaluation.prior.gates
        )
        return cls(gates.step(evaluation.gradient.gates, curvature), evaluation.gradient.gates)

    def overshoot(self, x: Array, g: Array) -> Array:
        """(M,) sums over a block of how far each gate's part of Q falls below its tangent."""
        rise = self.change.logits(x)
        return jnp.where(g > 0, g * (jnp.expm1(rise) - rise), 0).sum(-1)

    def falls(self, overshoot: Array, precisions: Array) -> Array:
        """(M,) whether each gate's part of Q plus its log prior, about the old mean, is lower."""
        change = self.change.coefficients
        restraint = 0.5 * precisions * change
        return ~((change * (self.gradient.coefficients - restraint)).sum(-1) >= overshoot)

    def scaled(self, where: Array, factor: float = 0.5) -> Self:
        change = self.change.coefficients
        change = jnp.where(where[:, None], factor * change, change)
        return self._replace(change=self.change.replace(change))

    def apply(self, components: Components) -> Components:
        return components._replace(gates=add(components.gates, self.change))


class Memory(NamedTuple):
    moved_gates: Array  # whether the present trial is a gate step
    step: GateStep


@dataclasses.dataclass(frozen=True)
class Alternating(Method):
    def start(self, components: Components) -> tuple[Components, Memory]:
        zero = jax.tree.map(xp.zeros_like, components.gates)
        return components, Memory(np.True_, GateStep(zero, zero))

    def extra_sums(self, memory: Memory, trial: Components, terms: Terms) -> Array:
        x = terms.x.for_gates
        g_before = jax.nn.softmax(terms.logits - memory.step.change.logits(x), axis=0)
        return memory.step.overshoot(x, terms.weights[None] * g_before)

    def completes(self, memory: Memory) -> Array:
        return memory.moved_gates

    def advance(self, memory: Memory, evaluation: Evaluation) -> tuple[Components, Memory]:
        step = GateStep.newton(evaluation)
        moves = evaluation.maximize_experts(), step.apply(evaluation.trial)
        return select(memory.moved_gates, *moves), Memory(~memory.moved_gates, step)

    def retreat(
        self, memory: Memory, evaluation: Evaluation, current: Components, shortfall: Array
    ) -> tuple[Components, Memory]:
        falls = memory.step.falls(
            evaluation.statistics.extra, current.gates.precisions(evaluation.prior.gates)
        )
        # If every gate's Q rose, only rounding can have lowered the objective.
        step = memory.step.scaled(falls | ~falls.any())
        shorter, _ = super().retreat(memory, evaluation, current, shortfall)
        trial = select(memory.moved_gates, step.apply(current), shorter)
        return trial, memory._replace(step=step)
