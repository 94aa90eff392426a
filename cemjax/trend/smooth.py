"""The mean of a Gaussian process as a sum of bumps, one for each of up to a thousand rows."""

from typing import NamedTuple

import numpy as np

from cemjax._backend.hardware import bucket
from cemjax._backend.linalg import (
    add_diagonal,
    diagonal,
    gram,
    inverse_cholesky,
    invert_definite,
    matmul,
    with_intercept,
)
from cemjax._backend.threads import checkpoint
from cemjax._backend.xp import Array
from cemjax.trend.kernel import Kernel, distances
from cemjax.trend.learning import Sample, Settings

MOST_CENTRES = 1024

LEVEL = 1e4
"""The variance of a trend's constant term, which leaves it nearly free."""


class Smooth(NamedTuple):
    """Exact if every row is a centre, and otherwise the best that these centres can do.

    Attributes:
        centres: (D, C) places.
        heights: (Dy, C), of each centre's bump.
        line: (Dy, 1 + D).
    """

    kernel: Kernel
    centres: Array
    heights: Array
    line: Array

    def __call__(self, inputs: Array) -> Array:
        """(2 D, B) to (Dy, B)."""
        places = self.kernel.places(inputs)
        bumps = self.kernel.matern(distances(self.centres, places))
        return matmul(self.heights, bumps) + matmul(self.line, with_intercept(places))


def fit_smooth(settings: Settings, sample: Sample, leaves_out: bool = True) -> tuple[Smooth, Array]:
    """The mean given rows in random order; and if asked, (Dy, N) means without each one's group."""
    # Without noise on their diagonal, these covariances need distances to the last digit.
    from scipy.spatial.distance import cdist

    kernel, root = settings.kernel, settings.noise(sample) ** -0.5
    places = kernel.places(sample.inputs)
    centres = places[:, :MOST_CENTRES]
    n_centres, signal = centres.shape[1], kernel.polynomial[0]

    # Features whose coefficients are independent and standard, which makes this a ridge regression.
    among = kernel.matern(cdist(centres.T, centres.T))
    whitener = inverse_cholesky(add_diagonal(among, np.full(1, 1e-3 + 1e-8 * signal)))
    scales = np.sqrt(np.r_[LEVEL, np.full(len(places), kernel.line)])[:, None]
    features = np.empty((n_centres + len(scales), len(root)))
    features[n_centres:] = scales * with_intercept(places)
    for rows in (np.s_[:, start : start + 256] for start in range(0, len(root), 256)):
        features[:n_centres][rows] = kernel.matern(cdist(centres.T, places[rows].T))
    _premultiply(whitener, features[:n_centres])
    features *= root
    solver = inverse_cholesky(add_diagonal(gram(features.T), np.ones(1)))
    y = sample.y * root
    projected = y @ features.T @ solver.T
    left_out = None
    if leaves_out:
        leverage = _premultiply(solver, features)
        left_out = (
            sample.y - _without_groups(leverage, y - projected @ leverage, sample.groups) / root
        )

    heights, line = np.split(projected @ solver, [n_centres], 1)
    padding = (0, 0), (0, bucket(n_centres) - n_centres)
    padded = (np.pad(each, padding) for each in (centres, heights @ whitener))
    return Smooth(kernel, next(padded), next(padded), line * scales.T), left_out


def leave_one_out(kernel: Kernel, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The (N, N) map from y to the mean at each of the (2 D, N) `inputs`, given the others."""
    places = kernel.places(inputs.astype(np.float64))
    covariance = kernel.matern(distances(places, places)) + kernel.line * gram(places) + LEVEL
    precision = invert_definite(add_diagonal(covariance, 1 / weights))
    return np.eye(len(weights)) - precision / diagonal(precision)[:, None]


def _premultiply(lower: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`lower @ values` in place, skipping most of the zeros above the diagonal."""
    for start in reversed(range(0, len(lower), 128)):
        checkpoint()
        stop = start + 128
        values[start:stop] = lower[start:stop, :stop] @ values[:stop]
    return values


def _without_groups(leverage: np.ndarray, residuals: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(Dy, N) residuals of fits without each group, where `gram(leverage)` is the hat matrix."""
    order, sizes = np.argsort(groups, stable=True), np.bincount(groups)[groups]
    left_out = np.empty_like(residuals)
    for size in np.unique(sizes):
        rows = order[sizes[order] == size].reshape(-1, size)
        own, errors = leverage.T[rows], residuals.T[rows]
        if size <= len(leverage):
            errors = np.linalg.solve(np.eye(size) - own @ own.mT, errors)
        else:
            errors += own @ np.linalg.solve(np.eye(len(leverage)) - gram(own), own.mT @ errors)
        left_out.T[rows] = errors
    return left_out
