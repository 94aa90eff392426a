"""From checked rows to tables: centred in their own precision, cast down, and padded."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from cemjax.data import Data
from cemjax.survey import Extent
from cemjax.table import Table


def choose_origin(data: Data) -> np.ndarray:
    """(..., Dx + Dy) values in the thick of the data, where casting down would lose digits."""
    shape = (*data.x.shape[:-2], data.n_inputs + data.n_outputs)
    if data.on_device or data.dtype == np.result_type(data.x, data.y) or data.n_rows == 0:
        return np.zeros(shape, data.dtype)
    fractions = np.arange(1, 18, 2) / 18
    if data.weights is None:
        rows = np.broadcast_to((fractions * data.n_rows).astype(int), (*shape[:-1], 9))
    else:
        ranks = (fractions * data.present.sum(-1, keepdims=True)).astype(int)
        rows = np.take_along_axis(np.argsort(~data.present, -1, stable=True), ranks, -1)
    few = np.concatenate([np.take_along_axis(a, rows[..., None], -2) for a in data[:2]], -1)
    with np.errstate(over="ignore"):
        origin = np.sort(few, -2)[..., 4, :].astype(data.dtype)
    # A column too small for the cast would pass for zeros; a NaN origin marks it as invalid.
    least, seen = np.finfo(data.dtype).tiny / np.finfo(data.dtype).eps, abs(few).max(-2)
    if ((seen > 0) & (seen < least)).any():
        largest = np.concatenate([np.fmax.reduce(abs(array), -2) for array in data[:2]], -1)
        origin[(largest > 0) & (largest < least)] = np.nan
    return origin


def pack(pieces: Sequence[Data], origin: np.ndarray, capacity: int, n_scores: int) -> Table:
    """The rows of `pieces`, centred, in a table of NumPy arrays padded to `capacity`."""
    *stack, width = origin.shape
    n_inputs = pieces[0].n_inputs
    values = np.zeros((*stack, width, capacity), origin.dtype)
    weights = np.zeros((*stack, n_scores, capacity), origin.dtype)
    filled, stretch = 0, max(256, 2**16 // width)  # transposing is quick only within the cache
    with np.errstate(over="ignore", invalid="ignore"):
        for piece in pieces:
            for start in range(0, piece.n_rows, stretch):
                part = piece.rows(start, start + stretch)
                rows = slice(filled, filled := filled + part.n_rows)
                for array, columns in ((part.x, np.s_[:n_inputs]), (part.y, np.s_[n_inputs:])):
                    np.subtract(array.mT, origin[..., columns, None], values[..., columns, rows])
                weights[..., int(part.held_out), rows] = 1 if part.weights is None else part.weights
    if any(piece.weights is not None for piece in pieces):
        np.copyto(values, 0, where=(weights == 0).all(-2, keepdims=True))
    return Table(values, weights, n_inputs)  # type: ignore[arg-type]


def pack_on_device(pieces: Sequence[Data], multiple: int = 1) -> Table:
    """`pack` for rows that the host cannot read: not centred, and padded to a `multiple`."""
    dtype, n_scores = pieces[0].dtype, len(pieces)
    values, weights = [], []
    for piece in pieces:
        values.append(jnp.concatenate([piece.x.astype(dtype).mT, piece.y.astype(dtype).mT], -2))
        counts = jnp.ones_like(values[-1][..., 0, :]) if piece.weights is None else piece.weights
        scores = [
            counts if k == piece.held_out else jnp.zeros_like(counts) for k in range(n_scores)
        ]
        weights.append(jnp.stack(scores, -2).astype(dtype))
    padding = [(0, 0)] * (values[0].ndim - 1) + [(0, -sum(p.n_rows for p in pieces) % multiple)]
    values_, weights_ = (
        jnp.pad(jnp.concatenate(parts, -1), padding) for parts in (values, weights)
    )
    return Table(values_, weights_, pieces[0].n_inputs)


def require_in_range(data: Data, origin: np.ndarray, extent: Extent) -> None:
    """Raise if a column is lost in the cast down."""
    limits = np.finfo(origin.dtype)
    size = np.maximum(abs(origin), np.maximum(abs(extent.low), abs(extent.high)))
    for column in np.flatnonzero(~((size > limits.tiny / limits.eps) & (size < limits.max / 4))):
        side, index = (0, column) if column < data.n_inputs else (1, column - data.n_inputs)
        if size[column] != 0 or (data.x, data.y)[side][data.present, index].any():
            names = data.names[side]
            raise ValueError(
                f"Column {names[index] if names else int(index)!r} of {'xy'[side]} is too large or "
                f"too small for {origin.dtype}. Rescale it, or set jax_enable_x64."
            )
