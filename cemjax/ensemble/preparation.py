"""Everything that the members of one ensemble share: units, warp, shuffled rows and folds."""

from typing import NamedTuple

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
from cemjax.ensemble.fitter import N_FOLDS, MemberFitter
from cemjax.ensemble.groups import equal_inputs
from cemjax.ensemble.members import SharedRows
from cemjax.ensemble.model import expand
from cemjax.ensemble.warp import Warp
from cemjax.fitting.options import read_prior
from cemjax.fitting.sources import DeviceRows
from cemjax.model.architecture import Architecture
from cemjax.model.components import ResolvedPrior
from cemjax.model.experts import DiagonalExperts, Experts
from cemjax.model.gates import FullGates, LinearGates
from cemjax.model.whitening import Inputs
from cemjax.preparation.outliers import far_when_whitened
from cemjax.preparation.priors import resolve_prior
from cemjax.preparation.regression import count_used
from cemjax.preparation.scaling import Preprocessing, choose_preprocessing
from cemjax.preparation.starts import Starter
from cemjax.tables.columns import InputColumns

ENOUGH_HELD_OUT = 800
"""Folds are fitted until they hold out this many rows."""

FEW_DISTINCT = 64
MOST_SCORED = 8192
MOST_INPUTS_FOR_FULL_GATES = 32


class Setup(NamedTuple):
    fitter: MemberFitter
    preprocessing: Preprocessing
    warp: Warp
    log_jacobian: float  # what the held-out rows' mean score gains in the user's units


def prepare(data: Data, group_of: np.ndarray | None, rng: np.random.Generator, tick: Tick) -> Setup:
    """`group_of` numbers the group of each row, if the user gave groups."""
    origin, n_inputs = choose_origin(data), data.n_inputs
    rows = pack([data], origin, data.n_rows)
    summary = DeviceRows(rows, data=(data, origin)).summarize()
    columns = InputColumns(indicators=data.schema.indicators if data.schema else ())
    is_narrow = n_inputs - len(columns.indicators) <= MOST_INPUTS_FOR_FULL_GATES
    experts = DiagonalExperts if data.is_coarse and data.n_outputs > 1 else Experts
    kinds = FullGates if is_narrow else LinearGates, experts, columns
    architecture = Architecture(1, n_inputs, data.n_outputs, *kinds)
    preprocessing, centred = cast(choose_preprocessing(architecture, summary, origin), data.dtype)
    whitening, sample = preprocessing.whitening, preprocessing.apply(centred)
    warp = Warp.from_sample(sample.replace(x=whitening.x.standardize(centred.x)))
    rows = rows.whitened(whitening).replace(x=expand(whitening, warp, rows.x))
    bases = _bases(architecture, rows.replace(x=rows.x[1 + n_inputs :]))

    counts = preprocessing.weight_scale * rows.counts
    # A fold takes all the repeats of a row, unless repeats are most of a small table.
    repetitive = len(counts) <= FEW_DISTINCT and counts.mean() >= N_FOLDS
    copies = N_FOLDS if (repetitive and group_of is None) or len(counts) == 1 else 1
    numbers = np.repeat(np.arange(len(counts)), copies)
    # The recipes' priors are sized for rows of weight near one.
    counts = counts / max(copies, counts[numbers].mean() / (2 if copies == 1 else 1e3))
    group_of = equal_inputs(data.x) if group_of is None else group_of
    is_far = far_when_whitened(rows.replace(x=Inputs(rows.x[1 : 1 + n_inputs])))[numbers]
    order, fold_of = _folds(rng, group_of if copies == 1 else np.arange(len(numbers)), is_far)
    rows = rows.replace(weights=counts[None])
    n_rows, capacity = len(order), bucket(len(order))
    rows = rows.map(lambda leaf: np.pad(leaf[:, numbers[order]], ((0, 0), (0, capacity - n_rows))))
    fold_of = np.pad(fold_of, (0, capacity - n_rows), constant_values=N_FOLDS)
    n_scored, log_jacobian = min(capacity, MOST_SCORED), whitening.y.log_jacobian
    if rows.observed:  # without it, links that differ only in their curves share programs
        held = np.where(fold_of < N_FOLDS, rows.counts, 0)[:n_scored]
        log_jacobian += np.average(rows.observed.log_jacobian[0, :n_scored], weights=held)
        rest = rows.observed._replace(log_jacobian=0 * rows.observed.log_jacobian)
        rows = rows.replace(observed=rest if data.is_coarse else None)
    shared = SharedRows(
        jax.device_put(cast(rows, data.dtype)), np.int32(n_rows), fold_of, whitening.gate_limit
    )

    largest = min(recipes.largest_size(n_rows, n_inputs), architecture.max_components)
    architecture, prior = (
        architecture._replace(n_components=largest),
        _prior(architecture, sample, preprocessing.variances, n_rows),
    )
    fitter = MemberFitter(shared, bases, architecture, prior, n_scored, rng, tick)
    return Setup(fitter, preprocessing, warp, log_jacobian)


def _bases(architecture: Architecture, warped: Rows) -> np.ndarray:
    """The (2, Dx, 1 + 2 Dx) maps from expanded inputs to whitened ones, plain and warped."""
    n_inputs, origin = len(warped.x), np.zeros(len(warped.x) + len(warped.y), warped.y.dtype)
    whitening = choose_preprocessing(architecture, DeviceRows(warped).summarize(), origin)[
        0
    ].whitening
    bases = np.zeros((2, n_inputs, 1 + 2 * n_inputs))
    bases[0, :, 1 : 1 + n_inputs] = np.eye(n_inputs)
    bases[1, :, 1 + n_inputs :] = whitening.decorrelation / whitening.x.scale
    bases[1, :, 0] = -bases[1, :, 1 + n_inputs :] @ whitening.x.offset
    return bases


def _prior(
    architecture: Architecture, sample: Rows, variances: Inputs, n_rows: int
) -> ResolvedPrior:
    """What the recipes start from. Members stretch their inputs, so none is the more relevant."""
    active, size = np.ones(1, bool), count_used(variances.experts)
    _, bulk, _, line, _ = Starter.of(architecture, sample, variances, active)
    line = line._replace(shares=Inputs(np.full_like(variances.experts, 1 / max(size, 1))))
    asked = read_prior(None, sample.y.dtype)
    experts, gates = resolve_prior(architecture, asked, bulk, line, variances, active, sample)
    variance = line.variance * ((size + 1) / n_rows) ** 2
    return ResolvedPrior(experts._replace(noise_variance=variance), gates)


def _folds(
    rng: np.random.Generator, group_of: np.ndarray, is_far: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A random order, and the fold of each row in it.

    It begins with the rows to be scored, and then the far ones, which a start must not miss.
    Rows that no fold holds out get `N_FOLDS`.
    """
    n_rows, most_held = len(group_of), MOST_SCORED // 2
    n_parts = min(max(N_FOLDS, -(-n_rows // most_held)), group_of.max() + 1)
    order = rng.permutation(n_rows)
    fold_of = random_folds(rng, group_of, n_parts)[order].astype(np.int32)
    n_folds = min(N_FOLDS, 1 + int(np.bincount(fold_of).cumsum().searchsorted(ENOUGH_HELD_OUT)))
    held = fold_of < n_folds
    first = np.lexsort([~is_far[order], ~(held & (held.cumsum() <= most_held))])
    return order[first], np.where(held, fold_of, N_FOLDS)[first]
