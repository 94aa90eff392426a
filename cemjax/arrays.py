"""From what users hold (lists, arrays, tables) to arrays of floats, or to a clear error."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cemjax.trees import is_traced

_NUMERIC = "biuf"


def stays_on_device(*values: Any) -> bool:
    """Whether the host must not read these: they are traced, or split over several devices."""
    return any(
        isinstance(value, jax.Array) and (is_traced(value) or not value.is_fully_replicated)
        for value in values
    )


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


def require_finite(
    name: str, array: np.ndarray, names: Sequence[str] | None = None, first_row: int = 0
) -> None:
    """Raise at the first entry of `array` that is not finite."""
    finite = np.isfinite(array)
    if not finite.all():
        index = np.argwhere(~np.atleast_1d(finite))[0]
        cause = "NaN or missing" if np.isnan(np.atleast_1d(array)[*index]) else "infinite"
        index[0] += first_row
        raise ValueError(f"{name} must be finite, but {describe_entry(index, names)} is {cause}.")


def require_paired(x: Any, y: Any) -> None:
    """Raise if two pandas objects hold the same rows in different orders."""
    if not (hasattr(x, "iloc") and hasattr(y, "iloc")) or x.index.equals(y.index):
        return
    if len(x) == len(y) and x.index.is_unique and x.index.isin(y.index).all():
        raise ValueError(
            "x and y have the same index labels in different orders. Pair them by label with "
            "y.loc[x.index], or by position with y.to_numpy()."
        )


def require_names(name: str, found: Sequence[str] | None, expected: Sequence[str] | None) -> None:
    """Raise if both sides name their columns and the names differ."""
    if found and expected and tuple(found) != tuple(expected):
        cause = "are in another order" if sorted(found) == sorted(expected) else "differ"
        raise ValueError(
            f"The columns of {name} {cause}: got {list(found)}, but expected {list(expected)}."
        )
