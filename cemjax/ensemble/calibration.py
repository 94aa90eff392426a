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

from cemjax._backend import xp
from cemjax._backend.linalg import invert_lower
from cemjax._backend.programs import program
from cemjax._backend.threads import in_parallel
from cemjax._backend.trees import cast, take
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.ensemble.model import Member, Shrinkage, pool
from cemjax.prediction.blocks import Block

SHRINKAGES = Shrinkage(np.repeat([0, 0.5, 1], 2), np.tile([0, 0.15], 3))
WIDTHS = 2 ** (np.array([-18, -15, -12, -9, -6, -4, -2, -1, 0, 1, 2]) / 4)

COVERAGE = 0.88
"""What 90% intervals should cover here. Members that are refitted on all rows cover a bit more."""


class HeldOut(NamedTuple):
    """A block of expanded rows, and stacked members that were fitted without them."""

    members: Member
    log_weights: Array
    rows: Rows
    gate_limit: Array = None


class Calibration(NamedTuple):
    shrinkage: Shrinkage
    width: float
    max_log_diagonal: np.ndarray  # (Dy,)
    background: np.ndarray  # (Dy,) deviations of the broad Gaussian
    log_likelihood: float  # of the held-out rows


def widened(members: Member, width: Array | float, max_log_diagonal: Array | np.ndarray) -> Member:
    experts = members.components.experts
    log_diagonal = xp.minimum(experts.log_diagonal - xp.log(width), max_log_diagonal[None, None])
    experts = experts.with_log_diagonal(log_diagonal)
    return members._replace(components=members.components._replace(experts=experts))


@program(maps=60)
def _errors(held: HeldOut) -> Array:
    """(Dy, B), of the average's mean."""
    members, log_weights, rows, gate_limit = held
    return rows.errors(pool(members, log_weights, Shrinkage(0.0, 0.0), rows.x, gate_limit)[2])


@program(maps=200)
def _scores(held: HeldOut, max_log_diagonal: Array, broad: Array) -> Array:
    """(shrinkages, widths, 2) sums of log densities, given the `broad` part's, and of coverage."""
    members, log_weights, rows, gate_limit = held

    def under(shrinkage: Shrinkage) -> Array:
        log_gates, means, _ = pool(members, log_weights, shrinkage, rows.x, gate_limit)

        def at(width: Array) -> Array:
            experts = widened(members, width, max_log_diagonal).components.experts
            factor = lax.collapse(experts.factor, 0, 2)
            block = Block(log_gates, means, factor, invert_lower(factor))
            log_density = jnp.logaddexp(
                jax.nn.logsumexp(block.log_joint(rows.y, rows.observed), 0), broad
            )
            return rows.sum(jnp.stack([log_density, _covered(block, rows).mean(0)]))

        return lax.map(at, WIDTHS.astype(means.dtype))

    return lax.map(under, cast(SHRINKAGES, broad.dtype))


def _covered(block: Block, rows: Rows) -> Array:
    """(Dy, B) the chance that latent y lies in its central 90% interval."""
    if rows.observed is None:
        return (abs(block.cdf(rows.y) - 0.5) < 0.45).astype(rows.y.dtype)
    low, high = block.cdf(rows.y - rows.observed.below), block.cdf(rows.y + rows.observed.above)
    inside = jnp.minimum(high + 1e-5, 0.95) - jnp.maximum(low - 1e-5, 0.05)
    return jnp.maximum(inside, 0) / (high - low + 2e-5)


def calibrate(blocks: list[HeldOut], n_rows: float, max_log_diagonal: np.ndarray) -> Calibration:
    """The corrections under which held-out rows score well and fall in their intervals."""
    counts = np.stack([block.rows.counts for block in blocks])
    errors, total = np.stack(in_parallel(_errors, blocks)).astype(np.float64), counts.sum()
    typical = np.sqrt((np.square(errors) * counts[:, None]).sum((0, 2)) / total)
    floor = np.exp(-max_log_diagonal)
    # Errors below those of rounding show that the values on y's grid are exact, and not rounded.
    floor = np.where(typical < floor / 2, floor * WIDTHS.min(), floor)
    max_log_diagonal = -np.log(floor).astype(counts.dtype)

    background = 5 * np.maximum(typical, floor)[:, None]
    broad = -(np.square(errors / background) / 2 + np.log(background * np.sqrt(2 * np.pi)))
    if seen := [block.rows.observed for block in blocks if block.rows.observed]:
        # An interval gets what lies within a deviation of its nearest point.
        widths = np.stack([each.below + each.above for each in seen])
        broad += np.log(np.where(widths > 0, np.minimum(widths, background), 1))
    broad = (broad.sum(1) - np.log(n_rows)).astype(counts.dtype)
    sums = in_parallel(lambda pair: _scores(pair[0], max_log_diagonal, pair[1]), zip(blocks, broad))
    log_likelihood, coverage = np.moveaxis(np.sum(sums, 0) / total, -1, 0)

    # A correction must gain a nat or so in all, and coverage may be a little off.
    size = (2 * SHRINKAGES.agreement + 5 * SHRINKAGES.contraction)[:, None] + 3 * abs(
        np.log2(WIDTHS)
    )
    miss = np.maximum(abs(coverage - COVERAGE) - 0.1 / np.sqrt(total), 0)
    merit = log_likelihood - size / total - 50 * np.square(miss)
    best = np.unravel_index(np.argmax(merit), merit.shape)
    score = log_likelihood[best] - np.log1p(1 / n_rows)
    return Calibration(
        take(SHRINKAGES, best[0]), WIDTHS[best[1]], max_log_diagonal, background[:, 0], score
    )
