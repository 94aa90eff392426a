"""Gaussian priors whose precision the data choose.

Take k coefficients with the sum of squares S, on each of which the rows put a precision c. Under a
prior of precision p, the log of their evidence differs from their log-likelihood by about

    -p S / 2  -  k log(1 + c / p) / 2

The best p has a closed form, which is MacKay's fixed point. Put back in, it leaves a function of
the coefficients alone, so a fit climbs one fixed objective while its prior adapts. Coefficients
that the rows do not support are held near zero, and large ones cost only a logarithm.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

CHOSEN = -1.0
"""In place of a precision: let the data choose it."""

SMOOTHING = 0.001
"""Added to S, in units of k / c. It rounds off the kink at zero, and keeps p under 32 c."""


def gaussian_prior(
    squares: Array, count: Array, information: Array, stated: Array
) -> tuple[Array, Array]:
    """The log prior and the precision, for S, k and c. The `stated` one may be `CHOSEN`."""
    count = count + 1e-6
    smoothed = squares + SMOOTHING * count / information
    chosen, best = _at_best(smoothed, count, information), _best(smoothed, count, information)
    is_chosen = stated < 0
    return jnp.where(is_chosen, chosen, -0.5 * stated * squares), jnp.where(is_chosen, best, stated)


def _best(squares: Array, count: Array, information: Array) -> Array:
    return 2 * count / (squares + jnp.sqrt(squares) * jnp.sqrt(squares + 4 * count / information))


def _log_evidence(precision: Array, squares: Array, count: Array, information: Array) -> Array:
    return -0.5 * (precision * squares + count * jnp.log1p(information / precision))


@jax.custom_jvp
def _at_best(*arguments: Array) -> Array:
    return _log_evidence(_best(*arguments), *arguments)


@_at_best.defjvp
def _by_envelope(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """At a maximum the precision's own change adds nothing, except to a second derivative."""
    return jax.jvp(partial(_log_evidence, _best(*primals)), primals, tangents)


def precision_ahead(
    precision: Array, squares: Array, count: Array, information: Array, stated: Array
) -> Array:
    """`precision`, or any lower one that the rows will choose, given S of their own estimate.

    A start has S = 0, where the precision is highest. Steps damped by that would need several
    passes to get away.
    """
    signal = jnp.maximum(squares - count / information, 0)
    return jnp.where((stated < 0) & (precision * signal > count), count / signal, precision)
