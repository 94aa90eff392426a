"""From what users hold (lists, arrays, tables) to arrays of floats, or to a clear error."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cemjax._backend.trees import is_traced, stays_on_device

_NUMERIC = "biuf"


def column_names(value: Any) -> tuple[str, ...] | None:
    """The names of a table's columns, or of a series, unless they only count from zero."""
    names = list(value.columns if hasattr(value, "columns") else [getattr(value, "name", None)])
    if names in ([None], list(range(len(names)))):
        return None
    return tuple(map(str, names))


def describe_entry(index: Sequence[int], names: Sequence[str] | None) -> str:
    """Such as "row 3, column 'age'"."""
    if len(index) == 2:
        return f"row {index[0]}, column {names[index[1]] if names else int(index[1])!r}"
    return f"row {index[0]}" if len(index) == 1 else f"index {tuple(map(int, index))}"


def to_floats(name: str, value: Any) -> Any:
    """`value` as a float32 or float64 array, with NaN where entries are missing or masked.

    The result is a NumPy array, unless `value` stays on its device.
    """
    if isinstance(value, list | tuple) and value and is_traced(value[0], value[-1]):
        value = jnp.asarray(value)
    array = value if stays_on_device(value) else _to_numpy(name, value)
    if array.dtype == object:
        return _from_objects(name, array, column_names(value))
    if array.dtype.kind not in _NUMERIC and not jnp.issubdtype(array.dtype, jnp.floating):
        kind = {"c": "complex numbers", "M": "dates", "m": "durations"}.get(array.dtype.kind)
        raise ValueError(
            f"{name} must hold real numbers, but holds {kind or 'text'} ({array.dtype}), from "
            "row 0 on. Convert or encode it first."
        )
    dtype = np.float64 if array.dtype.itemsize > 4 or array.dtype in ("i4", "u4") else np.float32
    if isinstance(array, np.ndarray):
        return np.ma.filled(array.astype(dtype, copy=False), np.nan)
    return array.astype(jax.dtypes.canonicalize_dtype(dtype))


def _to_numpy(name: str, value: Any) -> np.ndarray:
    if isinstance(value, Mapping):
        raise ValueError(f"{name} is a mapping. Pass an array, or a table such as a DataFrame.")
    if hasattr(value, "toarray"):
        raise ValueError(f"{name} is a sparse matrix. Pass {name}.toarray().")
    if hasattr(value, "iloc"):  # pandas would box mixed or nullable columns, entry by entry
        dtypes = list(value.dtypes) if value.ndim == 2 else [value.dtype]
        if all(dtype.kind in _NUMERIC for dtype in dtypes):
            narrow = all(dtype == np.float32 for dtype in dtypes)
            return value.to_numpy(np.float32 if narrow else np.float64, na_value=np.nan)
        return value.astype(object).to_numpy(na_value=None)
    try:
        array = value if np.ma.isMaskedArray(value) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, but its rows differ in length.") from error
    return np.asarray(value, object) if array.dtype.kind in "US" else array


def _from_objects(name: str, array: np.ndarray, names: Sequence[str] | None) -> np.ndarray:
    for index, entry in np.ndenumerate(array):
        is_real = isinstance(entry, numbers.Real | np.bool_) or hasattr(entry, "as_integer_ratio")
        if not is_real and entry is not None:
            raise ValueError(
                f"{name} must hold real numbers, but {describe_entry(index, names)} is {entry!r}. "
                "Convert dates to numbers and encode categories (pandas.get_dummies) first."
            )
    return array.astype(np.float64)


class Columns(NamedTuple):
    """An argument of a fit or a query, as (..., C) floats."""

    argument: str
    values: Any
    flat: bool  # whether it came without the column axis
    names: tuple[str, ...] | None

    def require_names(self, expected: Sequence[str] | None) -> None:
        """Raise if both sides name their columns and the names differ."""
        if self.names and expected and self.names != tuple(expected):
            cause = "are in another order" if sorted(self.names) == sorted(expected) else "differ"
            raise ValueError(
                f"The columns of {self.argument} {cause}: got {list(self.names)}, but expected "
                f"{list(expected)}."
            )

    def require_finite(self, first_row: int = 0, infinite_ok: bool = False) -> None:
        """Raise at the first entry that is not finite."""
        shown = np.atleast_1d(self.values[..., 0] if self.flat else self.values)
        if (wrong := np.isnan(shown) if infinite_ok else ~np.isfinite(shown)).any():
            index = np.argwhere(wrong)[0]
            cause = "NaN or missing" if np.isnan(shown[*index]) else "infinite"
            index[0] += first_row
            raise ValueError(
                f"{self.argument} must {'hold numbers' if infinite_ok else 'be finite'}, but "
                f"{describe_entry(index, self.names)} is {cause}."
            )


def read_columns(argument: str, value: Any, is_flat: Callable[[Any], bool]) -> Columns:
    """The one reader. `is_flat` tells from the array whether it lacks a column axis."""
    array = to_floats(argument, value)
    flat = is_flat(array)
    # A series that has a column axis is one row of a table, and its index holds the names.
    is_row = hasattr(value, "iloc") and array.ndim == 1 and not flat and len(array) > 1
    names = column_names(value.to_frame().T if is_row else value)
    return Columns(argument, array[..., None] if flat else array, flat, names)


def require_paired(x: Any, y: Any) -> None:
    """Raise if two pandas objects hold the same rows in different orders."""
    if not (hasattr(x, "iloc") and hasattr(y, "iloc")) or x.index.equals(y.index):
        return
    if len(x) == len(y) and x.index.is_unique and x.index.isin(y.index).all():
        raise ValueError(
            "x and y have the same index labels in different orders. Pair them by label with "
            "y.loc[x.index], or by position with y.to_numpy()."
        )
