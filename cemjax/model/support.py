"""Where y can lie, and the link between it and the latent y that experts describe.

A smooth increasing map takes latent y to the user's units. The result is then rounded to any grid,
and clipped to any bound that carries a point mass.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from cemjax._backend import xp
from cemjax._backend.trees import readable
from cemjax._backend.xp import Array
from cemjax.model.noise import Observed

NO_KNEE = 1e30
_ABSENT = {"low": -np.inf, "high": np.inf, "step": 0.0}

OFF_GRID = 1e-3
"""A value further than this many steps from the grid, beyond its own rounding, is not on it."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Support:
    """The values that y can take. Each field is a number, or a sequence with one for each output.

    Attributes:
        low, high: no probability falls outside them. If training rows lie exactly on a bound, it
            carries a point mass. Otherwise the experts describe the log of the distance from it.
        step: y lies on a grid of this step, through the bounds, or through zero if it has none.

    Example:
        >>> import numpy as np, cemjax
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(0, 3, 2000)
        >>> counts = cemjax.fit(0, x, rng.poisson(x), 2, support=Support(low=0, step=1)).model
        >>> cemjax.predict(counts, 1.0).quantile([0.1, 0.5, 0.99]).tolist()
        [0.0, 1.0, 4.0]
    """

    low: Any = None
    high: Any = None
    step: Any = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            try:
                entries = [None if v is None else float(v) for v in np.ravel(value).tolist()]
            except (TypeError, ValueError):
                entries = [np.nan]
            if any(entry != entry for entry in entries):
                raise ValueError(
                    f"{name} must be a number or None, or have one for each output, and cannot be "
                    f"traced; got {value!r}."
                )
            entries = [None if entry == _ABSENT[name] else entry for entry in entries]
            is_one = len(set(entries)) == 1  # so that equal supports compare and compile as one
            object.__setattr__(self, name, entries[0] if is_one else tuple(entries))
        low, high, step = self.arrays(max(map(np.size, vars(self).values())))
        if not ((low < high) & (step >= 0) & (step < np.inf)).all():
            raise ValueError(f"A Support needs low < high, and a positive step; got {self}.")
        whole = np.isfinite(high - low) & (step > 0)
        cells = (high - low)[whole] / step[whole]
        if (abs(cells - cells.round()) > OFF_GRID).any():
            raise ValueError(f"high must be a whole number of steps above low; got {self}.")

    def __repr__(self) -> str:
        given = (f"{name}={value}" for name, value in vars(self).items() if value is not None)
        return f"Support({', '.join(given)})"

    def arrays(self, n_outputs: int) -> list[np.ndarray]:
        """The (Dy,) bounds, infinite where there is none; and steps, zero where there is none."""
        arrays = []
        for name, value in vars(self).items():
            entries = value if isinstance(value, tuple) else (value,) * n_outputs
            if len(entries) != n_outputs:
                raise ValueError(
                    f"support.{name} must have an entry for each of {n_outputs} outputs; got "
                    f"{len(entries)}."
                )
            arrays.append(np.array([_ABSENT[name] if v is None else v for v in entries], float))
        return arrays


