"""Everything that the members of one ensemble share: units, warp, shuffled rows and folds."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np

from cemjax._backend.hardware import bucket
from cemjax._backend.progress import Tick
from cemjax._backend.trees import cast
from cemjax.data.checks import Data
from cemjax.data.folds import random_folds
from cemjax.data.packing import choose_origin, pack
from cemjax.data.rows import Rows
from cemjax.ensemble import recipes
from cemjax.ensemble.fitter import MANY_ROWS, N_FOLDS, N_PASSES, N_PASSES_ALONE, MemberFitter
from cemjax.ensemble.groups import equal_inputs
from cemjax.ensemble.guide import Guide, count_features
from cemjax.ensemble.members import SharedRows
from cemjax.ensemble.model import expand
from cemjax.ensemble.views import Reads, View
from cemjax.ensemble.warp import Warp
from cemjax.fitting.sources import DeviceRows
from cemjax.model.architecture import Architecture
from cemjax.model.experts import DiagonalExperts, Experts
from cemjax.model.gates import FullGates, LinearGates
from cemjax.preparation.outliers import far_when_whitened
from cemjax.preparation.scaling import Preprocessing, choose_preprocessing
from cemjax.tables.columns import InputColumns

ENOUGH_HELD_OUT = 800
"""Folds are fitted until they hold out this many rows."""

FEW_DISTINCT = 64
FEWEST_FOR_TREND = 40
MOST_SCORED = 8192
MOST_INPUTS_FOR_FULL_GATES = 32


class Setup(NamedTuple):
    """Rows that are ready for members, with zeros in the place of what any trend will say.

    Attributes:
        standard: (Dx, N) inputs, in the order of the fitter's rows.
        numbers, group_of: (N,) the place of each of those rows in the data, and its group.
        log_jacobian: what the held-out rows' mean score gains in the user's units.
    """

    fitter: MemberFitter
    preprocessing: Preprocessing
    warp: Warp
    standard: np.ndarray
    numbers: np.ndarray
    group_of: np.ndarray
    log_jacobian: float
    guide: Guide | None = None

    def guided(self) -> Self:
        """With a trend, if there is a place for one."""
        fitter, n_inputs = self.fitter, len(self.standard)
        if fitter.architecture.n_inputs == n_inputs:
            return self
        padded = jax.tree.map(np.array, fitter.shared.rows)
        rows = padded.map(lambda leaf: leaf[:, : fitter.n_rows])
        is_used = self.preprocessing.whitening.decorrelation.any(0)
        guide, rows.x[1 + 2 * n_inputs :] = Guide.fit(
            self._for_trend(), is_used, self.group_of, fitter.rng
        )
        views = [
            *fitter.views,
            *(View.of(r, fitter.architecture, rows, n_inputs) for r in (Reads.TREND, Reads.BOTH)),
        ]
        projections = np.stack([view.projection for view in views])
        shared = fitter.shared._replace(rows=jax.device_put(padded), projections=projections)
        fitter = dataclasses.replace(fitter, shared=shared, views=views)
        return self._replace(fitter=fitter, guide=guide)

    def regression(self, n_rows: int) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """The numbers of some rows, and the trend's map from any y of theirs to leave-out means."""
        some = np.unique(np.linspace(0, self.fitter.n_rows - 1, n_rows).astype(int))
        rows = self._for_trend().map(lambda leaf: leaf[:, some])
        return self.numbers[some], self.guide.smoother(rows).__matmul__  # type: ignore[union-attr]

    def _for_trend(self) -> Rows:
        """The rows with standard inputs, and then warped ones."""
        rows = self.fitter.shared.rows.map(lambda leaf: np.asarray(leaf)[:, : self.fitter.n_rows])
        warped = rows.x[1 + len(self.standard) :][: len(self.standard)]
        return rows.replace(x=np.concatenate([self.standard, warped]))


