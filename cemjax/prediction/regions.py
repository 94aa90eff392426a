"""The kernel that finds highest-density regions of one output.

Between a peak and the valley next to it the density is monotone, and crosses any height at most
once. So the peaks and valleys are found first, and then the height whose crossings hold the mass.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cemjax.model.noise import log_normal
from cemjax.model.whitening import reach_of
from cemjax.prediction.blocks import Block, each_component, summed
from cemjax.prediction.frame import Frame
from cemjax.prediction.grids import grid_region
from cemjax.prediction.linked import for_peaks
from cemjax.prediction.moments import panel_edges
from cemjax.prediction.normal import normal_cdf
from cemjax.prediction.roots import find_root

_KNOTS = np.array([-9, -5, -3.5, -2.5, -1.8, -1.2, -0.7, -0.3])
_KNOTS = np.concatenate([_KNOTS, [0], -_KNOTS[::-1]])
"""Where to look for a change of slope, in deviations about each component's mean."""

MOST_SEARCHED, _MOST_PEAKS = 64, 12
"""Beyond so many components, only the foremost get knots, and only so many peaks are covered."""

_N_PANELS = 221
"""Between those knots. With 61, a peak went unseen on 3% of an ensemble's rows."""

_LEAST_POINT_MASS = 1e-4

_MOST_MISSING = 3e-4
"""Of a level. On 500 rows of one ensemble, uncorrected regions missed by half this at most."""

FOOTPRINT = len(_KNOTS)


class _Density(NamedTuple):
    """Mixtures over one output, as (M, 1, B) arrays, to be evaluated at (P, B) points.

    With a `frame`, points are still latent, but heights are those of the density of the user's y.
    """

    log_weights: Array
    means: Array
    deviations: Array
    frame: Frame | None

    def expand(self, y: Array) -> tuple[Array, Array, Array]:
        """The log density and its first two derivatives."""
        sharpness = 1 / self.deviations
        z = (y[None] - self.means) * sharpness
        log_joint = self.log_weights + log_normal(jnp.log(sharpness), z[None])
        top = lax.stop_gradient(log_joint.max(0))
        shares, pulls = jnp.exp(log_joint - top[None]), -z * sharpness
        total = summed(shares)
        slope = summed(shares * pulls) / total
        bend = summed(shares * (jnp.square(pulls - slope[None]) - sharpness**2)) / total
        tilts = (0, 0, 0) if self.frame is None else self.frame.tilts(y)
        return top + jnp.log(total) + tilts[0], slope + tilts[1], bend + tilts[2]

    def tilt(self, y: Array) -> Array:
        return jnp.zeros_like(y) if self.frame is None else self.frame.tilt(y)

    def inside(self, y: Array) -> Array:
        return y if self.frame is None else jnp.clip(y, *self.frame.walls)

    def mass(self, low: Array, high: Array) -> Array:
        below = [normal_cdf((y[None] - self.means) / self.deviations) for y in (low, high)]
        return (jnp.exp(self.log_weights) * (below[1] - below[0])).sum(0)

    @property
    def finest(self) -> Array:
        return self.deviations.min(0)


class _Profile(NamedTuple):
    """(G, B) knots in order, their log densities, and (G - 1, B) flags for a peak in between."""

    knots: Array
    heights: Array
    holds_peak: Array


class _Hill(NamedTuple):
    """A (1, B) peak and the (2, B) valleys on either side, with their log densities."""

    top: Array
    feet: Array
    top_height: Array
    foot_heights: Array
    bend: Array  # of the log density at the top

    def crossings(self, density: _Density, height: Array) -> tuple[Array, Array]:
        """The (2, B) ends of the part above `height`, and which of them lie at that height."""
        direction = np.array([[1], [-1]], height.dtype)

        def excess(y: Array) -> tuple[Array, Array]:
            value, slope, _ = density.expand(y)
            return direction * (value - height), direction * slope

        crosses = (self.foot_heights < height) & (height < self.top_height)
        rest = jnp.where(height < self.top_height, self.feet, self.top)
        low = jnp.where(crosses, jnp.minimum(self.feet, self.top), rest)
        high = jnp.where(crosses, jnp.maximum(self.feet, self.top), rest)
        reach = jnp.sqrt(2 * abs(self.top_height - height) / (abs(self.bend) + 1e-30))
        root = find_root(excess, low, high, self.top - direction * reach, density.finest / 10)
        return jnp.where(crosses, root, rest), crosses

    def mass_above(self, density: _Density, height: Array) -> Array:
        """(2, B): the mass of that part, and how fast it falls as `height` rises."""

        def measured() -> Array:
            ends, crosses = self.crossings(density, height)
            mass = density.mass(*jnp.split(density.inside(ends), 2))
            fixed, ends = lax.stop_gradient((density, ends))
            retreat = jnp.exp(height - fixed.tilt(ends)) / abs(fixed.expand(ends)[1])
            moves = crosses & (fixed.inside(ends) == ends)
            return jnp.concatenate([mass, jnp.where(moves, retreat, 0).sum(0, keepdims=True)])

        # M components can make M peaks, but dozens seldom make more than a few.
        is_reached = (height < self.top_height).any()
        return lax.cond(is_reached, measured, lambda: jnp.zeros_like(self.feet))


