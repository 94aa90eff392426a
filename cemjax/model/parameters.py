"""Between the symbols of Eq. 7.13 and 7.15, in the user's units, and whitened components."""

from typing import NamedTuple, Self

import numpy as np
from jax import lax

from cemjax._backend import xp
from cemjax._backend.linalg import (
    bordered,
    diagonal,
    gram,
    inverse_cholesky,
    invert_definite,
    invert_lower,
    log_determinant,
    matmul,
    matvec,
    sandwich,
)
from cemjax._backend.trees import is_traced
from cemjax._backend.xp import Array
from cemjax.model.components import Components
from cemjax.model.experts import Experts
from cemjax.model.gates import FullGates
from cemjax.model.whitening import Scaling, Whitening, split_shift


class Parameters(NamedTuple):
    """The symbols of Eq. 7.15, in the user's units.

    Attributes:
        log_alpha: (M,) log heights of the gates; alpha itself can under- or overflow.
        mu: (M, Dx) centres of the gates.
        Sigma: (M, Dx, Dx) spreads of the gates.
        nu: (M, Dy) intercepts of the experts.
        Gamma: (M, Dy, Dx) slopes of the experts.
        Omega: (M, Dy, Dy) covariances of the experts.
    """

    log_alpha: Array
    mu: Array
    Sigma: Array
    nu: Array
    Gamma: Array
    Omega: Array


class Joint(NamedTuple):
    """The mixture of Eq. 7.13 over [x; y]: (M,), (M, Dx + Dy) and (M, Dx + Dy, Dx + Dy)."""

    weights: Array
    means: Array
    covariances: Array


class GaussianGates(NamedTuple):
    """The gates of `Parameters`, as bells, beside their quadratics xt' A xt."""

    log_alpha: Array
    mu: Array
    Sigma: Array

    @classmethod
    def from_quadratic(cls, quadratic: Array) -> Self:
        """For gates that fall away in every direction."""
        Sigma = gram(inverse_cholesky(-2 * quadratic[..., 1:, 1:]))
        pull = 2 * quadratic[..., 1:, 0]
        mu = matvec(Sigma, pull)
        return cls(quadratic[..., 0, 0] + (pull * mu).sum(-1) / 2, mu, Sigma)

    @property
    def quadratic(self) -> Array:
        precision = invert_definite(self.Sigma)
        pull = matvec(precision, self.mu)
        corner = 2 * self.log_alpha - (pull * self.mu).sum(-1)
        top = xp.concatenate([corner[..., None], pull], -1)
        rest = xp.concatenate([pull[..., None], -precision], -1)
        return xp.concatenate([top[..., None, :], rest], -2) / 2


def log_volume(Sigma: Array) -> Array:
    """log |2 pi Sigma|^(1/2), the log integral of Nhat."""
    return -log_determinant(inverse_cholesky(2 * np.pi * Sigma))


def condition(joint: Joint, inputs: tuple[int, ...]) -> Parameters:
    """Eq. 7.13 to Eq. 7.15."""
    x = np.array(inputs)
    y = np.setdiff1d(np.arange(joint.means.shape[-1]), x)
    S = joint.covariances
    Sxx, Sxy, Syy = S[:, x][..., x], S[:, x][..., y], S[:, y][..., y]
    Gamma = matmul(Sxy.mT, invert_definite(Sxx))
    return Parameters(
        log_alpha=xp.log(joint.weights) - log_volume(Sxx),
        mu=joint.means[:, x],
        Sigma=Sxx,
        nu=joint.means[:, y] - matvec(Gamma, joint.means[:, x]),
        Gamma=Gamma,
        Omega=Syy - matmul(Gamma, Sxy),
    )


def join(theta: Parameters) -> Joint:
    """Eq. 7.15 to Eq. 7.13, taking the gates for the density of x."""
    Syx = matmul(theta.Gamma, theta.Sigma)
    Syy = theta.Omega + matmul(Syx, theta.Gamma.mT)
    log_mass = theta.log_alpha + log_volume(theta.Sigma)
    return Joint(
        xp.softmax(log_mass),
        xp.concatenate([theta.mu, theta.nu + matvec(theta.Gamma, theta.mu)], -1),
        xp.block([[theta.Sigma, Syx.mT], [Syx, Syy]]),
    )


def _scaling(centre: Array, covariance: Array) -> Scaling:
    return split_shift(centre, xp.sqrt(diagonal(covariance)))


def _outer(scale: Array) -> Array:
    """(..., C) to (..., 1, C, C), which scales the covariances of all components."""
    return scale[..., None, :, None] * scale[..., None, None, :]


def _distances(points: Array, means: Array, covariances: Array) -> Array:
    """(K, M): from (K, C) points to each of M Gaussians, in its own deviations."""
    whiteners = inverse_cholesky(covariances)

    def from_point(point: Array) -> Array:
        return xp.sqrt(xp.square(matvec(whiteners, point[None] - means)).sum(-1))

    return xp.stack_map(from_point, points, is_traced(points))


