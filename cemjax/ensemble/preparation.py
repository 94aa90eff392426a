"""Everything that the members of one ensemble share: units, warp, shuffled rows and folds."""

import math

import jax
import numpy as np

from cemjax import chunks
from cemjax.components import GateKind
from cemjax.data import Data
from cemjax.ensemble import recipes
from cemjax.ensemble.average import expand
from cemjax.ensemble.members import SharedRows
from cemjax.ensemble.warp import Warp
from cemjax.ensemble.workshop import N_FOLDS, Workshop
from cemjax.packing import choose_origin, pack
from cemjax.pilot import fit_line, support
from cemjax.priors import encode, settle
from cemjax.progress import Tick
from cemjax.sizes import MAX_MOMENTS, bucket
from cemjax.strays import report_strays
from cemjax.survey import survey
from cemjax.table import Table
from cemjax.trees import cast
from cemjax.units import choose_units
from cemjax.whitening import Whitening

ENOUGH_HELD_OUT = 800
"""Folds are fitted until they hold out this many rows."""

FEW_DISTINCT = 64
MOST_SCORED = 8192
MOST_INPUTS_FOR_FULL_GATES = 32


def prepare(data: Data, rng: np.random.Generator, tick: Tick) -> tuple[Workshop, Whitening, Warp]:
    origin = choose_origin(data)
    table = pack([data], origin, data.n_rows, 1)
    surveyed = chunks.survey_whole(data, origin, table)
    units, sample = cast(choose_units(surveyed, origin), data.dtype)
    report_strays([data], origin, units.fences)

    standard = sample.with_rows(units.whitening.x.standardize(surveyed.sample.x), sample.weights)
    warp = Warp.from_sample(standard)
    warped = sample.with_rows(np.concatenate([warp(standard.x), sample.y]), sample.weights)
    rewhitening = choose_units(survey(warped), 0 * origin)[0].whitening
    n_inputs = data.n_inputs
    bases = np.zeros((2, n_inputs, 1 + 2 * n_inputs))
    bases[0, :, 1 : 1 + n_inputs] = np.eye(n_inputs)
    bases[1, :, 1 + n_inputs :] = rewhitening.rotation / rewhitening.x.scale
    bases[1, :, 0] = -bases[1, :, 1 + n_inputs :] @ rewhitening.x.offset

    counts = units.apply(table).counts
    # A fold takes all the repeats of a row, unless repeats are most of a small table.
    repetitive = len(counts) <= FEW_DISTINCT and counts.mean() >= N_FOLDS
    copies = N_FOLDS if repetitive or len(counts) == 1 else 1
    order = rng.permutation(np.repeat(np.flatnonzero(counts), copies))
    # The recipes' priors are sized for rows of weight near one.
    counts = counts / max(copies, counts[order].mean() / (2 if copies == 1 else 1e3))
    x, y = np.split(table.values[:, order], [n_inputs])
    values = np.concatenate([expand(units.whitening, warp, x), units.whitening.y.standardize(y)])
    n_rows, capacity = len(order), bucket(len(order))
    values, counts = (
        np.pad(a, ((0, 0), (0, capacity - n_rows))) for a in (values, counts[None, order])
    )
    n_scored = min(capacity, MOST_SCORED)
    fold_of = _folds(n_rows, capacity)
    rows = SharedRows(Table(values, counts, 1 + 2 * n_inputs), np.int32(n_rows), fold_of)

    affordable = MAX_MOMENTS // (1 + n_inputs + data.n_outputs) ** 2
    largest = min(recipes.largest_size(n_rows, n_inputs), affordable)
    gate: GateKind = "full" if n_inputs <= MOST_INPUTS_FOR_FULL_GATES else "linear"
    line = fit_line(sample)
    penalty = settle(encode(None), sample, line, np.ones(1, bool))
    penalty = penalty._replace(
        bearing=support(sample), noise_variance=line.variance * ((n_inputs + 1) / n_rows) ** 2
    )
    rows = rows._replace(table=jax.device_put(rows.table))
    return Workshop(rows, bases, penalty, largest, gate, n_scored, rng, tick), units.whitening, warp


def _folds(n_rows: int, capacity: int) -> np.ndarray:
    """The fold of each shuffled row. Rows that no fold holds out get `N_FOLDS`."""
    size = min(max(1, n_rows // N_FOLDS), MOST_SCORED // 2)
    n_folds = min(N_FOLDS, n_rows, math.ceil(ENOUGH_HELD_OUT / size))
    index = np.arange(capacity, dtype=np.int32)
    return np.where(index < n_folds * size, index // size, N_FOLDS)
