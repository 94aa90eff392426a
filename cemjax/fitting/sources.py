"""Where rows come from. A source gives a summary of them, and makes passes over them."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from cemjax._backend import xp
from cemjax._backend.hardware import bucket
from cemjax._backend.placement import gathered, laid_out
from cemjax._backend.programs import program
from cemjax._backend.threads import in_parallel
from cemjax._backend.trees import add, cast, is_traced
from cemjax.data.checks import Data
from cemjax.data.packing import pack, regroup
from cemjax.data.rows import Rows
from cemjax.fitting import adjoint, loop
from cemjax.fitting.loop import Problem, State
from cemjax.fitting.optimum import Given
from cemjax.fitting.options import StaticOptions
from cemjax.model.components import Statistics
from cemjax.model.padding import Padding
from cemjax.preparation.sample import SAMPLE_SIZE, DataSummary, Extent, summarize
from cemjax.preparation.scaling import Preprocessing

T = TypeVar("T")

Advance = Callable[[State], State]
"""Makes a moment's passes and updates; or, if it is traced, all that remain."""

whiten = program(maps=30)(Preprocessing.apply)


class RowSource(abc.ABC):
    """Centred rows.

    Attributes:
        data: some of them as the user gave them, and their origin; `None` unless on the host.
    """

    data: tuple[Data, np.ndarray] | None = None

    @abc.abstractmethod
    def map_chunks(self, function: Callable[[Rows], T]) -> Iterable[T]:
        """`function` of each chunk of rows, in order."""

    @abc.abstractmethod
    def bind(self, static: StaticOptions, problem: Problem) -> Advance:
        """Get ready to make passes. The source may then forget its centred rows."""

    def padding(self, static: StaticOptions) -> Padding:
        """To the sizes at which passes are made."""
        return Padding(static.architecture, static.architecture)

    def runs_at_once(self, static: StaticOptions) -> int:
        """How many can advance side by side. If several, one that has ended must stay as it is."""
        return 1

    def differentiable(
        self, static: StaticOptions, problem: Problem, state: State, init: Any
    ) -> State:
        """The last `state` of a fit, with its derivatives if the rows are traced."""
        return state

    def summarize(self) -> DataSummary:
        summary = summarize(self.map_chunks)
        if self.data is not None:
            _require_in_range(*self.data, summary.extent)
        return summary


@dataclasses.dataclass
class DeviceRows(RowSource):
    """Rows that one device holds whole, or that a mesh shares out. The loop runs there too.

    Attributes:
        n_rows: how many are not padding, if whole blocks can be skipped.
    """

    rows: Rows
    n_rows: Any = None
    data: tuple[Data, np.ndarray] | None = None

    def __post_init__(self) -> None:
        if is_traced(self.rows):  # XLA is slow to fold sums over constant weights
            self.rows = jax.lax.optimization_barrier(self.rows)

    def map_chunks(self, function: Callable[[Rows], T]) -> Iterable[T]:
        return [function(self.rows)]

    def bind(self, static: StaticOptions, problem: Problem) -> Advance:
        prior, tol, preprocessing = problem.prior, problem.tol, problem.preprocessing
        if is_traced(self.rows):
            self.rows = rows = preprocessing.apply(self.rows)
            return lambda state: loop.iterate(
                static, *jax.lax.stop_gradient((rows, prior, tol, state)), self.n_rows
            )

        if len(self.rows.counts) <= SAMPLE_SIZE:  # too few to be worth a program
            with np.errstate(all="ignore"):
                rows = preprocessing.apply(self.rows)
            rows = rows if static.mesh is None else place(static, rows)
        else:
            rows = whiten(preprocessing, place(static, self.rows))
        stretch = static.passes_per_call(len(self.rows.counts))
        return lambda state: _advance(static, rows, (prior, tol), state, self.n_rows, stretch)

    def padding(self, static: StaticOptions) -> Padding:
        if is_traced(self.rows) or not static.method.has_free_gates:
            return super().padding(static)
        return Padding.of(static.architecture, len(self.rows.counts))

    def runs_at_once(self, static: StaticOptions) -> int:
        return static.hardware.n_threads if static.mesh is None else 1

    def differentiable(
        self, static: StaticOptions, problem: Problem, state: State, init: Any
    ) -> State:
        if not is_traced(self.rows):
            return state
        given = Given(self.rows, problem.prior, init)  # which `bind` has whitened
        return adjoint.differentiable(static, state, given, problem.tol)


def place(static: StaticOptions, rows: Rows) -> Rows:
    """`rows` on the default device, or split over all of the mesh."""
    if (mesh := static.mesh) is None:
        return jax.device_put(rows)
    if missing := -len(rows.counts) % mesh.size:
        rows = rows.map(lambda leaf: xp.pad(gathered(leaf), (0, missing)))
    return laid_out(rows, mesh, None, mesh.axis_names)


