"""Estimators of p(y | x). Each takes x and y and returns a function that gives log densities."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import cemjax
from benchmarks.datasets import folds
from benchmarks.peers import conditional_log_prob, gaussian_mixture

LogDensity = Callable[[np.ndarray, np.ndarray], Any]
Estimator = Callable[[np.ndarray, np.ndarray], LogDensity]


def ensemble(x: np.ndarray, y: np.ndarray, effort: float) -> LogDensity:
    model = cemjax.fit_ensemble(0, x, y, effort=effort, progress=False).model
    return lambda x, y: cemjax.log_prob(model, x, y)


def linear_gaussian(x: np.ndarray, y: np.ndarray) -> LogDensity:
    """Least squares, with the unbiased estimate of the noise."""
    from scipy.stats import multivariate_normal

    def design(x: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(x)), x])

    slopes, _, rank, _ = np.linalg.lstsq(design(x), y)
    residuals = y - design(x) @ slopes
    noise = multivariate_normal(cov=residuals.T @ residuals / (len(x) - rank))
    return lambda x, y: noise.logpdf(y - design(x) @ slopes)


def joint_mixture(x: np.ndarray, y: np.ndarray) -> LogDensity:
    """scikit-learn's mixture on standard columns, tuned by three-fold conditional likelihood."""
    rows = np.hstack([x, y]).astype(float)
    centre, scale = rows.mean(0), np.where(np.ptp(rows, axis=0) > 0, rows.std(0), 1)
    rows, width = (rows - centre) / scale, x.shape[1]

    def log_prob(mixture: Any, rows: np.ndarray) -> np.ndarray:
        return conditional_log_prob(mixture, rows[:, :width], rows[:, width:])

    def score(size: int, floor: float, test: np.ndarray) -> float:
        mixture = gaussian_mixture(size, reg_covar=floor).fit(np.delete(rows, test, 0))
        return log_prob(mixture, rows[test]).sum()

    scores: dict[tuple[int, float], float] = {}
    for size in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64):
        for floor in (1e-5, 1e-4, 1e-3, 1e-2, 1e-1):
            scores[size, floor] = sum(score(size, floor, test) for test in folds(len(rows), 3))
        best_size, best_floor = max(scores, key=scores.__getitem__)
        if size >= max(4, 2 * best_size) or size > len(rows) / 10:
            break
    mixture = gaussian_mixture(best_size, reg_covar=best_floor).fit(rows)
    jacobian = np.log(scale[width:]).sum()
    return lambda x, y: log_prob(mixture, (np.hstack([x, y]) - centre) / scale) - jacobian


def _booster(n_stages: int) -> Any:
    from ngboost import NGBRegressor

    return NGBRegressor(n_estimators=n_stages, learning_rate=0.01, verbose=False, random_state=0)


@dataclasses.dataclass
class Boosted:
    booster: Any
    n_stages: int
    finished: bool = True

    def __call__(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.booster.pred_dist(x, max_iter=self.n_stages).logpdf(y[:, 0])


def ngboost_stopped_early(x: np.ndarray, y: np.ndarray, limit: float | None = None) -> Boosted:
    """Up to 2,000 stages, stopped on a fifth of the rows, or cut short after `limit` seconds."""
    booster, held = _booster(2000), folds(len(x), 5)[0]
    deadline, losses = time.perf_counter() + (limit or math.inf), []

    def monitor(distribution: Any, y: np.ndarray) -> float:
        losses.append(distribution.total_score(y))
        if time.perf_counter() > deadline:
            raise TimeoutError
        return losses[-1]

    finished = False
    with contextlib.suppress(TimeoutError):
        booster.fit(
            np.delete(x, held, 0), np.delete(y[:, 0], held), x[held], y[held, 0],
            val_loss_monitor=monitor, early_stopping_rounds=50,
        )  # fmt: skip
        finished = True
    return Boosted(booster, int(np.argmin(losses)) + 1, finished)


def ngboost(x: np.ndarray, y: np.ndarray) -> LogDensity:
    """The number of stages is chosen by early stopping, and then all rows are fitted."""
    n_stages = ngboost_stopped_early(x, y).n_stages
    return Boosted(_booster(n_stages).fit(x, y[:, 0]), n_stages)


class Contender(NamedTuple):
    fit: Estimator
    needs: str
    several_outputs: bool = False


CONTENDERS = {
    "Linear Gaussian": Contender(linear_gaussian, needs="scipy", several_outputs=True),
    "Joint mixture": Contender(joint_mixture, needs="sklearn", several_outputs=True),
    "NGBoost": Contender(ngboost, needs="ngboost"),
}
