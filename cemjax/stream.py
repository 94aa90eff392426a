"""`fit_stream`: the same fit, for data that arrive in batches and need not fit in memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
from jax.typing import ArrayLike

from cemjax import chunks, programs
from cemjax.data import Data, read, read_validation, require_alike, require_valid
from cemjax.drivers import best_of, pose, run_on_host
from cemjax.loop import State
from cemjax.options import read_options
from cemjax.packing import choose_origin, pack, require_in_range
from cemjax.progress import progress_bar
from cemjax.result import FitResult
from cemjax.sizes import bucket
from cemjax.statistics import Statistics
from cemjax.status import warn_unless_converged
from cemjax.strays import report_strays
from cemjax.table import Table
from cemjax.workers import in_parallel, n_workers

T = TypeVar("T")

_RESTART = (
    "Each call of batches() must yield the same rows from the beginning: make it a generator "
    "function, and not one that returns an iterator made earlier."
)


def fit_stream(
    key: ArrayLike,
    batches: Callable[[], Iterable[tuple[Any, ...]]],
    n_components: int,
    *,
    validation: tuple[Any, Any] | None = None,
    progress: bool | None = None,
    **options: Any,
) -> FitResult:
    """`fit`, reading the data anew for every pass. Memory does not grow with the number of rows.

    Args:
        batches: called once for each pass; yields (x, y) or (x, y, weights), of any lengths.
        validation: rows (x, y), held in memory, by which to stop early.
        **options: `gate`, `method`, `prior`, `n_init`, `max_iter`, `tol`, `init` and `anneal`.

    Raises:
        ValueError: also if a later pass yields no rows, or other rows than the first.
    """
    if not callable(batches):
        raise ValueError(f"batches must be a function that takes no arguments. {_RESTART}")
    if options.get("mesh") is not None:
        raise ValueError("mesh does not apply to fit_stream, which runs on one device.")
    source = _Source(batches, validation)
    first, origin = source.first, source.origin
    plan, request, n_init = read_options(
        key, first, n_components, options, stops_early=validation is not None
    )
    request = request._replace(origin=origin)

    extent = chunks.combine(source.map(lambda table, _: chunks.extent_of(table)))
    require_in_range(first, origin, extent)
    survey = chunks.survey_of(lambda: source.map(lambda table, _: table), extent)
    problem, starts = pose(plan, survey, request, n_init)
    units = problem.units
    report_strays(source.pieces(), origin, units.fences)

    def sweep(state: State) -> Iterator[Statistics]:
        return source.map(
            lambda table, n_rows: programs.measure(plan, state, chunks.whiten(units, table), n_rows)
        )

    with progress_bar(progress, "passes") as tick:
        result = best_of(run_on_host(plan, sweep, problem, state, tick) for state in starts)
    warn_unless_converged(result.status)
    return result.labelled(first.flat, first.names)


class _Source:
    """The user's batches as equal tables, checked on every pass to be the same rows."""

    def __init__(self, batches: Callable[[], Iterable[tuple[Any, ...]]], validation: Any) -> None:
        self._batches = batches
        self._fingerprint: tuple[int, int] | None = None
        pieces = self._read()
        seen = []
        for piece in pieces:
            seen.append(piece)
            require_valid(piece)
            if piece.present.any():
                break
        else:
            raise ValueError("batches() yielded no rows, or none with a positive weight.")
        self._opened: Iterator[Data] | None = itertools.chain(seen, pieces)
        self.first = seen[-1]
        self.origin = choose_origin(self.first)
        self._held_out = read_validation(validation, self.first)
        self.n_scores = 1 + len(self._held_out)

    def _read(self) -> Iterator[Data]:
        n_rows, first = 0, None
        for index, batch in enumerate(self._batches()):
            if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
                raise ValueError("batches() must yield (x, y) or (x, y, weights).")
            piece = read(*batch)._replace(first_row=n_rows)
            if piece.n_rows:
                first = first or piece.rows(0, 0)
                require_alike(f"batch {index}", piece, first.n_inputs, first.n_outputs, first.names)
                n_rows += piece.n_rows
                # Rows wait for their table to fill, and a reader may reuse its buffer meanwhile.
                size = chunks.largest_chunk(piece.n_inputs + piece.n_outputs)
                for start in range(0, piece.n_rows, size):
                    yield piece.rows(start, start + size).map(np.array)

    def pieces(self) -> Iterator[Data]:
        """One pass over the training rows, and then any held out."""
        opened, self._opened = self._opened, None
        return itertools.chain(opened or self._read(), self._held_out)

    def map(self, function: Callable[[Table, np.int32], T]) -> Iterator[T]:
        """One pass: `function` of each table and its number of rows, a table for each core."""
        size = chunks.largest_chunk(len(self.origin))
        is_first = self._fingerprint is None
        if self._fingerprint is not None:
            size = min(size, bucket(-(-self._fingerprint[0] // n_workers())))

        def visit(group: list[Data]) -> tuple[int, int, T]:
            for piece in group if is_first else ():
                require_valid(piece)
            table = pack(group, self.origin, size, self.n_scores)
            n_rows = sum(piece.n_rows for piece in group)
            return n_rows, _checksum(table, n_rows), function(table, np.int32(n_rows))

        groups = chunks.regroup(self.pieces(), size)
        n_rows = checksum = 0
        while some := list(itertools.islice(groups, 2 * n_workers())):
            for count, part, output in in_parallel(visit, some):
                n_rows, checksum = n_rows + count, (checksum + part) % 2**32
                yield output
        n_rows -= sum(piece.n_rows for piece in self._held_out)
        self._fingerprint = self._fingerprint or (n_rows, checksum)
        if (n_rows, checksum) != self._fingerprint:
            found = f"{n_rows} rows" if n_rows != self._fingerprint[0] else "changed values"
            raise ValueError(
                f"batches() yielded {self._fingerprint[0]} rows on the first pass, but "
                f"{found if n_rows else 'was empty'} on a later one. {_RESTART}"
            )


def _checksum(table: Table, n_rows: int) -> int:
    """A hash of the rows that does not depend on their order."""
    mixed = np.zeros(n_rows, np.uint32)
    for column in (*table.values, *table.weights):
        mixed += np.asarray(column[:n_rows], np.float32).view(np.uint32)
        mixed *= np.uint32(2654435761)
    mixed ^= mixed >> 15
    return int(mixed.sum(dtype=np.uint32))
