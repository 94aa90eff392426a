"""Training data at the edge: read and checked once."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from cemjax._backend import xp
from cemjax._backend.placement import is_opaque
from cemjax._backend.trees import cast, is_traced, readable
from cemjax.data.intervals import named_ends, read_ends
from cemjax.model.noise import Observed
from cemjax.model.support import Link
from cemjax.tables.arrays import (
    TABLES_TAKE_GAPS,
    Columns,
    first_true,
    read_columns,
    require_names,
    to_floats,
)
from cemjax.tables.columns import Flat, Names
from cemjax.tables.encoding import read_inputs
from cemjax.tables.frames import Indexes, require_paired
from cemjax.tables.schema import Schema, input_names


class Data(NamedTuple):
    """Rows as the user gave them. A stack of data sets has one more axis in front.

    Attributes:
        x, y, weights: (N, Dx), (N, Dy), and (N,) or `None`.
        y_high: the upper ends, while y is the lower ends of an `Interval`.
        schema: what made x of a table.
        link, observed: once y is latent, what made it so, and how it was seen.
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
    y_high: Any = None
    schema: Schema | None = None
    link: Link | None = None
    observed: Observed | None = None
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
    def arrays(self) -> tuple[Any, ...]:
        return self.x, self.y, self.y_high, self.weights

    @property
    def dtype(self) -> np.dtype:
        """What the fit computes in."""
        return np.dtype(jax.dtypes.canonicalize_dtype(np.result_type(self.x.dtype, self.y.dtype)))

    @property
    def present(self) -> Any:
        return xp.ones_like(self.y[..., 0], bool) if self.weights is None else self.weights > 0

    @property
    def sides(self) -> list[Columns]:
        """x and y, each on its own."""
        arguments = ("validation " * self.held_out + side for side in "xy")
        names = input_names(self), self.names.y
        return list(map(Columns, arguments, (self.x, self.y), self.flat, names))

    @property
    def ends(self) -> tuple[Any, Any]:
        return self.y, self.y if self.y_high is None else self.y_high

    @property
    def is_coarse(self) -> bool:
        """Whether any latent y may be known only within an interval."""
        return self.observed is not None and self.observed.below is not None

    @property
    def needs_diagonal(self) -> bool:
        """The probability of a box has a closed form only if the outputs are independent."""
        return self.is_coarse and self.n_outputs > 1

    def as_given(self, row: int) -> np.ndarray:
        """(Dx + Dy,), with y in the user's units."""
        x, y = cast(readable((self.x[row], self.y[row])), np.float64)
        return np.append(x, y if self.link is None else self.link.beside(y).seen(y))

    def map(self, function: Callable[[Any], Any]) -> Self:
        """With `function` applied to each array that has an entry for each row."""
        arrays = {name: getattr(self, name) for name in ("x", "y", "y_high", "weights", "observed")}
        return self._replace(**jax.tree.map(function, arrays), indexes=())

    def rows(self, start: int, stop: int) -> Self:
        span = (slice(None),) * (self.x.ndim - 2) + (slice(start, stop),)
        return self.map(lambda array: array[span])._replace(first_row=self.first_row + start)


def read(
    x: Any,
    y: Any,
    weights: Any = None,
    schema: Schema | None = None,
    *,
    stacked: bool = False,
    held_out: bool = False,
) -> Data:
    """Check the types and shapes of rows. `require_valid` checks their values."""
    prefix, (rank, lead) = "validation " * held_out, (2, "sets, N") if stacked else (1, "N")
    indexes = require_paired({"x": x, **named_ends("y", y), "weights": weights}, where=prefix)
    weights = None if weights is None else to_floats("weights", weights)

    def read_side(argument: str, value: Any) -> Columns:
        return read_columns(argument, value, lambda array, _: array.ndim == rank)

    counted = (
        None if schema is None or weights is None or is_opaque(weights) else np.asarray(weights) > 0
    )
    inputs = read_inputs(prefix + "x", x, schema, read_side, counted)
    outputs, y_high = read_ends(prefix + "y", y, read_side)
    sides = [inputs._replace(names=inputs.names or (schema and schema.names)), outputs]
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
    if weights is not None and weights.shape != x.shape[:rank]:
        raise ValueError(
            f"weights must have shape {x.shape[:rank]}, one for each row; got {weights.shape}."
        )
    if y_high is not None:  # a row with every output missing is absent
        is_known = ((y != -np.inf) | (y_high != np.inf)).any(-1)
        weights = is_known.astype(y.dtype) if weights is None else xp.where(is_known, weights, 0)
    labelled = Flat(*flat), Names(*names)
    return Data(x, y, weights, *labelled, y_high, schema, held_out=held_out, indexes=indexes)


def require_alike(what: str, data: Data, other: Any) -> None:
    """Raise unless `data` has the columns of `other`, which is data or a model."""
    if (data.n_inputs, data.n_outputs) != (other.n_inputs, other.n_outputs):
        raise ValueError(
            f"{what} must have {other.n_inputs} input and {other.n_outputs} output columns; "
            f"got {data.n_inputs} and {data.n_outputs}."
        )
    require_names(f"x in {what}", data.names.x, other.names.x)
    if data.n_outputs > 1:  # one output cannot be confused with another
        require_names(f"y in {what}", data.names.y, other.names.y)


def require_valid(data: Data) -> None:
    """Raise at the first bad weight, or the first value that counts and is not finite."""
    if data.weights is not None:
        Columns("weights", data.weights[:, None], True, None).require_finite(data.first_row)
        if index := first_true(data.weights < 0):
            row, value = data.first_row + index[0], np.asarray(data.weights)[*index]
            raise ValueError(f"weights must not be negative, but row {row} is {value}.")
    x, y = data.sides
    for side in (x, y) if data.y_high is None else (x, y, y._replace(values=data.y_high)):
        if not readable(xp.isfinite(side.values).all()):
            counted = xp.where(data.present[:, None], side.values, 0)
            is_end = side is not x and data.y_high is not None
            advice = TABLES_TAKE_GAPS * (side is x)
            side._replace(values=counted).require_finite(data.first_row, is_end, advice)


def require_rows(data: Data) -> None:
    """Raise unless there are rows; and if they are not traced, unless they are valid."""
    if data.n_rows == 0:
        raise ValueError(f"{'validation ' * data.held_out}x and y have no rows.")
    if is_traced(data.arrays):
        return
    require_valid(data)
    largest = 1 if data.weights is None else readable(data.weights.max())
    if largest == 0 and data.y_high is not None:
        raise ValueError(f"{'validation ' * data.held_out}y is missing in every row of any weight.")
    if largest == 0:
        raise ValueError("weights are all zero, so there are no rows to fit.")
    if not 1e-25 < largest < 1e25:
        raise ValueError("weights are too small or too large to add up. Divide them by their mean.")


def read_validation(validation: Any, data: Data) -> list[Data]:
    """The validation rows, if any, checked against the training `data`."""
    if validation is None:
        return []
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise ValueError("validation must be a pair (x, y).")
    held_out = read(validation[0], validation[1], None, data.schema, held_out=True)
    require_alike("validation", held_out, data)
    require_rows(held_out)
    return [held_out]


def read_on_host(x: Any, y: Any, weights: Any, schema: Schema | None) -> Data:
    """Valid rows, for a function that makes its choices on the host."""
    data = read(x, y, weights, schema)
    if is_traced(data.arrays):
        raise ValueError("x, y and weights must be readable here, and not traced.")
    data = data.map(np.asarray)._replace(indexes=data.indexes)
    require_rows(data)
    return data
