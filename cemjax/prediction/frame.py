"""A link in the units that kernels work in.

The user's y may be a time stamp, with its bound close by or a billion deviations away. Float32
cannot hold such a map, so the edge of a query moves it, in float64, to a pivot near the data.
"""

import dataclasses
from functools import partial
from typing import Any, Self

import jax
import numpy as np

from cemjax._backend import xp
from cemjax._backend.trees import cast, in_float64, is_traced
from cemjax._backend.xp import Array
from cemjax.model.support import Link, Map
from cemjax.model.whitening import Scaling, split_shift, within_reach

PIVOT_DEVIATIONS, PIVOT_NATS = 200, 25
"""The pivot lies towards a bound, so that values near that keep their digits; but no further than
either of these, so that the bulk keeps its own."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Pivoted(Map):
    """A map that takes 0 to 0."""

    @property
    def _nearness(self) -> tuple[Array, Array]:
        """One over the distance to each asymptote."""
        lower = xp.where(self.lower.curved, -1 / xp.where(self.lower.curved, self.floor, 1), 0)
        upper = xp.where(self.upper.curved, 1 / xp.where(self.upper.curved, self.ceiling, 1), 0)
        return xp.where(self.is_curved, lower, 1), upper

    def _curve(self, z: Array) -> tuple[Array, Array]:
        (lower, upper), is_above = self._nearness, z > 0
        exponent = xp.where(self.is_curved, xp.where(is_above, -z, z), 0)
        odds = xp.exp(exponent)
        total = xp.where(is_above, lower * odds + upper, lower + odds * upper)
        y = xp.where(self.is_curved, xp.where(is_above, -1, 1) * xp.expm1(exponent) / total, z)
        return y, exponent + xp.log(lower + upper) - 2 * xp.log(total)

    def _log_distance(self, y: Array, asymptote: Array, distance: Array) -> Array:
        is_near = abs(y) < abs(asymptote) / 2
        asymptote = xp.where(asymptote == 0, 1, asymptote)
        near = xp.log1p(-xp.where(is_near, y, 0) / asymptote)
        return xp.where(is_near, near, xp.log(distance) - xp.log(abs(asymptote)))


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["map", "shift", "scale", "outer", "bulk"],
    meta_fields=["has_grid"],
)
@dataclasses.dataclass(frozen=True)
class Frame:
    """Between standard latent y and the user's y in `outer` units. Every leaf is (Dy, ...)."""

    map: Map
    shift: Array
    scale: Array
    outer: Scaling
    has_grid: bool
    bulk: Any = None  # two (Dy, B) values of standard latent y, beyond which `tilt` is level

    @classmethod
    def of(cls, link: Link, scaling: Scaling) -> Self:
        """Given the `scaling` of latent y."""
        has_grid = bool(link.support.arrays(len(scaling.scale))[2].any())
        known = jax.lax.stop_gradient(scaling) if is_traced(scaling) else scaling
        with np.errstate(over="ignore"):
            at, shift, scale, outer = cast(in_float64(_pivot, link, known), scaling.scale.dtype)
        return cls(at, shift, scale, outer, has_grid)

    def in_rank(self, rank: int) -> Self:
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *(1,) * (rank - 1)), self)

    def _latent(self, z: Array) -> Array:
        return self.shift + self.scale * z

    def standard(self, latent: Array) -> Array:
        return within_reach((latent - self.shift) / self.scale)

    @property
    def walls(self) -> tuple[Array, Array]:
        low, high = map(self.standard, self.map.walls)
        return low, high

    def smooth(self, z: Array) -> Array:
        return self.map.smooth(self._latent(z))

    def seen(self, z: Array) -> Array:
        """For a stack of two or more points."""

        def of_one(z: Array) -> Array:
            return self.map.seen(self._latent(z))

        # Outside a loop XLA computes a value anew for each use, and may round a tie both ways.
        return jax.lax.map(of_one, z) if self.has_grid else jax.vmap(of_one)(z)

    def latent(self, y: Array) -> Array:
        return self.standard(self.map.latent(y))

    def at_most(self, y: Array) -> Array:
        return self.standard(self.map.at_most(y))

    def tilt(self, z: Array) -> Array:
        """What the log density of y has over that of latent y, less its value at 0."""
        low, high = self.bulk
        z = xp.where(z < low, low, xp.where(z > high, high, z))
        return self.map.log_stretch(self.shift) - self.map.log_stretch(self._latent(z))

    def tilts(self, z: Array) -> tuple[Array, Array, Array]:
        """`tilt` and its first two derivatives."""

        def with_slope(z: Array) -> tuple[Array, Array]:
            return jax.jvp(self.tilt, (z,), (xp.ones_like(z),))

        (tilt, slope), (_, bend) = jax.jvp(with_slope, (z,), (xp.ones_like(z),))
        return tilt, slope, bend


def _pivot(link: Link, scaling: Scaling) -> tuple[Any, ...]:
    """The leaves of a `Frame`."""
    origin, offset, scale = scaling
    at = link.beside(origin)
    lower, upper, is_curved = at.lower, at.upper, at.is_curved
    is_both = lower.curved & upper.curved
    has_lower, has_upper = (side.curved | side.heaped for side in (lower, upper))
    is_down = xp.where(is_both, origin < 0, xp.where(is_curved, lower.curved, has_lower))
    reach = xp.minimum(PIVOT_DEVIATIONS * scale, xp.where(is_curved, PIVOT_NATS, np.inf))
    z = origin + xp.where(is_down, -reach, xp.where(has_upper, reach, 0))
    z = xp.clip(xp.clip(z, at.latent(at.low), at.latent(at.high)), lower.knee, upper.knee)
    y, unit = at.smooth(z), scale * xp.exp(at.log_stretch(origin + offset))

    # These distances can be far too small to find by subtraction.
    width, inserted, (start, end) = at.width, at.inserted(z), at.straight
    floor = -xp.where(
        is_both, width / (1 + xp.exp(inserted - z)), xp.where(lower.curved, xp.exp(z), 0)
    )
    ceiling = xp.where(
        is_both, width / (1 + xp.exp(z - inserted)), xp.where(upper.curved, xp.exp(-z), 0)
    )
    lengths = (
        xp.where(lower.curved, floor + lower.shift - at.cut[2] * (inserted - start), at.low - y),
        xp.where(upper.curved, ceiling - upper.shift + at.cut[2] * (end - inserted), at.high - y),
        at.step,
        xp.fmod(at.through - y, xp.where(at.step > 0, at.step, 1)),
        floor,
        ceiling,
        width,
    )
    sides = (side._replace(knee=xp.where(is_curved, side.knee - z, 0)) for side in (lower, upper))
    straight = xp.where(start < end, start - z, 0), xp.where(start < end, end - z, 0)
    latent_unit = xp.where(is_curved, 1, scale)
    fields: list[Any] = [*(length / unit for length in lengths), *sides, straight]
    return (
        _Pivoted(*fields),
        (origin - z + offset) / latent_unit,
        scale / latent_unit,
        split_shift(y, unit),
    )
