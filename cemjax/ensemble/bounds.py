"""What may happen at each end of one output: a heap, a bound, or neither."""

from typing import NamedTuple, Self

import numpy as np

from cemjax.model.support import Link

SHIFTS = (1, 0.2, 0.03)
"""Beyond a heap, asymptotes are tried at these multiples of the median distance from it."""

ROUND_TOPS = (1.0, 100.0)

DEPTH = 10
"""A guessed bound leaves as much room as this many values take, so few new rows will pass it."""


class End(NamedTuple):
    """`bound` is infinite if there is none. The asymptote lies `shift` beyond it, if at all."""

    bound: float
    heaped: bool = False
    shift: float | None = None


class Output(NamedTuple):
    """One output's distinct finite values and ends of intervals, in increasing order.

    Attributes:
        weights: of each.
        exact: the part of that weight that belongs to exact values.
    """

    values: np.ndarray
    weights: np.ndarray
    exact: np.ndarray

    @classmethod
    def of(cls, low: np.ndarray, high: np.ndarray, weights: np.ndarray) -> Self:
        ends = np.concatenate([low, high], dtype=np.float64)
        is_finite = np.isfinite(ends) if np.isfinite(ends).any() else np.full(len(ends), True)
        values, which = np.unique(np.nan_to_num(ends[is_finite], posinf=0, neginf=0), False, True)
        halves = (np.tile(each / 2, 2)[is_finite] for each in (weights, weights * (low == high)))
        return cls(values, *(np.bincount(which, each) for each in halves))

    def mirrored(self) -> Self:
        return type(self)(-self.values[::-1], self.weights[::-1], self.exact[::-1])

    def quantile(self, level: float, skip: int = 0) -> float:
        """Of the values after the first `skip`; or the last, if there are no others."""
        running = self.weights[skip:].cumsum()
        index = skip + running.searchsorted(level * running[-1]) if len(running) else -1
        return self.values[index]

    @property
    def round_bound(self) -> float:
        """The round number that no value lies under: zero, or in a mirror the top of a share."""
        first, last = self.values[[0, -1]]
        tops = [top for top in ROUND_TOPS if last <= 0 and 0.9 * top < -first <= top]
        return 0.0 if first >= 0 else -tops[0] if tops else -np.inf

    @property
    def is_heaped(self) -> bool:
        """Whether the least value recurs on a round bound, or far more than the next ones do."""
        if len(self.values) < 2:
            return False
        if self.values[0] == self.round_bound:
            return self.exact[0] >= 2
        usual = self.exact[1:4].mean()
        return self.exact[0] > 2 * usual + 3 * np.sqrt(usual + 1)

    def guessed_ends(self, may_be_heaped: bool) -> list[End]:
        """The lower ends worth trying, the plainest first."""
        values, least = self.values, self.values[0]
        if may_be_heaped and self.is_heaped:
            return self.ends_at(least, heaped=True)
        if 0 < least - self.round_bound < self.quantile(0.99) - least:
            # Noise that does not shrink towards the bound calls for an asymptote beyond it.
            shifted = self.ends_at(self.round_bound, heaped=True)[1:] * may_be_heaped
            return self.ends_at(self.round_bound, heaped=False) + shifted
        if len(values) <= 5 * DEPTH:
            return [End(-np.inf)]
        room = values[DEPTH] - least
        rooms = room, 4 * room, max(room, self.quantile(0.5, 1) - least)
        return [End(-np.inf), *(End(least - each, shift=0) for each in rooms)]

    def ends_at(self, bound: float, heaped: bool, step: float = 0) -> list[End]:
        """The lower ends that keep to a known `bound`, the plainest first."""
        if not heaped:
            return [End(bound, shift=0 if np.isfinite(bound) else None)]
        distance = self.quantile(0.5, 1) - self.values[0]
        shifts = [step + each * distance for each in SHIFTS if distance]
        return [End(bound, True, shift) for shift in (None, *shifts)]

    def both_ends(self, declared: Link | None, may_be_heaped: bool) -> tuple[list[End], list[End]]:
        """Those to try below and above, given any link of this output that the user `declared`."""
        mirror = self.mirrored()
        if declared is None:
            lower, upper = self.guessed_ends(may_be_heaped), mirror.guessed_ends(may_be_heaped)
        else:
            low, high, step = np.ravel(declared.support.arrays(1))
            lower = self.ends_at(low, bool(declared.lower.heaped), step)
            upper = mirror.ends_at(-high, bool(declared.upper.heaped), step)
        return lower, [end._replace(bound=0.0 - end.bound) for end in upper]
