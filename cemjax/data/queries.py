"""The input edge of a query: check what the user passed against a model, and centre it."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from cemjax._backend import xp
from cemjax._backend.placement import stays_on_device
from cemjax._backend.trees import cast, is_traced, readable
from cemjax.data.intervals import named_ends, read_ends
from cemjax.data.packing import centre
from cemjax.data.targets import working
from cemjax.model.model import Predictor
from cemjax.model.noise import Observed
from cemjax.model.support import Link, plain_link
from cemjax.model.whitening import Scaling
from cemjax.tables.arrays import describe_entry, first_true, read_rows_of, require_names, to_floats
from cemjax.tables.frames import Indexes, require_paired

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
    return centred(model.encode(x), model.whitening.x.origin)


def read_y(
    argument: str, y: Any, width: int, flat: bool, names: tuple[str, ...] | None
) -> tuple[Any, Any]:
    """Checked (..., Dy) values and `None`, or the two ends of an `Interval`."""
    columns, high = read_ends(argument, y, lambda name, end: read_rows_of(name, end, width, flat))
    if width > 1:  # one output cannot be confused with another
        require_names(argument, columns.names, names)
    low = columns.values
    if not is_traced(low, high):
        for end in (low,) if high is None else (low, high):
            columns._replace(values=end, names=names).require_finite(infinite_ok=argument == "y")
        if high is not None and (index := first_true(xp.atleast_1d((low > high).any(-1)))):
            entry = describe_entry(index, None)
            raise ValueError(f"{argument} must have low <= high, but {entry} has not.")
    return low, high


def centred(values: Any, origin: Any) -> Any:
    """(..., C) `values` less the (C,) `origin`, in its dtype."""
    if stays_on_device(values, origin):
        return jnp.asarray(values, origin.dtype) - readable(origin)[(None,) * (values.ndim - 1)]
    return centre([values.reshape(-1, len(origin))], origin).T.reshape(values.shape)


@np.errstate(all="ignore")
def to_latent(
    low: Any, high: Any, link: Link | None, scaling: Scaling
) -> tuple[Any, Observed | None]:
    """Values or intervals of y as centred latent y, and how that was seen."""
    origin = scaling.origin
    if link is None and high is None:
        return centred(low, origin), None
    link = plain_link(len(origin), origin.dtype) if link is None else link
    low, high, (shift, offset) = working((low, high, scaling[:2]), link, origin.dtype)
    middle = (shift + offset).reshape((1,) * (low.ndim - 1) + (-1,))
    y, observed = link.observe(low, high, (middle, 0))
    return centred(y, origin), cast(observed, origin.dtype)


@np.errstate(all="ignore")
def upper_latent(y: Any, link: Link | None, origin: Any) -> Any:
    """The largest centred latent y that gives no more than `y`."""
    if link is not None:
        y = link.beside(y := working(y, link, origin.dtype)).at_most(y)
    return centred(y, origin)


def pair_rows(argument: str, value: Any, rows: Any, earlier: Indexes = ()) -> Indexes:
    """`require_paired` for a `value` read as (..., C) `rows`. A lone row's index names columns."""
    return require_paired(named_ends(argument, value), earlier) if rows.ndim > 1 else earlier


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
