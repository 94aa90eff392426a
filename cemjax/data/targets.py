"""Targets at the edge: intervals, the link that a `Support` calls for, and latent y."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cemjax._backend import xp
from cemjax._backend.trees import cast, stays_on_device
from cemjax._backend.xp import Array
from cemjax.data.checks import Data
from cemjax.model.architecture import Architecture
from cemjax.model.support import NO_KNEE, Link, Side, Support, plain_link
from cemjax.tables.arrays import describe_entry


def read_support(options: Any) -> Support | None:
    """The `support` among a fit's `options`; by default, that of `init`."""
    support = options.get("support")
    support = getattr(options.get("init"), "support", None) if support is None else support
    if support is not None and not isinstance(support, Support):
        hint = ' Only fit_ensemble takes "auto".' if isinstance(support, str) else ""
        raise ValueError(f"support must be a cemjax.Support or None; got {support!r}.{hint}")
    return support


def with_support(pieces: Sequence[Data], options: Any, strict: bool = True) -> list[Data]:
    """`pieces` of one data set, with the latent y that the fit's `options` call for."""
    link = choose_link(pieces, options)
    has_intervals = any(piece.y_high is not None for piece in pieces)
    return [in_latent(piece, link, has_intervals, strict) for piece in pieces]


@np.errstate(all="ignore")
def choose_link(pieces: Iterable[Data], options: Any) -> Link | None:
    """A point mass on each bound that has rows on it, and a logarithm towards the others.

    A lone logarithm goes on as a straight line beyond the data, or its far tail would set the mean.
    """
    if (support := read_support(options)) is None:
        return None

    def extent(piece: Data) -> Array:
        """The least and minus the greatest of the exact values, and then of all finite ends."""
        low, high = working(piece.ends, None, piece.dtype)
        present = piece.present[..., None]
        exact = [xp.where(present & (low == high), sign * low, np.inf) for sign in (1, -1)]
        finite = [
            xp.minimum(*(xp.where(present & xp.isfinite(e), sign * e, np.inf) for e in (low, high)))
            for sign in (1, -1)
        ]
        return xp.stack([each.min(-2, initial=np.inf) for each in exact + finite], -2)

    layout = next(pieces := iter(pieces))
    ends = functools.reduce(xp.minimum, map(extent, pieces), extent(layout))
    bounds = support.arrays(layout.n_outputs)
    if not (np.isfinite(bounds[:2]).any() or bounds[2].any()):
        return None
    link = dataclasses.replace(plain_link(layout.n_outputs, layout.dtype), support=support)
    lowest, highest, least, most = (sign * ends[..., k, :] for k, sign in enumerate([1, -1] * 2))
    at = link.beside(least)
    heaped = [
        xp.isfinite(bound) & ((at.settled(end) == bound) | (at.step > 0))
        for bound, end in ((at.low, lowest), (at.high, highest))
    ]
    if stays_on_device(ends):  # whether there are heaps is not known, so allow them where one can
        is_free = layout.n_outputs == 1 or options.get("covariance") == "diagonal"
        censors = is_free or layout.y_high is not None or bounds[2].any()
    else:
        censors = np.any(heaped) or bounds[2].any()
    heaped = [each & bool(censors) for each in heaped]
    curved = [xp.isfinite(bound) & ~each for bound, each in zip((at.low, at.high), heaped)]

    def knee(is_lone: Array, distance: Array) -> Array:
        return xp.where(is_lone, xp.log(xp.where(distance > 0, distance, 1)), NO_KNEE)

    knees = (
        -knee(curved[1] & ~curved[0], at.high - least),
        knee(curved[0] & ~curved[1], most - at.low),
    )
    sides = [Side(a, b, xp.zeros_like(knee), knee) for a, b, knee in zip(heaped, curved, knees)]
    lower, upper = jax.tree.map(lambda leaf: leaf.astype(layout.dtype), sides)
    return Link(lower, upper, support, bool(censors))


def working(values: Any, link: Link | None, dtype: Any) -> Any:
    """`values` for a link: in float64 on the host, and otherwise in the model's `dtype`."""
    if stays_on_device(values, link):
        return jax.tree.map(lambda each: jnp.asarray(each, dtype), values)
    return jax.tree.map(lambda each: np.asarray(each, np.float64), values)


@np.errstate(all="ignore")
def in_latent(data: Data, link: Link | None, has_intervals: bool, strict: bool = True) -> Data:
    """`data` with latent y. A row that cannot happen raises if `strict`, and otherwise is NaN."""
    if link is None and not has_intervals:
        return data
    low, high = working(data.ends, link, data.dtype)
    own = plain_link(data.n_outputs, data.dtype) if link is None else link
    y, observed = own.observe(low, high if has_intervals else None)
    is_wrong = xp.isinf(observed.log_jacobian) | (low > high)
    if strict and not data.stays_on_device and (is_wrong & data.present[:, None]).any():
        raise _impossible(data, own, int(np.argmax(is_wrong.any(-1) & data.present)))
    y = xp.where(is_wrong | xp.isnan(high), np.nan, y)

    if has_intervals:
        # A missing output is put among the others.
        is_missing = xp.isinf(observed.below) & xp.isinf(observed.above)
        shares = xp.where(data.present[..., None] & ~is_missing, xp.ones_like(y), 0)
        total = xp.where(shares > 0, y, 0).sum(-2, keepdims=True)
        y = xp.where(is_missing, total / xp.maximum(shares.sum(-2, keepdims=True), 1), y)
    observed = cast(observed, data.dtype)
    y = y.astype(data.dtype if stays_on_device(y) else data.y.dtype)
    return data._replace(y=y, y_high=None, observed=observed, link=link)


def require_independent(data: Data, architecture: Architecture) -> None:
    """The probability of a box has a closed form only if its sides are independent."""
    if data.is_coarse and data.n_outputs > 1 and architecture.experts.kind != "diagonal":
        raise ValueError(
            "Several outputs with intervals, a grid or rows on a bound need "
            f'covariance="diagonal"; got {architecture.experts.kind!r}.'
        )


def _impossible(data: Data, link: Link, row: int) -> ValueError:
    """Why this row of y cannot happen."""
    low, high = (np.asarray(end[row], np.float64) for end in data.ends)
    alone = [link.select([k]).observe(low[[k]], high[[k]])[1] for k in range(len(low))]
    column = int(np.argmax(np.isinf([each.log_jacobian[0] for each in alone]) | (low > high)))
    number = data.first_row + row if data.numbers is None else data.numbers[row]
    entry = describe_entry([number] if data.flat.y else [number, column], data.names.y)
    low, high, argument = low[column], high[column], data.sides[1].argument
    if low > high:
        return ValueError(f"{argument} must have low <= high, but {entry} is [{low}, {high}].")
    if np.isinf(low) and low == high:
        return ValueError(f"{argument} must be finite, but {entry} is infinite.")
    value = low if low == high else f"[{low}, {high}]"
    return ValueError(f"{argument} must lie in {link.support}, but {entry} is {value}.")
