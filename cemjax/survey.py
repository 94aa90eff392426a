"""A bounded summary of the data, from which whitening, priors and starts are worked out."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cemjax import xp
from cemjax.table import Table
from cemjax.xp import Array

SAMPLE_SIZE = 4096


class Extent(NamedTuple):
    """What a sample could miss. All describe the training rows of positive weight."""

    n_rows: Array
    weight: Array
    low: Array  # (Dx + Dy,)
    high: Array  # (Dx + Dy,)
    valid: Array  # whether every row that counts is finite, and every weight is usable


class Survey(NamedTuple):
    """A sample and an extent, and a way to ask the rare question that needs every row."""

    sample: Table
    extent: Extent
    n_scores: int  # 2 if some rows are held out, and otherwise 1
    sum_over_all: Callable[[Callable[[Table], Array]], Array]


@functools.cache
def _scrambled() -> np.ndarray:
    return np.random.default_rng(0).integers(2**31, size=SAMPLE_SIZE, dtype=np.int32)


def sample_ranks(n_rows: Any) -> Any:
    """The increasing ranks of `SAMPLE_SIZE` rows among `n_rows`; some may lie past the end.

    There is one row from each stretch of the data, at a scrambled offset so that sorted or
    periodic data are sampled fairly. Integer arithmetic makes host and device agree.
    """
    index = np.arange(SAMPLE_SIZE, dtype=np.int32)
    n_rows = n_rows + (n_rows < SAMPLE_SIZE) * (SAMPLE_SIZE - n_rows)
    stride, rest = n_rows // SAMPLE_SIZE, n_rows % SAMPLE_SIZE
    return index * stride + index * rest // SAMPLE_SIZE + _scrambled() % stride


def survey(table: Table) -> Survey:
    """Survey a centred table on its devices. Each device keeps its own part of the sample."""
    present = table.counts > 0
    usable = xp.isfinite(table.values).all(0) | (table.weights == 0).all(0)
    usable &= (xp.isfinite(table.weights) & (table.weights >= 0)).all(0)
    own_rows = present.sum(dtype=np.int32)
    extent = Extent(
        n_rows=table.across(own_rows),
        weight=table.sum(),
        low=table.min(table.values),
        high=table.max(table.values),
        valid=table.across((~usable).sum()) == 0,
    )
    values, counts = table.values, table.counts
    if table.axis is not None or len(counts) > SAMPLE_SIZE:
        ranks = sample_ranks(extent.n_rows) - table.before(own_rows)
        rows = xp.searchsorted(xp.cumsum(present, dtype=np.int32), ranks, side="right")
        values = values[:, rows]
        counts = xp.where((ranks >= 0) & (ranks < own_rows), counts[rows], 0)
    sample = table.with_rows(xp.where(counts[None] > 0, values, 0), counts[None])
    return Survey(sample, extent, len(table.weights), lambda function: function(table))