def _least_rounded(errors: Array, votes: Array) -> Array:
    """Which of K centres suits most components, given their (K, M) errors in epsilons."""
    # The cost is bounded, so that a component that is beyond saving cannot drag the others along.
    return (votes[None] / (1 + xp.square(errors / 1e3))).sum(-1).argmax()


def _centre_of_x(theta: Parameters, log_mass: Array, votes: Array) -> Array:
    """The peak of the product of the gates, or the centre of one, whichever keeps more digits.

    Held about a point d deviations from its data, an expert is rounded by d epsilons, and a gate
    by d^2. The gate matters only if it has a rival for those data.
    """
    precisions = invert_definite(theta.Sigma)
    peak = matvec(invert_definite(precisions.mean(0)), matvec(precisions, theta.mu).mean(0))
    candidates = xp.concatenate([peak[None], theta.mu])
    distances = _distances(candidates, theta.mu, theta.Sigma)
    has_rival = (distances[1:] < 10).sum(-1) > 1
    # A steep gate is the flank of a bell too tall for a density: its data lie where it nears 1.
    flank = xp.sqrt(2 * xp.maximum(xp.minimum(theta.log_alpha, log_mass), 0))
    d = abs(distances - flank[None])
    return candidates[_least_rounded(xp.where(has_rival[None], xp.square(d), d), votes)]


def _typical_spread(covariances: Array) -> Array:
    """The one of median volume, widened until whitening clips no values that another explains."""
    typical = covariances[log_volume(covariances).argsort()[len(covariances) // 2]]
    widest = (diagonal(covariances) / diagonal(typical)[None]).max()
    return typical * xp.maximum(1, widest / 1e8)


def _natural_whitening(theta: Parameters) -> Whitening:
    """Units that suit most components, however narrow, wide or far off the others are."""
    log_mass = theta.log_alpha + log_volume(theta.Sigma)
    votes = 1 + xp.softmax(log_mass)  # one each, and mass breaks ties
    centre = _centre_of_x(theta, log_mass, votes)
    means = theta.nu + matvec(theta.Gamma, centre[None])
    levels = xp.concatenate([means.mean(0, keepdims=True), means])
    level = levels[_least_rounded(_distances(levels, means, theta.Omega), votes)]
    spread = _typical_spread(theta.Sigma)
    x, y = _scaling(centre, spread), _scaling(level, _typical_spread(theta.Omega))
    return Whitening(x, y, inverse_cholesky(spread / _outer(x.scale)[0]))


def internalize(theta: Parameters) -> tuple[Components, Whitening]:
    whitening = _natural_whitening(lax.stop_gradient(theta) if is_traced(theta) else theta)
    x, y = whitening.x, whitening.y
    centre = (x.origin + x.offset)[None]
    forward = (whitening.decorrelation / x.scale[None])[None]
    bells = GaussianGates(
        theta.log_alpha, matvec(forward, theta.mu - centre), sandwich(forward, theta.Sigma)
    )
    intercepts = theta.nu + matvec(theta.Gamma, centre) - (y.origin + y.offset)[None]
    slopes = matmul(theta.Gamma, invert_lower(forward))
    experts = Experts.from_factor(
        xp.concatenate([intercepts[..., None], slopes], -1) / y.scale[None, :, None],
        inverse_cholesky(theta.Omega / _outer(y.scale)),
    )
    return Components(experts, FullGates.from_quadratic(bells.quadratic)), whitening


def externalize(components: Components, whitening: Whitening) -> Parameters:
    """The inverse of `internalize`, for any leading batch axes."""
    x = Scaling(*(leaf[..., None, :] for leaf in whitening.x))
    lift = bordered(whitening.for_gates[..., None, :, :], 1)
    quadratic = sandwich(lift.mT, components.gates.make_proper().quadratic)
    # Directions that the gates ignore, such as constant columns, get unit spread.
    quadratic -= bordered(gram(whitening.unread_by_gates), 0)[..., None, :, :] / 2
    bells = GaussianGates.from_quadratic(quadratic)
    mu, Sigma = x.origin + x.offset + bells.mu * x.scale, bells.Sigma * _outer(whitening.x.scale)
    return Parameters(bells.log_alpha, mu, Sigma, *regressions(components.experts, whitening))


def regressions(experts: Experts, whitening: Whitening) -> tuple[Array, Array, Array]:
    """nu, Gamma and Omega, in the user's units."""
    x, y = (Scaling(*(leaf[..., None, :] for leaf in side)) for side in whitening[:2])
    scaled = experts.coefficients * y.scale[..., None]
    Gamma = matmul(
        scaled[..., 1:], whitening.decorrelation[..., None, :, :] / x.scale[..., None, :]
    )
    nu = y.origin + y.offset + scaled[..., 0] - matvec(Gamma, x.origin + x.offset)
    return nu, Gamma, gram(invert_lower(experts.factor).mT) * _outer(whitening.y.scale)
