"""The standard normal law, on which quantiles and scores spend most of their time."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import Chebyshev, Polynomial

from cemjax.model.noise import LOG_SQRT_2PI

_RATE, _DEGREE = 0.35, 8
"""The least degree at which the error, 3e-7 of the value, is that of rounding in float32."""


def normal_pdf(z: Array) -> Array:
    return jnp.exp(-0.5 * jnp.square(z) - LOG_SQRT_2PI)


@jax.custom_jvp
def normal_cdf(z: Array) -> Array:
    """Accurate relative to its value throughout the lower tail.

    XLA's erfc works out three approximations and keeps one. In float32 a single one is enough:
    Mills' ratio is nearly a polynomial in t = 1 / (1 + rate |z|).
    """
    if z.dtype != np.float32:
        return 0.5 * lax.erfc(-math.sqrt(0.5) * z)
    t = 1 / (1 + _RATE * abs(z))
    tail = normal_pdf(z) * functools.reduce(lambda total, c: (total + c) * t, _mills_ratio(), 0 * t)
    return jnp.where(z < 0, tail, 1 - tail)


@normal_cdf.defjvp
def _with_density(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return normal_cdf(*primals), normal_pdf(*primals) * tangents[0]


@functools.cache
def _mills_ratio() -> list[float]:
    """The coefficients of t, highest first, for as far out as float32 holds the density."""

    def over_t(t: np.ndarray) -> np.ndarray:
        u = (1 / t - 1) / _RATE / math.sqrt(2)
        return math.sqrt(math.pi / 2) * np.vectorize(math.erfc)(u) * np.exp(u * u) / t

    fitted = Chebyshev.interpolate(over_t, _DEGREE, (1 / (1 + 14 * _RATE), 1))
    return fitted.convert(kind=Polynomial).coef[::-1].tolist()
