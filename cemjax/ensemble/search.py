"""Choosing members: rounds of fits that are scored on held-out rows, weighted, and bred from."""

from typing import Any

import jax
import numpy as np

from cemjax._backend.trees import concatenate, take
from cemjax.ensemble import calibration, recipes
from cemjax.ensemble.fitter import N_FOLDS, MemberFitter, Round
from cemjax.ensemble.recipes import Recipe
from cemjax.fitting.statistics import LOG_BACKGROUND_WEIGHT

N_ROUNDS = 3
N_CALIBRATED = 10
WORST_ERROR = 10.0
"""Recipes get no weight if their squared error is this many times the least."""

N_STACKING_STEPS = 25
"""Stopping EM early keeps weight on near-equal members, which a few held-out rows cannot rank."""


def _held_out(fitter: MemberFitter) -> tuple[np.ndarray, ...]:
    """The numbers of the rows that are scored, their folds and their weights."""
    held = np.flatnonzero(fitter.shared.fold_of[: fitter.n_scored] < N_FOLDS)
    return held, fitter.shared.fold_of[held], np.asarray(fitter.shared.rows.counts)[held]


def pilot_score(fitter: MemberFitter) -> float:
    """The mean held-out log-likelihood of a few recipes together, to compare links by."""
    held, fold_of, counts = _held_out(fitter)
    few = take(recipes.first_round(fitter.largest), recipes.PILOTS)
    scores = fitter.fit(few, np.unique(fold_of), None).fits.log_likelihood[:, fold_of, held]
    scores = np.fmax(scores, LOG_BACKGROUND_WEIGHT)  # so that no one row decides
    pooled = np.log(stack(scores, counts) @ np.exp(scores.astype(np.float64)))
    return float(np.average(pooled, weights=counts))


def search(fitter: MemberFitter, n_bred: int) -> tuple[Round, np.ndarray, Any]:
    """All recipes tried, their weights, and each fold's information about the inputs."""
    held, fold_of, counts = _held_out(fitter)
    folds, n_inputs, information = np.unique(fold_of), fitter.bases.shape[1], None
    batch: Recipe = recipes.first_round(fitter.largest)
    rounds = []
    for _ in range(N_ROUNDS):
        rounds.append(fitter.fit(batch, folds, information))
        tried = concatenate(rounds)
        # Likelihood hardly notices a member that is wild on a few rows, but the mean would.
        errors = tried.fits.squared_error[:, fold_of, held] @ counts
        sound = errors <= WORST_ERROR * np.nanmin(errors)
        shares = np.zeros(len(sound))
        shares[sound] = stack(tried.fits.log_likelihood[:, fold_of, held][sound], counts)
        information = _pooled_information(fitter, tried, shares)
        parents = take(tried.recipes, recipes.draw(shares, n_bred))
        batch = recipes.mutate(fitter.rng, parents, fitter.largest)
    # With about as many inputs as rows, held-out rows say little; lean on y's marginal.
    total = np.asarray(fitter.shared.rows.counts).sum()
    doubt = 10 * ((n_inputs + 1) / total) ** 2 / total
    shares[recipes.MARGINAL_INDEX] += doubt
    return tried, shares / shares.sum(), information


def calibrate_on_folds(
    fitter: MemberFitter, tried: Round, parents: np.ndarray
) -> calibration.Calibration:
    """Calibrate the fold members of the recipes that were kept."""
    rows, fold_of = jax.device_get(fitter.shared.rows), fitter.shared.fold_of[: fitter.n_scored]
    distinct, copies = np.unique(parents, return_counts=True)
    kept = np.argsort(-copies, stable=True)[:N_CALIBRATED]
    shares = np.pad(copies[kept] / copies[kept].sum(), (0, N_CALIBRATED - len(kept)))
    log_weights = np.log(shares + 1e-30).astype(rows.y.dtype)
    members = take(tried.fits.member, np.resize(distinct[kept], N_CALIBRATED))
    blocks = []
    for fold in range(members.projection.shape[1]):
        held, size = np.flatnonzero(fold_of == fold), 64
        for block in np.split(held, range(size, len(held), size)):
            some = take(rows, np.s_[:, np.resize(block, size)])
            some.weights[:, len(block) :] = 0
            blocks.append(
                calibration.HeldOut(
                    take(members, np.s_[:, fold]), log_weights, some, fitter.shared.gate_limit
                )
            )
    return calibration.calibrate(blocks, rows.counts.sum(), fitter.prior.experts.max_log_diagonal)


def stack(log_likelihoods: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The (R,) weights that give the average of densities a high likelihood on N held-out rows."""
    finite = np.nan_to_num(log_likelihoods.astype(np.float64), nan=-1e30)
    densities = np.exp(finite - finite.max(0))
    weights = np.full(len(densities), 1 / len(densities))
    for _ in range(N_STACKING_STEPS):
        weights *= densities @ (counts / (weights @ densities)) / counts.sum()
    return weights


def _pooled_information(fitter: MemberFitter, fitted: Round, weights: np.ndarray) -> np.ndarray:
    """(F, 2, Dx, Dx): what the members of each fold found, about plain and about warped inputs."""
    warped = fitted.recipes.warped.astype(int)
    stretch = fitted.fits.member.projection @ np.linalg.pinv(fitter.bases)[warped][:, None]
    found = np.nan_to_num(stretch.mT @ fitted.fits.information.astype(np.float64) @ stretch)

    def unit(matrices: np.ndarray) -> np.ndarray:
        return matrices / (np.linalg.diagonal(matrices).mean(-1)[..., None, None] + 1e-30)

    # Indicators are stretched apart from the other inputs, which gates may multiply.
    is_indicator = np.arange(found.shape[-1])[::-1] < fitter.architecture.n_gate_indicators
    found *= is_indicator[:, None] == is_indicator
    shares = (weights + 1e-6) * (warped == np.arange(2)[:, None])
    return unit(np.einsum("wr,rfij->fwij", shares, unit(found)))
