"""Choosing the whitening, so that no result depends on the units or the order of the columns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cemjax._backend import xp
from cemjax._backend.linalg import add_diagonal, diagonal, inverse_cholesky, matmul
from cemjax._backend.trees import cast, take
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.model.architecture import Architecture
from cemjax.model.whitening import Inputs, Scaling, Whitening, reach_of
from cemjax.preparation.aliases import find_aliases
from cemjax.preparation.outliers import OutlierLimits, find_outliers
from cemjax.preparation.regression import dependence
from cemjax.preparation.sample import DataSummary, Extent, with_rare_rows

RIDGE = 1e-3
"""Two steps with this ridge resolve 1e-6 of a variance, which one could not in float32."""


class Preprocessing(NamedTuple):
    """How centred rows become the rows that a fit sees.

    Attributes:
        weight_scale: the factor that brings weights averaging less than 1 up to that.
        variances: of each whitened input, over all rows; 0 for one that is ignored.
        aliases: as in a `Model`.
        x_log_jacobian: what a log density of whitened x gains in the user's units.
    """

    whitening: Whitening
    outliers: OutlierLimits
    weight_scale: Array
    variances: Inputs
    x_log_jacobian: Array
    aliases: Array

    def apply(self, rows: Rows) -> Rows:
        """Whiten centred rows. Absent rows become zero."""
        return (
            rows.whitened(self.whitening).replace(weights=self.weight_scale * rows.weights).masked()
        )


class _Columns(NamedTuple):
    """What is known of some columns of x or y before they are decorrelated."""

    scaling: Scaling
    varies: Array
    two_valued: Array


def choose_preprocessing(
    architecture: Architecture, summary: DataSummary, origin: Array, limits_gates: bool = True
) -> tuple[Preprocessing, Rows]:
    """For data centred on the (Dx + Dy,) `origin`. Also returns a centred sample with far rows."""
    extent, outliers = cast(summary.extent, origin.dtype), find_outliers(summary)
    tame, split = outliers.tamed(summary.sample), architecture.n_inputs
    both = _describe(tame, extent, origin, outliers)
    x, y = take(both, np.s_[:split]), take(both, np.s_[split:])
    standard = tame.replace(x=x.scaling.standardize(tame.x), y=y.scaling.standardize(tame.y))

    def sum_over_rows(function: Callable[[Rows], Array]) -> Array:
        """Of `function` of rows with standard x."""
        if summary.is_whole:
            return function(standard)

        def of_chunk(chunk: Rows) -> Array:
            rows = outliers.tamed(chunk.training())
            return function(rows.replace(x=x.scaling.standardize(rows.x)))

        return summary.sum_over_rows(of_chunk)

    def decorrelate(chosen: np.ndarray) -> tuple[Array, ...]:
        is_last = np.isin(chosen, architecture.columns.indicators)
        return _decorrelation(standard, sum_over_rows, x, chosen, is_last)

    for_experts, for_gates = architecture.columns.among(split)
    decorrelation, variances, log_stretch, is_read = decorrelate(for_experts)
    gate_map = gate_variances = None
    if not architecture.gates.decorrelated:
        selection = np.eye(split, dtype=origin.dtype)[for_gates]
        gate_map = xp.where(x.varies[for_gates, None], selection, 0)
        squares = sum_over_rows(lambda rows: rows.sum(xp.square(rows.x))) / standard.sum()
        gate_variances, is_read = xp.where(x.varies, squares, 0)[for_gates], x.varies
    elif not architecture.shares_inputs:
        gate_map, gate_variances, _, is_read = decorrelate(for_gates)
    whitening = Whitening(x.scaling, y.scaling, decorrelation, gate_map)

    sample, far_inputs = summary.sample, outliers.exceeded[:split].any()
    if xp.on_device(far_inputs) or outliers.exceeded.any():
        sample = with_rare_rows(summary, lambda rows: outliers.beyond(rows.columns).any(0))
    if limits_gates and (xp.on_device(far_inputs) or far_inputs):
        ordinary = ~outliers.beyond(summary.sample.columns).any(0)
        widest = tame.max(abs(matmul(whitening.for_gates, standard.x)).max(0, initial=0), ordinary)
        whitening = whitening._replace(
            gate_limit=xp.where(far_inputs, 2 * xp.maximum(widest, 1), np.inf)
        )
    preprocessing = Preprocessing(
        whitening,
        outliers,
        weight_scale=xp.maximum(1, extent.n_rows.astype(origin.dtype) / extent.weight),
        variances=Inputs(variances, gate_variances),
        x_log_jacobian=log_stretch + x.scaling.log_jacobian,
        aliases=find_aliases(architecture, standard, sum_over_rows, x.two_valued & is_read),
    )
    return preprocessing, sample


def _describe(tame: Rows, extent: Extent, origin: Array, outliers: OutlierLimits) -> _Columns:
    """All Dx + Dy columns, from a sample whose far values are `tamed`."""
    columns, middle = tame.columns, outliers.middle
    low, high = tame.min(columns), tame.max(columns)
    two_valued = tame.sum((columns > low[:, None]) & (columns < high[:, None])) == 0
    eps, tiny = float(np.finfo(middle.dtype).eps), float(np.finfo(middle.dtype).tiny)
    resolution = 4 * eps * abs(middle) + 2.0**-44 * abs(origin + middle) + 1e3 * tiny
    half_range, whole_half_range = high / 2 - low / 2, extent.high / 2 - extent.low / 2
    half_range = xp.where(half_range > resolution, half_range, whole_half_range)
    varies = half_range > resolution
    size = xp.where(abs(origin + middle) <= resolution, 1, abs(origin + middle))
    half_range = xp.where(varies, half_range, size)

    # Dividing first keeps the squares of 1e20 and 1e-20 in range.
    unit = xp.clip((columns - middle[:, None]) / half_range[:, None], -2, 2)
    mean = tame.mean(unit)
    variance = tame.mean(xp.square(unit - mean[:, None]))
    # The deviation of a rare indicator would put its few ones far out.
    scale = half_range * xp.sqrt(xp.where(varies & ~two_valued, variance, 1))
    # An output must never be clipped, however far out it lies.
    is_output = np.arange(len(scale)) >= len(tame.x)
    scale = xp.where(
        is_output, xp.maximum(scale, whole_half_range * (4 / reach_of(scale.dtype))), scale
    )
    return _Columns(Scaling(origin, middle + mean * half_range, scale), varies, two_valued)


def _decorrelation(
    sample: Rows,
    sum_over_rows: Callable[..., Array],
    x: _Columns,
    chosen: np.ndarray,
    is_last: np.ndarray,
) -> tuple[Array, ...]:
    """The (D, Dx) map from standard x to each `chosen` input's residual given those before it.

    The inputs on which y depends most come first, and so keep their own axes. One that the earlier
    ones determine, such as a constant or a repeat, maps to zero, and comes last. Inputs that
    are `is_last` stay behind all the others, which therefore never depend on them.

    Returns:
        The map, the (D,) variances of what it gives, its log determinant, and which of the Dx
        inputs it keeps.
    """
    dtype, total = sample.y.dtype, sample.sum()
    if len(chosen) > 1:
        ranking = xp.where(x.varies, dependence(sample, sample.x, sample.y), -1)[chosen]
        chosen = xp.take(chosen, xp.lexsort((-ranking, is_last)))
    varies = x.varies[chosen].astype(dtype)

    def whitener(products: Array) -> Array:
        return inverse_cholesky(add_diagonal(products / total, np.full(1, RIDGE, dtype)))

    first = whitener(sample.products(sample.x[chosen] * varies[:, None])) * varies[None]
    # The second step sees every row, so it finds an input that varies only outside the sample.
    second = whitener(sum_over_rows(lambda rows: rows.products(matmul(first, rows.x[chosen]))))
    whiten = matmul(second, first)
    stretch, variances = diagonal(whiten), 1 - RIDGE * xp.square(second).sum(-1)
    # An indicator keeps its range, which stretching would make huge for a rare level.
    restraint = xp.where(x.two_valued[chosen], 1 / xp.sqrt(1 + xp.square(stretch)), 1)
    restraint = xp.where(variances > 0.01, restraint, 0)
    # A last column of zeros stands for each input that is not chosen.
    is_at = xp.append(chosen, -1)[None] == np.arange(len(sample.x))[:, None]
    place = (is_at | (np.arange(len(chosen) + 1)[None] == len(chosen))).argmax(-1)
    decorrelation = xp.pad(restraint[:, None] * whiten, (0, 1))[:, place]
    log_stretch = xp.log(xp.where(restraint > 0, restraint * stretch, 1)).sum()
    order = xp.lexsort((restraint == 0, is_last))
    is_kept = xp.pad(restraint, (0, 1))[place] > 0
    return decorrelation[order], (xp.square(restraint) * variances)[order], log_stretch, is_kept
