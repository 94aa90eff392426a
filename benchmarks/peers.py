"""Other libraries' joint mixtures. Each is imported only when used, so any may be missing."""

import importlib.util
from typing import Any

import jax
import numpy as np

from benchmarks.settings import Skipped
from benchmarks.timing import Run

GMMX_ITERATIONS, SKLEARN_ITERATIONS = 5, 3


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def require(module: str) -> None:
    if not installed(module):
        raise Skipped(f"what needs {module}, which is not installed")


def gaussian_mixture(n_components: int, **options: Any) -> Any:
    require("sklearn")
    from sklearn.mixture import GaussianMixture

    return GaussianMixture(n_components, random_state=0, **options)


def conditional_log_prob(mixture: Any, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """log p(y | x) under a scikit-learn mixture over [x; y]."""
    from scipy.special import logsumexp
    from scipy.stats import Covariance, multivariate_normal

    def log_density(rows: np.ndarray) -> np.ndarray:
        width = rows.shape[1]
        factors = np.linalg.cholesky(mixture.covariances_[:, :width, :width].astype(float))
        terms = [
            multivariate_normal.logpdf(rows, mean[:width], Covariance.from_cholesky(factor))
            for mean, factor in zip(mixture.means_, factors)
        ]
        return logsumexp(terms, 0, mixture.weights_[:, None])

    return log_density(np.hstack([x, y])) - log_density(x)


def _start(rows: np.ndarray, n_components: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    identities = np.tile(np.eye(rows.shape[1], dtype=rows.dtype), (n_components, 1, 1))
    return np.full(n_components, 1 / n_components, rows.dtype), rows[:n_components], identities


def gmmx_iterations(rows: np.ndarray, n_components: int) -> Run | None:
    """`GMMX_ITERATIONS` of EM in one compiled loop, with the start and the rows on the device."""
    if not installed("gmmx"):
        return None
    from gmmx import EMFitter, GaussianMixtureModelJax

    weights, means, covariances = _start(rows, n_components)
    start = GaussianMixtureModelJax.from_squeezed(means, covariances, weights)
    fitter, placed = EMFitter(max_iter=GMMX_ITERATIONS, tol=0), jax.device_put(rows)

    def run() -> None:
        if fitter.fit(placed, start).n_iter.item() != GMMX_ITERATIONS:
            raise RuntimeError("gmmx stopped early, so its time is not comparable.")

    return run


def sklearn_iterations(rows: np.ndarray, n_components: int) -> Run | None:
    """`SKLEARN_ITERATIONS` of EM from a given start, counting its closing E step as a whole one."""
    if not installed("sklearn"):
        return None
    weights, means, precisions = _start(rows, n_components)
    mixture = gaussian_mixture(
        n_components, weights_init=weights, means_init=means, precisions_init=precisions,
        init_params="random_from_data", max_iter=SKLEARN_ITERATIONS - 1, tol=0,
    )  # fmt: skip
    return lambda: mixture.fit(rows)
