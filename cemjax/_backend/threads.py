"""Threads that keep every CPU core busy.

XLA runs a loop over cache-sized blocks on one core, but releases the GIL while it does, so
several threads can each run the same compiled program on a share of the work.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
from threadpoolctl import ThreadpoolController

from cemjax._backend import hardware

Item = TypeVar("Item")
Output = TypeVar("Output")


@functools.cache
def _pool(n_threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(n_threads, thread_name_prefix="cemjax")


def in_parallel(function: Callable[[Item], Output], items: Iterable[Item]) -> list[Output]:
    """`function` of each item, in order and finished."""
    items, n_threads = list(items), hardware.current().n_threads
    if min(len(items), n_threads) < 2:
        return [jax.block_until_ready(function(item)) for item in items]

    # JAX's context managers are local to a thread.
    settings = {setting: setting.value for setting in (jax.enable_x64, jax.default_device)}
    outputs: list[Any] = [None] * len(items)
    waiting = iter(range(len(items)))

    def drain() -> None:
        try:
            with contextlib.ExitStack() as stack:
                for setting, value in settings.items():
                    stack.enter_context(setting(value))
                for index in waiting:
                    outputs[index] = jax.block_until_ready(function(items[index]))
        finally:
            collections.deque(waiting, 0)  # an error, or Ctrl-C, stops the other threads too

    # The caller works as well, which saves waking a thread and being woken by it.
    helpers = [_pool(n_threads).submit(drain) for _ in range(min(n_threads, len(items)) - 1)]
    drain()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return outputs


_limiting = threading.Lock()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """After each NumPy product, BLAS threads spin for a while on the cores that a fit needs."""
    with contextlib.ExitStack() as stack:
        if _limiting.acquire(blocking=False):  # the limit is the whole process's
            stack.callback(_limiting.release)
            stack.enter_context(_blas().limit(limits=1, user_api="blas"))
        yield


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()
