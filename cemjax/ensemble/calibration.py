"""Two corrections to a plain average of densities, chosen on held-out rows.

Where members disagree only through chance, their average has a better mean than any of them but
is too wide; `agreement` moves them together. Their noise was measured on their training rows;
`width` scales it.
"""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

from cemjax.ensemble.average import Member, pool
from cemjax.priors import Penalty
from cemjax.queries.block import log_normal, transform
from cemjax.table import Table

AGREEMENTS = np.array([0, 0.5, 1])
WIDTHS = 2 ** (np.arange(-2, 4) / 4)


class Scores(NamedTuple):
    log_likelihood: Array  # (agreements, widths, N)
    errors: Array  # (Dy, N), of the mean


@jax.jit
def score(members: Member, log_weights: Array, rows: Table) -> Scores:
    """The average of `members` on expanded `rows`, under every pair of corrections."""
    factor = lax.collapse(members.components.experts.factor, 0, 2)

    def under(agreement: Array) -> tuple[Array, Array]:
        log_gates, means, mean = pool(members, log_weights, agreement, rows.x)
        residuals = transform(factor, rows.y[:, None] - means)

        def widened(width: Array) -> Array:
            return jax.nn.logsumexp(log_gates + log_normal(factor / width, residuals / width), 0)

        return lax.map(widened, WIDTHS.astype(factor.dtype)), rows.y - mean

    log_likelihood, errors = lax.map(under, AGREEMENTS.astype(factor.dtype))
    return Scores(log_likelihood, errors[0])


class Calibration(NamedTuple):
    agreement: float
    width: float
    background: np.ndarray  # (Dy,) deviations of the broad Gaussian
    log_likelihood: float  # of the held-out rows

    def widen(self, members: Member, penalty: Penalty) -> Member:
        experts = members.components.experts
        sharpness = np.minimum(experts.sharpness - np.log(self.width), penalty.max_sharpness)
        components = members.components._replace(experts=experts._replace(sharpness=sharpness))
        return members._replace(components=components)


def calibrate(scores: Scores, counts: np.ndarray, n_rows: float, floor: np.ndarray) -> Calibration:
    """The corrections under which held-out rows, of weights `counts`, score best."""
    errors = np.asarray(scores.errors, np.float64)
    background = np.maximum(5 * np.sqrt(np.square(errors) @ counts / counts.sum()), floor)
    broad = -(0.5 * np.square(errors.T / background) + np.log(background * np.sqrt(2 * np.pi)))
    mixed = np.logaddexp(scores.log_likelihood, broad.sum(-1) - np.log(n_rows))
    totals = (mixed - np.log1p(1 / n_rows)) @ counts
    # Each correction must earn its keep: a nat for each step away from the plain average.
    doubt = 2 * AGREEMENTS[:, None] + 4 * abs(np.log2(WIDTHS))
    best = np.unravel_index(np.argmax(totals - doubt), totals.shape)
    return Calibration(
        AGREEMENTS[best[0]], WIDTHS[best[1]], background, totals[best] / counts.sum()
    )
