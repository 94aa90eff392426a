"""The kernel that finds highest-density regions of one output.

Between a peak and the valley next to it the density is monotone, and crosses any height at most
once. So the peaks and valleys are found first, and then the height whose crossings hold the mass.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cemjax.queries.block import LOG_SQRT_2PI, Block, normalize
from cemjax.queries.moments import normal_cdf
from cemjax.queries.roots import find_root

_KNOTS = np.array([-9, -5, -3.5, -2.5, -1.8, -1.2, -0.7, -0.3])
_KNOTS = np.concatenate([_KNOTS, [0], -_KNOTS[::-1]])
"""Where to look for a change of slope, in deviations about each component's mean."""

FOOTPRINT = len(_KNOTS)


class _Density(NamedTuple):
    """Mixtures over one output, as (M, 1, B) arrays, to be evaluated at (P, B) points."""

    log_weights: Array
    means: Array
    deviations: Array

    def expand(self, y: Array) -> tuple[Array, Array, Array]:
        """The log density and its first two derivatives."""
        z = (y[None] - self.means) / self.deviations
        log_joint = self.log_weights - jnp.log(self.deviations) - jnp.square(z) / 2
        log_shares, height = normalize(log_joint - LOG_SQRT_2PI)
        shares, pulls = jnp.exp(log_shares), -z / self.deviations
        slope = (shares * pulls).sum(0)
        bend = shares * (jnp.square(pulls - slope[None]) - self.deviations**-2)
        return height, slope, bend.sum(0)

    def mass(self, low: Array, high: Array) -> Array:
        below = [normal_cdf((y[None] - self.means) / self.deviations) for y in (low, high)]
        return (jnp.exp(self.log_weights) * (below[1] - below[0])).sum(0)

    @property
    def finest(self) -> Array:
        return self.deviations.min(0)


def highest_density_region(block: Block, level: Array, n_intervals: int) -> Array:
    """(1, B) levels to (2, R, 1, B) lower and upper ends, in order and padded with NaN."""
    density = _Density(
        block.log_weights[:, None],
        *(array.swapaxes(0, 1) for array in (block.means, block.deviations)),
    )
    fixed = lax.stop_gradient(density)
    peaks, valleys = _landmarks(fixed, n_intervals)

    # The 2R flanks: first those that rise to a peak, then those that fall from one.
    tops, feet = jnp.concatenate([peaks, peaks]), jnp.concatenate([valleys[:-1], valleys[1:]])
    direction = np.repeat(np.array([[1], [-1]], peaks.dtype), n_intervals, axis=0)
    top_heights, _, bends = fixed.expand(tops)
    foot_heights = fixed.expand(feet)[0]

    def crossings(height: Array) -> tuple[Array, Array]:
        def excess(y: Array) -> tuple[Array, Array]:
            value, slope, _ = density.expand(y)
            return direction * (value - height), direction * slope

        crosses = (foot_heights < height) & (height < top_heights)
        rest = jnp.where(height < top_heights, feet, tops)
        low = jnp.where(crosses, jnp.minimum(feet, tops), rest)
        high = jnp.where(crosses, jnp.maximum(feet, tops), rest)
        guess = tops - direction * jnp.sqrt(2 * abs(top_heights - height) / (abs(bends) + 1e-30))
        root = find_root(excess, low, high, guess, fixed.finest / 10)
        return jnp.where(crosses, root, rest), crosses

    def shortfall(height: Array) -> tuple[Array, Array]:
        ends, crosses = crossings(height)
        mass = density.mass(*jnp.split(ends, 2)).sum(0, keepdims=True)
        retreat = jnp.where(crosses, 1 / abs(fixed.expand(lax.stop_gradient(ends))[1]), 0)
        return level - mass, jnp.exp(height) * retreat.sum(0, keepdims=True)

    summit = top_heights.max(0, keepdims=True)
    outside = jnp.maximum(1 - level, jnp.finfo(level.dtype).eps)
    # Below this height even the whole span holds less mass than is to be left out.
    floor = jnp.minimum(jnp.log(outside / (valleys[-1:] - valleys[:1])), summit)
    guess = summit + jnp.log(outside)
    height = find_root(shortfall, floor, summit, guess, jnp.full_like(summit, 0.01))
    ends, crosses = crossings(height)

    ends = jnp.where(crosses, ends, jnp.nan).reshape(2, n_intervals, -1)
    ends = jnp.sort(ends, axis=1)  # NaN sorts last
    line = np.full((2, n_intervals, 1), np.nan, ends.dtype)
    line[:, 0, 0] = -np.inf, np.inf
    ends = jnp.where(level[None] == 1, line, jnp.where(level[None] == 0, jnp.nan, ends))
    return ends[:, :, None]


def _landmarks(density: _Density, count: int) -> tuple[Array, Array]:
    """The (R, B) highest peaks in order, and (R + 1, B) valleys around them.

    Rows with fewer peaks are padded with their last knot, where there is no mass.
    """
    offsets = _KNOTS.astype(density.means.dtype)[None, :, None]
    knots = density.means + density.deviations * offsets
    n_components, n_offsets, n_rows = knots.shape
    knots = jnp.sort(knots.reshape(n_components * n_offsets, n_rows), axis=0)
    last = len(knots) - 1
    # A few knots at a time, because all at once would need M^2 values for each row.
    heights, slopes = (
        array.reshape(knots.shape)
        for array in lax.map(
            lambda y: density.expand(y)[:2], knots.reshape(n_components, n_offsets, n_rows)
        )
    )

    def knot(index: Array) -> Array:
        return jnp.take_along_axis(knots, jnp.clip(index, 0, last), axis=0)

    def turning_point(sign: int, low: Array, high: Array, start: Array) -> Array:
        def rising(y: Array) -> tuple[Array, Array]:
            _, slope, bend = density.expand(y)
            return sign * slope * density.finest, sign * bend * density.finest

        return find_root(rising, low, high, start, density.finest)

    holds_peak = (slopes[:-1] > 0) & (slopes[1:] <= 0)
    scores = jnp.where(holds_peak, jnp.maximum(heights[:-1], heights[1:]), -jnp.inf)
    scores, cells = lax.top_k(scores.T, count)
    cells = jnp.sort(jnp.where(scores > -jnp.inf, cells, last).T, axis=0)
    peaks = turning_point(-1, knot(cells), knot(cells + 1), knot(cells))

    index = jnp.arange(len(knots))[:, None, None]
    between = (cells[None, :-1] < index) & (index <= cells[None, 1:])
    lowest = jnp.where(between, heights[:, None], jnp.inf).argmin(0)
    low, high = (jnp.clip(knot(lowest + shift), peaks[:-1], peaks[1:]) for shift in (-1, 1))
    valleys = jnp.where(cells[1:] < last, turning_point(1, low, high, knot(lowest)), knots[-1:])
    return peaks, jnp.concatenate([knots[:1], valleys, knots[-1:]])
