"""Every choice that depends on the machine, as one value that a test can force."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

import jax


class Hardware(NamedTuple):
    """How to divide work. Sizes count floats, and work counts arithmetic operations.

    Attributes:
        n_threads: programs to run side by side. One fills an accelerator, but only one CPU core.
        is_accelerator: whether the host must copy arrays to read them, and wait to take a branch.
            Fits and components then run in step under `vmap`, and otherwise one after another.
        block_floats: what a block of rows may hold: a core's cache, or enough to fill a device.
        chunk_floats: what one call is given from the host: enough to hide the cost of the call.
        batch_floats: what the fits of one call may hold.
        work_per_call: a moment's work, after which the host can show progress and answer Ctrl-C.
        blocks_per_call: how many blocks an eager query hands over at once.
    """

    n_threads: int
    is_accelerator: bool
    block_floats: int
    chunk_floats: int
    batch_floats: int
    work_per_call: int
    blocks_per_call: int

    def block_rows(self, floats_per_row: int) -> int:
        """A power of two. Under 256 rows leave the products thin, so only wide rows get fewer."""
        fewest = min(256, max(32, 2**24 // floats_per_row))
        return 1 << (max(fewest, self.block_floats // floats_per_row).bit_length() - 1)

    def chunk_rows(self, n_columns: int) -> int:
        return bucket(self.chunk_floats // max(n_columns, 8))


_N_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

CPU = Hardware(_N_CORES, False, 3 * 2**16, 2**20, 2**24, 10**10, 16)
ACCELERATOR = Hardware(1, True, 2**28, 2**24, 2**29, 10**12, 1)

_forced: contextvars.ContextVar[Hardware | None] = contextvars.ContextVar("forced", default=None)


def current() -> Hardware:
    """The profile of the device that new arrays go to."""
    device = jax.default_device.value
    on_cpu = getattr(device, "platform", device or jax.default_backend()) == "cpu"
    return _forced.get() or (CPU if on_cpu else _accelerator())


@functools.cache
def _accelerator() -> Hardware:
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if not memory:
        return ACCELERATOR
    block_floats = min(ACCELERATOR.block_floats, memory // 64)
    return ACCELERATOR._replace(block_floats=block_floats, batch_floats=memory // 16)


@contextlib.contextmanager
def forced(profile: Hardware) -> Iterator[None]:
    """Use `profile` in this thread, whatever the device."""
    token = _forced.set(profile)
    try:
        yield
    finally:
        _forced.reset(token)


def bucket(n_rows: int) -> int:
    """`n_rows` rounded up to one of a few sizes, so that similar data share compiled code."""
    power = max(128, 1 << (n_rows - 1).bit_length())
    step = power if power <= 2**16 else power // 16
    return max(1, -(-n_rows // step)) * step
