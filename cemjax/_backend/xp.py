"""NumPy's functions, run by `jax.numpy` if an argument is a JAX array, and by NumPy otherwise.

Setting up and exporting a model take hundreds of small operations, which XLA needs seconds to
compile and NumPy a few milliseconds to run. Code written against this module serves eager calls
on the host, and traced or batched calls on the device.
Passes, steps and queries use it only where they share code with the host.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

T = TypeVar("T")


Array: TypeAlias = Any
"""A NumPy or a JAX array."""


_OF_HOST = {np.ndarray, int, float, bool, type(None), *np.sctypeDict.values()}


def on_device(*values: Any) -> bool:
    for value in values:
        if type(value) in _OF_HOST:  # the usual case, and a test many times quicker than the next
            continue
        if on_device(*value) if isinstance(value, (list, tuple)) else isinstance(value, jax.Array):
            return True
    return False


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("_"):
        raise AttributeError(name)
    host, device = getattr(np, name), getattr(jnp, name)

    def either(*args: Any, **options: Any) -> Any:
        return (device if on_device(*args) else host)(*args, **options)

    return globals().setdefault(name, either)


def matmul(a: Any, b: Any) -> Any:
    """At full precision: by default, float32 means TF32 on a GPU and bfloat16 on a TPU."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST) if on_device(a, b) else a @ b


def pad(array: Any, *widths: tuple[int, int], value: float = 0) -> Any:
    """With so many entries before and after each of the last axes. NumPy's own takes 30 us."""
    widths = ((0, 0),) * (array.ndim - len(widths)) + widths
    if on_device(array):
        return lax.pad(array, np.array(value, array.dtype), [(a, b, 0) for a, b in widths])
    padded = np.full([n + a + b for n, (a, b) in zip(array.shape, widths)], value, array.dtype)
    padded[tuple(slice(a, a + n) for n, (a, _) in zip(array.shape, widths))] = array
    return padded


def iterate(count: int, body: Callable[[Any, T], T], carry: T) -> T:
    """`lax.fori_loop` from zero."""
    if on_device(carry):
        return lax.fori_loop(0, count, body, carry)
    return functools.reduce(lambda carry, index: body(index, carry), range(count), carry)


def only_if(is_needed: Any, function: Callable[[], T], otherwise: T) -> T:
    """`function()`, for work that few data sets need; or else `otherwise`, of the same shapes."""
    if on_device(is_needed):
        return lax.cond(is_needed, function, lambda: otherwise)
    return function() if is_needed else otherwise


def stack_map(function: Callable[[Any], T], values: Any, traced: bool) -> T:
    """`lax.map`, or unless `traced`, a loop on the host."""
    if traced and len(values) > 1:
        return lax.map(function, values)
    stack = jnp.stack if traced else np.array
    return jax.tree.map(lambda *leaves: stack(leaves), *map(function, values))


def slab(array: Any, index: Any, axis: int) -> Any:
    """The slice at `index`, keeping `axis`."""
    if on_device(array):
        return lax.dynamic_slice_in_dim(array, index, 1, axis, allow_negative_indices=False)
    return array.take([index], axis)


def logsumexp(array: Any) -> Any:
    """Over the last axis, which is kept."""
    namespace = jnp if on_device(array) else np
    top = array.max(-1, keepdims=True)
    return top + namespace.log(namespace.exp(array - top).sum(-1, keepdims=True))


def softmax(array: Any) -> Any:
    """Over the last axis."""
    return (jnp if on_device(array) else np).exp(array - logsumexp(array))


def erfc(array: Any) -> Any:
    if on_device(array):
        return lax.erfc(array)
    from scipy import special  # spares other users its import time

    return special.erfc(array)
