"""Many one-dimensional root searches at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

Rising = Callable[[Array], tuple[Array, Array]]
"""An elementwise function that crosses zero upward, and its slope."""


class _Search(NamedTuple):
    point: Array
    low: Array
    high: Array
    last_step: Array
    step_before: Array
    done: Array
    n_steps: Array


def find_root(function: Rising, low: Array, high: Array, start: Array, scale: Array) -> Array:
    """Where `function` crosses zero between `low` and `high`, differentiated implicitly.

    Newton's method, with a bisection whenever a step leaves the bracket or steps stop shrinking.

    Args:
        function: its values should be of order 1, since those within rounding of 0 end a search.
        low, high, start: arrays of one shape.
        scale: a distance over which the slope changes little; broadcasts against `start`.
    """
    precision = jnp.finfo(start.dtype)
    eps = float(precision.eps)
    low, high, start, scale = lax.stop_gradient((low, high, start, scale))

    def advance(search: _Search) -> _Search:
        point = search.point
        value, slope = function(point)
        low = jnp.where(value < 0, point, search.low)
        high = jnp.where(value < 0, search.high, point)
        newton = point - value / slope
        step = abs(newton - point)
        # A Newton step squares the error, so a short one needs no further look.
        is_last = (step <= eps**0.4 * scale) & (slope > 0) & (slope < jnp.inf)
        is_sound = (newton > low) & (newton < high) & (step <= search.step_before / 2)
        middle = (low + high) / 2
        following = jnp.where(is_last | is_sound, jnp.clip(newton, low, high), middle)
        stays = search.done | ~(abs(value) > 2 * eps)
        following = jnp.where(stays, point, following)
        done = stays | is_last | ~((low < middle) & (middle < high))
        moved = abs(following - point)
        return _Search(following, low, high, moved, search.last_step, done, search.n_steps + 1)

    def unfinished(search: _Search) -> Array:
        return ~search.done.all() & (search.n_steps < 4 * precision.bits)

    def solve(_: object, start: Array) -> Array:
        width = high - low
        search = _Search(start, low, high, width, 2 * width, ~(width > 0), jnp.zeros((), int))
        return lax.while_loop(unfinished, advance, search).point

    def solve_tangent(linear: Callable[[Array], Array], tangent: Array) -> Array:
        slope = linear(jnp.ones_like(tangent))
        return tangent / jnp.where(slope > precision.tiny, slope, jnp.inf)

    start = jnp.clip(start, low, high)
    return lax.custom_root(lambda point: function(point)[0], start, solve, solve_tangent)
