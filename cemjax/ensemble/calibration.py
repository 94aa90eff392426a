"""Three corrections to a plain average of densities, chosen on held-out rows.

Members that disagree only by chance have an average with a better mean than any of them, but too
wide a spread: `agreement` and `contraction` draw their components towards that mean. Each
member's noise was measured on its own training rows: `width` scales it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cemjax import xp
from cemjax.ensemble.average import Member, Pull, pool
from cemjax.linalg import invert_lower
from cemjax.queries.block import log_normal, transform
from cemjax.table import Table
from cemjax.trees import cast, take
from cemjax.workers import in_parallel
from cemjax.xp import Array

PULLS = Pull(np.repeat([0, 0.5, 1], 2), np.tile([0, 0.15], 3))
WIDTHS = 2 ** (np.array([-18, -15, -12, -9, -6, -4, -2, -1, 0, 1, 2]) / 4)

COVERAGE = 0.88
"""What 90% intervals should cover here. Members that are refitted on all rows cover a bit more."""


class HeldOut(NamedTuple):
    """A block of expanded rows, and stacked members that were fitted without them."""

    members: Member
    log_weights: Array
    rows: Table


class Calibration(NamedTuple):
    pull: Pull
    width: float
    max_sharpness: np.ndarray  # (Dy,)
    background: np.ndarray  # (Dy,) deviations of the broad Gaussian
    log_likelihood: float  # of the held-out rows


def widened(members: Member, width: Array | float, max_sharpness: Array | np.ndarray) -> Member:
    experts = members.components.experts
    sharpness = xp.minimum(experts.sharpness - xp.log(width), max_sharpness[None, None])
    experts = experts._replace(sharpness=sharpness)
    return members._replace(components=members.components._replace(experts=experts))


@jax.jit
def _errors(held: HeldOut) -> Array:
    """(Dy, B), of the average's mean."""
    return held.rows.y - pool(held.members, held.log_weights, Pull(0, 0), held.rows.x)[2]


@jax.jit
def _scores(held: HeldOut, max_sharpness: Array, broad: Array) -> Array:
    """(pulls, widths, 2) sums of log densities, given the `broad` part's, and of rows covered."""
    members, log_weights, rows = held

    def under(pull: Pull) -> Array:
        log_gates, means, _ = pool(members, log_weights, pull, rows.x)
        errors, gates = rows.y[:, None] - means, jnp.exp(log_gates)[None]

        def at(width: Array) -> Array:
            experts = widened(members, width, max_sharpness).components.experts
            factor = lax.collapse(experts.factor, 0, 2)
            terms = log_gates + log_normal(factor, transform(factor, errors))
            deviations = jnp.linalg.norm(invert_lower(factor), axis=-1).T[..., None]
            centred_cdf = (gates * lax.erf(errors / (2**0.5 * deviations))).sum(1)
            covered = (abs(centred_cdf) < 0.9).mean(0, factor.dtype)
            return rows.sum(jnp.stack([jnp.logaddexp(jax.nn.logsumexp(terms, 0), broad), covered]))

        return lax.map(at, WIDTHS.astype(means.dtype))

    return lax.map(under, cast(PULLS, broad.dtype))


def calibrate(blocks: list[HeldOut], n_rows: float, max_sharpness: np.ndarray) -> Calibration:
    """The corrections under which held-out rows score well and fall in their intervals."""
    counts = np.stack([block.rows.counts for block in blocks])
    errors, total = np.stack(in_parallel(_errors, blocks)).astype(np.float64), counts.sum()
    typical = np.sqrt((np.square(errors) * counts[:, None]).sum((0, 2)) / total)
    floor = np.exp(-max_sharpness)
    # Errors below those of rounding show that the values on y's grid are exact, and not rounded.
    floor = np.where(typical < floor / 2, floor * WIDTHS.min(), floor)
    max_sharpness = -np.log(floor).astype(counts.dtype)

    background = 5 * np.maximum(typical, floor)[:, None]
    broad = -(np.square(errors / background) / 2 + np.log(background * np.sqrt(2 * np.pi))).sum(1)
    broad = (broad - np.log(n_rows)).astype(counts.dtype)
    sums = in_parallel(lambda pair: _scores(pair[0], max_sharpness, pair[1]), zip(blocks, broad))
    log_likelihood, coverage = np.moveaxis(np.sum(sums, 0) / total, -1, 0)

    # A correction must gain a nat or so in all, and coverage may be a little off.
    size = (2 * PULLS.agreement + 5 * PULLS.contraction)[:, None] + 3 * abs(np.log2(WIDTHS))
    miss = np.maximum(abs(coverage - COVERAGE) - 0.1 / np.sqrt(total), 0)
    merit = log_likelihood - size / total - 50 * np.square(miss)
    best = np.unravel_index(np.argmax(merit), merit.shape)
    score = log_likelihood[best] - np.log1p(1 / n_rows)
    return Calibration(
        take(PULLS, best[0]), WIDTHS[best[1]], max_sharpness, background[:, 0], score
    )
