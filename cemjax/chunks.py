"""Data as a series of equal tables on the host: the form of a stream, and of a large CPU fit."""

import functools
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from cemjax.data import Data
from cemjax.packing import require_in_range
from cemjax.sizes import bucket
from cemjax.survey import Extent, Survey, sample_ranks
from cemjax.table import Table
from cemjax.units import Units
from cemjax.workers import on_cpu

whiten = jax.jit(Units.apply, donate_argnums=1)
"""In place, so that a fit holds one copy of the rows."""


def largest_chunk(n_columns: int) -> int:
    """Rows in a chunk: enough to hide the cost of a call, and a few megabytes on a CPU."""
    return bucket(min(2**17, 2**20 // n_columns) if on_cpu() else 2**24 // n_columns)


def regroup(pieces: Iterable[Data], size: int) -> Iterator[list[Data]]:
    """Cut and join `pieces` into groups of `size` rows; the last may have fewer."""
    group: list[Data] = []
    room = size
    for piece in pieces:
        start = 0
        while start < piece.n_rows:
            group.append(piece.rows(start, start + room))
            start, room = start + group[-1].n_rows, room - group[-1].n_rows
            if room == 0:
                yield group
                group, room = [], size
    if group:
        yield group


def extent_of(chunk: Table) -> Extent:
    """The extent of a chunk of valid rows."""
    counts = np.asarray(chunk.counts)
    present = np.flatnonzero(counts)
    gapless = len(present) == 0 or present[-1] == len(present) - 1
    values = np.asarray(chunk.values)[:, slice(len(present)) if gapless else present]
    low, high = values.min(-1, initial=np.inf), values.max(-1, initial=-np.inf)
    return Extent(np.int64(len(present)), counts.sum(dtype=np.float64), low, high, np.True_)


def combine(extents: Iterable[Extent]) -> Extent:
    def both(a: Extent, b: Extent) -> Extent:
        low, high = np.minimum(a.low, b.low), np.maximum(a.high, b.high)
        return Extent(a.n_rows + b.n_rows, a.weight + b.weight, low, high, a.valid)

    total = functools.reduce(both, extents)
    if total.n_rows >= 2**31:
        raise ValueError(f"The data have {total.n_rows} rows, over the limit of {2**31 - 1}.")
    return total


def survey_of(chunks: Callable[[], Iterable[Table]], extent: Extent) -> Survey:
    """With the rows that `survey` would sample from one table holding all `chunks()`."""
    ranks = sample_ranks(extent.n_rows).astype(np.int64)
    parts = []
    for chunk in chunks():
        present = np.flatnonzero(chunk.counts)
        rows = present[ranks[(ranks >= 0) & (ranks < len(present))]]
        parts.append(np.concatenate([chunk.values[:, rows], chunk.weights[:1, rows]]))
        ranks -= len(present)
    drawn = np.concatenate(parts, -1)
    sample = chunk.with_rows(drawn[:-1], drawn[-1:])
    return Survey(sample, extent, len(chunk.weights), lambda tally: sum(map(tally, chunks())))


def survey_whole(data: Data, origin: np.ndarray, table: Table) -> Survey:
    """Survey the one `table` that `data` was packed in, checking that the cast lost no column."""
    extent = extent_of(table)
    require_in_range(data, origin, extent)
    return survey_of(lambda: [table], extent)
