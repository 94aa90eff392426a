"""Running a fit from the host, which lets it show progress and answer Ctrl-C."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from cemjax import programs, stages
from cemjax.loop import Plan, State
from cemjax.progress import Tick
from cemjax.result import FitResult
from cemjax.sizes import work_per_row
from cemjax.stages import Problem, Request
from cemjax.statistics import Statistics
from cemjax.status import RUNNING
from cemjax.survey import Survey
from cemjax.table import Table
from cemjax.trees import cast
from cemjax.workers import host_arithmetic

SECONDS_PER_RUN = 0.25


def pose(
    plan: Plan, survey: Survey, request: Request, n_init: int
) -> tuple[Problem, Iterator[State]]:
    """The problem and its starts, worked out in NumPy to spare the call most of its compiling."""
    with host_arithmetic():
        problem, start = stages.pose(plan, survey, request)
    return problem, map(host_arithmetic()(start), np.arange(n_init, dtype=np.int32))


def _finish(plan: Plan, problem: Problem, state: State) -> FitResult:
    with np.errstate(all="ignore"):
        return stages.finish(plan, *jax.tree.map(np.asarray, (problem, state)))


def run_on_device(
    plan: Plan, table: Table, n_rows: int, problem: Problem, state: State, tick: Tick
) -> FitResult:
    """Run the compiled loop in stretches of a fraction of a second."""
    work = n_rows * work_per_row(
        plan.n_components, table.n_inputs, len(table.values) - table.n_inputs
    )
    stretch, done = 1 + 10**10 // work, 0
    filled = np.int32(n_rows) if plan.mesh is None else None
    while True:
        began = time.perf_counter()
        state = programs.advance(plan, table, problem, state, filled, np.int32(done + stretch))
        status, n_passes = np.asarray(state.status), np.asarray(state.n_passes)
        tick(int(n_passes) - done)
        if status != RUNNING:
            return _finish(plan, problem, state)
        done = int(n_passes)
        # Processes that share a mesh must agree on the stretches, so they cannot use a clock.
        if jax.process_count() == 1 and time.perf_counter() - began < SECONDS_PER_RUN:
            stretch *= 2


def run_on_host(
    plan: Plan,
    sweep: Callable[[State], Iterable[Statistics]],
    problem: Problem,
    state: State,
    tick: Tick,
) -> FitResult:
    """Update after each `sweep`, which yields the statistics of the data part by part."""
    dtype, problem = problem.tol.dtype, jax.device_put(problem)
    while np.asarray(state.status) == RUNNING:
        # In float64, so that thousands of parts add up without drift.
        parts = (jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), p) for p in sweep(state))
        total = functools.reduce(lambda a, b: jax.tree.map(np.add, a, b), parts)
        with np.errstate(over="ignore"):
            statistics = cast(total, dtype)
        state = programs.update(plan, problem, state, statistics)
        tick(1)
    return _finish(plan, problem, state)


def best_of(results: Iterable[FitResult]) -> FitResult:
    """The first of the best starts. A failed one is chosen only if all failed."""
    return jax.device_put(max(results, key=lambda result: float(result._merit)))
