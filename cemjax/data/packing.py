"""From checked data to `Rows`: centred in their own precision, cast down, and padded."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cemjax._backend import xp
from cemjax._backend.placement import is_opaque, stays_on_device
from cemjax._backend.trees import readable
from cemjax.data.checks import Data
from cemjax.data.rows import Rows


def choose_origin(data: Data) -> np.ndarray:
    """(..., Dx + Dy) values in the thick of the data, where casting down would lose digits."""
    shape = (*data.x.shape[:-2], data.n_inputs + data.n_outputs)
    if (
        is_opaque(data.arrays)
        or data.dtype == np.result_type(data.x.dtype, data.y.dtype)
        or data.n_rows == 0
    ):
        return np.zeros(shape, data.dtype)
    fractions = np.arange(1, 18, 2) / 18
    if data.weights is None:
        rows = np.broadcast_to((fractions * data.n_rows).astype(int), (*shape[:-1], 9))
    else:
        ranks = (fractions * readable(data.present.sum(-1, keepdims=True))).astype(int)
        rows = readable(xp.take_along_axis(xp.argsort(~data.present, -1, stable=True), ranks, -1))
    few = np.concatenate(
        readable([xp.take_along_axis(a, rows[..., None], -2) for a in data[:2]]), -1
    )
    with np.errstate(over="ignore"):
        origin = np.sort(few, -2)[..., 4, :].astype(data.dtype)
    # A column too small for the cast would pass for zeros; a NaN origin marks it as invalid.
    least, seen = np.finfo(data.dtype).tiny / np.finfo(data.dtype).eps, abs(few).max(-2)
    if ((seen > 0) & (seen < least)).any():
        largest = np.concatenate(
            readable([xp.where(xp.isnan(array), 0, abs(array)).max(-2) for array in data[:2]]), -1
        )
        origin[(largest > 0) & (largest < least)] = np.nan
    return origin


def centre(parts: Sequence[Any], origin: Any, capacity: int | None = None) -> Any:
    """(..., n, C) parts less (..., C) `origin`, in its dtype, as (..., C, capacity) columns."""
    n_rows = sum(part.shape[-2] for part in parts)
    capacity = n_rows if capacity is None else capacity
    if stays_on_device(parts, origin):
        joined = jnp.concatenate([_shifted(part, origin) for part in parts], -1)
        return xp.pad(joined, (0, capacity - n_rows)) if capacity > n_rows else joined

    origin = readable(origin)[..., None]
    columns = np.empty((*origin.shape[:-1], capacity), origin.dtype)
    filled, stretch = 0, max(256, 2**16 // origin.shape[-2])  # transposing is quick only in cache
    with np.errstate(over="ignore", invalid="ignore"):
        for part in parts:
            for start in range(0, part.shape[-2], stretch):
                some = part[..., start : start + stretch, :].mT
                np.subtract(
                    some, origin, columns[..., filled : (filled := filled + some.shape[-1])]
                )
    columns[..., n_rows:] = 0
    return columns


def _shifted(part: Any, origin: Any) -> Any:
    if not stays_on_device(part, origin):
        return centre([part], origin)
    return jnp.asarray(part, origin.dtype).mT - origin[..., None]


def pack(pieces: Sequence[Data], origin: Any, capacity: int, n_scores: int = 1) -> Rows:
    """The rows of `pieces`, padded to `capacity`: NumPy arrays where the host can read them."""
    x_origin, y_origin = origin[..., : pieces[0].n_inputs], origin[..., pieces[0].n_inputs :]

    def weights_of(piece: Data) -> Any:
        counts = xp.ones_like(piece.y[..., 0]) if piece.weights is None else piece.weights
        return xp.stack([counts * float(k == piece.held_out) for k in range(n_scores)], -1)

    def joined(*parts: Any) -> Any:
        return centre(
            parts, np.zeros((*origin.shape[:-1], parts[0].shape[-1]), origin.dtype), capacity
        )

    rows = Rows(
        centre([piece.x for piece in pieces], x_origin, capacity),
        centre([piece.y for piece in pieces], y_origin, capacity),
        joined(*map(weights_of, pieces)),
        jax.tree.map(joined, *(piece.observed for piece in pieces)),
    )
    if xp.on_device(*jax.tree.leaves(rows)):
        rows = rows.map(jnp.asarray)
    return rows if all(piece.weights is None for piece in pieces) else rows.masked()


def regroup(pieces: Iterable[Data], size: int) -> Iterator[list[Data]]:
    """Cut and join `pieces` into groups of `size` rows; the last may have fewer."""
    group: list[Data] = []
    room = size
    for piece in pieces:
        start = 0
        while start < piece.n_rows:
            group.append(piece.rows(start, start + room))
            start, room = start + group[-1].n_rows, room - group[-1].n_rows
            if room == 0:
                yield group
                group, room = [], size
    if group:
        yield group
