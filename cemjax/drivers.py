"""Running a fit from the host, which lets it show progress and answer Ctrl-C."""

import functools
import time
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np

from cemjax import programs, stages
from cemjax.components import n_features
from cemjax.loop import Plan, State
from cemjax.progress import Tick
from cemjax.result import FitResult
from cemjax.stages import Problem, Request
from cemjax.statistics import Statistics
from cemjax.status import RUNNING
from cemjax.survey import Survey
from cemjax.table import Table
from cemjax.trees import cast

SECONDS_PER_RUN = 0.25


def work_per_row(plan: Plan, n_inputs: int, n_outputs: int) -> int:
    """Roughly the operations that one row costs in one pass."""
    per_component = 6 * n_features(n_inputs) + 4 * n_outputs * (1 + n_inputs + n_outputs) + 100
    return plan.n_components * per_component


def begin_all(
    plan: Plan, surveyed: Survey, request: Request, n_init: int
) -> list[tuple[Problem, State]]:
    """Set up every start, on the host."""
    n_scores = 1 + plan.stops_early
    return [
        stages.on_host(stages.begin, plan, surveyed, request, np.int32(index), n_scores)
        for index in range(n_init)
    ]


def run_on_device(
    plan: Plan, table: Table, n_rows: int, problem: Problem, state: State, tick: Tick
) -> FitResult:
    """Run the compiled loop in stretches of a fraction of a second."""
    work = n_rows * work_per_row(plan, table.n_inputs, len(table.values) - table.n_inputs)
    stretch, done = 1 + 10**10 // work, 0
    filled = np.int32(n_rows) if plan.mesh is None else None
    while True:
        began = time.perf_counter()
        state = programs.advance(plan, table, problem, state, filled, np.int32(done + stretch))
        status, n_passes = np.asarray(state.status), np.asarray(state.n_passes)
        tick(int(n_passes) - done)
        if status != RUNNING:
            return stages.on_host(stages.finish, plan, problem, state)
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
    return stages.on_host(stages.finish, plan, problem, state)


def best_of(results: Sequence[FitResult]) -> FitResult:
    """The first of the best starts. A failed one is chosen only if all failed."""
    return jax.device_put(max(results, key=lambda result: float(result._merit)))
