"""Training data at the edge: checked once, centred in its own precision, and packed in tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cemjax.arrays import column_names, require_finite, require_names, stays_on_device, to_floats
from cemjax.model import Flat, Names
from cemjax.status import StrayRowWarning, warn
from cemjax.table import Table


class Data(NamedTuple):
    """Rows as the user gave them. A stack of data sets has one more axis in front.

    Attributes:
        x, y, weights: (N, Dx), (N, Dy), and (N,) or `None`.
        held_out: whether the rows are only scored.
        first_row: the number that messages give to row 0.
        numbers: the user's numbers for the rows, if they have been reordered.
    """

    x: Any
    y: Any
    weights: Any
    flat: Flat
    names: Names
    held_out: bool = False
    first_row: int = 0
    numbers: np.ndarray | None = None

    @property
    def n_rows(self) -> int:
        return self.x.shape[-2]

    @property
    def n_inputs(self) -> int:
        return self.x.shape[-1]

    @property
    def n_outputs(self) -> int:
        return self.y.shape[-1]

    @property
    def on_device(self) -> bool:
        return stays_on_device(self.x, self.y, self.weights)

    @property
    def dtype(self) -> np.dtype:
        """What the fit computes in."""
        return np.dtype(jax.dtypes.canonicalize_dtype(np.result_type(self.x.dtype, self.y.dtype)))

    @property
    def present(self) -> np.ndarray:
        return np.ones(self.x.shape[:-1], bool) if self.weights is None else self.weights > 0

    def rows(self, start: int, stop: int) -> "Data":
        return self._replace(
            x=self.x[..., start:stop, :],
            y=self.y[..., start:stop, :],
            weights=None if self.weights is None else self.weights[..., start:stop],
            first_row=self.first_row + start,
        )


def read(
    x: Any, y: Any, weights: Any = None, *, stacked: bool = False, held_out: bool = False
) -> Data:
    """Check the types and shapes of rows. `require_valid` checks their values."""
    prefix = "validation " if held_out else ""
    names = Names(column_names(x), column_names(y))
    arrays = {"x": to_floats(prefix + "x", x), "y": to_floats(prefix + "y", y)}
    rank, lead = (2, "sets, N") if stacked else (1, "N")
    for name, array in arrays.items():
        if array.ndim not in (rank, rank + 1) or 0 in array.shape[rank:]:
            raise ValueError(
                f"{prefix}{name} must have shape ({lead}, D{name}) with at least one column, or "
                f"be flat, ({lead},); got {array.shape}."
            )
    x, y = arrays.values()
    if x.shape[:rank] != y.shape[:rank]:
        raise ValueError(
            f"{prefix}x and y must have the same number of rows; got shapes {x.shape} and {y.shape}."
        )
    if weights is not None:
        weights = to_floats("weights", weights)
        if weights.shape != x.shape[:rank]:
            raise ValueError(
                f"weights must have shape {x.shape[:rank]}, one for each row; got {weights.shape}."
            )
    flat = Flat(x.ndim == rank, y.ndim == rank)
    x, y = (array[..., None] if array.ndim == rank else array for array in (x, y))
    return Data(x, y, weights, flat, names, held_out)


def require_alike(what: str, data: Data, n_inputs: int, n_outputs: int, names: Names) -> None:
    """Raise unless `data` has these columns."""
    if (data.n_inputs, data.n_outputs) != (n_inputs, n_outputs):
        raise ValueError(
            f"{what} must have {n_inputs} input and {n_outputs} output columns; "
            f"got {data.n_inputs} and {data.n_outputs}."
        )
    require_names(f"x in {what}", data.names.x, names.x)
    if n_outputs > 1:
        require_names(f"y in {what}", data.names.y, names.y)


def require_valid(data: Data) -> None:
    """Raise at the first bad weight, or the first value that counts and is not finite."""
    if data.weights is not None:
        require_finite("weights", data.weights, None, data.first_row)
        if (negative := np.flatnonzero(data.weights < 0)).size:
            raise ValueError(
                f"weights must not be negative, but row {data.first_row + negative[0]} is "
                f"{data.weights[negative[0]]}."
            )
    for name, array, flat, names in zip("xy", (data.x, data.y), data.flat, data.names):
        if not np.isfinite(array).all():
            array = np.where(data.present[:, None], array, 0)
            name = f"validation {name}" if data.held_out else name
            require_finite(name, array[:, 0] if flat else array, names, data.first_row)


def require_rows(data: Data) -> None:
    if data.n_rows == 0:
        raise ValueError(f"{'validation ' if data.held_out else ''}x and y have no rows.")
    if not data.on_device and data.weights is not None and not data.weights.any():
        raise ValueError("weights are all zero, so there are no rows to fit.")


def distinct_rows(data: Data) -> Data:
    """Valid rows in a fixed order, with repeats merged into weights.

    Tables that differ only by order, or by weights in place of repetition, come out the same.
    """
    numbers = np.flatnonzero(data.present)
    x, y = data.x[numbers], data.y[numbers]
    weights = np.ones(len(x)) if data.weights is None else data.weights[numbers].astype(np.float64)
    weights /= min(1, weights.mean())
    place = np.zeros(len(x))
    for index, column in enumerate([*x.T, *y.T]):
        low, high = np.float64(column.min()), np.float64(column.max())
        place += (column - low) / (high - low or 1) * np.log(index + np.pi)
    order = place.argsort()
    x, y = x[order], y[order]
    firsts = np.flatnonzero(np.append(True, (x[1:] != x[:-1]).any(1) | (y[1:] != y[:-1]).any(1)))
    weights = np.add.reduceat(weights[order], firsts)
    return data._replace(x=x[firsts], y=y[firsts], weights=weights, numbers=numbers[order[firsts]])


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
        return np.sort(few, -2)[..., 4, :].astype(data.dtype)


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


def require_in_range(data: Data, origin: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """Raise if a column, whose centred values span `low` to `high`, is lost in the cast down."""
    limits = np.finfo(origin.dtype)
    size = np.maximum(abs(origin), np.maximum(abs(low), abs(high)))
    for column in np.flatnonzero(~((size > limits.tiny / limits.eps) & (size < limits.max / 4))):
        side, index = (0, column) if column < data.n_inputs else (1, column - data.n_inputs)
        if size[column] != 0 or data[side][data.present, index].any():
            names = data.names[side]
            raise ValueError(
                f"Column {names[index] if names else int(index)!r} of {'xy'[side]} is too large or "
                f"too small for {origin.dtype}. Rescale it, or set jax_enable_x64."
            )


def find_strays(data: Data, origin: np.ndarray, fences: Any) -> np.ndarray:
    """The numbers of the rows that lie beyond `fences.low` and `fences.high`."""
    low, high = (origin + np.asarray(fence, np.float64) for fence in (fences.low, fences.high))
    stray = np.zeros(data.n_rows, bool)
    for column, values in enumerate([*data.x.T, *data.y.T]):
        stray |= (values < low[column]) | (values > high[column])
    rows = np.flatnonzero(stray & data.present)
    return data.first_row + rows if data.numbers is None else np.sort(data.numbers[rows])


def warn_of_strays(rows: Sequence[int], where: str = "") -> None:
    listed = ", ".join(f"row {row}" for row in rows[:10])
    more = f" and {len(rows) - 10} more" if len(rows) > 10 else ""
    warn(
        f"Left out of the fit{where}, for lying far beyond all other rows: {listed}{more} (counting "
        "from 0). If the values are right, transform their column, for instance by a logarithm.",
        StrayRowWarning,
    )
