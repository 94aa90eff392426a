"""The steps that raise the bound Q of Eq. 7.16, from the statistics of one pass.

To first order each is a linear map of the gradient, which makes it an inverse Hessian too.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from cemjax.components import Components, Experts, Gates, symmetric
from cemjax.linalg import (
    add_diagonal,
    diagonal,
    gram,
    inverse_cholesky,
    invert_lower,
    jitter,
    matmul,
    matvec,
    sandwich,
)
from cemjax.priors import Penalty
from cemjax.statistics import Statistics


def score(
    components: Components, statistics: Statistics, penalty: Penalty
) -> tuple[Array, Components]:
    """The log prior, and the gradient of the log-likelihood plus the log prior."""

    def tangent(components: Components) -> tuple[Array, Array]:
        """Not Q itself, but a function with the gradient that Q has at contact."""
        experts, gates = components
        log_prior = penalty.log_prior(components)
        touching = (
            (statistics.counts * experts.log_peak).sum()
            - (statistics.residual_moments * experts.residual_map).sum()
            + (statistics.gate_gradient * gates.coefficients).sum()
        )
        return touching + log_prior, log_prior

    gradient, log_prior = jax.grad(tangent, has_aux=True)(components)
    return log_prior, gradient


def steadied(moments: Array) -> Array:
    """(M, D, D) moments, whose first entry is a count, with enough ridge to factorise."""
    ridge = diagonal(moments) + moments[:, :1, 0] + 1e-3
    return add_diagonal(moments, jitter(moments.dtype) * ridge)


def expert_curvature(experts: Experts, statistics: Statistics, penalty: Penalty) -> Array:
    """Sum h xt xt' plus the slopes' ridge, which the trace of Omega bounds for vector y."""
    size = experts.coefficients.shape[-1]
    variance = jnp.square(invert_lower(experts.factor)).sum((1, 2))
    ridge = jnp.append(penalty.intercept, penalty.slope + penalty.slope_spread / penalty.bearing)
    moments = symmetric(statistics.moments, size)
    return steadied(add_diagonal(moments, ridge[None] * variance[:, None]))


def gate_curvature(components: Components, statistics: Statistics, penalty: Penalty) -> Array:
    """Sum g xt xt', damped for the prior. Gates that are not full use h for g, its fixed point."""
    size, moments = components.n_inputs + 1, statistics.moments
    constant, linear, quadratic = penalty.gate
    linear = linear / penalty.bearing[None]
    if components.gate == "full":
        moments = moments - statistics.gate_gradient
        # The quadratic terms' curvature is the square of these moments, over n. The added 1 keeps
        # a step short where a gate's rows are far from Gaussian, even with no prior.
        quadratic += 1
        extra = jnp.sqrt(quadratic * (abs(moments[:, :1]) + quadratic) / 2)
        linear, constant = linear + extra / penalty.bearing[None], constant + 0.1 * extra
    else:
        extra = jnp.maximum(-statistics.gate_gradient[:, :1], 0)
        linear, constant = linear + extra + 0.5, constant + extra
    return steadied(add_diagonal(symmetric(moments, size), jnp.concatenate([constant, linear], -1)))


def gate_direction(gradient: Gates, whitener: Array) -> Gates:
    """A Newton step on Q, as if x were Gaussian under each gate: O(M Dx^3).

    `whitener` is the `inverse_cholesky` of the gates' curvature. It takes xt to [1; z] / sqrt(n),
    with z standard under the gate.
    """
    size, kept = whitener.shape[-1], gradient.coefficients.shape[-1]
    if kept <= size:
        return Gates(matvec(gram(whitener[:, :kept, :kept]), gradient.coefficients))
    V = sandwich(whitener, symmetric(gradient.coefficients, size))
    v0, trace = V[:, :1, 0], diagonal(V)[:, 1:].sum(-1, keepdims=True)
    # The step adds z'Bz + v'z + v0 - tr B to the logit, where B = (Vzz - v0 I) / 2.
    step = add_diagonal(V, jnp.where(jnp.arange(size)[None] == 0, size * v0 - trace, -v0)) / 2
    return Gates.from_quadratic(sandwich(whitener.mT, step) / jnp.square(whitener[:, :1, :1]))


