"""From what users hold (lists, arrays, tables) to arrays of floats, or to a clear error."""

import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cemjax._backend import xp
from cemjax._backend.placement import is_opaque, stays_on_device
from cemjax._backend.trees import is_traced, readable
from cemjax.tables.frames import NUMERIC, Table, as_names, as_table, index_of, times_error

TABLES_TAKE_GAPS = " A model that is fitted to a table, such as a DataFrame, takes gaps."


def describe_entry(index: Sequence[int], names: Sequence[str] | None) -> str:
    """Such as "row 3, column 'age'"."""
    if len(index) == 2:
        return f"row {index[0]}, column {names[index[1]] if names else int(index[1])!r}"
    return f"row {index[0]}" if len(index) == 1 else f"index {tuple(map(int, index))}"


def first_true(mask: Any) -> list[int] | None:
    """The index of the first true entry, if any. Only that leaves the device."""
    if not readable(mask.any()):
        return None
    return list(map(int, np.unravel_index(readable(mask.argmax()), mask.shape)))


def to_floats(name: str, value: Any) -> Any:
    """`value` as a float32 or float64 array, with NaN where entries are missing or masked.

    The result is a NumPy array, unless `value` stays on its device.
    """
    return _to_floats(name, value, as_table(name, value))


def table_to_floats(name: str, table: Table, chosen: Sequence[int]) -> np.ndarray:
    """(N, C), of the `chosen` columns."""
    columns, labels = ([each[k] for k in chosen] for each in (table.columns, table.labels))
    return _to_floats(name, None, table._replace(columns=columns, labels=labels))


def _to_floats(name: str, value: Any, table: Table | None) -> Any:
    if isinstance(value, list | tuple) and value and is_traced(value[0], value[-1]):
        value = jnp.asarray(value)
    if table:
        array = table.to_numpy(name)
    elif _can_stay(value):
        array = value
    else:
        array = _to_numpy(name, value)
    kind, size = array.dtype.kind, array.dtype.itemsize
    if kind == "O":
        return _from_objects(name, array, table.names if table else None)
    if kind in "mM":
        raise times_error(name, "holds", array.dtype)
    if kind not in NUMERIC and not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(
            f"{name} must hold real numbers, but holds "
            f"{'complex numbers' if kind == 'c' else 'text'} ({array.dtype}), from row 0 on. "
            "Convert or encode it first."
        )
    dtype = np.float64 if size > (2 if kind in "iu" else 4) else np.float32
    if isinstance(array, np.ndarray):
        return np.ma.filled(array.astype(dtype, copy=False), np.nan)
    return array.astype(jax.dtypes.canonicalize_dtype(dtype))


def _can_stay(value: Any) -> bool:
    """Integers that float32 would round must come to the host, which centres them first."""
    if not isinstance(value, jax.Array) or not stays_on_device(value):
        return False
    if is_opaque(value) or value.dtype.kind not in "iu":
        return True
    return max(abs(int(end)) for end in readable((value.min(), value.max()))) < 2**24


def has_mask(value: Any) -> bool:
    """Whether `value` is a masked array, or lists one at any depth."""
    level = [value]
    while True:
        kinds = set(map(type, level))
        if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
            return True
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            return False
        lists = (each for each in level if isinstance(each, list | tuple))
        level = list(itertools.chain.from_iterable(lists))


def _to_numpy(name: str, value: Any) -> np.ndarray:
    if isinstance(value, Mapping):
        raise ValueError(f"{name} is a mapping. Pass an array, or a table such as a DataFrame.")
    if hasattr(value, "toarray"):
        raise ValueError(f"{name} is a sparse matrix. Pass {name}.toarray().")
    if isinstance(value, list | tuple) and has_mask(value):  # NumPy would drop the masks
        value = [to_floats(name, each) for each in value]
    value = readable(value) if isinstance(value, jax.Array) else value
    try:
        array = value if np.ma.isMaskedArray(value) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, but its rows differ in length.") from error
    return np.asarray(value, object) if array.dtype.kind in "US" else array


def _from_objects(name: str, array: np.ndarray, names: Sequence[str] | None) -> np.ndarray:
    array = np.ma.filled(array, np.nan)
    for index, entry in np.ndenumerate(array):
        is_real = isinstance(entry, numbers.Real | np.bool_) or hasattr(entry, "as_integer_ratio")
        # NumPy counts its durations among the integers.
        if (not is_real and entry is not None) or isinstance(entry, np.timedelta64):
            raise ValueError(
                f"{name} must hold real numbers, but {describe_entry(index, names)} is {entry!r}. "
                "Convert dates to numbers. Text and categorical types can be columns of x, if it "
                "is a table."
            )
    return array.astype(np.float64)


def require_names(argument: str, names: Any, expected: Sequence[str] | None) -> None:
    """Raise if both sides name their columns and the names differ."""
    if names and expected and names != tuple(expected):
        cause = "are in another order" if sorted(names) == sorted(expected) else "differ"
        raise ValueError(
            f"The columns of {argument} {cause}: got {list(names)}, but expected {list(expected)}."
        )


class Columns(NamedTuple):
    """An argument of a fit or a query, as (..., C) floats."""

    argument: str
    values: Any
    flat: bool  # whether it came without the column axis
    names: tuple[str, ...] | None

    def require_finite(
        self, first_row: int = 0, infinite_ok: bool = False, for_gaps: str = ""
    ) -> None:
        """Raise at the first entry that is not finite, with any advice `for_gaps`."""
        shown = xp.atleast_1d(self.values[..., 0] if self.flat else self.values)
        if index := first_true(xp.isnan(shown) if infinite_ok else ~xp.isfinite(shown)):
            is_missing = first_true(xp.isnan(shown)) == index
            cause = "NaN or missing" if is_missing else "infinite"
            advice = for_gaps * (cause != "infinite")
            index[0] += first_row
            raise ValueError(
                f"{self.argument} must {'hold numbers' if infinite_ok else 'be finite'}, but "
                f"{describe_entry(index, self.names)} is {cause}.{advice}"
            )


def read_columns(argument: str, value: Any, is_flat: Callable[[Any, bool], bool]) -> Columns:
    """The one reader.

    `is_flat` tells whether the array lacks a column axis, given also whether it was a 2-D table.
    """
    table = as_table(argument, value)
    array = _to_floats(argument, value, table)
    flat = is_flat(array, table is not None and not table.is_series)
    array, names = array[..., None] if flat else array, table.names if table else None
    if table and array.ndim == 1 and len(array) > 1:
        # A series that has a column axis is one row of a table, and its index holds the names.
        names = None if (index := index_of(value)) is None else as_names(list(index))
    if names and array.shape[-1:] != (len(names),):  # they name something other than columns
        names = None
    return Columns(argument, array, flat, names)


def read_rows_of(argument: str, value: Any, width: int, flat: bool) -> Columns:
    """(..., `width`) values for a query, where a model fitted to `flat` ones takes no last axis."""

    def is_flat(array: Any, is_table: bool) -> bool:
        is_vector = width == 1 and array.ndim <= 1 and array.shape != (1,)
        return is_vector or (flat and not is_table)

    columns = read_columns(argument, value, is_flat)
    if (shape := columns.values.shape)[-1:] != (width,):
        raise ValueError(
            f"{argument} must have {width} column{'s' * (width > 1)}, as shape (..., {width}); "
            f"got shape {shape}."
        )
    return columns
