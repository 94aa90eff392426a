"""Gates as the bells of Eq. 7.14, alpha Nhat(x; mu, Sigma), and as quadratics xt' A xt."""

from typing import NamedTuple

import numpy as np

from cemjax import xp
from cemjax.linalg import add_diagonal, gram, inverse_cholesky, invert_definite, matvec
from cemjax.xp import Array


class Bells(NamedTuple):
    """(M,) log heights, (M, Dx) centres and (M, Dx, Dx) spreads."""

    log_alpha: Array
    mu: Array
    Sigma: Array


def to_quadratic(bells: Bells) -> Array:
    precision = invert_definite(bells.Sigma)
    pull = matvec(precision, bells.mu)
    corner = 2 * bells.log_alpha - (pull * bells.mu).sum(-1)
    top = xp.concatenate([corner[..., None], pull], -1)
    rest = xp.concatenate([pull[..., None], -precision], -1)
    return xp.concatenate([top[..., None, :], rest], -2) / 2


def to_bells(quadratic: Array) -> Bells:
    """The inverse of `to_quadratic`, for gates that fall away in every direction."""
    Sigma = gram(inverse_cholesky(-2 * quadratic[..., 1:, 1:]))
    pull = 2 * quadratic[..., 1:, 0]
    mu = matvec(Sigma, pull)
    return Bells(quadratic[..., 0, 0] + (pull * mu).sum(-1) / 2, mu, Sigma)


def narrowed(quadratic: Array) -> Array:
    """Add to all gates one quadratic that makes each a bell. No density changes."""
    squares = xp.square(quadratic[..., 1:, 1:]).sum((-2, -1))
    steepest = xp.sqrt(squares.max(-1, keepdims=True))[..., None]
    inputs = np.arange(quadratic.shape[-1]).reshape((1,) * squares.ndim + (-1,)) > 0
    return add_diagonal(quadratic, xp.where(inputs, -0.5 - steepest, 0))


def proper(quadratic: Array) -> Array:
    """`quadratic` if every gate is a bell already, and otherwise `narrowed`."""
    definite = xp.isfinite(inverse_cholesky(-quadratic[..., 1:, 1:])).all(
        (-3, -2, -1), keepdims=True
    )
    return xp.where(definite, quadratic, narrowed(quadratic))