class Side(NamedTuple):
    """What happens at the lower, or at the upper, bound of each output. Every field is (Dy,).

    Attributes:
        heaped: 1 where all latent values beyond the bound are seen on it.
        curved: 1 where latent y follows the log of the distance from an asymptote.
        shift: how far beyond the bound that asymptote lies.
        knee: the latent value, towards this side, past which the map goes on as a straight line.
            If the two cross about zero, the line lies between them, within a logit.
    """

    heaped: Array
    curved: Array
    shift: Array
    knee: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Link:
    """A `Support` made definite for one data set.

    Attributes:
        censors: whether any value may stand for an interval of latent y.
        inferred: whether the bounds are a guess, so that no y may be given a likelihood of zero.
    """

    lower: Side
    upper: Side
    support: Support = dataclasses.field(metadata={"static": True})
    censors: bool = dataclasses.field(metadata={"static": True})
    inferred: bool = dataclasses.field(default=False, metadata={"static": True})

    def select(self, outputs: Sequence[int]) -> Self:
        """For some of the outputs."""
        index, width = np.array(outputs), self.lower.knee.shape[-1]
        if tuple(outputs) == tuple(range(width)):
            return self
        support = Support(*(array[index] for array in self.support.arrays(width)))
        chosen = jax.tree.map(lambda leaf: readable(leaf)[..., index], self)
        return dataclasses.replace(chosen, support=support)

    def beside(self, values: Array) -> "Map":
        """The map in the rank and precision of `values`, whose outputs lie along its last axis."""

        def fitted(leaf: Array) -> Array:
            leaf = readable(leaf).astype(values.dtype)
            leaf = leaf if isinstance(leaf, np.ndarray) else jax.lax.stop_gradient(leaf)
            spare = (1,) * (values.ndim - leaf.ndim)
            leaf = leaf if values.ndim else leaf[0]
            return leaf.reshape(leaf.shape[:-1] + spare + leaf.shape[-1:])

        bounds = self.support.arrays(self.lower.knee.shape[-1])
        low, high, step, lower, upper = jax.tree.map(fitted, (*bounds, self.lower, self.upper))
        lower, upper = (
            side._replace(heaped=side.heaped > 0, curved=side.curved > 0) for side in (lower, upper)
        )
        through = xp.where(xp.isfinite(low), low, xp.where(xp.isfinite(high), high, 0))
        half = xp.where(lower.knee > upper.knee, lower.knee, 0)
        lower = lower._replace(knee=xp.where(half > 0, -NO_KNEE, lower.knee))
        upper = upper._replace(knee=xp.where(half > 0, NO_KNEE, upper.knee))
        # A logit's slope at its middle is a quarter of its width.
        whole = xp.where(lower.curved & upper.curved, high + upper.shift - (low - lower.shift), 1)
        width = whole / (1 + half / 2)
        room = half * width / 4
        floor = xp.where(lower.curved, low - lower.shift + room, 0)
        ceiling = xp.where(upper.curved, high + upper.shift - room, 0)
        return Map(low, high, step, through, floor, ceiling, width, lower, upper, (-half, half))

    def observe(
        self, low: Array, high: Array | None = None, span: tuple[Any, Any] | None = None
    ) -> tuple[Array, Observed]:
        """Latent y, and how it was seen, for (..., Dy) values or intervals in the user's units.

        The outputs stay on the last axis. What cannot happen has a log Jacobian of minus infinity.
        An interval's own y is the mean of its ends within `span`, a latent centre and a distance
        from it; or else its point nearest that centre.
        """
        at, is_coarse = self.beside(low), self.censors or high is not None
        low, high = (at.settled(end) for end in (low, low if high is None else high))
        first, last = at.at_least(low), at.at_most(high)
        is_point = (low == high) & (first == last) & xp.isfinite(first) & (at.step == 0)
        is_void = (first >= last) & ~is_point
        first, last = (xp.where(is_void, 0, end) for end in (first, last))
        log_jacobian = xp.where(is_point, -at.log_stretch(xp.where(is_point, first, 0)), 0)
        log_jacobian = xp.where(is_void, -np.inf, log_jacobian).sum(-1, keepdims=True)
        if not is_coarse:
            return first, Observed(log_jacobian)

        ends, (centre, reach) = xp.stack([first, last]), span or (0, np.inf)
        is_usual = xp.stack([abs(end - centre) < reach for end in (first, last)])
        n_usual = is_usual.sum(0, dtype=ends.dtype)
        y = xp.where(is_usual, ends, 0).sum(0) / xp.maximum(n_usual, 1)
        y = xp.clip(xp.where(n_usual > 0, y, centre), first, last)
        return y, Observed(log_jacobian, y - first, last - y)


def plain_link(n_outputs: int, dtype: Any) -> Link:
    """The identity."""
    zero, far = np.zeros(n_outputs, dtype), np.full(n_outputs, NO_KNEE, dtype)
    return Link(Side(zero, zero, zero, -far), Side(zero, zero, zero, far), Support(), False)