def over_mesh(
    static: StaticOptions, function: Callable[..., T], parts: Sequence[Rows], *shared: Any
) -> T:
    """`function(rows, *shared)`, where each device joins its own rows of the `parts`."""
    axes = static.mesh and static.mesh.axis_names

    def local(parts: Sequence[Rows], *shared: Any) -> T:
        rows = jax.tree.map(lambda *leaves: jnp.concatenate(leaves, -1), *parts)
        return function(rows.replace(axis=axes), *shared)

    if static.mesh is None:
        return local(parts, *shared)
    in_specs = PartitionSpec(None, axes), *[PartitionSpec()] * len(shared)
    return jax.shard_map(
        local, mesh=static.mesh, in_specs=in_specs, out_specs=PartitionSpec(), check_vma=False
    )(parts, *shared)


@program(maps=700, n_static=1)
def _advance(static: StaticOptions, rows: Rows, *shared: Any) -> State:
    def local(rows: Rows, goal: Any, state: State, n_rows: Any, stretch: Any) -> State:
        return loop.iterate(static, rows, goal[0], goal[1], state, n_rows, state.n_passes + stretch)

    return over_mesh(static, local, [rows], *shared)


measure = program(maps=150, n_static=1)(loop.measure)


@program(maps=600, n_static=1)
def _update(static: StaticOptions, state: State, statistics: Statistics, *goal: Any) -> State:
    return loop.next_stage(static, loop.update(static, state, statistics, *goal), goal[0])


def advance_by_sweeps(
    static: StaticOptions, problem: Problem, sweep: Callable[[State], Iterable[Statistics]]
) -> Advance:
    """An update after each `sweep`, which yields the statistics of the rows chunk by chunk."""
    prior, tol = jax.device_put((problem.prior, problem.tol))

    def advance(state: State) -> State:
        # In float64, so that thousands of chunks add up without drift.
        parts = (jax.tree.map(partial(np.asarray, dtype=np.float64), each) for each in sweep(state))
        with np.errstate(over="ignore", invalid="ignore"):
            statistics = cast(functools.reduce(add, parts), tol.dtype)
        return _update(static, state, statistics, prior, tol)

    return advance


class HostChunks(RowSource):
    """Rows in equal chunks, of which each CPU core takes its share in every pass."""

    def __init__(self, static: StaticOptions, pieces: Sequence[Data], origin: np.ndarray) -> None:
        n_rows, n_threads = sum(piece.n_rows for piece in pieces), static.hardware.n_threads
        n_rounds = -(-n_rows // (n_threads * static.hardware.chunk_rows(len(origin))))
        self._size = size = -(-n_rows // (n_threads * n_rounds))
        self._chunks = in_parallel(
            lambda group: pack(group, origin, bucket(size), len(pieces)), regroup(pieces, size)
        )
        self.data = pieces[0], origin

    def map_chunks(self, function: Callable[[Rows], T]) -> Iterable[T]:
        return in_parallel(function, self._chunks)

    def bind(self, static: StaticOptions, problem: Problem) -> Advance:
        chunks, n_rows = self._chunks, jax.device_put(np.int32(self._size))

        def whiten_in_place(index: int) -> Rows:  # so that a fit holds one copy of the rows
            chunks[index] = whiten(problem.preprocessing, chunks[index])
            return chunks[index]

        def sweep(state: State) -> Iterator[Statistics]:
            at_once = 16 * static.hardware.n_threads
            for first in range(0, len(chunks), at_once):
                yield from in_parallel(
                    lambda chunk: measure(static, state, chunk, n_rows),
                    chunks[first : first + at_once],
                )

        in_parallel(whiten_in_place, range(len(chunks)))
        return advance_by_sweeps(static, problem, sweep)


def _require_in_range(data: Data, origin: np.ndarray, extent: Extent) -> None:
    """Raise if a column of `data` was lost in the cast down."""
    limits = np.finfo(origin.dtype)
    size = np.maximum(abs(origin), np.maximum(abs(extent.low), abs(extent.high)))
    for column in np.flatnonzero(~((size > limits.tiny / limits.eps) & (size < limits.max / 4))):
        is_output = column >= data.n_inputs
        side, index = data.sides[int(is_output)], column - is_output * data.n_inputs
        if size[column] != 0 or side.values[data.present, index].any():
            raise ValueError(
                f"Column {side.names[index] if side.names else int(index)!r} of {side.argument} is "
                f"too large or too small for {origin.dtype}. Rescale it, or set jax_enable_x64."
            )