def _coefficient_direction(experts: Experts, gradient: Experts, whitener: Array) -> Array:
    """Weighted least squares, as a correction to the coefficients."""
    # Omega is applied as L (L' G): formed whole, it would lose a nearly repeated output.
    root = invert_lower(experts.factor)
    pull = matmul(matmul(matmul(root.mT, gradient.coefficients), whitener.mT), whitener)
    return matmul(root, pull)


def _scatter(experts: Experts, statistics: Statistics) -> Array:
    """Sum h e e': (M, Dy, Dy)."""
    scatter = matmul(statistics.residual_moments, experts.residual_map.mT)
    return (scatter + scatter.mT) / 2


def _pseudo_rows(experts: Experts, penalty: Penalty) -> tuple[Array, Array]:
    """What the prior adds to the (M, Dy) counts and to the diagonal of the `_scatter`."""
    relative, _ = penalty.deviations(experts.sharpness)
    pooled = penalty.noise_pooling * jnp.exp(2 * relative)
    count = penalty.deviations(pooled)[1] + 1 - penalty.noise_pooling
    fixed = penalty.noise_variance[None] * jnp.exp(2 * experts.sharpness)
    return penalty.noise_count * count, penalty.noise_count * (fixed + pooled)


def maximize_experts(
    experts: Experts, statistics: Statistics, gradient: Experts, penalty: Penalty
) -> Experts:
    """h-weighted least squares, then the residuals' covariance: with no prior, the top of Q."""
    size, U = experts.coefficients.shape[-1], experts.factor
    whitener = inverse_cholesky(expert_curvature(experts, statistics, penalty))
    change = _coefficient_direction(experts, gradient, whitener)

    shift = matmul(U, change)
    cross = matmul(shift, statistics.residual_moments[..., :size].mT)
    before = _scatter(experts, statistics)
    after = before - cross - cross.mT + sandwich(shift, symmetric(statistics.moments, size))
    pseudo_count, pseudo_scatter = _pseudo_rows(experts, penalty)

    # A sliver of the old residuals covers what rounding took from the new ones.
    sliver, count = jitter(U.dtype), statistics.counts[:, None]
    after = add_diagonal(after, pseudo_scatter + sliver * (abs(diagonal(before)) + 1e-3))
    count = count + pseudo_count + sliver * (count + 1e-3)
    factor = matmul(inverse_cholesky(after) * jnp.sqrt(count)[..., None], U)
    factor = jnp.where(jnp.isfinite(factor).all((1, 2), keepdims=True), factor, U)
    return penalty.floored(Experts.from_factor(experts.coefficients + change, factor))


def preconditioner(
    components: Components, statistics: Statistics, penalty: Penalty
) -> Callable[[Components], Components]:
    """The map from a gradient to the expert and gate steps of CEM, to first order."""
    experts, U = components.experts, components.experts.factor
    curvatures = [
        expert_curvature(experts, statistics, penalty),
        gate_curvature(components, statistics, penalty),
    ]
    for_experts, for_gates = inverse_cholesky(jnp.stack(curvatures))

    pseudo_count, pseudo_scatter = _pseudo_rows(experts, penalty)
    count = statistics.counts[:, None] + pseudo_count + 1e-3
    scatter = abs(diagonal(_scatter(experts, statistics)) + pseudo_scatter)
    # With the logarithmic mean as curvature, one step lands on the variance scatter / count.
    log_ratio = jnp.log(jnp.maximum(scatter / count, 1e-3))
    growth = jnp.where(abs(log_ratio) < 1e-3, 1, jnp.expm1(log_ratio) / log_ratio)
    largest = jnp.maximum(count, scatter).max(-1, keepdims=True)
    coupling_rate = jnp.exp(-2 * experts.sharpness) / largest

    def precondition(gradient: Components) -> Components:
        coupling = matmul(jnp.tril(matmul(gradient.experts.coupling, U.mT), -1), U)
        step = Experts(
            _coefficient_direction(experts, gradient.experts, for_experts),
            gradient.experts.sharpness / (2 * count * growth),
            jnp.tril(coupling, -1) * coupling_rate[..., None],
        )
        return Components(step, gate_direction(gradient.gates, for_gates))

    return precondition
