"""Ordinary EM on the joint mixture of Eq. 7.13: the baseline that CEM is meant to beat.

If each gate is a_m N(x; mu, Sigma), then h is the joint posterior too, so the same pass serves.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cemjax._backend import xp
from cemjax._backend.linalg import (
    add_diagonal,
    bordered,
    diagonal,
    gram,
    inverse_cholesky,
    invert_lower,
    jitter,
    matmul,
    matvec,
    upper_triangle,
    with_intercept,
)
from cemjax.methods.base import Evaluation, Method
from cemjax.model.components import Components, Terms
from cemjax.model.curvature import Dense
from cemjax.model.experts import Experts
from cemjax.model.gates import FullGates, GateKind
from cemjax.model.parameters import GaussianGates, log_volume


class InputSums(NamedTuple):
    """What the joint mixture needs of x."""

    log_density: Array
    moments: Array  # (M, 1 + Dx, 1 + Dx): sum h [1; d] [1; d]', for d = x less a centre for each


@dataclasses.dataclass(frozen=True)
class JointEM(Method):
    """Holds full gates throughout. Linear ones share Sigma, and constant ones mu as well.

    The memory is each component's (M, Dx) mean of x. Sums are taken about it, because about a
    shared origin rounding would swamp the variance of a narrow cluster.
    """

    gate: GateKind

    monotone = False
    has_free_gates = False
    models_inputs = True

    def start(self, components: Components) -> tuple[Components, Array]:
        bells = GaussianGates.from_quadratic(components.gates.make_proper().quadratic)
        log_mass = xp.logsumexp(bells.log_alpha + log_volume(bells.Sigma))
        bells = bells._replace(log_alpha=bells.log_alpha - log_mass)
        return components._replace(gates=FullGates.from_quadratic(bells.quadratic)), bells.mu

    def needs_moments(self, memory: Array) -> bool:
        return False

    def extra_sums(self, memory: Array, trial: Components, terms: Terms) -> InputSums:
        rows = jax.vmap(with_intercept)(terms.x.experts[None] - memory[..., None])
        moments = matmul(terms.h[:, None] * rows, rows.mT)
        return InputSums(matmul(terms.weights, terms.log_normalizer), moments)

    def advance(self, memory: Array, evaluation: Evaluation) -> tuple[Components, Array]:
        moments = evaluation.statistics.extra.moments
        counts = moments[:, 0, 0] + 1e-3 * jitter(moments.dtype)  # a component may be empty
        share, moments = counts / counts.sum(), moments / counts[:, None, None]
        shift, squares = moments[:, 1:, 0], moments[:, 1:, 1:]
        means = memory + shift
        Sigma = _definite(squares - gram(shift[:, None]), diagonal(squares), means)
        experts = _maximize_experts(evaluation, counts, means, Sigma)

        def pooled(values: Array) -> Array:
            weighted = share.reshape((-1,) + (1,) * (values.ndim - 1)) * values
            return jnp.broadcast_to(weighted.sum(0, keepdims=True), values.shape)

        mu = pooled(means) if self.gate == "constant" else means
        if self.gate in ("constant", "linear"):
            Sigma = pooled(Sigma + gram((means - mu)[:, None]))
        bells = GaussianGates(jnp.log(share) - log_volume(Sigma), mu, Sigma)
        return Components(experts, FullGates.from_quadratic(bells.quadratic)), means


def _definite(Sigma: Array, squares: Array, mu: Array) -> Array:
    """`Sigma`, plus what rounding may have taken from the (M, Dx) mean `squares` that gave it.

    An input with no variance of its own, such as an indicator that is constant in a component,
    gets far more: the least at which rounding in its terms leaves the rest of the gate legible.
    """
    sliver = jitter(Sigma.dtype)
    floor = sliver * (1 + jnp.square(mu))
    noise = sliver * (squares + floor)
    own_variance = diagonal(inverse_cholesky(add_diagonal(Sigma, noise))) ** -2
    return add_diagonal(Sigma, sliver * squares + jnp.where(own_variance > 4 * noise, 0, floor))


def _maximize_experts(evaluation: Evaluation, counts: Array, mu: Array, Sigma: Array) -> Experts:
    """The experts' usual step, taken where x is standard under each component."""
    experts, prior = evaluation.trial.experts, evaluation.prior.experts
    whitener, size = inverse_cholesky(Sigma), experts.n_inputs + 1
    to_local = bordered(whitener, 1).at[:, 1:, 0].set(-matvec(whitener, mu))
    i, j = upper_triangle(size)

    # There the rows' moments are their count times I, but the prior's ridge is not diagonal, so it
    # goes in with them.
    of_prior = experts.curvature(jnp.zeros((len(i), len(mu)), mu.dtype), prior, exact=True)
    assert isinstance(of_prior, Dense)
    ridge = gram(matmul(to_local, invert_lower(of_prior.whitener)).mT)
    moments = add_diagonal(ridge, counts[:, None])[:, i, j].T
    prior = prior._replace(
        **{
            name: 0 * getattr(prior, name)
            for name in ("intercept", "mean_slope", "slope", "slope_spread")
        }
    )

    def mapped(experts: Experts, matrix: Array) -> Experts:
        return dataclasses.replace(experts, coefficients=matmul(experts.coefficients, matrix))

    sums = evaluation.statistics.experts
    products = sums.residual_moments.T
    products = products.at[..., :size].set(matmul(products[..., :size], to_local.mT))
    local = mapped(experts, invert_lower(to_local))
    gradient = mapped(evaluation.gradient.experts, to_local.mT)
    best = local.maximize(gradient, sums._replace(residual_moments=products.T), moments, prior)
    # Only the change is mapped back, so that a converged expert is not rounded afresh.
    change = matmul(best.coefficients - local.coefficients, to_local)
    return dataclasses.replace(best, coefficients=experts.coefficients + change)
