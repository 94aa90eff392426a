"""Kernels for a y that is linked to the latent one: moments and scores by quadrature.

Quantiles, samples and distribution functions need none, since a monotone map carries them over.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cemjax._backend import xp
from cemjax._backend.linalg import gram
from cemjax.prediction import moments
from cemjax.prediction.blocks import Block
from cemjax.prediction.frame import Frame
from cemjax.prediction.normal import normal_cdf, normal_pdf
from cemjax.prediction.quantiles import quantile

N_NODES = 32
"""For each component: nodes of the quadrature, and on a grid the values that are summed exactly."""

N_HERMITE = 6
REACH = 5.5

SPIKE = 0.01

LEAK = 1e-6
"""The probability beyond bounds that were only inferred. No query but `log_prob` can resolve it."""


@np.errstate(all="ignore")
def with_leak(log_prob: Any, low: Any, high: Any, frame: Frame) -> Any:
    """`log_prob` of (..., Dy) values or intervals, with a faint Cauchy law where it had none."""
    fields = *frame.outer, frame.smooth(0 * frame.shift)
    origin, offset, scale, centre = (a.reshape((1,) * (low.ndim - 1) + (-1,)) for a in fields)
    high = low if high is None else high
    first, last = ((end - origin - offset) / scale - centre for end in (low, high))
    density = -xp.log(scale) - 2 * xp.log(xp.hypot(first, 1.0))
    first, last = (xp.clip(end, -1e18, 1e18) for end in (first, last))
    mass = xp.log(xp.arctan2(last - first, 1 + first * last))
    leak = math.log(LEAK) + (xp.where(low == high, density, mass) - math.log(math.pi)).sum(-1)
    leak = xp.broadcast_to(leak.astype(log_prob.dtype), log_prob.shape)
    return xp.where(log_prob == -np.inf, leak, log_prob)


def for_peaks(block: Block, nats: float = 0) -> Frame:
    """The frame in which to look for the peaks of y's density.

    A logarithm packs the far tail of any wide component against its bound, in a spike of great
    height and next to no mass. So in the outer `SPIKE` of the mass, the map may add only so many
    more `nats` to the log density.
    """
    frame, block = block.frame.in_rank(2), lax.stop_gradient(block)
    ones = jnp.ones_like(block.means[0, :1])
    low, high = jax.vmap(lambda side: quantile(block, SPIKE * ones, side))(jnp.stack([ones, -ones]))
    low = jnp.where(frame.map.lower.curved, low - nats / frame.scale, -jnp.inf)
    high = jnp.where(frame.map.upper.curved, high + nats / frame.scale, jnp.inf)
    return dataclasses.replace(frame, bulk=(low, high))


class _Nodes(NamedTuple):
    """Each component as a few values with probabilities; every field is (Dy, P, M, B)."""

    values: Array
    masses: Array
    scores: Array  # of the values' latent y, in the component's deviations
    rounding: Array  # the variance that a grid adds to values that are not rounded to it


def _nodes(block: Block) -> _Nodes:
    """The lowest values exactly, then Gauss-Legendre nodes, then all that lies above them."""
    frame, step = block.frame.in_rank(4), block.frame.map.step[:, None, None, None]
    means, deviations = block.means[:, None], block.deviations[:, None]

    def column(values: np.ndarray) -> np.ndarray:
        return values.astype(means.dtype)[None, :, None, None]

    # An exponential moves the mass of a square out by twice the deviation.
    reach = REACH + jnp.where(frame.map.is_curved, jnp.minimum(2 * frame.scale * deviations, 3), 0)
    reach, start = lax.stop_gradient((reach, means - reach * deviations))
    ends = jnp.maximum(start, frame.walls[0] - 1), means + reach * deviations
    first, last = frame.seen(lax.stop_gradient(jnp.stack(ends)))
    lowest = first + step * column(np.arange(N_NODES if block.frame.has_grid else 1))
    edges = jnp.where(step > 0, frame.at_most(lowest), jnp.maximum(start, frame.walls[0]))
    edges = jnp.clip((edges - means) / deviations, -reach, reach)
    bottom = edges[:, -1:]
    top = jnp.clip((frame.walls[1] - means) / deviations, bottom, reach)

    places, weights = map(column, np.polynomial.legendre.leggauss(N_NODES))
    scores = (top + bottom + (top - bottom) * places) / 2
    masses = (top - bottom) / 2 * weights * normal_pdf(scores)

    def joined(*parts: Array) -> Array:
        shaped = (jnp.broadcast_to(p, (len(means), p.shape[1], *means.shape[2:])) for p in parts)
        return jnp.concatenate(list(shaped), 1)

    all_masses = joined(jnp.diff(normal_cdf(edges), axis=1, prepend=0.0), masses, normal_cdf(-top))
    return _Nodes(
        joined(lowest, frame.smooth(means + deviations * scores), last),
        all_masses / all_masses.sum(1, keepdims=True),
        joined(edges, scores, top),
        masses.sum(1, keepdims=True) * jnp.square(step) / 12,
    )


def mean(block: Block) -> Array:
    """(Dy, B)."""
    nodes = _nodes(block)
    return block.average((nodes.masses * nodes.values).sum(1))


def _spread(block: Block, nodes: _Nodes) -> tuple[Array, Array]:
    """(Dy, M, B) means of the components about that of the whole, and their variances."""
    means = (nodes.masses * nodes.values).sum(1)
    variances = (nodes.masses * jnp.square(nodes.values - means[:, None])).sum(1)
    return means - block.average(means)[:, None], variances + nodes.rounding[:, 0]


def std(block: Block) -> Array:
    """(Dy, B)."""
    means, variances = _spread(block, _nodes(block))
    return jnp.sqrt(block.average(jnp.square(means) + variances))


def covariance(block: Block) -> Array:
    """(Dy, Dy, B). Within a component, by Mehler's series in the latent correlation."""
    nodes = _nodes(block)
    means, variances = _spread(block, nodes)
    unit_root = block.root / block.deviations[..., 0].T[..., None]
    rho = gram(unit_root.mT).transpose(1, 2, 0)[..., None]
    centred = nodes.values - (nodes.masses * nodes.values).sum(1, keepdims=True)
    within, before, hermite = 0.0, jnp.zeros_like(nodes.scores), jnp.ones_like(nodes.scores)
    for k in range(1, N_HERMITE + 1):
        before, hermite = hermite, nodes.scores * hermite - (k - 1) * before
        share = (nodes.masses * centred * hermite).sum(1)
        within += rho**k * share[:, None] * share[None] / math.factorial(k)
    is_own = np.eye(len(means), dtype=bool)[..., None, None]
    each = jnp.where(is_own, variances[None], within) + means[:, None] * means[None]
    return (block.weights[None, None] * each).sum(2)


