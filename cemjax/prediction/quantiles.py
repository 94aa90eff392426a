"""The kernel that inverts the marginal distribution functions."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from cemjax.prediction import moments
from cemjax.prediction.blocks import Block
from cemjax.prediction.normal import normal_cdf, normal_pdf
from cemjax.prediction.roots import find_root


def quantile(block: Block, tail: Array, side: Array) -> Array:
    """The (Dy, B) points with (1, B) mass `tail` <= 1/2 below them, or above where `side` is -1.

    An upper quantile is found as a lower one of -y, because probabilities near 1 have few digits.
    """
    is_end = tail == 0
    tail = jnp.where(is_end, 0.5, tail)
    block = block._replace(means=block.means * side[None])
    deviations, target = block.deviations, ndtri(tail)
    sharpness = 1 / deviations

    def excess(y: Array) -> tuple[Array, Array]:
        # On the probit scale one Gaussian is a straight line, and the tails of a mixture nearly.
        z = (y[:, None] - block.means) * sharpness
        probit = ndtri(jnp.minimum(block.average(normal_cdf(z)), 1))
        densities = normal_pdf(z) * sharpness
        density, fall = block.average(densities), block.average(densities * z * sharpness)
        slope, value = density / normal_pdf(probit), probit - target
        # Halley's correction for the bend, which saves a third of the steps.
        bend = probit * slope - fall / density
        return value, jnp.clip(slope - value * bend / 2, slope / 2, 8 * slope)

    # The root lies among the components' own quantiles, and within Cantelli's bounds, which are
    # not widened by components of negligible weight.
    own = block.means + deviations * target[None]
    mean, std = moments.mean(block), moments.std(block)
    odds = jnp.sqrt(tail / (1 - tail))
    high = jnp.minimum(own.max(1), mean + 1.01 * std * odds)
    low = jnp.maximum(own.min(1), mean - 1.01 * std / odds)
    root = find_root(excess, low, high, mean + std * target, 4 * deviations.min(1))
    return side * jnp.where(is_end, -jnp.inf, root)
