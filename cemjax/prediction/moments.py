"""Kernels in closed form: the components, the density, moments and scores."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import log_ndtr

from cemjax._backend.linalg import gram, matmul
from cemjax.model.noise import Observed
from cemjax.prediction.blocks import Block, each_component, normalize
from cemjax.prediction.normal import normal_pdf

MOST_FOR_PAIRS = 640
N_PANELS = 160


def weights(block: Block) -> Array:
    """(M, B)."""
    return block.weights


def means(block: Block) -> Array:
    """(M, Dy, B)."""
    return block.means.swapaxes(0, 1)


def log_prob(block: Block, y: Array, observed: Observed | None) -> Array:
    """(Dy, B) centred latent y to (B,) log densities or probabilities, in the user's units."""
    observed = observed and observed.standardized(block.scaling.scale)
    _, log_density = normalize(block.log_joint(block.scaling.standardize(y), observed))
    log_density += block.scaling.log_jacobian + (observed.log_jacobian[0] if observed else 0)
    return jnp.where(jnp.isinf(y).any(0), -jnp.inf, log_density)


def posterior(block: Block, y: Array, observed: Observed | None) -> Array:
    """Likewise to (M, B) values of p(m | x, y)."""
    observed = observed and observed.standardized(block.scaling.scale)
    log_joint = block.log_joint(block.scaling.standardize(y), observed)
    if observed:  # a y that cannot happen favours no component
        log_joint = jnp.where(jnp.isinf(observed.log_jacobian), block.log_weights, log_joint)
    return jax.nn.softmax(log_joint, axis=0)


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
    return jnp.where(jnp.isinf(y), (y > 0).astype(y.dtype), block.cdf(block.scaling.standardize(y)))


def log_tail(block: Block, y: Array, side: Array) -> Array:
    """Likewise to the log of the mass below y, or above it where the (1, B) `side` is -1."""
    z = side[None] * (block.scaling.standardize(y)[:, None] - block.means) / block.deviations
    own, other = (
        normalize((block.log_weights[None] + log_ndtr(each)).swapaxes(0, 1))[1] for each in (z, -z)
    )
    # Near 1, the digits are in the other tail.
    is_small = own < other
    log_mass = jnp.where(is_small, own, jnp.log1p(-jnp.exp(jnp.where(is_small, -1, other))))
    return jnp.where(jnp.isinf(y), jnp.where(side * y > 0, 0, -jnp.inf), log_mass)


def mean_distance(gap: Array, deviation: Array) -> Array:
    """E|Z| for Z ~ N(gap, deviation^2)."""
    z = gap / deviation
    return gap * lax.erf(math.sqrt(0.5) * z) + 2 * deviation * normal_pdf(z)


def crps(block: Block, y: Array) -> Array:
    """(Dy, B) centred y to (Dy, B) values of E|Y - y| - E|Y - Y'| / 2."""
    between = _between_pairs if len(block.root) <= MOST_FOR_PAIRS else _between_by_panels
    gaps = block.means - block.scaling.standardize(y)[:, None]
    score = block.average(mean_distance(gaps, block.deviations)) - between(block) / 2
    return jnp.where(jnp.isinf(y), jnp.inf, score)


def _between_pairs(block: Block) -> Array:
    """E|Y - Y'|, exactly."""
    deviations = block.deviations

    @jax.checkpoint
    def from_one(own: tuple[Array, Array]) -> Array:
        gaps, spread = block.means - own[0][:, None], jnp.hypot(deviations, own[1][:, None])
        return block.average(mean_distance(gaps, spread))

    each = each_component(from_one, (block.means.swapaxes(0, 1), deviations.swapaxes(0, 1)))
    return block.average(each.swapaxes(0, 1))


def _between_by_panels(block: Block) -> Array:
    """E|Y - Y'| = 2 integral of F (1 - F), over panels that widen away from the mean.

    E|Y - y| has slope 2 F - 1, so it gives the mean of F on a panel exactly, however narrow the
    components are. Only F's variance within a panel is estimated, from its ends.
    """
    block = block._replace(means=block.means - mean(block)[:, None])
    edges = panel_edges(block, N_PANELS)
    width, rise, change = (jnp.diff(each, axis=0) for each in (edges, *distances(block, edges)))
    return (width * (1 - jnp.square(rise / width) - jnp.square(change) / 12)).sum(0) / 2


def panel_edges(block: Block, count: int, walls: tuple[Any, ...] = (-jnp.inf, jnp.inf)) -> Array:
    """(count + 1, Dy, B) points that span the mixture between `walls`, closest at its mean."""
    block = lax.stop_gradient(block)
    low, high = (jnp.broadcast_to(wall, block.means[:, 0].shape)[:, None] for wall in walls)
    centre = block.average(jnp.clip(block.means, low, high))
    core = jnp.exp(block.average(jnp.log(block.deviations) + 0 * block.means))

    def span(side: int) -> Array:
        ends = jnp.clip(block.means + side * 5 * block.deviations, low, high) - centre[:, None]
        return jnp.arcsinh(jnp.where(block.weights[None] > 1e-7, side * ends, 0).max(1) / core)

    steps = jnp.linspace(-span(-1), span(1), count + 1, dtype=core.dtype)
    return centre[None] + core[None] * jnp.sinh(steps)


def distances(block: Block, points: Array) -> tuple[Array, Array]:
    """E|Y - y| and its slope, 2 F - 1, at each of (P, Dy, B) standard `points`."""

    @jax.checkpoint
    def at(y: Array) -> tuple[Array, Array]:
        gaps = y[:, None] - block.means
        signed = block.average(lax.erf(gaps / (2**0.5 * block.deviations)))
        return block.average(mean_distance(gaps, block.deviations)), signed

    return lax.map(at, points)