@dataclasses.dataclass(frozen=True)
class Map:
    """A `Link` as elementwise functions. z is latent y.

    Where only the lower side is curved, z = log(y - asymptote); where only the upper, the mirror
    image of that; and where both are, their sum, which is a logit. A logit may be cut at its
    middle and have a straight stretch put in. Its asymptotes are then those of the curve alone.
    """

    low: Array
    high: Array
    step: Array
    through: Array  # a point of the grid
    floor: Array  # this and the next are the asymptotes, or 0 where there is none
    ceiling: Array
    width: Array  # between them, where there are both
    lower: Side
    upper: Side
    straight: tuple[Array, Array]  # the z at each end of that stretch; equal if there is none

    @property
    def is_curved(self) -> Array:
        return self.lower.curved | self.upper.curved

    def _curve(self, z: Array) -> tuple[Array, Array]:
        """y and log dy/dz, between the knees."""
        floor, ceiling = self.floor, self.ceiling
        lower, upper = self.lower.curved, self.upper.curved
        both = lower & upper
        from_floor = xp.where(both, z < 0, lower)
        exponent = xp.where(self.is_curved, xp.where(from_floor, z, -z), 0)
        odds, width = xp.exp(exponent), self.width
        total = xp.where(both, 1 + odds, 1)
        distance = width * odds / total
        y = xp.where(from_floor, floor + distance, xp.where(upper, ceiling - distance, z))
        return y, exponent + xp.log(width) - 2 * xp.log(total)

    def _log_distance(self, y: Array, asymptote: Array, distance: Array) -> Array:
        """A map that is pivoted for queries needs the other two, to keep its digits."""
        return xp.log(distance)

    def inserted(self, z: Array) -> Array:
        """How much of the way from 0 to `z` lies on the straight stretch."""
        start, end = self.straight
        return xp.where(start < end, xp.clip(z, start, end) - xp.clip(0, start, end), 0)

    @property
    def cut(self) -> tuple[Array, Array, Array]:
        """z, y and dy/dz where the curve is cut."""
        y, log_slope = self._curve(z := xp.clip(0, *self.straight))
        return z, y, xp.exp(log_slope)

    def log_stretch(self, z: Array) -> Array:
        """log dy/dz."""
        return self._curve(xp.clip(z - self.inserted(z), self.lower.knee, self.upper.knee))[1]

    def smooth(self, z: Array) -> Array:
        """y, before it is rounded or clipped."""
        z = z - (inserted := self.inserted(z))
        inner = xp.clip(z, self.lower.knee, self.upper.knee)
        y, log_stretch = self._curve(inner)
        stretch = xp.exp(log_stretch)
        y += stretch * xp.where(stretch > 0, z - inner, 0) + self.cut[2] * inserted
        return xp.where(self.is_curved, y, z)

    def latent(self, y: Array) -> Array:
        """The inverse of `smooth`; infinite on and beyond an asymptote."""
        (z_cut, y_cut, rise), is_cut = self.cut, self.straight[0] < self.straight[1]
        inserted = self.inserted(z_cut + (y - y_cut) / rise)
        (first, _), (last, _) = self._curve(self.lower.knee), self._curve(self.upper.knee)
        inner = xp.clip(y - rise * inserted, first, last)
        z, slope, end = inserted, 0.0, xp.zeros_like(y)
        sides = (self.lower, self.upper), (1, -1), (self.floor, self.ceiling), (self.low, self.high)
        for side, sign, asymptote, bound, stop in zip(*sides, self.straight):
            # From the bound itself, near which y may have more digits than `inner`.
            along = y - xp.where(is_cut, bound, 0) - rise * (z_cut + inserted - stop)
            distance = sign * xp.where(is_cut, along, inner - asymptote)
            is_at_end = side.curved & (distance <= 0)
            distance = xp.where(side.curved & ~is_at_end, distance, 1)
            z = z + sign * self._log_distance(inner, asymptote, distance)
            slope = slope + xp.where(side.curved, 1 / distance, 0)
            end = xp.where(is_at_end, -sign * np.inf, end)
        z += slope * xp.where(self.is_curved & ~is_cut & (end == 0), y - inner, 0)
        return xp.where(self.is_curved, xp.where(end == 0, z, end), y)

    def clipped(self, y: Array) -> Array:
        """To the bounds that carry a point mass."""
        low = xp.where(self.lower.heaped, self.low, -np.inf)
        return xp.clip(y, low, xp.where(self.upper.heaped, self.high, np.inf))

    def settled(self, y: Array) -> Array:
        """With a bound in place of its own rounding to float32."""
        for bound in (self.low, self.high):
            y = xp.where(y == bound.astype(np.float32).astype(bound.dtype), bound, y)
        return y

    def _on_grid(self, y: Array, rounding: Callable[[Array], Array]) -> Array:
        """`y` rounded to the grid, if there is one. Values that are nearly on it stay there."""
        step = xp.where(self.step > 0, self.step, 1)
        cells = (y - self.through) / step
        nearest = xp.round(cells)
        slack = xp.minimum(OFF_GRID + 2.0**-23 * abs(y) / step, 0.25)
        cells = xp.where(abs(cells - nearest) <= slack, nearest, rounding(cells))
        return xp.where(self.step > 0, self.through + cells * step, y)

    def seen(self, z: Array) -> Array:
        """The y that latent `z` gives."""
        return self.clipped(self._on_grid(self.smooth(z), xp.round))

    def at_most(self, y: Array) -> Array:
        """The largest z that gives no more than `y`."""
        y = self._on_grid(y, xp.floor)
        z = self.latent(y + self.step / 2)
        z = xp.where(self.upper.heaped & (y >= self.high - self.step / 2), np.inf, z)
        return xp.where(self.lower.heaped & (y < self.low - self.step / 2), -np.inf, z)

    def at_least(self, y: Array) -> Array:
        """The smallest z that gives no less than `y`."""
        y = self._on_grid(y, xp.ceil)
        z = self.latent(y - self.step / 2)
        z = xp.where(self.lower.heaped & (y <= self.low + self.step / 2), -np.inf, z)
        return xp.where(self.upper.heaped & (y > self.high + self.step / 2), np.inf, z)

    @property
    def walls(self) -> tuple[Array, Array]:
        """The z beyond which y lies on a bound; infinite where it never does."""
        return (
            xp.where(self.lower.heaped, self.at_most(self.low), -np.inf),
            xp.where(self.upper.heaped, self.at_least(self.high), np.inf),
        )
