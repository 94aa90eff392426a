"""Kernels in closed form: the components, the density, moments and scores."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from cemjax._backend.linalg import gram, matmul
from cemjax.prediction.blocks import Block, normal_pdf, normalize

_MOST_FOR_PAIRS = 640
_N_PANELS = 160


def weights(block: Block) -> Array:
    """(M, B)."""
    return block.weights


def means(block: Block) -> Array:
    """(M, Dy, B)."""
    return block.means.swapaxes(0, 1)


def log_prob(block: Block, y: Array) -> Array:
    """(Dy, B) centred y to (B,) log densities, in the user's units."""
    _, log_density = normalize(block.log_joint(block.scaling.standardize(y)))
    return jnp.where(jnp.isinf(y).any(0), -jnp.inf, log_density + block.scaling.log_jacobian)


def posterior(block: Block, y: Array) -> Array:
    """(Dy, B) centred y to (M, B) values of p(m | x, y)."""
    return jax.nn.softmax(block.log_joint(block.scaling.standardize(y)), axis=0)


def mean(block: Block) -> Array:
    """(Dy, B)."""
    return block.average(block.means)


def std(block: Block) -> Array:
    """(Dy, B)."""
    spread = block.means - mean(block)[:, None]
    return jnp.sqrt(block.average(jnp.square(spread) + jnp.square(block.deviations)))


def covariance(block: Block) -> Array:
    """(Dy, Dy, B)."""
    spread = (block.means - mean(block)[:, None]) * jnp.exp(block.log_weights / 2)[None]
    within = matmul(gram(block.root.mT).transpose(1, 2, 0), block.weights[None])
    return within + gram(spread.T).T


def cdf(block: Block, y: Array) -> Array:
    """(Dy, B) centred y to the (Dy, B) marginal distribution functions."""
    return block.cdf(block.scaling.standardize(y))


def _mean_distance(gap: Array, deviation: Array) -> Array:
    """E|Z| for Z ~ N(gap, deviation^2)."""
    z = gap / deviation
    return gap * lax.erf(math.sqrt(0.5) * z) + 2 * deviation * normal_pdf(z)


def crps(block: Block, y: Array) -> Array:
    """(Dy, B) centred y to (Dy, B) values of E|Y - y| - E|Y - Y'| / 2."""
    between = _between_pairs if len(block.root) <= _MOST_FOR_PAIRS else _between_by_panels
    gaps = block.means - block.scaling.standardize(y)[:, None]
    score = block.average(_mean_distance(gaps, block.deviations)) - between(block) / 2
    return jnp.where(jnp.isinf(y), jnp.inf, score)


def _between_pairs(block: Block) -> Array:
    """E|Y - Y'|, exactly."""
    deviations = block.deviations

    # One component at a time, because all pairs at once would need M^2 values for each row.
    @jax.checkpoint
    def add_pairs(total: Array, m: Array) -> tuple[Array, None]:
        gaps = block.means - block.means[:, m, None]
        distance = _mean_distance(gaps, jnp.hypot(deviations, deviations[:, m, None]))
        return total + block.weights[m, None] * block.average(distance), None

    components = jnp.arange(len(block.root))
    return lax.scan(add_pairs, jnp.zeros_like(block.means[:, 0]), components)[0]


def _between_by_panels(block: Block) -> Array:
    """E|Y - Y'| = 2 integral of F (1 - F), over panels that widen away from the mean.

    E|Y - y| has slope 2 F - 1, so it gives the mean of F on a panel exactly, however narrow the
    components are. Only F's variance within a panel is estimated, from its ends.
    """
    deviations = block.deviations
    means = block.means - block.average(block.means)[:, None]
    core = jnp.exp(block.average(jnp.log(deviations) + 0 * means))
    reach = jnp.where(block.weights[None] > 1e-7, abs(means) + 5 * deviations, 0).max(1)
    core, span = lax.stop_gradient((core, jnp.arcsinh(reach / core)))

    @jax.checkpoint
    def at(step: Array) -> tuple[Array, Array, Array]:
        y = core * jnp.sinh(step * span)
        gaps = y[:, None] - means
        signed = block.average(lax.erf(gaps / (2**0.5 * deviations)))
        return y, block.average(_mean_distance(gaps, deviations)), signed

    ends = lax.map(at, jnp.linspace(-1, 1, _N_PANELS + 1, dtype=means.dtype))
    width, rise, change = (jnp.diff(each, axis=0) for each in ends)
    return (width * (1 - jnp.square(rise / width) - jnp.square(change) / 12)).sum(0) / 2
