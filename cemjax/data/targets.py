"""Targets at the edge: intervals, the link that a `Support` calls for, and latent y."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cemjax._backend import xp
from cemjax._backend.placement import gathered, stays_on_device
from cemjax._backend.trees import cast, is_traced, readable
from cemjax._backend.xp import Array
from cemjax.data.checks import Data
from cemjax.model.architecture import Architecture
from cemjax.model.support import NO_KNEE, Link, Side, Support, plain_link
from cemjax.tables.arrays import describe_entry

USUAL_DEVIATIONS = 15
"""In median distances from the median: ten deviations of a Gaussian."""


def read_support(options: Any) -> Support | None:
    """The `support` among a fit's `options`; by default, that of `init`."""
    support = options.get("support")
    support = getattr(options.get("init"), "support", None) if support is None else support
    if support is not None and not isinstance(support, Support):
        hint = ' Only fit_ensemble takes "auto".' if isinstance(support, str) else ""
        raise ValueError(f"support must be a cemjax.Support or None; got {support!r}.{hint}")
    return None if support == Support() else support


def with_support(pieces: Sequence[Data], options: Any, strict: bool = True) -> list[Data]:
    """`pieces` of one data set, with the latent y that the fit's `options` call for."""
    return with_link(pieces, choose_link(pieces, options), strict)


def with_link(pieces: Sequence[Data], link: Link | None, strict: bool = True) -> list[Data]:
    span = usual_span(pieces[0], link) if has_intervals(pieces) else None
    return [in_latent(piece, link, span, strict) for piece in pieces]


def has_intervals(pieces: Iterable[Data]) -> bool:
    return any(piece.y_high is not None for piece in pieces)


def _extent(piece: Data) -> Array:
    """(4, ..., Dy): the least finite upper end of y and of -y; and then the least lower end."""
    low, high = working(piece.ends, None, piece.dtype)
    ends = xp.stack([high, -low, low, -high])
    counts = piece.present[None, ..., None] & xp.isfinite(ends)
    return xp.where(counts, ends, np.inf).min(-2, initial=np.inf)


@np.errstate(all="ignore")
def choose_link(pieces: Iterable[Data], options: Any) -> Link | None:
    """A point mass on each bound that has rows on it, and a logarithm towards the others.

    A lone logarithm goes on as a straight line beyond the data, or its far tail would set the mean.
    """
    if (support := read_support(options)) is None:
        return None
    layout = next(pieces := iter(pieces))
    extent = readable(functools.reduce(xp.minimum, map(_extent, pieces), _extent(layout)))
    least, most = xp.minimum(extent[0], extent[2]), -xp.minimum(extent[1], extent[3])
    link = dataclasses.replace(plain_link(layout.n_outputs, layout.dtype), support=support)
    at, has_grid = link.beside(least), support.arrays(layout.n_outputs)[2].any()
    bounds = at.low, at.high
    if getattr(options.get("init"), "support", None) == support:
        return _continued(options["init"].link, least, most)
    heaped = [
        xp.isfinite(bound) & ((at.settled(end) == bound) | (at.step > 0))
        for bound, end in zip(bounds, (extent[0], -extent[1]))
    ]
    if is_traced(extent):  # whether there are heaps is not known, so allow them where one can
        is_free = layout.n_outputs == 1 or options.get("covariance") == "diagonal"
        censors = has_grid or is_free or has_intervals([layout])
    else:
        censors = has_grid or np.any(heaped)
    heaped = [each & bool(censors) for each in heaped]
    curved = [xp.isfinite(bound) & ~each for bound, each in zip(bounds, heaped)]
    zero = xp.zeros_like(least)
    lower, upper = (Side(*kinds, zero, zero) for kinds in zip(heaped, curved))
    return _with_knees(Link(lower, upper, support, bool(censors)), least, most, layout.dtype)


def _continued(known: Link, least: Array, most: Array) -> Link:
    """The link of a model from which a fit starts, with its logarithm taken as far as new data."""
    at = known.beside(least)
    first, last = at.smooth(at.lower.knee), at.smooth(at.upper.knee)
    least, most = xp.fmin(least, first), xp.fmax(most, last)
    return _with_knees(known, least, most, known.lower.knee.dtype)


def _with_knees(link: Link, least: Array, most: Array, dtype: Any) -> Link:
    at = link.beside(least)

    def side(own: Side, other: Side, sign: int, distance: Array) -> Side:
        knee = xp.log(xp.where(distance > 0, distance, 1))
        own = own._replace(knee=sign * xp.where(other.curved & ~own.curved, knee, NO_KNEE))
        return Side(*(xp.broadcast_to(leaf, least.shape).astype(dtype) for leaf in own))

    lower = side(at.lower, at.upper, -1, at.ceiling - least)
    return dataclasses.replace(
        link, lower=lower, upper=side(at.upper, at.lower, 1, most - at.floor)
    )


