"""The input edge of a query: check what the user passed against a model, and centre it."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from cemjax.arrays import (
    column_names,
    describe_entry,
    require_finite,
    require_names,
    stays_on_device,
    to_floats,
)
from cemjax.model import Predictor

Shape = tuple[int, ...]


def require_single(model: Predictor) -> None:
    """Raise unless `model` is one model."""
    if not hasattr(model, "mixture_at"):
        hint = " Pass result.model." if hasattr(model, "model") else ""
        raise TypeError(f"model must be a Model or an Ensemble; got {type(model).__name__}.{hint}")
    if batch := model.whitening.y.scale.shape[:-1]:
        raise ValueError(
            f"model is a batch of shape {batch}, but a query takes one model. Pick one with "
            "result[i].model, or map the query over the batch with jax.vmap."
        )


def read_x(model: Predictor, x: Any) -> Any:
    """`x` as centred (..., Dx) rows in the model's dtype; NumPy unless it stays on its device."""
    require_single(model)
    return read("x", x, model.whitening.x.origin, model.flat.x, model.names.x, finite=True)


def read_y(model: Predictor, y: Any) -> Any:
    """`y` as centred (..., Dy) rows, like `read_x`. Infinities pass."""
    return read("y", y, model.whitening.y.origin, model.flat.y, model.names.y)


def read(
    name: str,
    value: Any,
    origin: Any,
    flat: bool,
    names: Sequence[str] | None,
    finite: bool = False,
) -> Any:
    """`value` as (..., C) rows less the (C,) `origin`, in the dtype of `origin`."""
    width = len(origin)
    array = to_floats(name, value)
    is_table = hasattr(value, "columns")
    if (flat and not is_table) or (width == 1 and array.ndim <= 1 and array.shape != (1,)):
        array = array[..., None]
    if array.shape[-1:] != (width,):
        raise ValueError(
            f"{name} must have {width} column{'s' * (width > 1)}, as shape (..., {width}); "
            f"got shape {array.shape}."
        )
    if width > 1 or name == "x":  # one output cannot be confused with another
        require_names(name, _labels(value, width), names)
    if stays_on_device(array):
        return (array - jnp.expand_dims(origin, range(array.ndim - 1))).astype(origin.dtype)
    if not np.isfinite(array).all():
        shown = array[..., 0] if flat else array
        (require_finite if finite else _require_numbers)(name, shown, names)
    if stays_on_device(origin):
        return jnp.asarray(array, origin.dtype) - jnp.expand_dims(origin, range(array.ndim - 1))
    return _centre_on_host(array, np.asarray(origin))


def _labels(value: Any, width: int) -> tuple[str, ...] | None:
    """Column names. A series of several columns is one row of a table, and its index has them."""
    if width > 1 and hasattr(value, "iloc") and value.ndim == 1:
        return column_names(value.to_frame().T)
    return column_names(value)


def _require_numbers(name: str, array: np.ndarray, names: Sequence[str] | None) -> None:
    missing = np.argwhere(np.isnan(np.atleast_1d(array)))
    if len(missing):
        raise ValueError(
            f"{name} must hold numbers, but {describe_entry(missing[0], names)} is NaN or missing. "
            "Use `marginal` to leave an output out."
        )


def _centre_on_host(array: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Subtract in the wider precision, and only then round.

    The result is laid out by columns, as the kernels read it and as NumPy loops fastest.
    """
    columns = array.reshape(-1, len(origin)).T
    centred = np.empty(columns.shape, origin.dtype)
    with np.errstate(over="ignore"):  # whitening clips what overflows
        np.subtract(columns, origin[:, None], out=centred, order="C")
    return centred.T.reshape(array.shape)


def find_column(name: str, label: Any, width: int, names: Sequence[str] | None) -> int:
    """The position of the column that `label` names or counts."""
    if isinstance(label, str) and names and label in names:
        return names.index(label)
    if hasattr(label, "__index__") and np.ndim(label) == 0 and -width <= label < width:
        return operator.index(label) % width
    choices = f"0 to {width - 1}" + (f", or {list(names)}" if names else "")
    raise ValueError(f"{name} refers to column {label!r}, but the columns are {choices}.")


def read_probabilities(name: str, value: Any) -> Any:
    """`value` as an array, checked to lie in [0, 1] unless it is traced."""
    array = to_floats(name, value)
    if not stays_on_device(array):
        outside = array[~((array >= 0) & (array <= 1))]
        if outside.size:
            raise ValueError(f"{name} must lie in [0, 1]; got {outside[0]:g}.")
    return array


def require_aligned(name: str, shape: Shape, flat: bool, rows: Shape, flat_rows: bool) -> None:
    """Raise unless values for rows of `shape` broadcast against `rows`, and are meant to.

    Without a column axis, (N, 1) against (N,) could be N pairs or an N x N grid. Guessing would
    make the rank of a result depend on N.
    """
    try:
        np.broadcast_shapes(shape, rows)
    except ValueError:
        raise ValueError(
            f"{name} has rows of shape {shape}, which do not match the rows of x, {rows}. Give "
            f"one for each row, or put a grid of {name} on leading axes."
        ) from None
    stray_axis = (flat and shape == (*rows, 1)) or (flat_rows and rows == (*shape, 1))
    if stray_axis and math.prod(rows) > 1:
        raise ValueError(
            f"{name} has rows of shape {shape} and x has {rows}, which would pair every {name} "
            "with every x. Drop the last axis with [..., 0]; or, for a grid, give both the same "
            f"rank, as in x[:, None] and {name}[None, :]."
        )
