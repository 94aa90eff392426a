"""Small operations on pytrees of arrays."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from cemjax._backend import xp

T = TypeVar("T")


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer, whose value the host cannot read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def under_trace(*arguments: Any) -> bool:
    """Whether a compiled function of `arguments` returns tracers; inside `jit` it always does."""
    return is_traced(arguments, jax.device_put(np.int8(0)))


def select(condition: Array, if_true: T, if_false: T) -> T:
    """`jnp.where` on every leaf, for one `condition`."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def blend(start: T, end: T, fraction: Array | float) -> T:
    """The point `fraction` of the way from `start` to `end`."""
    return jax.tree.map(lambda a, b: a + fraction * (b - a), start, end)


def take(tree: T, index: Any) -> T:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def concatenate(trees: Sequence[T], axis: int = 0) -> T:
    """Join every leaf along `axis`, on the host."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis), *trees)


def stack(trees: Iterable[T]) -> T:
    """Stack every leaf along a new leading axis, on the host."""
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)


def add(first: T, second: T) -> T:
    return jax.tree.map(lambda a, b: a + b, first, second)


def put(array: Array, index: Array, entry: Array) -> Array:
    """`array.at[index].set(entry)` for an index known to be in range, without the checks."""
    return lax.dynamic_update_index_in_dim(array, entry, index, 0, allow_negative_indices=False)


def cast(tree: T, dtype: DTypeLike) -> T:
    """Every floating leaf in `dtype`."""
    return jax.tree.map(lambda a: xp.asarray(a, dtype if a.dtype.kind == "f" else a.dtype), tree)


def in_float64(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` on the host in float64. Traced arguments stay in their own precision."""
    if is_traced(arguments):
        return function(*jax.tree.map(jnp.asarray, arguments))
    with np.errstate(all="ignore"):
        return function(*jax.tree.map(lambda leaf: leaf.astype(np.float64), readable(arguments)))


def readable(tree: T) -> T:
    """Small arrays on the host, where work on them compiles nothing; unless they are traced."""
    if is_traced(tree):
        return jax.tree.map(lambda leaf: leaf if is_traced(leaf) else readable(leaf), tree)
    return jax.tree.map(np.asarray, jax.device_get(tree))  # explicit, so transfer guards allow it
