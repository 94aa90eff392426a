"""`fit_stream`: the same fit, for data that arrive in batches and need not fit in memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, Unpack

import jax
import numpy as np
from jax.typing import ArrayLike

from cemjax._backend import hardware
from cemjax._backend.placement import placed
from cemjax._backend.progress import progress_bar
from cemjax._backend.threads import in_parallel
from cemjax.data.checks import (
    Data,
    read,
    read_validation,
    require_alike,
    require_valid,
)
from cemjax.data.packing import choose_origin, pack, regroup
from cemjax.data.rows import Rows
from cemjax.data.targets import choose_link, has_intervals, in_latent, usual_span
from cemjax.fitting.loop import Problem, State
from cemjax.fitting.options import Options, StaticOptions, read_options
from cemjax.fitting.result import FitResult
from cemjax.fitting.single import conclude
from cemjax.fitting.solve import solve
from cemjax.fitting.sources import Advance, RowSource, advance_by_sweeps, measure, whiten
from cemjax.model.components import Statistics
from cemjax.model.support import Link
from cemjax.tables.encoding import learn_schema, schema_for
from cemjax.tables.frames import as_table

T = TypeVar("T")

ROWS_FOR_ORIGIN = 1000
"""How many leading rows the centre is taken from, so that a few far ones cannot set it."""

_RESTART = (
    "Each call of batches() must yield the same rows from the beginning: make it a generator "
    "function, and not one that returns an iterator made earlier."
)


_NO_ROWS = f"batches() yielded no rows, or none with a positive weight. {_RESTART}"


@placed
def fit_stream(
    key: ArrayLike,
    batches: Callable[[], Iterable[tuple[Any, ...]]],
    n_components: int,
    *,
    validation: tuple[Any, Any] | None = None,
    progress: bool | None = None,
    **options: Unpack[Options],
) -> FitResult:
    """`fit`, reading the data anew for every pass. Memory does not grow with the number of rows.

    Args:
        batches: called once for each pass; yields (x, y) or (x, y, weights), of any lengths.
        validation: rows (x, y), held in memory, by which to stop early.
        **options: as for `fit`, except `mesh`.

    Raises:
        ValueError: also if a later pass yields no rows, or other rows than the first.
    """
    if not callable(batches):
        raise ValueError(f"batches must be a function that takes no arguments. {_RESTART}")
    if options.get("mesh") is not None:
        raise ValueError("mesh does not apply to fit_stream, which runs on one device.")
    source = Stream(batches, validation, options)
    first, origin = source.first, source.origin
    static, traced = read_options(
        key, first, n_components, options, origin, stops_early=validation is not None
    )
    with progress_bar(progress, "passes") as tick:
        solution = solve(static, traced, source, tick)
    return conclude(solution, first, source.pieces(), source.held_out, origin)


class Stream(RowSource):
    """The user's batches as equal chunks, checked on every pass to be the same rows."""

    def __init__(
        self, batches: Callable[[], Iterable[tuple[Any, ...]]], validation: Any, options: Options
    ) -> None:
        self._batches = batches
        self._fingerprint: tuple[int, int] | None = None
        pieces, held_out = self._survey(validation, options)
        seen, n_present = [], 0
        for piece in pieces:
            seen.append(piece)
            require_valid(piece)
            n_present += piece.present.sum()
            if n_present >= ROWS_FOR_ORIGIN:
                break
        if n_present == 0:
            raise ValueError(_NO_ROWS)
        self._opened: Iterator[Data] | None = itertools.chain(seen, pieces)
        x = np.concatenate([each.x[each.present] for each in seen])
        y = np.concatenate([each.y[each.present] for each in seen])
        self.first = seen[0]._replace(x=x, y=y, weights=None)
        self.origin = choose_origin(self.first)
        self.held_out = list(map(self._latent, held_out))
        self.data = self.first, self.origin

    def map_chunks(self, function: Callable[[Rows], T]) -> Iterator[T]:
        return self._map(lambda rows, _: function(rows))

    def bind(self, static: StaticOptions, problem: Problem) -> Advance:
        def sweep(state: State) -> Iterator[Statistics]:
            return self._map(
                lambda rows, n: measure(static, state, whiten(problem.preprocessing, rows), n)
            )

        return advance_by_sweeps(static, problem, sweep)

    def _survey(self, validation: Any, options: Options) -> tuple[Iterator[Data], list[Data]]:
        """A pass for the schema of tables, and one for the link of a support. Opens the next."""
        first, batches = _peek(self._checked())
        self._schema = schema_for([], options.get("init"))
        if self._schema is None and as_table("x", first[0]):
            self._schema = learn_schema((x, weights) for x, _, weights in batches)
            batches = self._checked()
        layout, pieces = _peek(self._given(batches))
        held_out = read_validation(validation, layout)
        self._link, self._span = choose_link(itertools.chain(pieces, held_out), options), None
        if self._link is not None:
            pieces = self._given(self._checked())
        if has_intervals([layout, *held_out]):
            self._span, pieces = _first_span(pieces, self._link), self._given(self._checked())
        return map(self._latent, pieces), held_out

    def _checked(self) -> Iterator[tuple[Any, ...]]:
        for batch in self._batches():
            if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
                raise ValueError("batches() must yield (x, y) or (x, y, weights).")
            yield (*batch, None)[:3]

    def _latent(self, piece: Data) -> Data:
        if piece.y_high is not None and self._span is None:
            raise ValueError("If any batch has an Interval for y, the first must.")
        return in_latent(piece, self._link, self._span)

    def _read(self) -> Iterator[Data]:
        return map(self._latent, self._given(self._checked()))

    def _given(self, batches: Iterable[tuple[Any, ...]]) -> Iterator[Data]:
        n_rows, first = 0, None
        for index, (x, y, weights) in enumerate(batches):
            piece = read(x, y, weights, self._schema)._replace(first_row=n_rows)
            if piece.n_rows:
                first = first or piece.rows(0, 0)
                require_alike(f"batch {index}", piece, first)
                n_rows += piece.n_rows
                # Rows wait for their chunk to fill, and a reader may reuse its buffer meanwhile.
                size = hardware.current().chunk_rows(piece.n_inputs + piece.n_outputs)
                for start in range(0, piece.n_rows, size):
                    yield piece.rows(start, start + size).map(np.array)

    def pieces(self) -> Iterator[Data]:
        """One pass over the training rows."""
        opened, self._opened = self._opened, None
        return opened or self._read()

    def _map(self, function: Callable[[Rows, np.int32], T]) -> Iterator[T]:
        """One pass: `function` of each chunk and its number of rows, a chunk for each core."""
        size = hardware.current().chunk_rows(len(self.origin))
        is_first, n_threads = self._fingerprint is None, hardware.current().n_threads
        if self._fingerprint is not None:
            size = min(size, hardware.bucket(-(-self._fingerprint[0] // n_threads)))

        def visit(group: list[Data]) -> tuple[int, int, T]:
            for piece in group if is_first else ():
                require_valid(piece)
            rows = pack(group, self.origin, size, 1 + len(self.held_out))
            n_rows = sum(piece.n_rows for piece in group)
            return n_rows, _checksum(rows, n_rows), function(rows, np.int32(n_rows))

        groups = regroup(itertools.chain(self.pieces(), self.held_out), size)
        rounds = iter(lambda: in_parallel(visit, itertools.islice(groups, 2 * n_threads)), [])
        n_rows = checksum = 0
        # Each output waits for the next round, which the host reads and packs as the device works.
        for visited, _ in itertools.pairwise(itertools.chain(rounds, [[]])):
            for count, part, output in visited:
                n_rows, checksum = n_rows + count, (checksum + part) % 2**32
                yield output
        n_rows -= sum(piece.n_rows for piece in self.held_out)
        self._fingerprint = self._fingerprint or (n_rows, checksum)
        if (n_rows, checksum) != self._fingerprint:
            found = f"{n_rows} rows" if n_rows != self._fingerprint[0] else "changed values"
            raise ValueError(
                f"batches() yielded {self._fingerprint[0]} rows on the first pass, but "
                f"{found if n_rows else 'was empty'} on a later one. {_RESTART}"
            )


def _peek(items: Iterator[T]) -> tuple[T, Iterator[T]]:
    if (first := next(items, None)) is None:
        raise ValueError(_NO_ROWS)
    return first, itertools.chain([first], items)


def _first_span(pieces: Iterable[Data], link: Link | None) -> Any:
    """The `usual_span` of each output, from the first piece that tells anything of it."""
    span: Any = np.inf, np.inf
    for piece in pieces:
        span = tuple(
            np.where(np.isinf(span[0]), *pair) for pair in zip(usual_span(piece, link), span)
        )
        if np.isfinite(span[0]).all():
            break
    return span


def _checksum(rows: Rows, n_rows: int) -> int:
    """A hash of the rows that does not depend on their order."""
    mixed = np.zeros(n_rows, np.uint32)
    for column in itertools.chain(*jax.tree.leaves(rows)):
        mixed += np.asarray(column[:n_rows], np.float32).view(np.uint32)
        mixed *= np.uint32(2654435761)
    mixed ^= mixed >> 15
    return int(mixed.sum(dtype=np.uint32))
