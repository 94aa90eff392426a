"""The store of compiled programs."""

import gc
import weakref

import numpy as np
from samples import compilations

from cemjax._backend import programs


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
