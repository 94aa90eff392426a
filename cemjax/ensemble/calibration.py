"""One correction to a plain average of densities, chosen on held-out rows.

Each member's noise was measured on its own training rows, and an average is wider than its
members. A common `width` multiplies all their deviations.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cemjax._backend import xp
from cemjax._backend.linalg import invert_lower, matmul
from cemjax._backend.programs import program
from cemjax._backend.threads import in_parallel
from cemjax._backend.trees import concatenate
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.ensemble.model import Member, pool
from cemjax.prediction.blocks import Block

WIDTHS = 2 ** (np.array([-36, -30, -24, -18, -12, -8, -4, -3, -2, -1, 0, 1, 2, 4]) / 8)
"""Near 1, each step moves the coverage of 90% intervals by three points."""

BACKGROUND = 5
"""The deviation of the broad Gaussian, in typical errors."""

REFIT_GAIN, REFIT_ROWS = 0.02, 500
"""Refitted on all rows, members cover this much more; beyond so many rows, less by their root."""


class HeldOut(NamedTuple):
    """A block of expanded rows, and stacked members that were fitted without them."""

    members: Member
    log_weights: Array
    projections: Array
    rows: Rows
    gate_limit: Array = None


class Calibration(NamedTuple):
    width: float
    max_log_diagonal: np.ndarray  # (Dy,)
    errors: np.ndarray  # (Dy,) typical ones, of the mean
    log_likelihood: float  # of the held-out rows


def widened(members: Member, width: Array | float, max_log_diagonal: Array | np.ndarray) -> Member:
    experts = members.components.experts
    log_diagonal = xp.minimum(experts.log_diagonal - xp.log(width), max_log_diagonal[None, None])
    experts = experts.with_log_diagonal(log_diagonal)
    return members._replace(components=members.components._replace(experts=experts))


@program(maps=200)
def _scores(held: HeldOut, max_log_diagonal: Array) -> tuple[Array, ...]:
    """The (Dy, B) errors of the mean; and for each width, (B,) log densities and coverage."""
    members, log_weights, projections, rows, gate_limit = held
    viewed = matmul(projections, rows.x[None])[members.view]
    log_gates, means, mean = pool(members, log_weights, viewed, gate_limit)

    def at(width: Array) -> tuple[Array, Array]:
        experts = widened(members, width, max_log_diagonal).components.experts
        factor = lax.collapse(experts.factor, 0, 2)
        block = Block(log_gates, means, factor, invert_lower(factor))
        log_density = jax.nn.logsumexp(block.log_joint(rows.y, rows.observed), 0)
        return log_density, _covered(block, rows).mean(0)

    return rows.errors(mean), *lax.map(at, WIDTHS.astype(means.dtype))


def _covered(block: Block, rows: Rows) -> Array:
    """(Dy, B) the chance that latent y lies in its central 90% interval."""
    if rows.observed is None:
        return (abs(block.cdf(rows.y) - 0.5) < 0.45).astype(rows.y.dtype)
    low, high = block.cdf(rows.y - rows.observed.below), block.cdf(rows.y + rows.observed.above)
    inside = jnp.minimum(high + 1e-5, 0.95) - jnp.maximum(low - 1e-5, 0.05)
    return jnp.maximum(inside, 0) / (high - low + 2e-5)


def calibrate(blocks: list[HeldOut], n_rows: float, max_log_diagonal: np.ndarray) -> Calibration:
    """The width under which held-out rows score well and fall in their intervals."""
    rows = concatenate([block.rows for block in blocks], -1)
    counts, total = rows.counts, rows.counts.sum()

    def scores(floor: np.ndarray) -> tuple[np.ndarray, ...]:
        ceiling = -np.log(floor).astype(rows.y.dtype)
        return concatenate(in_parallel(lambda block: _scores(block, ceiling), blocks), -1)

    floor = np.exp(-max_log_diagonal)
    errors, log_density, covered = scores(floor)
    typical = np.sqrt(np.square(errors, dtype=np.float64) @ counts / total)
    # Errors below those of rounding show that the values on y's grid are exact, and not rounded.
    if (is_exact := typical < floor / 2).any():
        _, log_density, covered = scores(floor := np.where(is_exact, floor * WIDTHS.min(), floor))

    typical = np.maximum(typical, floor)
    background = BACKGROUND * typical[:, None]
    broad = -(np.square(errors / background) / 2 + np.log(background * np.sqrt(2 * np.pi)))
    if rows.observed:  # an interval gets what lies within a deviation of its nearest point
        widths = rows.observed.below + rows.observed.above
        broad += np.log(np.where(widths > 0, np.minimum(widths, background), 1))
    log_likelihood = np.logaddexp(log_density, broad.sum(0) - np.log(n_rows)) @ counts / total

    # A correction must gain a nat or so in all, and coverage may be a little off.
    aim = 0.9 - REFIT_GAIN * min(1, REFIT_ROWS / n_rows) ** 0.5
    miss = np.maximum(abs(covered @ counts / total - aim) - 0.1 / np.sqrt(total), 0)
    best = np.argmax(log_likelihood - 3 * abs(np.log2(WIDTHS)) / total - 50 * np.square(miss))
    score = log_likelihood[best] - np.log1p(1 / n_rows)
    return Calibration(WIDTHS[best], -np.log(floor), typical, score)
