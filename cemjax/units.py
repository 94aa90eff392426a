"""Choosing the whitening, so that no result depends on the units of the data."""

from typing import NamedTuple

import numpy as np

from cemjax import xp
from cemjax.fences import Fences, find_fences, middle_of
from cemjax.linalg import (
    add_diagonal,
    diagonal,
    gram,
    inverse_cholesky,
    matmul,
    sandwich,
)
from cemjax.survey import Extent, Survey
from cemjax.table import Table
from cemjax.trees import cast
from cemjax.whitening import Scaling, Whitening
from cemjax.xp import Array

RIDGE = 1e-3
FEW_ROWS = 20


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


def _scaling(
    sample: Table, extent: Extent, origin: Array, middle: Array
) -> tuple[Scaling, Array, Array]:
    """The scaling of a sample without strays; which columns vary, and which have two values."""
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
    # The deviation of a rare indicator would put its few ones far out.
    scale = half_range * xp.where(varies & ~two_valued, deviation, 1)
    return Scaling(origin, middle + mean * half_range, scale), varies, two_valued


def _rotation(sample: Table, x: Array, varies: Array, two_valued: Array) -> tuple[Array, Array]:
    """The map that decorrelates standard `x`, and its log determinant.

    Two mild steps resolve near-collinearity (1e-6 of a variance) that one could not in float32.
    A third shrinks the directions in which few rows or none vary, such as rare levels and repeated
    columns, so that priors keep those few rows from steering the fit.
    """
    total = sample.sum()
    start = xp.diag(varies.astype(x.dtype))
    few = xp.clip(FEW_ROWS / total, 0.002, 0.05)

    def step(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rotation, _ = carry
        z = matmul(rotation, x)
        spread = sample.across(matmul(z * sample.weights, z.T)) / total
        # Added variance keeps indicators from being stretched, even as a full one-hot set.
        padded = spread + sandwich(rotation, start * two_valued[None])
        ridge = xp.where(index < 2, RIDGE, few)[None]
        whiten = inverse_cholesky(add_diagonal(xp.where(index < 2, padded, spread), ridge))
        shrink = (1 + few) * matmul(gram(whiten), spread)
        return matmul(xp.where(index < 2, whiten, shrink), rotation), rotation

    rotation, triangular = xp.iterate(3, step, (start, start))
    return rotation, xp.log(xp.where(varies, diagonal(triangular), 1)).sum()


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
    scaling, varies, two_valued = _scaling(sample, extent, origin, middle)
    split = sample.n_inputs
    x, y = Scaling(*(a[:split] for a in scaling)), Scaling(*(a[split:] for a in scaling))
    rotation, log_stretch = _rotation(
        sample, x.standardize(sample.x), varies[:split], two_valued[:split]
    )
    units = Units(Whitening(x, y, rotation), fences, gain, log_stretch + x.log_jacobian)
    return units, units.apply(drawn)