def highest_density_region(block: Block, level: Array) -> Array:
    """(1, B) levels to (2, M, B) lower and upper ends, in order and padded with NaN.

    With a link there is room for two more, since a point mass can be an interval of its own.
    """
    frame = None if block.frame is None else for_peaks(block, nats=3)
    density = _Density(
        block.log_weights[:, None], block.means[0, :, None], block.deviations[0, :, None], frame
    )
    if frame is None:
        ends = _continuous(density, _knots(block), level, len(block.root))
    elif block.frame.has_grid:
        ends = grid_region(block, level)
    else:
        ends = _with_point_masses(density, _knots(block), level, *frame.walls)
    line = np.full((2, ends.shape[1], 1), np.nan, ends.dtype)
    line[:, 0, 0] = -np.inf, np.inf
    return jnp.where(level[None] == 1, line, jnp.where(level[None] == 0, jnp.nan, ends))


def _with_point_masses(
    density: _Density, knots: Array, level: Array, low: Array, high: Array
) -> Array:
    """They have no length, so they come first, the larger before the smaller."""
    far, size = jnp.full_like(low, reach_of(low.dtype)), len(density.means) + 2
    masses = jnp.concatenate([density.mass(-far, low), density.mass(high, far)])
    is_needed = (masses > _LEAST_POINT_MASS) & ((masses >= masses[::-1]) | (masses[::-1] < level))
    rest = level - jnp.where(is_needed, masses, 0).sum(0, keepdims=True)
    ends = _continuous(density, knots, jnp.where(rest > 0, rest, 0.5), size)
    ends = jnp.clip(ends, low[None], high[None])
    ends = jnp.where(((ends[0] < ends[1]) & (rest > 0))[None], ends, jnp.nan)
    is_reached = jnp.stack([(ends[0] <= low).any(0), (ends[1] >= high).any(0)])
    # Past a wall, so that rounding cannot move an end off its bound.
    ends = jnp.where(ends <= low[None], ends - 1, jnp.where(ends >= high[None], ends + 1, ends))
    alone = jnp.where(is_needed & ~is_reached, jnp.concatenate([low - 1, high + 1]), jnp.nan)
    return jnp.sort(jnp.concatenate([ends, jnp.stack([alone, alone])], 1), axis=1)[:, :size]


def _continuous(density: _Density, knots: Array, level: Array, n_components: int) -> Array:
    """The (2, R, B) ends of the region with mass `level`, apart from any point masses."""
    profile = _profile(lax.stop_gradient(density), knots, level)
    n_peaks = _MOST_PEAKS if len(density.means) > MOST_SEARCHED else len(density.means)
    ends = _ends(density, profile, level, n_peaks)
    return jnp.pad(ends, ((0, 0), (0, n_components - n_peaks), (0, 0)), constant_values=np.nan)


def _log_floor(density: _Density, knots: Array, level: Array) -> Array:
    """A log density below which even the whole span holds less mass than is to be left out."""
    outside = jnp.maximum(1 - level, jnp.finfo(level.dtype).eps)
    least_tilt = density.tilt(knots).min(0, keepdims=True)
    return jnp.log(outside / (knots[-1:] - knots[:1])) + least_tilt


def _knots(block: Block) -> Array:
    """(G, K, B) points at which to look for a change of slope."""
    block = lax.stop_gradient(block)
    means, deviations = block.means[0], jnp.broadcast_to(block.deviations[0], block.means[0].shape)
    if len(means) <= MOST_SEARCHED:
        offsets = _KNOTS.astype(means.dtype)[None, :, None]
        return means[:, None] + deviations[:, None] * offsets
    chosen, offsets = block.foremost(32), np.array([-1.5, 0, 1.5], means.dtype)[None, :, None]
    means, deviations = (jnp.take_along_axis(each, chosen, 0) for each in (means, deviations))
    own = (means[:, None] + deviations[:, None] * offsets).reshape(-1, means.shape[-1])
    ends = block.means[0] + 9 * block.deviations[0], 9 * block.deviations[0] - block.means[0]
    span = jnp.stack([ends[0].max(0), -ends[1].max(0)])
    grid = panel_edges(block, _N_PANELS)[:, 0]
    return jnp.concatenate([own, span, grid]).reshape(-1, 16, own.shape[-1])


