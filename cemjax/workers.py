"""Threads that keep every CPU core busy.

XLA runs a loop over cache-sized blocks on one core, but releases the GIL while it does, so
several threads can each run the same compiled program on a share of the work.
"""

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Output = TypeVar("Output")


def on_cpu() -> bool:
    """Whether new arrays go to a CPU."""
    device = jax.default_device.value
    return getattr(device, "platform", device or jax.default_backend()) == "cpu"


def n_workers() -> int:
    """The cores that this process may use; 1 on an accelerator, which one program fills."""
    if not on_cpu():
        return 1
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(n_workers(), thread_name_prefix="cemjax")


class _OneBlasThread:
    """Limits BLAS, a setting of the whole process, for as long as any thread is inside."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @functools.cached_property
    def _controller(self) -> ThreadpoolController:
        return ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._limit = self._controller.limit(limits=1, user_api="blas")
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._limit.restore_original_limits()


_one_blas_thread = _OneBlasThread()


@contextlib.contextmanager
def host_arithmetic() -> Iterator[None]:
    """For NumPy work before a fit: as silent about overflow as XLA, and on one thread.

    BLAS threads spin for a while after each product, on the cores that the fit is about to need.
    """
    with _one_blas_thread, np.errstate(all="ignore"):
        yield


def in_parallel(function: Callable[[Item], Output], items: Iterable[Item]) -> list[Output]:
    """`function` of each item, in order and finished."""
    items = list(items)
    if len(items) < 2 or n_workers() == 1:
        return [jax.block_until_ready(function(item)) for item in items]

    # JAX's context managers are local to a thread.
    settings = {setting: setting.value for setting in (jax.enable_x64, jax.default_device)}
    outputs: list[Any] = [None] * len(items)
    waiting = collections.deque(enumerate(items))

    def drain() -> None:
        try:
            with contextlib.ExitStack() as stack:
                for setting, value in settings.items():
                    stack.enter_context(setting(value))
                while (job := _take(waiting)) is not None:
                    outputs[job[0]] = jax.block_until_ready(function(job[1]))
        finally:
            waiting.clear()  # an error, or Ctrl-C, stops the other threads too

    # The caller works as well, which saves waking a thread and being woken by it.
    helpers = [_pool().submit(drain) for _ in range(min(n_workers(), len(items)) - 1)]
    drain()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return outputs


def _take(waiting: collections.deque[Item]) -> Item | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None
