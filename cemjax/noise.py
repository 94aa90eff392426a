"""What a whitened sample says about the noise in y, before any mixture is fitted."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cemjax.components import with_intercept
from cemjax.linalg import add_diagonal, diagonal, invert_definite, jitter, matmul
from cemjax.table import Table


def regress(sample: Table, targets: Array) -> Array:
    """The (C, 1 + Dx) least-squares coefficients of (C, N) `targets` on the sample's inputs."""
    xt = with_intercept(sample.x)
    weighted = (xt * sample.counts[None]).T
    moments = sample.across(matmul(xt, weighted))
    ridge = jitter(xt.dtype) * (diagonal(moments) + 0.01 * moments[0, 0])
    return matmul(
        sample.across(matmul(targets, weighted)), invert_definite(add_diagonal(moments, ridge))
    )


def linear_variance(sample: Table) -> Array:
    """(Dy,) variances of y about its regression on x; 1 where the rows are too few to tell."""
    residuals = sample.y - matmul(regress(sample, sample.y), with_intercept(sample.x))
    spare = sample.sum() - (sample.n_inputs + 1)
    return jnp.where(spare > sample.n_inputs + 1, sample.sum(jnp.square(residuals)) / spare, 1)


def rounding_variance(sample: Table) -> Array:
    """(Dy,) variances of the rounding that ties in y reveal; 0 without ties.

    The values at 16 quantiles stand for the column. A tied one covers a step of the grid, or, if
    rows are heaped on it, a width in proportion to its share.
    """
    y, total = sample.y[:, None, :], sample.sum()
    levels = ((np.arange(16) + 0.4142) / 16).astype(y.dtype)[None] * total

    def bisect(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low + high) / 2
        under = sample.sum(y < middle[..., None]) < levels
        return jnp.where(under, middle, low), jnp.where(under, high, middle)

    ends = (jnp.broadcast_to(end, (len(y), 16)) for end in (sample.min(y), sample.max(y)))
    low, _ = lax.fori_loop(0, 12, bisect, tuple(ends))
    distance = abs(y - sample.min(y, y >= low[..., None])[..., None])
    same = distance <= 8 * jnp.finfo(y.dtype).eps
    count = sample.sum(same)
    step = sample.min(distance, ~same).min(-1, keepdims=True)
    heap = jnp.where(count >= jnp.maximum(8, 0.03 * total), count / total, 0)
    width = jnp.where((count >= 2) & jnp.isfinite(step), jnp.maximum(step, heap), 0)
    return jnp.square(width).mean(-1) / 12
