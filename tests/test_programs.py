"""The store of compiled programs, and the threads that run them."""

import contextlib
import gc
import threading
import weakref

import jax
import numpy as np
import pytest
from samples import compilations

from cemjax._backend import hardware, programs, threads


def test_the_least_recently_used_programs_are_freed(monkeypatch):
    monkeypatch.setattr(programs, "_store", type(programs._store)())
    double = programs.program(maps=programs.CAPACITY // 2)(lambda x: 2 * x)
    double(np.ones(1, np.float32))
    double(np.ones(2, np.float32))
    _, second = (weakref.ref(jitted) for jitted, _ in programs._store.values())
    with compilations() as seen:
        double(np.ones(1, np.float32))
        assert seen == []
        assert double(np.ones(3, np.float32)).tolist() == [2, 2, 2]
        double(np.ones(1, np.float32))
    assert len(seen) == 1
    gc.collect()
    assert second() is None


def test_worker_threads_keep_the_callers_settings():
    both = threading.Barrier(2)

    def seen(_):
        both.wait(60)
        return jax.enable_x64.value, jax.debug_nans.value, jax.default_matmul_precision.value

    with hardware.forced(hardware.CPU._replace(n_threads=2)):
        with jax.enable_x64(), jax.debug_nans(), jax.default_matmul_precision("high"):
            assert threads.in_parallel(seen, range(2)) == [(True, True, "high")] * 2
        assert threads.in_parallel(seen, range(2)) == [(False, False, None)] * 2


def test_ctrl_c_stops_the_work_of_other_threads():
    started, stopped = threading.Event(), threading.Event()

    def work(_):
        if threading.current_thread() is threading.main_thread():
            started.wait(60)
            raise KeyboardInterrupt
        started.set()
        with contextlib.ExitStack() as stack:
            stack.callback(stopped.set)
            while not stopped.wait(0.01):
                threads.checkpoint()

    with hardware.forced(hardware.CPU._replace(n_threads=2)), pytest.raises(KeyboardInterrupt):
        threads.in_parallel(work, range(2))
    has_stopped = stopped.wait(30)
    stopped.set()
    assert has_stopped
