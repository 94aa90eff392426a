"""Threads that keep every CPU core busy.

XLA runs a loop over cache-sized blocks on one core, but releases the GIL while it does, so
several threads can each run the same compiled program on a share of the work.
"""

import collections
import contextlib
import contextvars
import functools
import importlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
from threadpoolctl import ThreadpoolController

from cemjax._backend import hardware

Item = TypeVar("Item")
Output = TypeVar("Output")

_SETTINGS = [each for each in vars(jax).values() if isinstance(each, type(jax.enable_x64))]
"""JAX's context managers, which are local to a thread."""

_abandoned = contextvars.ContextVar[tuple[threading.Event, ...]]("abandoned", default=())


@functools.cache
def _pool(n_threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(n_threads, thread_name_prefix="cemjax")


def checkpoint() -> None:
    """Raise if this thread's work is for a caller that has failed, or has had Ctrl-C."""
    if any(each.is_set() for each in _abandoned.get()):
        raise CancelledError


def in_parallel(function: Callable[[Item], Output], items: Iterable[Item]) -> list[Output]:
    """`function` of each item, in order. With one thread, the device may still be at work."""
    checkpoint()
    items, n_threads = list(items), hardware.current().n_threads
    if min(len(items), n_threads) < 2:
        return list(map(function, items))

    settings = {setting: setting.value for setting in _SETTINGS}
    outputs: list[Any] = [None] * len(items)
    waiting, abandoned = iter(range(len(items))), threading.Event()

    def drain() -> None:
        try:
            for index in waiting:
                outputs[index] = jax.block_until_ready(function(items[index]))
        finally:
            collections.deque(waiting, 0)  # after an error, no thread begins another item

    def assist() -> None:
        _abandoned.set((*_abandoned.get(), abandoned))
        with contextlib.ExitStack() as stack:
            for setting, value in settings.items():
                if setting.value != value:
                    stack.enter_context(setting(value))
            drain()

    n_helpers, pool = min(n_threads, len(items)) - 1, _pool(n_threads)
    helpers = [pool.submit(contextvars.copy_context().run, assist) for _ in range(n_helpers)]
    try:
        drain()  # The caller works as well, which saves waking a thread and being woken by it.
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    finally:
        abandoned.set()
    return outputs


_limiting = threading.Lock()


@contextlib.contextmanager
def one_blas_thread(with_scipy: bool = False) -> Iterator[None]:
    """After each product, BLAS threads spin for a while on the cores that a fit needs."""
    with contextlib.ExitStack() as stack:
        if _limiting.acquire(blocking=False):  # the limit is the whole process's
            stack.callback(_limiting.release)
            stack.enter_context(_blas(with_scipy).limit(limits=1, user_api="blas"))
        yield


@functools.cache
def _blas(with_scipy: bool) -> ThreadpoolController:
    """It sees only libraries that are loaded, and SciPy brings a BLAS of its own."""
    if with_scipy:
        importlib.import_module("scipy.linalg")
    return ThreadpoolController()
