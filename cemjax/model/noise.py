"""The noise about an expert's mean: Gaussian or heavy-tailed, seen exactly or within an interval.

Either way there is something latent, a scale or the value itself, and the sums that a step needs
are their expectations. So the bound Q and its steps serve unchanged.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from cemjax._backend import xp
from cemjax._backend.xp import Array
from cemjax.model.whitening import reach_of, within_reach

LOG_SQRT_2PI = 0.5 * float(np.log(2 * np.pi))

LADDER = np.array([1, 2, 4.5, 12, 40])
"""Heavy-tailed noise is a mixture of Gaussians whose deviations have these ratios."""

NARROW = 0.1
"""Across an interval this narrow, in deviations and in nats, a series is the more accurate."""


class Observed(NamedTuple):
    """How rows that hold a latent y were really seen.

    Attributes:
        log_jacobian: (1, N), what each row's log-likelihood gains on the way back to the user's y.
        below, above: (Dy, N) distances from y to the ends of the interval in which it lies, both 0
            where it is exact; or `None` if it is so throughout.
    """

    log_jacobian: Array
    below: Array = None
    above: Array = None

    def standardized(self, scale: Array) -> Self:
        """For y divided by the (Dy,) `scale`, which changes a density but no probability."""
        if self.below is None:
            return self
        undone = xp.where(self.below + self.above > 0, xp.log(scale)[:, None], 0)
        most = reach_of(scale.dtype) * scale[:, None]  # an infinite end would spoil a derivative
        ends = (
            within_reach(xp.minimum(end, most) / scale[:, None]) for end in (self.below, self.above)
        )
        return type(self)(self.log_jacobian + undone.sum(0, keepdims=True), *ends)


class Noise(NamedTuple):
    """What B rows say of the residuals e = U (y - mean) of M experts, and of their precision u.

    Without heavy tails u is 1, and on an exact row e is known. Fields that add nothing are `None`.
    """

    log_density: Array  # (M, B); a log probability along outputs that are intervals
    pulls: Array  # (Dy, M, B): E[u e]
    spread: Array = None  # (Dy, M, B): E[u e^2], less `pulls` times the e of the row's own y
    precision: Array = None  # (M, B): E[u]
    rungs: Array = None  # (S, M, B): the probability of each scale of the `LADDER`


def log_normal(log_determinant: Array, residuals: Array) -> Array:
    """Gaussian log densities, from (Dy, ...) `residuals` U (y - mean) and log det U."""
    return (log_determinant - len(residuals) * LOG_SQRT_2PI) - 0.5 * jnp.square(residuals).sum(0)


def gaussian(residuals: Array, log_diagonal: Array, observed: Observed | None) -> Noise:
    """From (Dy, M, B) `residuals` and the (M, Dy) log diagonal of U, all that intervals need."""
    if observed is None or observed.below is None:
        return Noise(log_normal(log_diagonal.sum(-1, keepdims=True), residuals), residuals)
    below, above = (end[:, None] for end in (observed.below, observed.above))

    def within_intervals() -> Noise:
        sharpness = jnp.exp(log_diagonal).T[..., None]
        log_mass, mean, square = truncated(residuals, sharpness * below, sharpness * above)
        log_density = log_mass + jnp.where(below + above > 0, 0, log_diagonal.T[..., None])
        return Noise(log_density.sum(0), mean, square - mean * residuals)

    def exactly() -> Noise:
        return gaussian(residuals, log_diagonal, None)._replace(spread=jnp.zeros_like(residuals))

    return jax.lax.cond((below + above > 0).any(), within_intervals, exactly)


def heavy_tailed(
    residuals: Array, log_diagonal: Array, observed: Observed | None, logits: Array
) -> Noise:
    """Like `gaussian`, given the (M, S) `logits` of the scales."""
    ladder = LADDER.astype(residuals.dtype)
    each = jax.vmap(lambda c: gaussian(residuals / c, log_diagonal - jnp.log(c), observed))(ladder)
    log_joint = jax.nn.log_softmax(logits).T[..., None] + each.log_density
    # Written out, sums over so few scales fuse with their terms, where reductions would not.
    top = jax.lax.stop_gradient(functools.reduce(jnp.maximum, log_joint))
    odds = jnp.exp(log_joint - top[None])
    total, ladder = functools.reduce(jnp.add, odds), ladder[:, None, None]
    rungs = odds / total[None]
    precision = functools.reduce(jnp.add, odds / ladder**2) / total
    pulls, spread = precision[None] * residuals, None
    if each.spread is not None:
        pulls = ((rungs / ladder)[:, None] * each.pulls).sum(0)
        spread = (rungs[:, None] * each.spread).sum(0)
    return Noise(top + jnp.log(total), pulls, spread, precision, rungs)


def truncated(e: Array, below: Array, above: Array) -> tuple[Array, Array, Array]:
    """The log mass, mean and mean square of a standard normal on [e - below, e + above].

    Where that is one point, the log density stands for the log mass.
    """
    width, middle = below + above, e + (above - below) / 2
    is_narrow = width * xp.maximum(abs(middle), 1) < NARROW

    # Mirrored so that the interval lies mostly above zero, and relative to the density at its
    # point nearest zero, so that nothing underflows far out.
    side = xp.where(middle < 0, -1, xp.ones_like(e))
    near = xp.where(is_narrow, 0, xp.where(middle < 0, -e - above, e - below))
    far = xp.where(is_narrow, 1, xp.where(middle < 0, below - e, e + above))
    is_tail, span = near >= 0, xp.where(is_narrow, 1, width)
    at_near = xp.exp(-xp.where(is_tail, 0, xp.square(near)) / 2)
    at_far = xp.exp(-xp.where(is_tail, span * (far + near), xp.square(far)) / 2)
    beyond = at_near * _mills_ratio(xp.where(is_tail, near, -near))
    mass = xp.where(is_tail, beyond, (2 * np.pi) ** 0.5 - beyond) - at_far * _mills_ratio(far)
    wide = (
        xp.log(mass) - xp.where(is_tail, xp.square(near), 0) / 2,
        side * (at_near - at_far) / mass,
        1 + (near * at_near - far * at_far) / mass,
    )

    width, middle = xp.where(is_narrow, width, 0), xp.where(is_narrow, middle, 0)
    variance, square = xp.square(width) / 12, xp.square(middle)
    narrow = (
        xp.log(xp.where(width > 0, width, 1)) + (variance * (square - 1) - square) / 2,
        middle * (1 - variance),
        square + variance * (1 - 2 * square),
    )
    log_mass, mean, square = (xp.where(is_narrow, *pair) for pair in zip(narrow, wide))
    return log_mass - LOG_SQRT_2PI, mean, square


def _mills_ratio(t: Array) -> Array:
    """The mass of a standard normal beyond t >= 0, over its density there."""
    # JAX's own erfcx is zero in float32 just before it turns to a series like this one.
    near, far = xp.where(t < 10, t, 0), xp.where(t < 10, 10, t)
    series = 1.0
    for odd in (11, 9, 7, 5, 3, 1):
        series = 1 - odd * series / xp.square(far)
    direct = (np.pi / 2) ** 0.5 * xp.exp(xp.square(near) / 2) * xp.erfc(near * 0.5**0.5)
    return xp.where(t < 10, direct, series / far)
