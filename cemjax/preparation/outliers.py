"""Telling the bulk of each column from the few values far beyond it.

Far rows are fitted like any others. They only have no say in the units, the priors or the starts
of the other components.
"""

from typing import NamedTuple

import numpy as np

from cemjax._backend import xp
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.model.whitening import FAR
from cemjax.preparation.sample import DataSummary

GAP = 8.0
"""A far value is this many times further from the middle than every ordinary one."""

FAR_INPUT = 1.5 * FAR
"""A far input also lies this many deviations out. Nearer ones do ordinary gates no harm."""

MOST_FAR = 0.1
"""More than this share of a column is no exception, and sets its scale with the rest."""


class OutlierLimits(NamedTuple):
    """Where each of the Dx + Dy centred columns has its bulk."""

    middle: Array
    reach: Array  # from the middle; infinite where nothing counts as far
    exceeded: Array  # whether any training row lies beyond

    def beyond(self, columns: Array) -> Array:
        return abs(columns - self.middle[:, None]) > self.reach[:, None]

    def tamed(self, rows: Rows) -> Rows:
        """`rows` with each far value moved to the middle."""
        if not xp.on_device(rows.y, self.exceeded) and not self.exceeded.any():
            return rows
        columns = xp.where(self.beyond(rows.columns), self.middle[:, None], rows.columns)
        return rows.replace(x=columns[: len(rows.x)], y=columns[len(rows.x) :])


def find_outliers(summary: DataSummary) -> OutlierLimits:
    """Limits at wide gaps in the sample."""
    sample, columns = summary.sample, summary.sample.columns
    levels = ((np.arange(15) + 0.5) / 15).astype(columns.dtype)
    few = sample.draw(columns, sample.counts, levels)
    rank = (few[:, None, :] <= few[:, :, None]).sum(-1)
    middle = xp.where(2 * rank > len(levels), few, np.inf).min(-1)  # a value, and never a far one
    distance = abs(columns - middle[:, None])
    reach = _reach(sample, distance)
    reach = xp.where(
        (reach > 0) & (sample.mean(distance > reach[:, None]) <= MOST_FAR), reach, np.inf
    )
    ends = xp.stack([summary.extent.low, summary.extent.high], -1)
    return OutlierLimits(middle, reach, (abs(ends - middle[:, None]) > reach[:, None]).any(-1))


def _reach(sample: Rows, distance: Array) -> Array:
    """How far from the middle ordinary values lie. A heavy tail keeps pushing this out."""
    moved = distance > 0
    typical = xp.exp(sample.sum(xp.log(xp.where(moved, distance, 1))) / sample.sum(moved))
    reach = 4 * GAP * typical

    def pushed(_: Array, reach: Array) -> Array:
        return xp.maximum(reach, GAP * sample.max(distance, distance <= reach[:, None]))

    widest = sample.max(distance)
    reach = xp.only_if(
        (widest > reach).any(),
        lambda: xp.iterate(4, pushed, reach),
        xp.maximum(reach, GAP * widest),
    )
    inside = xp.where(distance <= reach[:, None], distance / reach[:, None], 0)
    deviation = reach * xp.sqrt(sample.mean(xp.square(inside)))
    is_input = np.arange(len(reach)) < len(sample.x)
    return xp.where(is_input, xp.maximum(reach, FAR_INPUT * deviation), reach)


def far_when_whitened(rows: Rows) -> Array:
    """(N,) whether each whitened row lies too far out for a start or a prior to be led by it."""
    return rows.x.far.any(0) | (abs(rows.y).max(0) > 2 * GAP)
