"""Weighting recipes by how their members score on held-out rows."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import numpy as np

from cemjax._backend.trees import concatenate, take
from cemjax.ensemble import calibration
from cemjax.ensemble.fitter import N_FOLDS, MemberFitter
from cemjax.ensemble.members import MemberFit
from cemjax.ensemble.recipes import MARGINAL, Recipe

N_CALIBRATED = 10
WORST_ERROR = 10.0
"""Recipes get no weight if their squared error is this many times the least."""

LEAST_SCORE = -10.0
"""Of a row, when searches are compared, so that no one row decides."""

N_STACKING_STEPS = 25
"""Stopping EM early keeps weight on near-equal members, which a few held-out rows cannot rank."""


class Scores(NamedTuple):
    """How R recipes did on the N rows that were held out."""

    log_likelihood: np.ndarray  # (R, N)
    errors: np.ndarray  # (R, N, Dy)
    y: np.ndarray  # (Dy, N)
    counts: np.ndarray


class Trials(NamedTuple):
    """R recipes, each fitted with each of F folds left out. Fits have axes (R, F)."""

    fitter: MemberFitter
    recipes: list[Recipe]
    fits: MemberFit

    @classmethod
    def of(cls, fitter: MemberFitter, recipes: Sequence[Recipe]) -> Self:
        folds = np.unique(fitter.shared.fold_of[: fitter.n_scored])
        return cls(fitter, list(recipes), fitter.fit(recipes, folds[folds < N_FOLDS]))

    def after(self, earlier: Self) -> Self:
        fits = concatenate([earlier.fits, self.fits])
        return self._replace(recipes=earlier.recipes + self.recipes, fits=fits)

    def held_out(self) -> Scores:
        shared = self.fitter.shared
        held = np.flatnonzero(shared.fold_of[: self.fitter.n_scored] < N_FOLDS)
        own = take(
            (self.fits.log_likelihood, self.fits.errors), np.s_[:, shared.fold_of[held], held]
        )
        rows = shared.rows.map(lambda leaf: np.asarray(leaf)[:, held])
        return Scores(*own, rows.y, rows.counts)

    def score(self) -> float:
        """The mean held-out log-likelihood of the recipes together."""
        scores, _, _, counts = self.held_out()
        scores = np.fmax(scores, LEAST_SCORE)
        pooled = np.log(stacking_weights(scores, counts) @ np.exp(scores.astype(np.float64)))
        return float(np.average(pooled, weights=counts))

    def shares(self, n_inputs: int) -> np.ndarray:
        """The (R,) weights of the recipes."""
        scores, errors, _, counts = self.held_out()
        # Likelihood hardly notices a member that is wild on a few rows, but the mean would.
        errors = np.square(errors).sum(-1) @ counts
        sound = errors <= WORST_ERROR * np.nanmin(errors)
        shares = np.zeros(len(sound))
        shares[sound] = stacking_weights(scores[sound], counts)
        # With about as many inputs as rows, held-out rows say little; lean on y's marginal.
        total = np.asarray(self.fitter.shared.rows.counts).sum()
        shares[self.recipes.index(MARGINAL)] += 10 * ((n_inputs + 1) / total) ** 2 / total
        return shares / shares.sum()

    def calibrate(self, shares: np.ndarray) -> calibration.Calibration:
        """For the average of the recipes with these (R,) `shares`."""
        shared, kept = self.fitter.shared, np.argsort(-shares, stable=True)[:N_CALIBRATED]
        rows, fold_of = jax.device_get(shared.rows), shared.fold_of[: self.fitter.n_scored]
        log_weights = np.log(shares[kept] / shares[kept].sum() + 1e-30).astype(rows.y.dtype)
        # A recipe of no weight may have failed, so another stands in its place.
        members, blocks = take(self.fits.member, np.where(shares[kept] > 0, kept, kept[0])), []
        for fold in range(members.view.shape[1]):
            held, own, size = np.flatnonzero(fold_of == fold), take(members, np.s_[:, fold]), 64
            for block in np.split(held, range(size, len(held), size)):
                some = take(rows, np.s_[:, np.resize(block, size)])
                some.weights[:, len(block) :] = 0
                blocks.append(
                    calibration.HeldOut(
                        own, log_weights, shared.projections, some, shared.gate_limit
                    )
                )
        return calibration.calibrate(blocks, rows.counts.sum(), self.fitter.max_log_diagonal)


def stacking_weights(log_likelihoods: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The (R,) weights that give the average of densities a high likelihood on N held-out rows."""
    finite = np.nan_to_num(log_likelihoods.astype(np.float64), nan=-1e30)
    densities = np.exp(finite - finite.max(0))
    weights = np.full(len(densities), 1 / len(densities))
    for _ in range(N_STACKING_STEPS):
        weights *= densities @ (counts / (weights @ densities)) / counts.sum()
    return weights