def prepare(
    data: Data, group_of: np.ndarray | None, trend: bool, rng: np.random.Generator, tick: Tick
) -> Setup:
    """`group_of` numbers the group of each row, if the user gave groups."""
    origin, n_inputs = choose_origin(data), data.n_inputs
    rows = pack([data], origin, data.n_rows)
    summary = DeviceRows(rows, data=(data, origin)).summarize()
    preprocessing, sample = cast(
        choose_preprocessing(_architecture(data, 0), summary, origin), data.dtype
    )
    whitening = preprocessing.whitening
    warp = Warp.from_sample(sample.replace(x=whitening.x.standardize(sample.x)))
    standard, expanded = whitening.x.standardize(rows.x), expand(whitening, warp, rows.x)
    rows = rows.whitened(whitening)

    counts, copies = _shared_out(preprocessing.weight_scale * rows.counts, group_of is None)
    numbers = np.repeat(np.arange(len(counts)), copies)
    group_of = equal_inputs(data.x) if group_of is None else group_of
    group_of = group_of if copies == 1 else np.arange(len(numbers))
    order, fold_of = _folds(rng, group_of, rows.map(lambda leaf: leaf[:, numbers]))
    n_rows, capacity, numbers = len(order), bucket(len(order)), numbers[order]

    largest, n_features = recipes.largest_size(n_rows, n_inputs), 0
    if trend and copies == 1 and n_rows >= FEWEST_FOR_TREND:
        largest, n_features = min(largest, recipes.USUAL_SIZE), count_features(data.n_outputs)
        expanded = np.pad(expanded, ((0, data.n_outputs + n_features), (0, 0)))
    architecture = _architecture(data, n_features)
    architecture = architecture._replace(n_components=min(largest, architecture.max_components))
    rows = rows.replace(x=expanded, weights=counts[None])
    rows = cast(rows.map(lambda leaf: leaf[:, numbers]), data.dtype)
    n_scored, log_jacobian = min(capacity, MOST_SCORED), whitening.y.log_jacobian
    if rows.observed:  # without it, links that differ only in their curves share programs
        held = np.where(fold_of < N_FOLDS, rows.counts, 0)[:n_scored]
        log_jacobian += np.average(rows.observed.log_jacobian[0, :n_scored], weights=held)
        rest = rows.observed._replace(log_jacobian=0 * rows.observed.log_jacobian)
        rows = rows.replace(observed=rest if any(map(np.any, rest[1:])) else None)

    views = [
        View.plain(architecture, rows, preprocessing),
        View.of(Reads.WARPED, architecture, rows, n_inputs),
    ]
    shared = SharedRows(
        jax.device_put(rows.map(lambda leaf: np.pad(leaf, ((0, 0), (0, capacity - n_rows))))),
        np.pad(fold_of, (0, capacity - n_rows), constant_values=N_FOLDS),
        np.stack([view.projection for view in views] * (2 if n_features else 1)),
        whitening.gate_limit,
    )
    n_passes = N_PASSES if n_features or n_rows >= MANY_ROWS else N_PASSES_ALONE
    fitter = MemberFitter(shared, views, architecture, n_rows, n_scored, n_passes, rng, tick)
    return Setup(
        fitter, preprocessing, warp, standard[:, numbers], numbers, group_of[order], log_jacobian
    )


def _shared_out(counts: np.ndarray, may_split: bool) -> tuple[np.ndarray, int]:
    """The weight of a copy of each distinct row, and how many copies there are.

    A fold takes all the repeats of a row, unless repeats are most of a small table.
    """
    repetitive = may_split and len(counts) <= FEW_DISTINCT and counts.mean() >= N_FOLDS
    copies = N_FOLDS if repetitive or len(counts) == 1 else 1
    # Repeats are not independent, so they must not outweigh the priors.
    return counts / max(copies, counts.mean() / (1 if copies == 1 else 1e3)), copies


def _architecture(data: Data, n_features: int) -> Architecture:
    """Of members that read `n_features` inputs from a trend, and then those of `data`."""
    indicators = tuple(n_features + k for k in (data.schema.indicators if data.schema else ()))
    is_narrow = n_features + data.n_inputs - len(indicators) <= MOST_INPUTS_FOR_FULL_GATES
    experts = DiagonalExperts if data.needs_diagonal else Experts
    kinds = FullGates if is_narrow else LinearGates, experts, InputColumns(indicators=indicators)
    return Architecture(1, n_features + data.n_inputs, data.n_outputs, *kinds)


def _folds(
    rng: np.random.Generator, group_of: np.ndarray, rows: Rows
) -> tuple[np.ndarray, np.ndarray]:
    """A random order of whitened `rows`, and the fold of each in it; `N_FOLDS` for none.

    It begins with the rows to be scored, and then the far ones, which a start must not miss.
    """
    n_rows, most_held = len(group_of), MOST_SCORED // 2
    n_parts = min(max(N_FOLDS, -(-n_rows // most_held)), group_of.max() + 1)
    order = rng.permutation(n_rows)
    fold_of = random_folds(rng, group_of, n_parts).astype(np.int32)
    n_folds = min(N_FOLDS, 1 + int(np.bincount(fold_of).cumsum().searchsorted(ENOUGH_HELD_OUT)))
    held = fold_of[order] < n_folds
    is_scored = held & (held.cumsum() <= most_held)
    order = order[np.lexsort([~far_when_whitened(rows)[order], ~is_scored])]
    if rows.observed and rows.observed.below is not None:  # a block of exact rows costs far less
        is_coarse = (rows.observed.below + rows.observed.above).any(0)
        order = order[np.lexsort([is_coarse[order], np.arange(n_rows) // MOST_SCORED])]
    return order, np.where(fold_of < n_folds, fold_of, N_FOLDS)[order]
