"""Finding strays: the few rows that lie so far out that they would set a column's scale."""

from typing import NamedTuple

import numpy as np

from cemjax._backend import xp
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.preparation.sample import DataSummary

GAP = 8.0
"""A stray value is this many times further from the middle than every ordinary one."""

FAR_INPUT = 150.0
"""A stray input also lies this many deviations out."""


class OutlierLimits(NamedTuple):
    """The range of centred values beyond which a row is a stray.

    Attributes:
        low, high: (Dx + Dy,), infinite where a column has no limit.
        drops: (1 or 2,) whether any training rows, and any held-out ones, are left out.
    """

    low: Array
    high: Array
    drops: Array

    def beyond(self, values: Array) -> Array:
        return (values < self.low[:, None]) | (values > self.high[:, None])

    def weights(self, rows: Rows) -> Array:
        """The weights of centred rows, less those of the strays."""
        drops = self.drops[: len(rows.weights), None]
        return xp.where(drops & self.beyond(rows.columns).any(0)[None], 0, rows.weights)


def middle_of(sample: Rows) -> Array:
    """For each column, the median of a few rows: a value in the data, and never a stray."""
    levels = ((np.arange(15) + 0.5) / 15).astype(sample.y.dtype)
    few = sample.draw(sample.columns, sample.counts, levels)
    rank = (few[:, None, :] <= few[:, :, None]).sum(-1)
    return xp.where(2 * rank > len(levels), few, np.inf).min(-1)


def _reach(sample: Rows, distance: Array) -> Array:
    """How far from the middle ordinary values lie. A heavy tail keeps pushing this out."""
    moved = distance > 0
    typical = xp.exp(sample.sum(xp.log(xp.where(moved, distance, 1))) / sample.sum(moved))

    def extend(_: Array, reach: Array) -> Array:
        return xp.maximum(reach, GAP * sample.max(distance, distance <= reach[:, None]))

    reach = xp.iterate(4, extend, 4 * GAP * typical)
    # A far group of inputs, such as one city among states, is better kept, and does little harm.
    inside = xp.where(distance <= reach[:, None], distance / reach[:, None], 0)
    deviation = reach * xp.sqrt(sample.sum(xp.square(inside)) / sample.sum())
    is_input = np.arange(len(reach)) < len(sample.x)
    reach = xp.where(is_input, xp.maximum(reach, FAR_INPUT * deviation), reach)
    return xp.where(reach > 0, reach, np.inf)


def find_outliers(summary: DataSummary, middle: Array, weight_scale: Array) -> OutlierLimits:
    """Limits at wide gaps in the sample, kept where few of all the rows lie beyond them."""
    sample, extent, n_scores, _ = summary
    reach = _reach(sample, abs(sample.columns - middle[:, None]))
    proposed = OutlierLimits(middle - reach, middle + reach, np.zeros(n_scores, bool))
    ends = xp.stack([extent.low, extent.high], -1)
    if n_scores == 1 and not xp.on_device(ends) and not proposed.beyond(ends).any():
        return proposed  # which spares the host a pass

    def tally(rows: Rows) -> Array:
        counted = xp.pad(proposed.beyond(rows.columns), ((0, 1), (0, 0)), constant_values=True)
        return rows.across(xp.matmul(rows.weights, counted.T.astype(middle.dtype)))

    weights = weight_scale * summary.sum_over_rows(tally)
    beyond, total = weights[:, :-1], weights[:, -1:]
    # Leaving out a row for its x loses only coverage; for its y, it would bias p(y | x).
    is_input = np.arange(len(middle))[None] < len(sample.x)
    few = beyond <= xp.minimum(total / 10, xp.where(is_input, xp.maximum(10, total / 50), 10))
    kept = few[:1]
    return OutlierLimits(
        xp.where(kept[0], proposed.low, -np.inf),
        xp.where(kept[0], proposed.high, np.inf),
        (few | ~kept).all(-1) & (kept & (beyond > 0)).any(-1),
    )
