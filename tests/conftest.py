import gc
import os

import jax
import numpy as np
import pytest
from hypothesis import settings

from cemjax.ensemble.fitter import MemberFitter
from cemjax.prediction import mixture

# Most programs here take thousands of times as long to compile as to run, and compile twice as fast
# without LLVM's optimisations. Child processes read this too.
UNOPTIMIZED = os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "true") == "true"
jax.config.update("jax_disable_most_optimizations", UNOPTIMIZED)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(50_000, 20, 100)  # tracing makes millions of objects that live on

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def optimized(function):
    def call(*arguments):
        jax.config.update("jax_disable_most_optimizations", False)
        try:
            return function(*arguments)
        finally:
            jax.config.update("jax_disable_most_optimizations", UNOPTIMIZED)

    return call


@pytest.fixture(autouse=True, scope="session")
def optimized_ensembles():
    """These two programs run for longer than they compile. So the loop is tested both ways."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MemberFitter, "fit", optimized(MemberFitter.fit))
        patch.setattr(mixture, "with_trend", optimized(mixture.with_trend))
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def rng():
    """A test's own generator, so that its data do not depend on which tests run before it."""
    return np.random.default_rng(2)
