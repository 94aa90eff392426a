"""CEM proper: a pass and a step for the experts, then a pass and a step for the gates."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from cemjax import xp
from cemjax.components import Components, Gates
from cemjax.linalg import inverse_cholesky
from cemjax.methods.protocol import Method, Outcome
from cemjax.methods.steps import gate_curvature, gate_direction, maximize_experts
from cemjax.priors import Penalty
from cemjax.statistics import Probe, Statistics, Terms
from cemjax.trees import select
from cemjax.xp import Array


class GateStep(NamedTuple):
    """A change to the gates, and the gradient of Q plus the log prior where it starts."""

    change: Gates
    gradient: Gates

    @classmethod
    def newton(
        cls, components: Components, statistics: Statistics, gradient: Gates, penalty: Penalty
    ) -> "GateStep":
        whitener = inverse_cholesky(gate_curvature(components, statistics, penalty))
        return cls(gate_direction(gradient, whitener), gradient)

    def overshoot(self, g: Array, features: Array) -> Array:
        """(M,) sums over a block of how far each gate's part of Q falls below its tangent."""
        rise = self.change.logits(features)
        return jnp.where(g > 0, g * (jnp.expm1(rise) - rise), 0).sum(-1)

    def gains(self, overshoot: Array, penalty: Penalty, n_inputs: int) -> Array:
        """(M,) rises in each gate's part of Q plus its log prior, about the old mean gate."""
        change = self.change.coefficients
        restraint = 0.5 * penalty.gate_precisions(n_inputs, change.shape[-1]) * change
        return (change * (self.gradient.coefficients - restraint)).sum(-1) - overshoot

    def halved(self, where: Array) -> "GateStep":
        change = self.change.coefficients
        return self._replace(change=Gates(jnp.where(where[:, None], change / 2, change)))

    def apply(self, components: Components) -> Components:
        moved = components.gates.coefficients + self.change.coefficients
        return components._replace(gates=Gates(moved))


class Memory(NamedTuple):
    moved_gates: Array  # whether the present trial is a gate step
    step: GateStep


@dataclasses.dataclass(frozen=True)
class Alternating(Method):
    def start(self, components: Components, penalty: Penalty) -> tuple[Components, Memory]:
        zero = Gates(xp.zeros_like(components.gates.coefficients))
        return components, Memory(np.True_, GateStep(zero, zero))

    def probe(self, memory: Memory, trial: Components) -> Probe:
        def overshoot(terms: Terms) -> Array:
            before = terms.logits - memory.step.change.logits(terms.features)
            g = jnp.exp(before - before.max(0, keepdims=True))
            g *= terms.weights[:1] / g.sum(0, keepdims=True)
            return memory.step.overshoot(g, terms.features)

        return overshoot

    def completes(self, memory: Memory) -> Array:
        return memory.moved_gates

    def advance(self, memory: Memory, outcome: Outcome) -> tuple[Components, Memory]:
        trial, statistics, gradient, _, penalty, _ = outcome
        experts = maximize_experts(trial.experts, statistics, gradient.experts, penalty)
        step = GateStep.newton(trial, statistics, gradient.gates, penalty)
        trial = select(memory.moved_gates, trial._replace(experts=experts), step.apply(trial))
        return trial, Memory(~memory.moved_gates, step)

    def retreat(
        self, memory: Memory, outcome: Outcome, current: Components, shortfall: Array
    ) -> tuple[Components, Memory]:
        assert outcome.statistics.probed is not None
        gains = memory.step.gains(outcome.statistics.probed, outcome.penalty, current.n_inputs)
        # If every gate's Q rose, only rounding can have lowered the objective.
        step = memory.step.halved(~(gains >= 0) | (gains >= 0).all())
        shorter, _ = super().retreat(memory, outcome, current, shortfall)
        trial = select(memory.moved_gates, step.apply(current), shorter)
        return trial, memory._replace(step=step)
