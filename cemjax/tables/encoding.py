"""Learning a `Schema` from tables, and turning a table into numbers by it."""

import collections
import itertools
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from cemjax._backend import xp
from cemjax._backend.placement import is_opaque
from cemjax._backend.trees import readable
from cemjax._backend.warnings import UnseenValueWarning, warn
from cemjax.tables.arrays import (
    TABLES_TAKE_GAPS,
    Columns,
    require_names,
    table_to_floats,
    to_floats,
)
from cemjax.tables.columns import MAX_INPUTS, labels
from cemjax.tables.frames import Table, as_table, categories_of, index_of
from cemjax.tables.schema import Levels, Numbers, Schema

MOST_CODES = 12
"""Text that looks like numbers or dates passes for categories if it has no more levels."""

ROWS_FOR_MEDIAN = 8192
MOST_NAMED = 5

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DISGUISES = {
    "numbers": r"[-+(]?[$€£]?\s?[-+]?(\d[\d, ]*\.?\d*|\.\d+)(e[-+]?\d+)?\s?[%$€£)]?",
    "dates or times": (
        rf"(\d+[-/.]\d+[-/.]\d+|\d{{4}}[-/ ](\d\d|q\d)|(\d+[- ]?)?{_MONTH}[- ]?[\d, -]+|\d+:\d\d)"
        r"([ t:][\d:.+ -]*\w*)?"
    ),
}


class Categories(NamedTuple):
    """A column as its distinct values in text, with `None` for a gap, and the place of each row."""

    levels: list[str | None]
    codes: np.ndarray
    is_declared: bool  # by the column's type

    @classmethod
    def of(cls, entries: list[Any], is_declared: bool) -> "Categories":
        places: dict[Any, int] = collections.defaultdict(lambda: len(places))
        codes = np.fromiter(map(places.__getitem__, entries), np.int32, len(entries))
        return cls(list(map(_as_text, places)), codes, is_declared)


