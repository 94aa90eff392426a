"""The input edge of a query: check what the user passed against a model, and centre it."""

import math
from typing import Any

import numpy as np

from cemjax._backend.trees import stays_on_device
from cemjax.data.arrays import read_columns, to_floats
from cemjax.data.packing import centre
from cemjax.data.tables import Indexes, require_paired
from cemjax.model.model import Predictor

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
    return read_centred("x", x, model.whitening.x.origin, model.flat.x, model.names.x)


def read_centred(
    argument: str, value: Any, origin: Any, flat: bool, names: tuple[str, ...] | None
) -> Any:
    """`value` as (..., C) rows less the (C,) `origin`, in its dtype. Only y may be infinite."""
    width = len(origin)

    def is_flat(array: Any, is_table: bool) -> bool:
        is_vector = width == 1 and array.ndim <= 1 and array.shape != (1,)
        return is_vector or (flat and not is_table)

    columns = read_columns(argument, value, is_flat)
    shape = columns.values.shape
    if shape[-1:] != (width,):
        raise ValueError(
            f"{argument} must have {width} column{'s' * (width > 1)}, as shape (..., {width}); "
            f"got shape {shape}."
        )
    if width > 1 or argument == "x":  # one output cannot be confused with another
        columns.require_names(names)
    if not stays_on_device(columns.values):
        columns._replace(names=names).require_finite(infinite_ok=argument == "y")
    return centre([columns.values.reshape(-1, width)], origin).T.reshape(shape)


def pair_rows(argument: str, value: Any, rows: Any, earlier: Indexes = ()) -> Indexes:
    """`require_paired` for a `value` read as (..., C) `rows`. A lone row's index names columns."""
    return require_paired({argument: value}, earlier) if rows.ndim > 1 else earlier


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
