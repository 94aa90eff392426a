"""Choosing the whitening, so that no result depends on the units of the data."""

from typing import NamedTuple

import numpy as np

from cemjax import xp
from cemjax.fences import Fences, find_fences, middle_of
from cemjax.linalg import (
    add_diagonal,
    diagonal,
    inverse_cholesky,
    log_determinant,
    matmul,
    sandwich,
)
from cemjax.survey import Extent, Survey
from cemjax.table import Table
from cemjax.trees import cast
from cemjax.whitening import Scaling, Whitening
from cemjax.xp import Array

RIDGE = 1e-3


class Units(NamedTuple):
    """How centred rows become the rows that a fit sees.

    Attributes:
        gain: the factor that brings weights averaging less than 1 up to that.
        log_volume: what a log density of whitened x gains in the user's units.
    """

    whitening: Whitening
    fences: Fences
    gain: Array
    log_volume: Array

    def apply(self, table: Table) -> Table:
        """Whiten a centred table. Strays lose their weight, and absent rows become zero."""
        weights = self.gain * self.fences.weights(table)
        present = (weights > 0).any(0, keepdims=True)
        return table.with_rows(xp.where(present, self.whitening.rows(table.values), 0), weights)


def _scaling(sample: Table, extent: Extent, origin: Array, middle: Array) -> tuple[Scaling, Array]:
    """Centres and scales for the columns of a sample without strays, and which ones vary."""
    low, high = sample.min(sample.values), sample.max(sample.values)
    two_valued = sample.max(sample.values, sample.values < high[:, None]) <= low
    resolution = 4 * float(np.finfo(middle.dtype).eps) * abs(middle) + 2.0**-44 * abs(
        origin + middle
    )
    half_range = high / 2 - low / 2
    half_range = xp.where(half_range > resolution, half_range, extent.high / 2 - extent.low / 2)
    varies = half_range > resolution
    size = xp.where(origin + middle == 0, 1, abs(origin + middle))
    half_range = xp.where(varies, half_range, size)

    # Dividing first keeps the squares of 1e20 and 1e-20 in range.
    unit = xp.where(sample.counts[None] > 0, sample.values - middle[:, None], 0)
    unit /= half_range[:, None]
    mean = sample.sum(unit) / sample.sum()
    deviation = xp.sqrt(sample.sum(xp.square(unit - mean[:, None])) / sample.sum())
    # The deviation of a rare indicator would put its few ones far out. It is scaled by its range,
    # and shrunk further so that priors stop a few rows from steering the gates.
    rarer = xp.minimum(*(sample.sum(sample.values == end[:, None]) for end in (low, high)))
    is_input = np.arange(len(low)) < sample.n_inputs
    caution = xp.where(is_input, 1 + 8 / xp.where(low < high, xp.maximum(rarer, 1), 8), 1)
    scale = half_range * xp.where(varies, xp.where(two_valued, caution, deviation), 1)
    return Scaling(origin, middle + mean * half_range, scale), varies


def _rotation(sample: Table, x: Array, varies: Array) -> tuple[Array, Array]:
    """The map that decorrelates standard `x`, and its log determinant.

    Two mild steps resolve near-collinearity (1e-6 of a variance) that one could not in float32.
    Directions with less spread than that are then projected out.
    """
    total = sample.sum()
    start = xp.diag(varies.astype(x.dtype))
    # Columns scaled by their range are topped up to unit variance, and so never stretched.
    top_up = start * xp.maximum(1 - sample.sum(xp.square(x)) / total, 0)[None]
    top_up = xp.where(top_up > 1e-3, top_up, 0)

    def covariance(rotation: Array) -> Array:
        z = matmul(rotation, x)
        scatter = sample.across(matmul(z * sample.counts[None], z.T))
        return scatter / total + sandwich(rotation, top_up)

    def decorrelate(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rotation, _ = carry
        spread = covariance(rotation)
        whiten = inverse_cholesky(add_diagonal(spread, np.full(1, RIDGE, x.dtype)))
        return matmul(xp.where(step < 2, whiten, (1 + RIDGE) * spread), rotation), rotation

    rotation, triangular = xp.iterate(3, decorrelate, (start, start))
    stretch = xp.where(varies, diagonal(triangular), 1)
    return rotation, log_determinant(xp.diag(stretch))


def choose_units(survey: Survey, origin: Array) -> tuple[Units, Table]:
    """Units for data centred on the (Dx + Dy,) `origin`, and the sample in those units.

    The sample's weights add up to those of all the rows that it stands for.
    """
    drawn, extent = survey.sample, cast(survey.extent, origin.dtype)
    drawn = drawn.with_rows(drawn.values, drawn.weights * (extent.weight / drawn.sum()))
    gain = xp.maximum(1, extent.n_rows.astype(origin.dtype) / extent.weight)
    middle = middle_of(drawn)
    fences = find_fences(survey, middle, gain)
    weights = gain * fences.weights(drawn)
    sample = drawn.with_rows(xp.where(weights > 0, drawn.values, 0), weights)
    scaling, varies = _scaling(sample, extent, origin, middle)
    split = sample.n_inputs
    x, y = Scaling(*(a[:split] for a in scaling)), Scaling(*(a[split:] for a in scaling))
    rotation, log_stretch = _rotation(sample, x.standardize(sample.x), varies[:split])
    units = Units(Whitening(x, y, rotation), fences, gain, log_stretch + x.log_jacobian)
    return units, units.apply(drawn)
