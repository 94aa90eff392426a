"""Compiled programs, in a store of bounded size.

JAX keeps a program for every shape that a jitted function has seen. On a CPU each holds memory
maps, of which Linux allows 65,530, and the process dies when they run out.
"""

import collections
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from cemjax._backend import hardware

T = TypeVar("T")

CAPACITY = 30_000
"""In memory maps. The programs used least recently make room, and compile again if needed."""

_store: collections.OrderedDict[Any, tuple[Callable[..., Any], int]] = collections.OrderedDict()
_lock = threading.Lock()


def program(maps: int, n_static: int = 0) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Like `jax.jit`, for positional arguments of which the first `n_static` are static.

    Args:
        maps: about how many memory maps the program holds: three for each of its kernels.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def call(*arguments: Any) -> T:
            static, traced = arguments[:n_static], arguments[n_static:]
            leaves, structure = jax.tree.flatten(traced)
            shapes = [getattr(leaf, "shape", None) for leaf in leaves]
            key = function, static, structure, jax.enable_x64.value, hardware.current(), *shapes
            return _fetch(key, function, static, maps)(*traced)

        return call

    return decorate


def _fetch(key: Any, function: Callable[..., T], static: Any, maps: int) -> Callable[..., T]:
    with _lock:
        if (entry := _store.get(key)) is not None:
            _store.move_to_end(key)
            return entry[0]

        # JAX's caches go when this function does.
        def bound(*traced: Any) -> T:
            return function(*static, *traced)

        bound.__name__ = function.__name__
        _store[key] = entry = jax.jit(bound), maps
        while sum(held for _, held in _store.values()) > max(CAPACITY, maps):
            _store.popitem(last=False)
        return entry[0]


@program(maps=10)
def to_device(tree: T) -> T:
    """For a tree of many small arrays, on which `jax.device_put` spends four times as long."""
    return tree