def _as_text(value: Any) -> str | None:
    """The same for 3, 3.0 and "3", since a column's type can change with its gaps."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, float | np.floating):
        if value != value or value % 1 == 0:
            return None if value != value else str(int(value))
        is_single = abs(float(value)) < 1e38 and float(np.float32(value)) == float(value)
        return str(np.float32(value) if is_single else value)
    return None if value is None else str(value)


def _as_columns(argument: str, x: Any) -> Table | np.ndarray:
    """A table as it is, or an array as (N, C) floats."""
    if table := as_table(argument, x):
        return table._replace(is_series=False)
    array = to_floats(argument, x)
    return array[:, None] if array.ndim == 1 else array


def _split(
    argument: str, x: Table | np.ndarray, schema: Schema | None
) -> tuple[list[Any], np.dtype]:
    """Each column as floats or as `Categories`, as `schema` has it or else as its type suggests."""
    if not isinstance(x, Table):
        is_levels = (
            [isinstance(c, Levels) for c in schema.codings] if schema else [False] * x.shape[1]
        )
        return [
            Categories.of(c.tolist(), True) if k else c for c, k in zip(x.T, is_levels)
        ], x.dtype
    kinds = (isinstance(c, Levels) for c in schema.codings) if schema else itertools.repeat(None)
    entries = list(map(categories_of, x.columns, kinds))
    floats = table_to_floats(argument, x, [k for k, each in enumerate(entries) if each is None])
    numeric = iter(floats.T)
    return [next(numeric) if e is None else Categories.of(*e) for e in entries], floats.dtype


def learn_schema(parts: Iterable[tuple[Any, Any]]) -> Schema:
    """One schema for all the (table, weights) `parts`. Rows of no weight have no say."""
    tallies: list[_Tally] = []
    names, weight, n_rows = None, 0.0, 0
    for x, weights in parts:
        table = _as_columns("x", x)
        columns, _ = _split("x", table, None)
        own, size = getattr(table, "names", None), table.shape[0]
        if not tallies:
            names, tallies = own, [_Tally(isinstance(table, Table)) for _ in columns]
        require_columns("x", len(columns), own, len(tallies), names)
        weights = np.ones(size) if weights is None else np.ravel(to_floats("weights", weights))
        if len(weights) == size:  # or else the reader of the rows will object
            weights = np.where(weights > 0, weights, 0)
            weight, n_rows = weight + weights.sum(), n_rows + int(np.count_nonzero(weights))
            for tally, column in zip(tallies, columns):
                tally.add(column, weights)
    unit = min(1, weight / max(n_rows, 1))
    named = labels("x", len(tallies), names)
    schema = Schema(names, tuple(t.coding(n, unit) for t, n in zip(tallies, named)))
    sources = schema.sources
    if len(sources) > MAX_INPUTS >= len(tallies):
        widest, width = collections.Counter(sources).most_common(1)[0]
        raise ValueError(
            f"The levels and gaps of x make {len(sources)} inputs, over the limit of "
            f"{MAX_INPUTS}. Column {named[widest]!r} makes {width}: merge its rare levels, "
            "or drop it."
        )
    return schema


class _Tally:
    """What is known of one column, in memory that does not grow with its rows."""

    def __init__(self, is_table: bool) -> None:
        self.is_table = is_table
        self.levels: collections.Counter[str | None] = collections.Counter()
        self.medians: list[tuple[float, float]] = []  # of each part, with its weight
        self.gaps, self.is_declared = 0.0, False

    def add(self, column: Any, weights: np.ndarray) -> None:
        if isinstance(column, Categories):
            self.is_declared |= column.is_declared
            counts = np.bincount(column.codes, weights, len(column.levels))
            self.gaps += sum(n for level, n in zip(column.levels, counts) if level is None)
            for level, count in zip(column.levels, counts.tolist()):
                if count and level is not None:
                    self.levels[level] += count
            return
        is_gap = np.isnan(column)
        self.gaps += weights[is_gap].sum()
        known = np.flatnonzero(~is_gap & (weights > 0))
        if len(some := known[:: 1 + len(known) // ROWS_FOR_MEDIAN]):
            self.medians.append((_median(column[some], weights[some]), weights[known].sum()))

    def coding(self, name: str, unit: float) -> Numbers | Levels:
        if not (self.levels or self.medians) and self.is_table:  # whose type may yet be any
            return Levels(None, (None,))
        if not self.levels:
            typical = _median(*np.transpose(self.medians)) if self.medians else 0.0
            return Numbers(typical, bool(self.gaps))
        if self.medians:
            raise ValueError(
                f"Column {name!r} of x holds numbers in one place and text in another."
            )
        _require_categories(f"Column {name!r} of x", self, unit)
        counts = self.levels + collections.Counter({None: self.gaps})
        ordered = sorted(counts, key=lambda level: (level is None, level or ""))
        commonest = max(ordered, key=counts.__getitem__)
        # Two levels keep their order, so that codes of 0 and 1 are their own indicator.
        first = commonest if len(ordered) > 2 else ordered[0]
        return Levels(commonest, (first, *(level for level in ordered if level != first)))


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    order = values.argsort()
    running = weights[order].cumsum()
    return float(values[order[running.searchsorted(running[-1] / 2)]])


def _require_categories(column: str, tally: _Tally, unit: float) -> None:
    """Raise at text that holds something else. `unit` is the weight of one row."""
    counts: collections.Counter[Any] = tally.levels
    if len(counts) <= MOST_CODES:
        return
    some = list(counts)[:: 1 + len(counts) // 1000]
    for kind, pattern in _DISGUISES.items():
        alike = [level for level in some if re.fullmatch(pattern, level.strip(), re.IGNORECASE)]
        if len(alike) > 0.8 * len(some) and not tally.is_declared:
            raise ValueError(
                f"{column} holds {kind} as text, such as {alike[0]!r}. Convert them to numbers; "
                "or, if they are categories, give the column a categorical type."
            )
    if sum(count for count in counts.values() if count < 2 * unit) > counts.total() / 2:
        raise ValueError(
            f"{column} looks like identifiers: it has {len(counts)} levels, and most rows have one "
            "to themselves. Drop it."
        )


def require_columns(argument: str, width: int, names: Any, expected: int, their_names: Any) -> None:
    require_names(argument, names, their_names)
    if width != expected:
        raise ValueError(f"{argument} must have {expected} columns; got {width}.")


def encode(argument: str, schema: Schema, x: Any, counted: np.ndarray | None = None) -> np.ndarray:
    """The (N, Dx) inputs of a table. Warns of what `schema` has not seen, in `counted` rows."""
    table = _as_columns(argument, x)
    (size, width), names = table.shape, getattr(table, "names", None)
    require_columns(argument, width, names, len(schema.codings), schema.names)
    columns, dtype = _split(argument, table, schema)
    counted = np.ones(size, bool) if counted is None or counted.shape != (size,) else counted
    inputs, unseen, start = np.zeros((len(schema.sources), size), dtype), [], 0
    for name, coding, column in zip(labels("x", width, schema.names), schema.codings, columns):
        own = inputs[start : (start := start + len(coding.labels(name)))]
        if isinstance(coding, Numbers):
            is_gap = np.isnan(column)
            own[0], own[1:] = np.where(is_gap, coding.typical, column), is_gap
            new: list[Any] = [None] * bool(not coding.has_gaps and (is_gap & counted).any())
        else:
            place = {level: index for index, level in enumerate(coding.levels)}
            places = np.array([place.get(level, -1) for level in column.levels], int)[column.codes]
            new = [column.levels[code] for code in np.unique(column.codes[(places < 0) & counted])]
            places[places < 0] = place[coding.typical]
            own[places[places > 0] - 1, np.flatnonzero(places > 0)] = 1
        if new:
            listed = ["a gap" if level is None else repr(level) for level in new[:MOST_NAMED]]
            unseen.append(f"{name!r} ({', '.join(listed)}{' and more' * (len(new) > MOST_NAMED)})")
    if unseen:
        warn(
            f"{argument} holds values that training never saw, in column {'; '.join(unseen)}. Each "
            "is read as its column's median or commonest level.",
            UnseenValueWarning,
        )
    return inputs.T


def schema_for(parts: Sequence[tuple[Any, Any]], init: Any = None) -> Schema | None:
    """That of the model `init`; or if any of the (x, weights) `parts` is a table, theirs."""
    if (known := getattr(init, "schema", None)) and known.indicators:
        return known
    if not any(as_table("x", x) for x, _ in parts):
        return None
    require_levels("init", init)
    return learn_schema(parts)


def require_levels(argument: str, model: Any) -> None:
    """Raise if `model` has indicators, but no longer knows which levels they stand for."""
    if getattr(model, "schema", True) is None and model.columns.indicators:
        raise ValueError(
            f"{argument} has lost its levels, which do not pass through JAX transformations. Pass "
            "original.encode(x) in place of the table."
        )


def read_inputs(
    argument: str,
    x: Any,
    schema: Schema | None,
    read: Callable[[str, Any], Columns],
    counted: np.ndarray | None = None,
) -> Columns:
    """`x` by `schema`, if it has the user's own columns. Numbers already encoded go to `read`."""
    if schema is None:
        return read(argument, x)
    if not (table := as_table(argument, x)):
        return _read_array(argument, to_floats(argument, x), schema, read, counted)
    if table.is_series and len(schema.codings) > 1:  # one row, whose index holds the names
        if not schema.indicators or index_of(x) is None:
            return read(argument, x)
        return Columns(argument, encode(argument, schema, x.to_frame().T)[0], False, None)
    is_flat = table.is_series and not schema.indicators
    return Columns(argument, encode(argument, schema, x, counted), is_flat, table.names)


