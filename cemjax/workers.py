"""Threads that keep every CPU core busy.

XLA runs a loop over cache-sized blocks on one core, but releases the GIL while it does, so
several threads can each run the same compiled program on a share of the work.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

Item = TypeVar("Item")
Output = TypeVar("Output")


def on_cpu() -> bool:
    """Whether new arrays go to a CPU."""
    device = jax.config.jax_default_device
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


def in_parallel(function: Callable[[Item], Output], items: Iterable[Item]) -> list[Output]:
    """`function` of each item, in order and finished. It must not call `in_parallel` itself."""
    items = list(items)
    if len(items) < 2 or n_workers() == 1:
        return [jax.block_until_ready(function(item)) for item in items]

    # JAX's context managers are local to a thread.
    settings = {
        jax.enable_x64: jax.config.jax_enable_x64,
        jax.default_device: jax.config.jax_default_device,
    }

    def run(item: Item) -> Output:
        with contextlib.ExitStack() as stack:
            for setting, value in settings.items():
                stack.enter_context(setting(value))
            return jax.block_until_ready(function(item))

    return list(_pool().map(run, items))  # on Ctrl-C, `map` cancels what has not begun