@np.errstate(all="ignore")
def usual_span(data: Data, link: Link | None) -> tuple[Array, Array]:
    """The (..., 1, Dy) median latent end of the rows, and how far from it an end is usual.

    An end beyond that, such as 1e9 in place of infinity, has no say in the units or the starts.
    Both are infinite for an output of which nothing is known.
    """
    ends = xp.concatenate(working([*map(gathered, data.ends)], link, data.dtype), -2)
    ends = ends if link is None else link.beside(ends).latent(ends)
    counts = xp.concatenate([gathered(data.present)] * 2, -1)[..., None] & xp.isfinite(ends)

    def median(values: Array) -> Array:
        ordered = xp.sort(xp.where(counts, values, np.inf), -2)
        middle = xp.maximum(counts.sum(-2, keepdims=True) - 1, 0) // 2
        return xp.take_along_axis(ordered, middle, -2)

    if data.n_rows == 0:
        return (xp.full_like(ends.sum(-2, keepdims=True), np.inf),) * 2
    centre = median(ends)
    return centre, USUAL_DEVIATIONS * median(abs(ends - centre))


def working(values: Any, link: Link | None, dtype: Any) -> Any:
    """`values` for a link: in float64 on the host, and otherwise in the model's `dtype`."""
    if stays_on_device(values, link):
        return jax.tree.map(lambda each: jnp.asarray(each, dtype), values)
    return jax.tree.map(lambda each: each.astype(np.float64, copy=False), readable(values))


@np.errstate(all="ignore")
def in_latent(data: Data, link: Link | None, span: Any, strict: bool = True) -> Data:
    """`data` with latent y. A row that cannot happen raises if `strict`, and otherwise is NaN.

    `span` is the `usual_span` of a data set with intervals, and otherwise `None`.
    """
    if link is None and span is None:
        return data
    low, high = working(data.ends, link, data.dtype)
    own = plain_link(data.n_outputs, data.dtype) if link is None else link
    span = span and (xp.nan_to_num(span[0], posinf=0), span[1])
    y, observed = own.observe(low, None if span is None else high, span)
    is_wrong = xp.isinf(observed.log_jacobian) | (low > high)
    wrong_rows = is_wrong.any(-1) & data.present
    if strict and not is_traced(wrong_rows) and readable(wrong_rows.any()):
        raise _impossible(data, own, int(wrong_rows.argmax()))
    y = xp.where(is_wrong | xp.isnan(high), np.nan, y)
    observed = cast(observed, data.dtype)
    y = y.astype(data.dtype if stays_on_device(y) else data.y.dtype)
    return data._replace(y=y, y_high=None, observed=observed, link=link)


def require_independent(data: Data, architecture: Architecture) -> None:
    """The probability of a box has a closed form only if its sides are independent."""
    if data.needs_diagonal and architecture.experts.kind != "diagonal":
        raise ValueError(
            "Several outputs with intervals, a grid or rows on a bound need "
            f'covariance="diagonal"; got {architecture.experts.kind!r}.'
        )


def _impossible(data: Data, link: Link, row: int) -> ValueError:
    """Why this row of y cannot happen."""
    low, high = (np.asarray(end)[row].astype(np.float64) for end in data.ends)
    alone = [link.select([k]).observe(low[[k]], high[[k]])[1] for k in range(len(low))]
    column = int(np.argmax(np.isinf([each.log_jacobian[0] for each in alone]) | (low > high)))
    number = data.first_row + row if data.numbers is None else data.numbers[row]
    entry = describe_entry([number] if data.flat.y else [number, column], data.names.y)
    low, high, argument = low[column], high[column], data.sides[1].argument
    if low > high:
        return ValueError(f"{argument} must have low <= high, but {entry} is [{low}, {high}].")
    if np.isinf(low) and low == high:
        return ValueError(f"{argument} must be finite, but {entry} is infinite.")
    value, bounds = low if low == high else f"[{low}, {high}]", link.support.arrays(len(alone))[:2]
    if low == high and low in (bound[column] for bound in bounds):
        return ValueError(
            f"{argument} lies on a bound in {entry}, where the model given has no point mass. "
            "Fit these rows without init."
        )
    return ValueError(f"{argument} must lie in {link.support}, but {entry} is {value}.")
