"""A bounded summary of the data, from which whitening, priors and starts are worked out."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from cemjax._backend import xp
from cemjax._backend.programs import program
from cemjax._backend.trees import add, concatenate, is_traced, readable
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows

T = TypeVar("T")

SAMPLE_SIZE = 4096


class Extent(NamedTuple):
    """What a sample could miss. All describe the training rows of positive weight."""

    n_rows: Array
    weight: Array
    low: Array  # (Dx + Dy,)
    high: Array  # (Dx + Dy,)
    valid: Array  # whether every row that counts is finite, and every weight is usable


MapChunks = Callable[[Callable[[Rows], Any]], Iterable[Any]]
"""One pass: a function's value on each chunk of centred rows, in order."""


class DataSummary(NamedTuple):
    """A sample and an extent, and a way to ask the rare question that needs every row.

    The sample's weights add up to those of all the training rows.
    """

    sample: Rows
    extent: Extent
    n_scores: int  # 2 if some rows are held out, and otherwise 1
    map_chunks: MapChunks
    is_whole: bool  # whether the sample is known to hold every training row

    def sum_over_rows(self, function: Callable[[Rows], Any]) -> Any:
        return functools.reduce(add, map(readable, self.map_chunks(function)))


@functools.cache
def _scrambled() -> np.ndarray:
    return np.random.default_rng(0).integers(2**31, size=SAMPLE_SIZE, dtype=np.int32)


def sample_ranks(n_rows: Any) -> Any:
    """The increasing ranks of `SAMPLE_SIZE` rows among `n_rows`; some may lie past the end.

    There is one row from each stretch of the data, at a scrambled offset so that sorted or
    periodic data are sampled fairly. Integer arithmetic makes host and device agree.
    """
    index = np.arange(SAMPLE_SIZE + 1, dtype=np.int32)
    n_rows = xp.maximum(n_rows, SAMPLE_SIZE)
    stride, rest = n_rows // SAMPLE_SIZE, n_rows % SAMPLE_SIZE
    edges = index * stride + index * rest // SAMPLE_SIZE
    return edges[:-1] + _scrambled() % (edges[1:] - edges[:-1])


def summarize(map_chunks: MapChunks) -> DataSummary:
    """In two passes. On a mesh, each device keeps its own part of the sample."""
    extent = functools.reduce(_combine, map_chunks(functools.partial(_beside_rows, extent_of)))
    if not xp.on_device(extent.n_rows) and extent.n_rows >= 2**31:
        raise ValueError(f"The data have {extent.n_rows} rows, over the limit of {2**31 - 1}.")
    parts, n_earlier = [], 0
    for chunk in map_chunks(lambda chunk: chunk):
        parts.append(_beside_rows(_sample_of, chunk, n_earlier, extent.n_rows))
        n_earlier += (chunk.counts > 0).sum(dtype=np.int32)
    sample = parts[0] if len(parts) == 1 else concatenate(parts, -1)
    scale = xp.where(extent.weight > 0, extent.weight / sample.sum(), 0).astype(
        sample.weights.dtype
    )
    sample = sample.replace(weights=sample.weights * scale)
    most_rows = len(chunk.counts) if xp.on_device(sample.y) else extent.n_rows
    is_whole = bool(most_rows <= SAMPLE_SIZE) and chunk.axis is None
    return DataSummary(sample, extent, len(chunk.weights), map_chunks, is_whole)


def with_rare_rows(summary: DataSummary, is_rare: Callable[[Rows], Array]) -> Rows:
    """The sample, with the rows that are rare sampled apart so that it cannot miss them."""
    if summary.is_whole:
        return summary.sample
    rare = summarize(lambda f: summary.map_chunks(lambda rows: f(rows.only(is_rare(rows))))).sample
    common = summary.sample.only(~is_rare(summary.sample))
    return jax.tree.map(lambda *leaves: xp.concatenate(leaves, -1), common, rare)


def _beside_rows(function: Callable[..., T], chunk: Rows, *others: Any) -> T:
    """`function`, run where `chunk` lies. Of rows on an accelerator, only its value is fetched."""
    if is_traced(chunk) or not xp.on_device(chunk.weights):
        return function(chunk, *others)
    return readable(program(maps=100)(function)(chunk, *others))


def extent_of(chunk: Rows) -> Extent:
    usable = (xp.isfinite(chunk.weights) & (chunk.weights >= 0)).all()
    usable &= xp.isfinite(chunk.x).all() & xp.isfinite(chunk.y).all()
    rows = chunk.training()
    on_host = not xp.on_device(rows.weights)
    return Extent(
        n_rows=rows.across((rows.counts > 0).sum(dtype=np.int64 if on_host else np.int32)),
        weight=rows.across(rows.counts.sum(dtype=np.float64 if on_host else None)),
        low=xp.concatenate([rows.min(rows.x), rows.min(rows.y)]),
        high=xp.concatenate([rows.max(rows.x), rows.max(rows.y)]),
        valid=rows.across((~usable).astype(np.int32)) == 0,
    )


def _combine(a: Extent, b: Extent) -> Extent:
    low, high = np.minimum(a.low, b.low), np.maximum(a.high, b.high)
    return Extent(a.n_rows + b.n_rows, a.weight + b.weight, low, high, a.valid & b.valid)


def _sample_of(chunk: Rows, n_earlier: Array, n_rows: Array) -> Rows:
    """The sampled rows that lie in `chunk`, which comes after `n_earlier` of all `n_rows`."""
    rows = chunk.training()
    on_host = not xp.on_device(rows.weights)
    if (n_rows if on_host else len(rows.counts)) <= SAMPLE_SIZE and rows.axis is None:
        return rows
    present = rows.counts > 0
    n_own = present.sum(dtype=np.int32)
    ranks = sample_ranks(n_rows) - n_earlier - rows.before(n_own)
    mine = (ranks >= 0) & (ranks < n_own)
    if on_host:  # where `training` has closed the gaps
        return rows.map(lambda leaf: leaf[:, ranks[mine]])
    index = xp.searchsorted(xp.cumsum(present, dtype=np.int32), ranks, side="right")
    return rows.map(lambda leaf: xp.where(mine[None], leaf[:, index], 0))