def _profile(density: _Density, groups: Array, level: Array) -> _Profile:
    shape = (len(groups) * groups.shape[1], groups.shape[-1])
    knots = jnp.sort(groups.reshape(shape), axis=0)
    heights, slopes = each_component(lambda y: density.expand(y)[:2], knots.reshape(groups.shape))
    heights, slopes = heights.reshape(shape), slopes.reshape(shape)
    # A peak stands a little above the knots beside it.
    matters = jnp.maximum(heights[:-1], heights[1:]) > _log_floor(density, knots, level) - 1
    return _Profile(knots, heights, (slopes[:-1] > 0) & (slopes[1:] <= 0) & matters)


def _ends(density: _Density, profile: _Profile, level: Array, n_peaks: int) -> Array:
    """The (2, R, B) ends of regions that cover at most R peaks."""
    fixed = lax.stop_gradient(density)
    peaks, valleys = _landmarks(fixed, profile, n_peaks)

    heights, _, bends = fixed.expand(jnp.concatenate([peaks, valleys]))
    top_heights, lows = jnp.split(heights, [n_peaks])
    feet, foot_heights = (jnp.stack([each[:-1], each[1:]], 1) for each in (valleys, lows))
    hills = _Hill(peaks[:, None], feet, top_heights[:, None], foot_heights, bends[:n_peaks, None])

    def shortfall(height: Array) -> tuple[Array, Array]:
        totals = each_component(lambda hill: hill.mass_above(density, height), hills).sum(0)
        return level - totals[:1], totals[1:]

    summit = top_heights.max(0, keepdims=True)
    floor = jnp.minimum(_log_floor(fixed, profile.knots, level), summit)
    guess = summit + jnp.log1p(-level)
    height = find_root(shortfall, floor, summit, guess, jnp.full_like(summit, 0.01))
    ends, crosses = each_component(lambda hill: hill.crossings(density, height), hills)
    ends += _to_level(fixed, *lax.stop_gradient((hills, ends, crosses, height, level)))
    return jnp.sort(jnp.where(crosses, ends, jnp.nan).swapaxes(0, 1), axis=1)  # NaN sorts last


def _to_level(
    density: _Density, hills: _Hill, ends: Array, crosses: Array, height: Array, level: Array
) -> Array:
    """How far to move (R, 2, B) `ends` if they miss `level`.

    A peak between two knots goes unseen, and then the mass jumps as the height passes its valley.
    """
    inside = jax.vmap(density.inside)(ends)
    missing = level - density.mass(inside[:, 0], inside[:, 1]).sum(0, keepdims=True)
    moves = crosses & (inside == ends)
    rate = jnp.where(moves, jnp.exp(height[None] - jax.vmap(density.tilt)(ends)), 0).sum((0, 1))
    step = (missing / rate[None])[None] * np.array([-1, 1], ends.dtype)[None, :, None]
    step = jnp.clip(step, hills.feet[:, :1] - ends, hills.feet[:, 1:] - ends)
    return jnp.where(moves & (abs(missing[None]) > _MOST_MISSING), step, 0)


def _landmarks(density: _Density, profile: _Profile, count: int) -> tuple[Array, Array]:
    """The (R, B) highest peaks in order, and (R + 1, B) valleys around them.

    Rows with fewer peaks are padded with their last knot, where there is no mass.
    """
    knots, heights, holds_peak = profile
    last = len(knots) - 1

    def knot(index: Array) -> Array:
        return jnp.take_along_axis(knots, jnp.clip(index, 0, last), axis=0)

    def turning_point(sign: int, low: Array, high: Array, start: Array) -> Array:
        def rising(y: Array) -> tuple[Array, Array]:
            _, slope, bend = density.expand(y)
            return sign * slope * density.finest, sign * bend * density.finest

        def of_one(bracket: tuple[Array, Array, Array]) -> Array:
            return find_root(rising, *bracket, density.finest)

        # One at a time, so that padding, whose bracket is empty, costs nothing.
        return each_component(of_one, (low[:, None], high[:, None], start[:, None]))[:, 0]

    scores = jnp.where(holds_peak, jnp.maximum(heights[:-1], heights[1:]), -jnp.inf)
    scores, cells = lax.top_k(scores.T, count)
    cells = jnp.sort(jnp.where(scores > -jnp.inf, cells, last).T, axis=0)
    peaks = turning_point(-1, knot(cells), knot(cells + 1), knot(cells))

    index = jnp.arange(len(knots))[:, None, None]
    between = (cells[None, :-1] < index) & (index <= cells[None, 1:])
    lowest = jnp.where(between, heights[:, None], jnp.inf).argmin(0)
    low, high = (jnp.clip(knot(lowest + shift), peaks[:-1], peaks[1:]) for shift in (-1, 1))
    low, high = (jnp.where(cells[1:] < last, end, knots[-1:]) for end in (low, high))
    valleys = turning_point(1, low, high, knot(lowest))
    return peaks, jnp.concatenate([knots[:1], valleys, knots[-1:]])
