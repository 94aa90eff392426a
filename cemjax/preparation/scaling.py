"""Choosing the whitening, so that no result depends on the units of the data."""

from typing import NamedTuple

import numpy as np

from cemjax._backend import xp
from cemjax._backend.linalg import add_diagonal, diagonal, inverse_cholesky, matmul
from cemjax._backend.trees import cast
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.model.architecture import Architecture
from cemjax.model.whitening import Scaling, Whitening
from cemjax.preparation.outliers import OutlierLimits, find_outliers, middle_of
from cemjax.preparation.sample import DataSummary, Extent

RIDGE = 1e-3
"""Two steps with this ridge resolve 1e-6 of a variance, which one could not in float32."""


class Preprocessing(NamedTuple):
    """How centred rows become the rows that a fit sees.

    Attributes:
        weight_scale: the factor that brings weights averaging less than 1 up to that.
        log_volume: what a log density of whitened x gains in the user's units.
    """

    whitening: Whitening
    outliers: OutlierLimits
    weight_scale: Array
    log_volume: Array

    def apply(self, rows: Rows) -> Rows:
        """Whiten centred rows. Strays lose their weight, and absent rows become zero."""
        x, y = self.whitening.inputs(rows.x), self.whitening.y.standardize(rows.y)
        weights = self.weight_scale * self.outliers.weights(rows)
        return rows.replace(x=x, y=y, weights=weights).masked()


def choose_preprocessing(
    architecture: Architecture, summary: DataSummary, origin: Array
) -> Preprocessing:
    """For data centred on the (Dx + Dy,) `origin`."""
    extent = cast(summary.extent, origin.dtype)
    weight_scale = xp.maximum(1, extent.n_rows.astype(origin.dtype) / extent.weight)
    middle = middle_of(summary.sample)
    outliers = find_outliers(summary, middle, weight_scale)
    sample = summary.sample.replace(weights=outliers.weights(summary.sample)).masked()
    scaling, varies, two_valued = _scaling(sample, extent, origin, middle)
    split = len(sample.x)
    x, y = Scaling(*(a[:split] for a in scaling)), Scaling(*(a[split:] for a in scaling))
    standard = x.standardize(sample.x)

    def map_to(columns: np.ndarray, decorrelated: bool) -> tuple[Array, Array]:
        """The (D, Dx) map to the whitened `columns`, and its log determinant."""
        selection = np.eye(split, dtype=standard.dtype)[columns]
        if not decorrelated:
            return xp.where(varies[columns, None], selection, 0), 0
        if len(columns) == split:
            return _decorrelation(sample, standard, varies[:split], two_valued[:split])
        own, log_det = _decorrelation(
            sample, standard[columns], varies[columns], two_valued[columns]
        )
        return matmul(own, selection), log_det

    for_experts, for_gates = architecture.columns.among(split)
    decorrelation, log_stretch = map_to(for_experts, True)
    gate_map = None
    if not architecture.shares_inputs:
        gate_map, _ = map_to(for_gates, architecture.gates.decorrelated)
    whitening = Whitening(x, y, decorrelation, gate_map)
    return Preprocessing(whitening, outliers, weight_scale, log_stretch + x.log_jacobian)


def _scaling(
    sample: Rows, extent: Extent, origin: Array, middle: Array
) -> tuple[Scaling, Array, Array]:
    """The scaling of a sample without strays; which columns vary, and which have two values."""
    columns = sample.columns
    low, high = sample.min(columns), sample.max(columns)
    two_valued = sample.sum((columns > low[:, None]) & (columns < high[:, None])) == 0
    eps, tiny = float(np.finfo(middle.dtype).eps), float(np.finfo(middle.dtype).tiny)
    resolution = 4 * eps * abs(middle) + 2.0**-44 * abs(origin + middle) + 1e3 * tiny
    half_range = high / 2 - low / 2
    half_range = xp.where(half_range > resolution, half_range, extent.high / 2 - extent.low / 2)
    varies = half_range > resolution
    size = xp.where(abs(origin + middle) <= resolution, 1, abs(origin + middle))
    half_range = xp.where(varies, half_range, size)

    # Dividing first keeps the squares of 1e20 and 1e-20 in range.
    unit = xp.clip((columns - middle[:, None]) / half_range[:, None], -2, 2)
    mean = sample.mean(unit)
    deviation = xp.sqrt(sample.mean(xp.square(unit - mean[:, None])))
    # The deviation of a rare indicator would put its few ones far out.
    scale = half_range * xp.where(varies & ~two_valued, deviation, 1)
    return Scaling(origin, middle + mean * half_range, scale), varies, two_valued


def _decorrelation(sample: Rows, x: Array, varies: Array, two_valued: Array) -> tuple[Array, Array]:
    """The map from standard `x` to each input's residual given those before it, and its log det.

    An input that the earlier ones determine, such as a constant or a repeat, maps to zero.
    """

    def whitener(z: Array) -> Array:
        spread = sample.products(z) / sample.sum()
        return inverse_cholesky(add_diagonal(spread, np.full(1, RIDGE, z.dtype)))

    first = whitener(x * varies[:, None].astype(x.dtype)) * varies[None].astype(x.dtype)
    second = whitener(matmul(first, x))
    whiten = matmul(second, first)
    stretch, variance = diagonal(whiten), 1 - RIDGE * xp.square(second).sum(-1)
    # An indicator keeps its range, which stretching would make huge for a rare level.
    restraint = xp.where(two_valued, 1 / xp.sqrt(1 + xp.square(stretch)), 1)
    kept = variance > 0.01
    decorrelation = xp.where(kept, restraint, 0)[:, None] * whiten
    return decorrelation, xp.log(xp.where(kept, restraint * stretch, 1)).sum()
