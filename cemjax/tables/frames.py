"""Tables and series of pandas, polars and pyarrow: their columns, names and row labels.

Only this module knows those libraries, and it imports narwhals only once it may have met one.
"""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

NUMERIC = "biuf"

_PLAIN = np.ndarray | jax.Array | list | tuple | np.generic | numbers.Number | None

Indexes = tuple[tuple[str, Any], ...]
"""The pandas indexes of arguments whose rows go together, each after its argument's name."""


class Table(NamedTuple):
    """A table, or a series as a table of one column.

    Attributes:
        columns: narwhals series.
        labels: what the user's library calls each column; not always text.
    """

    columns: list[Any]
    labels: list[Any]
    n_rows: int
    is_series: bool

    @property
    def names(self) -> tuple[str, ...] | None:
        return as_names(self.labels)

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_rows, len(self.columns)

    def to_numpy(self, argument: str) -> np.ndarray:
        """(N, C), or (N,) for a series: floats with NaN for nulls, or else objects with `None`."""
        columns = [_entries(argument, *each) for each in zip(self.columns, self.labels)]
        dtypes = {column.dtype for column in columns}
        dtype: type = np.float32 if dtypes == {np.dtype(np.float32)} else np.float64
        if any(each.kind not in NUMERIC for each in dtypes):
            dtype = object
        if self.is_series:
            return columns[0].astype(dtype, copy=False)
        if any(column.ndim > 1 for column in columns):
            raise ValueError(f"{argument} has a column of arrays. Give each entry its own column.")
        return np.array(columns, dtype).reshape(len(columns), self.n_rows).T


def as_table(argument: str, value: Any) -> Table | None:
    """`value` as a `Table`, if it is a table or a series."""
    if isinstance(value, _PLAIN):
        return None
    import narwhals.stable.v2 as nw

    labels, pyarrow = None, nw.dependencies.get_pyarrow()
    if nw.dependencies.is_pandas_like_dataframe(value):
        # pandas allows repeated labels, which narwhals does not.
        labels, value = list(value.columns), value.set_axis(range(value.shape[1]), axis=1)
    elif pyarrow and isinstance(value, pyarrow.RecordBatch):
        value = pyarrow.table(value)
    elif pyarrow and isinstance(value, pyarrow.Array):
        value = pyarrow.chunked_array([value])
    table = nw.from_native(value, allow_series=True, pass_through=True)
    if isinstance(table, nw.LazyFrame):
        raise ValueError(f"{argument} is a lazy table. Pass {argument}.collect().")
    if isinstance(table, nw.DataFrame):
        return Table(list(table.iter_columns()), labels or table.columns, len(table), False)
    if isinstance(table, nw.Series):
        return Table([table], [table.name], len(table), True)
    return None


def as_names(labels: list[Any]) -> tuple[str, ...] | None:
    """Column labels as text, unless there is none or they only count from zero."""
    if labels in ([None], [""], list(range(len(labels)))):
        return None
    return tuple(map(str, labels))


def times_error(argument: str, found: str, dtype: Any) -> ValueError:
    """Times are refused because their ticks depend on a unit, which can differ at a query."""
    return ValueError(
        f"{argument} must hold real numbers, but {found} dates or durations ({dtype}). Convert "
        "them to numbers in a unit of your choice first, such as days since a fixed date."
    )


def _entries(argument: str, column: Any, label: Any) -> np.ndarray:
    import narwhals.stable.v2 as nw

    if column.dtype.is_temporal():
        found = f"column {label!r} holds" if as_names([label]) else "holds"
        raise times_error(argument, found, column.dtype)
    if column.dtype in (nw.Boolean, nw.Decimal, nw.Int128, nw.UInt128):
        column = column.cast(nw.Float64)  # NumPy has no nullable form of these but objects
    entries = column.to_numpy()
    if entries.dtype.kind in NUMERIC:
        return entries
    entries = entries.astype(object)
    entries[column.is_null().to_numpy()] = None
    return entries


def categories_of(column: Any, is_categorical: bool | None) -> tuple[list[Any], bool] | None:
    """A column's entries, with `None` for gaps, and whether its type declares them categories.

    Unless it `is_categorical`, or that is unknown and it holds text, the result is `None`.
    """
    import narwhals.stable.v2 as nw

    is_declared = column.dtype in (nw.Categorical, nw.Enum)
    may_be_text = is_declared or column.dtype in (nw.String, nw.Object)
    if is_categorical is False or not (is_categorical or may_be_text):
        return None
    # Gaps go first, since with them pandas would give the other entries another type.
    known = iter(column.drop_nulls().to_list())
    entries = [None if is_gap else next(known) for is_gap in column.is_null().to_numpy().tolist()]
    kinds = set(map(type, entries))
    is_text = any(issubclass(kind, str) for kind in kinds)
    is_usable = all(kind.__hash__ for kind in kinds) and (is_categorical or is_declared or is_text)
    return (entries, is_declared) if is_usable else None


def index_of(value: Any) -> Any:
    """The row labels of a pandas object; `None` for anything else."""
    if isinstance(value, _PLAIN):
        return None
    from narwhals.dependencies import is_pandas_like_dataframe, is_pandas_like_series

    return value.index if is_pandas_like_dataframe(value) or is_pandas_like_series(value) else None


def require_paired(arguments: Mapping[str, Any], earlier: Indexes = (), where: str = "") -> Indexes:
    """Raise if any two `arguments`, or one and an `earlier` one, hold their rows in other orders.

    Returns:
        The indexes of them all, against which to check what comes later.
    """
    indexes = earlier
    for name, value in arguments.items():
        if (index := index_of(value)) is None:
            continue
        for first, other in indexes:
            if _is_reordered(other, index):
                raise ValueError(
                    f"{where}{first} and {name} have the same index labels in different orders. "
                    f"Pair them by label with {name}.loc[{first}.index], or by position with "
                    f"{name}.to_numpy()."
                )
        indexes += ((name, index),)
    return indexes


def _is_reordered(first: Any, second: Any) -> bool:
    if len(first) != len(second) or first.equals(second):
        return False
    # As codes, labels can be sorted even if they are repeated, missing or of mixed types.
    codes = first.append(second).factorize()[0].reshape(2, -1)
    return not np.array_equal(*codes) and np.array_equal(*np.sort(codes))