def crps(block: Block, y: Array) -> Array:
    """(Dy, B) y, less the outer origin, to the integral of (F - [y <= t])^2 over t, by panels."""
    frame = block.frame.in_rank(2)
    is_infinite, y = jnp.isinf(y), block.frame.outer.standardize(y)
    edges = frame.seen(covering(block, frame, moments.N_PANELS))
    inner = jnp.clip(y, edges[0], edges[-1])
    values = jnp.concatenate([edges, inner[None]])
    places = jax.vmap(frame.latent)(values)
    # Where rounding has put a value on its asymptote, any point far out will do.
    places = jnp.clip(places, *covering(block, frame, 1)[:, None])
    points: Any = [values, places, *moments.distances(block, places)]
    if block.frame.has_grid:
        points.append(lax.map(block.cdf, jax.vmap(frame.at_most)(lax.stop_gradient(values))))

    def integral(side: int) -> Array:
        is_own = side * (edges - inner[None]) > 0
        value, place, distance, signed, *cell = (jnp.where(is_own, a[:-1], a[-1:]) for a in points)
        width, run, rise, change = (jnp.diff(a, axis=0) for a in (value, place, distance, signed))
        average = jnp.clip(rise / jnp.where(run > 0, run, 1), signed[:-1], signed[1:])
        squares = jnp.square(average - side) + jnp.square(change) / 12
        if cell:  # within one step, F is level
            is_level = width < 1.5 * frame.map.step[None]
            squares = jnp.where(is_level, jnp.square(2 * cell[0][:-1] - 1 - side), squares)
        return (width * squares).sum(0) / 4

    return jnp.where(is_infinite, jnp.inf, integral(-1) + integral(1) + abs(y - inner))


def covering(block: Block, frame: Frame, count: int) -> Array:
    """`panel_edges` that reach the values on the bounds, which on a grid lie beyond the walls."""
    low, high = frame.walls
    ends = (frame.standard(frame.map.latent(bound)) for bound in (frame.map.low, frame.map.high))
    walls = map(jnp.where, (frame.map.lower.heaped, frame.map.upper.heaped), ends, (low, high))
    return moments.panel_edges(block, count, tuple(walls))
