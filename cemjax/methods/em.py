"""Ordinary EM on the joint mixture of Eq. 7.13: the baseline that CEM is meant to beat.

If each gate is a_m N(x; mu, Sigma), then h is the joint posterior too, so the same pass serves.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from cemjax._backend import xp
from cemjax._backend.linalg import add_diagonal, diagonal, matmul
from cemjax.methods.base import Evaluation, Method
from cemjax.model.components import Components, Terms
from cemjax.model.curvature import Dense, jittered
from cemjax.model.gates import FullGates, GateKind
from cemjax.model.parameters import GaussianGates, log_volume


@dataclasses.dataclass(frozen=True)
class JointEM(Method):
    """Holds full gates throughout. Linear ones share Sigma, and constant ones mu as well."""

    gate: GateKind

    monotone = False
    penalizes_gates = False
    models_inputs = True

    def start(self, components: Components) -> tuple[Components, None]:
        bells = GaussianGates.from_quadratic(components.gates.make_proper().quadratic)
        log_mass = xp.logsumexp(bells.log_alpha + log_volume(bells.Sigma))
        bells = bells._replace(log_alpha=bells.log_alpha - log_mass)
        return components._replace(gates=FullGates.from_quadratic(bells.quadratic)), None

    def extra_sums(self, memory: None, trial: Components, terms: Terms) -> Array:
        return matmul(terms.weights, terms.log_normalizer)

    def advance(self, memory: None, evaluation: Evaluation) -> tuple[Components, None]:
        moments = Dense.matrices(evaluation.statistics.expert_moments)
        moments = add_diagonal(moments, jittered(diagonal(moments), 0))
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
        bells = GaussianGates(jnp.log(share) - log_volume(Sigma), mu, Sigma)
        gates = FullGates.from_quadratic(bells.quadratic)
        return evaluation.maximize_experts()._replace(gates=gates), None
