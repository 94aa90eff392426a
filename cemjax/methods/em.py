"""Ordinary EM on the joint mixture of Eq. 7.13: the baseline that CEM is meant to beat.

If each gate is a_m N(x; mu, Sigma), then h is the joint posterior too, so the same pass serves.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from cemjax import xp
from cemjax.bells import Bells, proper, to_bells, to_quadratic
from cemjax.components import Components, GateKind, Gates, symmetric
from cemjax.conversion import log_volume
from cemjax.linalg import matmul
from cemjax.methods.protocol import Method, Outcome
from cemjax.methods.steps import maximize_experts, steadied
from cemjax.priors import Penalty
from cemjax.statistics import Probe


@dataclasses.dataclass(frozen=True)
class JointEM(Method):
    """Holds full gates throughout. Linear ones share Sigma, and constant ones mu as well."""

    gate: GateKind

    monotone = False
    penalizes_gates = False
    models_inputs = True

    def start(self, components: Components, penalty: Penalty) -> tuple[Components, None]:
        bells = to_bells(proper(components.quadratic))
        log_mass = xp.logsumexp(bells.log_alpha + log_volume(bells.Sigma))
        gates = Gates.from_quadratic(
            to_quadratic(bells._replace(log_alpha=bells.log_alpha - log_mass))
        )
        return components._replace(gates=gates), None

    def probe(self, memory: None, trial: Components) -> Probe:
        return lambda terms: matmul(terms.weights[0], terms.log_normalizer)

    def advance(self, memory: None, outcome: Outcome) -> tuple[Components, None]:
        trial, statistics, gradient, _, penalty, _ = outcome
        moments = steadied(symmetric(statistics.moments, trial.n_inputs + 1))
        share = moments[:, 0, 0] / moments[:, 0, 0].sum()

        def pooled(values: Array) -> Array:
            weighted = share.reshape((-1,) + (1,) * (values.ndim - 1)) * values
            return jnp.broadcast_to(weighted.sum(0, keepdims=True), values.shape)

        moments /= moments[:, :1, :1]
        if self.gate == "constant":
            moments = pooled(moments)
        mu = moments[:, 1:, 0]
        Sigma = moments[:, 1:, 1:] - mu[:, :, None] * mu[:, None, :]
        if self.gate == "linear":
            Sigma = pooled(Sigma)
        quadratic = to_quadratic(Bells(jnp.log(share) - log_volume(Sigma), mu, Sigma))
        experts = maximize_experts(trial.experts, statistics, gradient.experts, penalty)
        return Components(experts, Gates.from_quadratic(quadratic)), None
