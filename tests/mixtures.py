"""Gaussian mixtures in NumPy and SciPy, to compare queries with."""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from cemjax import Model, Parameters


def random_joint(rng, n_components, width):
    roots = 0.5 * rng.normal(size=(n_components, width, width))
    weights = rng.dirichlet(np.full(n_components, 5))
    return weights, rng.normal(size=(n_components, width)), roots @ roots.mT + 0.1 * np.eye(width)


def fixed_mixture(weights, means, covariances, n_inputs=1):
    """A model that ignores x. A weight of 0 becomes the logit of an absent component."""
    n_components, n_outputs = means.shape
    theta = Parameters(
        log_alpha=np.array([np.log(weight) if weight else -1e30 for weight in weights]),
        mu=np.zeros((n_components, n_inputs)),
        Sigma=np.tile(np.eye(n_inputs), (n_components, 1, 1)),
        nu=means,
        Gamma=np.zeros((n_components, n_outputs, n_inputs)),
        Omega=covariances,
    )
    return Model.from_parameters(theta)


class Oracle(NamedTuple):
    """(..., M) weights, (..., M, Dy) means and (M, Dy, Dy) covariances."""

    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray

    @classmethod
    def conditioned(cls, weights, means, covariances, known, values):
        rest = np.setdiff1d(np.arange(means.shape[1]), known)
        logits, centres, spreads = [], [], []
        for weight, mean, S in zip(weights, means, covariances):
            Sxx, Sxy = S[np.ix_(known, known)], S[np.ix_(known, rest)]
            slopes = np.linalg.solve(Sxx, Sxy)
            logits.append(
                np.log(weight) + stats.multivariate_normal(mean[known], Sxx).logpdf(values)
            )
            centres.append(mean[rest] + (values - mean[known]) @ slopes)
            spreads.append(S[np.ix_(rest, rest)] - Sxy.T @ slopes)
        return cls(special.softmax(logits, axis=0).T, np.stack(centres, 1), np.array(spreads))

    def log_prob(self, y):
        parts = [
            stats.multivariate_normal(cov=S).logpdf(y - self.means[..., m, :])
            for m, S in enumerate(self.covariances)
        ]
        return special.logsumexp(np.stack(parts, -1), b=self.weights, axis=-1)

    def mean(self):
        return np.einsum("nm,nmd->nd", self.weights, self.means)

    def covariance(self):
        spread = self.means - self.mean()[:, None]
        second = self.covariances + spread[..., None] * spread[..., None, :]
        return np.einsum("nm,nmde->nde", self.weights, second)

    def cdf(self, y):
        z = (np.asarray(y)[..., None, :] - self.means) / np.linalg.diagonal(self.covariances) ** 0.5
        return (self.weights[..., None] * special.ndtr(z)).sum(-2)