def _read_array(
    argument: str, x: Any, schema: Schema, read: Callable[[str, Any], Columns], counted: Any
) -> Columns:
    """An array is in the user's own columns only if those are numbers, some with gaps."""
    width = len(schema.codings)
    rows = x.shape if width == 1 and x.ndim < 2 else x.shape[:-1]
    is_numeric = all(isinstance(coding, Numbers) for coding in schema.codings)
    if not (schema.indicators and is_numeric and x.shape[len(rows) :] in ((), (width,))):
        return read(argument, x)
    if is_opaque(x):
        raise ValueError(
            f"{argument} is traced or sharded, so it must be model.encode({argument})."
        )
    inputs = encode(argument, schema, np.reshape(jax.device_get(x), (-1, width)), counted)
    return Columns(argument, inputs.reshape(*rows, inputs.shape[-1]), False, None)


def require_encoded(inputs: Columns, indicators: Sequence[int]) -> None:
    """Raise unless `inputs` are finite, with no raw codes in the place of `indicators`."""
    if not readable(xp.isfinite(inputs.values).all()):
        inputs.require_finite(for_gaps=TABLES_TAKE_GAPS)
    if (
        indicators
        and readable(abs(inputs.values[..., np.array(indicators)] - 0.5).max(initial=0)) > 0.5
    ):
        raise ValueError(
            f"{inputs.argument} must be a table, or what model.encode makes of one, where the "
            "indicators of levels and gaps lie in [0, 1]."
        )
