"""`fit_ensemble`: search on held-out rows, then fit the chosen members on all rows."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from cemjax import chunks, lanes
from cemjax.components import GateKind
from cemjax.data import (
    Data,
    choose_origin,
    distinct_rows,
    find_strays,
    pack,
    require_in_range,
    warn_of_strays,
)
from cemjax.ensemble import calibration, recipes
from cemjax.ensemble.average import Ensemble, expand
from cemjax.ensemble.members import Rows
from cemjax.ensemble.recipes import Recipe
from cemjax.ensemble.search import Round, Workshop, pooled_information, resized, stack
from cemjax.ensemble.warp import Warp
from cemjax.pilot import fit_line
from cemjax.priors import encode, settle
from cemjax.progress import Tick, progress_bar
from cemjax.selection import generator, read_on_host
from cemjax.sizes import MAX_MOMENTS, bucket, check_limits
from cemjax.survey import Survey, survey
from cemjax.table import Table
from cemjax.trees import cast, take
from cemjax.units import choose_units
from cemjax.whitening import Whitening
from cemjax.workers import host_arithmetic

N_FOLDS = 5
ENOUGH_HELD_OUT = 800
"""Folds are fitted until they hold out this many rows."""

N_CALIBRATED = 10
FEW_DISTINCT = 64
MOST_SCORED = 8192
MOST_INPUTS_FOR_FULL_GATES = 32


@dataclasses.dataclass(frozen=True)
class EnsembleResult:
    """An ensemble, and what the search chose.

    Attributes:
        validation_log_likelihood: the mean over held-out rows, in the user's units, for members
            fitted without them. Those rows also steered the search, so it is no test score.
        n_components: of each member.
        weights: of each member.
    """

    model: Ensemble
    validation_log_likelihood: float
    n_components: np.ndarray
    weights: np.ndarray

    def __repr__(self) -> str:
        return (
            f"EnsembleResult({self.model}, n_components={self.n_components.min()} to "
            f"{self.n_components.max()}, "
            f"validation_log_likelihood={self.validation_log_likelihood:.5g})"
        )


def fit_ensemble(
    key: ArrayLike,
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    effort: float = 1.0,
    progress: bool | None = None,
) -> EnsembleResult:
    """An average of CEM fits, with sizes, priors and weights chosen from these rows alone.

    Args:
        key: a JAX key or an integer seed.
        x: (N, Dx) or (N,).
        y: (N, Dy) or (N,).
        weights: (N,) row counts, as for `fit`.
        effort: scales the number of members tried and kept, and so the time taken.
        progress: whether to show a bar; by default, on long fits in a terminal or notebook.
    """
    data = read_on_host(x, y, weights)
    if not isinstance(effort, numbers.Real) or not 0 < effort <= 64:
        raise ValueError(f"effort must be a number in (0, 64]; got {effort!r}.")
    check_limits(4, data.n_inputs, data.n_outputs, "linear")
    with progress_bar(progress, "members") as tick, host_arithmetic():
        shop, whitening, warp = _open_workshop(distinct_rows(data), generator(key), tick)
        n_bred = math.ceil(6 * effort)
        n_kept = math.ceil(effort * (32 if shop.rows.n_rows < 4000 else 24))
        tried, shares, information = _search(shop, n_bred)
        parents = recipes.draw(shares, n_kept)
        corrections = _calibrate(shop, tried, parents)
        chosen = take(tried.recipes, parents)
        final = shop.fit(chosen, np.array([-1]), information.mean(0, keepdims=True))

    members = resized(take(final.reports.member, np.s_[:, 0]), _padded(chosen.size.max(), shop))
    total = float(np.asarray(shop.rows.table.weights).sum())
    weights = np.append(np.full(n_kept, total / n_kept), 1) / (total + 1)
    leaves = (
        calibration.widened(members, corrections.width, corrections.max_sharpness),
        np.log(weights),
        corrections.pull,
        np.diag(1 / corrections.background),
        whitening,
        warp,
    )
    model = Ensemble(*jax.device_put(cast(leaves, data.dtype)), data.flat, data.names)
    held_out = float(corrections.log_likelihood + whitening.y.log_jacobian)
    return EnsembleResult(model, held_out, chosen.size, weights[:-1])


def _padded(size: int, shop: Workshop) -> int:
    """A power of two, so that similar ensembles share compiled queries."""
    return min(shop.largest, 1 << int(size - 1).bit_length())


def _open_workshop(
    data: Data, rng: np.random.Generator, tick: Tick
) -> tuple[Workshop, Whitening, Warp]:
    origin = choose_origin(data)
    table = pack([data], origin, data.n_rows, 1)
    extent = chunks.extent_of(table)
    require_in_range(data, origin, extent.low, extent.high)
    drawn = chunks.sample_of([table], extent.n_rows)
    units, sample = cast(choose_units(Survey(drawn, extent), origin), data.dtype)
    if len(strays := find_strays(data, origin, units)):
        warn_of_strays(strays.tolist())

    standard = sample.with_rows(units.whitening.x.standardize(drawn.x), sample.weights)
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
    padded = (np.pad(a, ((0, 0), (0, capacity - n_rows))) for a in (values, counts[None, order]))
    n_scored = min(capacity, MOST_SCORED)
    fold_of = _folds(n_rows, capacity)
    rows = Rows(Table(*padded, 1 + 2 * n_inputs), np.int32(n_rows), fold_of)

    affordable = MAX_MOMENTS // (1 + n_inputs + data.n_outputs) ** 2
    largest = min(recipes.largest_size(n_rows, n_inputs), affordable)
    gate: GateKind = "full" if n_inputs <= MOST_INPUTS_FOR_FULL_GATES else "linear"
    line = fit_line(sample)
    penalty = settle(encode(None), sample, line, np.ones(1, bool))
    penalty = penalty._replace(
        bearing=np.ones(n_inputs), noise_variance=line.variance * ((n_inputs + 1) / n_rows) ** 2
    )
    rows = rows._replace(table=jax.device_put(rows.table))
    return Workshop(rows, bases, penalty, largest, gate, n_scored, rng, tick), units.whitening, warp


def _folds(n_rows: int, capacity: int) -> np.ndarray:
    """The fold of each shuffled row. Rows that no fold holds out get `N_FOLDS`."""
    size = min(max(1, n_rows // N_FOLDS), MOST_SCORED // 2)
    n_folds = min(N_FOLDS, n_rows, math.ceil(ENOUGH_HELD_OUT / size))
    index = np.arange(capacity, dtype=np.int32)
    return np.where(index < n_folds * size, index // size, N_FOLDS)


def _search(shop: Workshop, n_bred: int) -> tuple[Round, np.ndarray, np.ndarray]:
    """All recipes tried, their weights, and each fold's information about the inputs."""
    held = np.flatnonzero(shop.rows.fold_of < N_FOLDS)
    fold_of, counts = shop.rows.fold_of[held], np.asarray(shop.rows.table.counts)[held]
    folds, n_inputs = np.unique(fold_of), shop.bases.shape[1]
    information = np.broadcast_to(np.eye(n_inputs), (len(folds), 2, n_inputs, n_inputs))
    batch: Recipe = recipes.first_round(shop.largest)
    rounds = []
    for _ in range(3):
        rounds.append(shop.fit(batch, folds, information))
        tried = lanes.join(rounds)
        shares = stack(tried.reports.log_likelihood[:, fold_of, held], counts)
        information = pooled_information(shop.bases, tried, shares)
        parents = take(tried.recipes, recipes.draw(shares, n_bred))
        batch = recipes.mutate(shop.rng, parents, shop.largest)
    # With about as many inputs as rows, held-out rows say little; lean on y's marginal.
    total = np.asarray(shop.rows.table.counts).sum()
    doubt = 10 * ((n_inputs + 1) / total) ** 2 / total
    shares[recipes.MARGINAL_INDEX] += doubt
    return tried, shares / shares.sum(), information


def _calibrate(shop: Workshop, tried: Round, parents: np.ndarray) -> calibration.Calibration:
    """Calibrate the fold members of the recipes that were kept."""
    table, fold_of = jax.device_get(shop.rows.table), shop.rows.fold_of
    distinct, copies = np.unique(parents, return_counts=True)
    kept = np.argsort(-copies, stable=True)[:N_CALIBRATED]
    shares = np.pad(copies[kept] / copies[kept].sum(), (0, N_CALIBRATED - len(kept)))
    log_weights = np.log(shares + 1e-30).astype(table.values.dtype)
    members = take(tried.reports.member, np.resize(distinct[kept], N_CALIBRATED))
    blocks = []
    for fold in range(members.projection.shape[1]):
        held, size = np.flatnonzero(fold_of == fold), 64
        for block in np.split(held, range(size, len(held), size)):
            counts = np.pad(table.counts[block], (0, size - len(block)))
            rows = table.with_rows(table.values[:, np.resize(block, size)], counts[None])
            blocks.append(calibration.HeldOut(take(members, np.s_[:, fold]), log_weights, rows))
    return calibration.calibrate(blocks, table.counts.sum(), shop.penalty.max_sharpness)
