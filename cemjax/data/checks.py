"""Training data at the edge: read and checked once."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from cemjax._backend.trees import stays_on_device
from cemjax.data.arrays import Columns, read_columns, to_floats
from cemjax.data.tables import Indexes, require_paired
from cemjax.model.columns import Flat, Names


class Data(NamedTuple):
    """Rows as the user gave them. A stack of data sets has one more axis in front.

    Attributes:
        x, y, weights: (N, Dx), (N, Dy), and (N,) or `None`.
        held_out: whether the rows are only scored.
        first_row: the number that messages give to row 0.
        numbers: the user's numbers for the rows, if they have been reordered.
        indexes: the row labels that came with x, y and weights, while the rows are as given.
    """

    x: Any
    y: Any
    weights: Any
    flat: Flat
    names: Names
    held_out: bool = False
    first_row: int = 0
    numbers: np.ndarray | None = None
    indexes: Indexes = ()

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
    def stays_on_device(self) -> bool:
        return stays_on_device(self.x, self.y, self.weights)

    @property
    def dtype(self) -> np.dtype:
        """What the fit computes in."""
        return np.dtype(jax.dtypes.canonicalize_dtype(np.result_type(self.x.dtype, self.y.dtype)))

    @property
    def present(self) -> np.ndarray:
        return np.ones(self.x.shape[:-1], bool) if self.weights is None else self.weights > 0

    @property
    def sides(self) -> list[Columns]:
        """x and y, each on its own."""
        arguments = ("validation " * self.held_out + side for side in "xy")
        return list(map(Columns, arguments, (self.x, self.y), self.flat, self.names))

    def map(self, function: Callable[[Any], Any]) -> Self:
        """With `function` applied to x, y and any weights."""
        weights = None if self.weights is None else function(self.weights)
        return self._replace(x=function(self.x), y=function(self.y), weights=weights, indexes=())

    def rows(self, start: int, stop: int) -> Self:
        span = (slice(None),) * (self.x.ndim - 2) + (slice(start, stop),)
        return self.map(lambda array: array[span])._replace(first_row=self.first_row + start)


def read(
    x: Any, y: Any, weights: Any = None, *, stacked: bool = False, held_out: bool = False
) -> Data:
    """Check the types and shapes of rows. `require_valid` checks their values."""
    prefix, (rank, lead) = "validation " * held_out, (2, "sets, N") if stacked else (1, "N")
    indexes = require_paired({"x": x, "y": y, "weights": weights}, where=prefix)
    sides = [
        read_columns(prefix + name, value, lambda array, _: array.ndim == rank)
        for name, value in (("x", x), ("y", y))
    ]
    for argument, array, _, _ in sides:
        if array.ndim != rank + 1 or array.shape[-1] == 0:
            raise ValueError(
                f"{argument} must have shape ({lead}, D{argument[-1]}) with at least one column, "
                f"or be flat, ({lead},); got {array.shape}."
            )
    _, (x, y), flat, names = zip(*sides)
    if x.shape[:rank] != y.shape[:rank]:
        raise ValueError(
            f"{prefix}x and y must have the same number of rows; got {x.shape[:rank]} and "
            f"{y.shape[:rank]}."
        )
    if weights is not None:
        weights = to_floats("weights", weights)
        if weights.shape != x.shape[:rank]:
            raise ValueError(
                f"weights must have shape {x.shape[:rank]}, one for each row; got {weights.shape}."
            )
    return Data(x, y, weights, Flat(*flat), Names(*names), held_out, indexes=indexes)


def require_alike(what: str, data: Data, other: Any) -> None:
    """Raise unless `data` has the columns of `other`, which is data or a model."""
    if (data.n_inputs, data.n_outputs) != (other.n_inputs, other.n_outputs):
        raise ValueError(
            f"{what} must have {other.n_inputs} input and {other.n_outputs} output columns; "
            f"got {data.n_inputs} and {data.n_outputs}."
        )
    x, y = data.sides
    x._replace(argument=f"x in {what}").require_names(other.names.x)
    if data.n_outputs > 1:  # one output cannot be confused with another
        y._replace(argument=f"y in {what}").require_names(other.names.y)


def require_valid(data: Data) -> None:
    """Raise at the first bad weight, or the first value that counts and is not finite."""
    if data.weights is not None:
        Columns("weights", data.weights[:, None], True, None).require_finite(data.first_row)
        if (negative := np.flatnonzero(data.weights < 0)).size:
            raise ValueError(
                f"weights must not be negative, but row {data.first_row + negative[0]} is "
                f"{data.weights[negative[0]]}."
            )
    for side in data.sides:
        if not np.isfinite(side.values).all():
            counted = np.where(data.present[:, None], side.values, 0)
            side._replace(values=counted).require_finite(data.first_row)


def require_rows(data: Data) -> None:
    """Raise unless there are rows; and if the host can read them, unless they are valid."""
    if data.n_rows == 0:
        raise ValueError(f"{'validation ' * data.held_out}x and y have no rows.")
    if data.stays_on_device:
        return
    require_valid(data)
    if data.weights is not None and not data.weights.any():
        raise ValueError("weights are all zero, so there are no rows to fit.")
    if data.weights is not None and not 1e-25 < data.weights.max() < 1e25:
        raise ValueError("weights are too small or too large to add up. Divide them by their mean.")


def read_validation(validation: Any, data: Data) -> list[Data]:
    """The validation rows, if any, checked against the training `data`."""
    if validation is None:
        return []
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise ValueError("validation must be a pair (x, y).")
    held_out = read(*validation, held_out=True)
    require_alike("validation", held_out, data)
    require_rows(held_out)
    return [held_out]


def read_on_host(x: Any, y: Any, weights: Any) -> Data:
    """Valid rows, for a function that makes its choices on the host."""
    data = read(x, y, weights)
    if data.stays_on_device:
        raise ValueError("x, y and weights must be readable here: not traced, and not sharded.")
    require_rows(data)
    return data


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
    numbers = numbers[order[firsts]]
    return data._replace(x=x[firsts], y=y[firsts], weights=weights, numbers=numbers, indexes=())
