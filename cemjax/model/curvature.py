"""Curvatures of the form sum(w f f') + ridge, one for each component, over features f = [1; ...].

A curvature sets the length of a step and never its goal, so it may be stale or approximate.
"""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from cemjax._backend.linalg import (
    add_diagonal,
    diagonal,
    inverse_cholesky,
    jitter,
    matmul,
    symmetric,
    upper_triangle,
)

MOST_DENSE = 32
"""With more features than this, the passes that a dense curvature saves do not repay it."""


def weighted_sums(features: Array, weights: Array) -> Array:
    """(K, B) and (M, B) to (K, M). Sums are kept this way round, which XLA finds 3 times faster."""
    return matmul(features, weights.T)


class Dense(NamedTuple):
    """The whole matrix: O(K^2) for each row, and O(K^3) to factorise."""

    whitener: Array  # (M, K, K): the inverse of its Cholesky factor

    @classmethod
    def blank(cls, like: Array, size: int) -> Self:
        return cls(np.zeros((len(like), size, size), like.dtype))  # type: ignore[arg-type]

    @staticmethod
    def moments(features: Array, weights: Array) -> Array:
        """(K, B) features and (M, B) weights to (K (K + 1) / 2, M) sums of distinct products."""
        i, j = upper_triangle(len(features))
        if len(features) > 8 * len(weights):
            return matmul(weights[:, None] * features[None], features.T[None])[:, i, j].T
        return weighted_sums(features[i] * features[j], weights)  # formed once for all components

    @staticmethod
    def matrices(moments: Array) -> Array:
        """`moments` as (M, K, K)."""
        size = math.isqrt(2 * len(moments))
        return symmetric(moments.T, size, upper_triangle(size))

    @classmethod
    def factorize(cls, moments: Array, ridge: Array) -> Self:
        """Given (M, K) additions to the diagonal."""
        matrices = cls.matrices(moments)
        return cls(inverse_cholesky(add_diagonal(matrices, jittered(diagonal(matrices), ridge))))

    def solve(self, gradients: Array) -> Array:
        """(M, R, K) gradients to as many steps."""
        return matmul(matmul(gradients, self.whitener.mT), self.whitener)


class Diagonal(NamedTuple):
    """As if the features were uncorrelated about each component's mean: O(K) throughout."""

    means: Array  # (M, 1, K), with 0 for the intercept
    sums_of_squares: Array  # (M, 1, K) about those means

    @classmethod
    def blank(cls, like: Array, size: int) -> Self:
        return cls(*np.zeros((2, len(like), 1, size), like.dtype))

    @staticmethod
    def moments(features: Array, weights: Array) -> Array:
        """(K, B) features and (M, B) weights to (2, K, M) sums, and sums of squares."""
        return jnp.stack([weighted_sums(f, weights) for f in (features, jnp.square(features))])

    @classmethod
    def factorize(cls, moments: Array, ridge: Array) -> Self:
        """Given (M, K) additions to the diagonal."""
        sums, squares = moments[0].T, moments[1].T + jittered(moments[1].T, ridge)
        means = (sums / squares[:, :1]).at[:, 0].set(0)
        return cls(means[:, None], (squares - means * sums)[:, None])

    def solve(self, gradients: Array) -> Array:
        """(M, R, K) gradients to as many steps."""
        steps = (gradients - self.means * gradients[..., :1]) / self.sums_of_squares
        return steps.at[..., 0].subtract((steps * self.means).sum(-1))


Curvature = Dense | Diagonal


def cheapest(n_features: int) -> type[Curvature]:
    """The kind that reaches an optimum in the least time."""
    return Dense if n_features <= MOST_DENSE else Diagonal


def jittered(squares: Array, ridge: Array | float) -> Array:
    """`ridge`, plus what rounding may have taken from (M, K) sums that begin with a count."""
    total = squares + ridge
    return ridge + jitter(squares.dtype) * (total + total[:, :1] + 1e-3)
