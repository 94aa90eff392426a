"""Small operations on pytrees of arrays."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

T = TypeVar("T")


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer, whose value the host cannot read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def under_trace(*arguments: Any) -> bool:
    """Whether a compiled function of `arguments` returns tracers; inside `jit` it always does."""
    return is_traced(arguments, jax.device_put(np.int8(0)))


def select(condition: Array, if_true: T, if_false: T) -> T:
    """`jnp.where` on every leaf, with `condition` along the leading axes."""

    def where(a: Array, b: Array) -> Array:
        trailing = (1,) * (jnp.ndim(a) - condition.ndim)
        return jnp.where(condition.reshape(condition.shape + trailing), a, b)

    return jax.tree.map(where, if_true, if_false)


def blend(start: T, end: T, fraction: Array | float) -> T:
    """The point `fraction` of the way from `start` to `end`."""
    return jax.tree.map(lambda a, b: a + fraction * (b - a), start, end)


def take(tree: T, index: Any) -> T:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def in_float64(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in float64, whatever JAX's setting, and return NumPy arrays.

    Traced arguments cannot change their precision, so they are passed as they are.
    """
    if is_traced(arguments):
        return function(*jax.tree.map(jnp.asarray, arguments))
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        wide = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), arguments)
        return jax.device_get(function(*wide))
