"""The covariance of a trend: Matern of learnt roughness, plus a line, in a learnt metric."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from cemjax._backend import xp
from cemjax._backend.linalg import matmul
from cemjax._backend.xp import Array

MATERN = np.array([[1, 0, 0], [1, 1, 0], [1, 1, 1 / 3]])
"""Those of order 1/2, 3/2 and 5/2 are exp(-r) times polynomials with these coefficients."""


class Kernel(NamedTuple):
    """Variances are multiples of that of the noise in one row.

    Inputs come twice, as they are and warped. A kernel mixes each pair, and may turn the result.
    That gives *places*, between which distances are Euclidean.

    Attributes:
        scales: (2, D), of the inputs and of their warps.
        turn: (D, D), added to each input's own axis; or (0, 0).
        polynomial: (3,) coefficients in the distance r, of what multiplies exp(-r).
        line: the variance of the slope along each axis of the places.
    """

    scales: Array
    turn: Array
    polynomial: Array
    line: Array

    def places(self, inputs: Array) -> Array:
        """(..., 2 D, B) to (..., D, B)."""
        plain, warped = xp.split(inputs, 2, -2)
        first, second = self.scales.reshape((2,) + (1,) * (inputs.ndim - 2) + (-1, 1))
        places = first * plain + second * warped
        return places + matmul(self.turn, plain + warped) if self.turn.size else places

    def matern(self, r: Array, decay: Array = None) -> Array:
        """At distances `r`, given `decayed(r)` if that is at hand."""
        constant, linear, square = self.polynomial
        values = r * square  # NumPy would take fresh memory for each step of one expression
        values += linear
        values *= r
        values += constant
        values *= decayed(r) if decay is None else decay
        return values


def decayed(r: Array) -> Array:
    """exp(-r)."""
    return jnp.exp(-r) if xp.on_device(r) else np.exp(values := -r, out=values)


def distances(first: Array, second: Array) -> Array:
    """(..., D, A) and (..., D, B) places to their (..., A, B) distances."""
    if first.dtype == np.float32:  # in which products would lose the short ones

        def gaps(axis: Array) -> Array:
            return xp.square(xp.slab(first, axis, -2).mT - xp.slab(second, axis, -2))

        # XLA's CPU back end is far slower at one sum over all the axes.
        return xp.sqrt(
            xp.iterate(first.shape[-2] - 1, lambda k, total: total + gaps(k + 1), gaps(0) + 1e-12)
        )
    lengths = [xp.square(each).sum(-2, keepdims=True) for each in (first, second)]
    left = xp.concatenate([first, lengths[0], xp.ones_like(lengths[0])], -2)
    right = xp.concatenate([-2 * second, xp.ones_like(lengths[1]), lengths[1]], -2)
    squares = matmul(left.mT, right)
    if xp.on_device(squares):
        return jnp.sqrt(jnp.maximum(squares, 1e-12))
    return np.sqrt(np.maximum(squares, 1e-12, out=squares), out=squares)
