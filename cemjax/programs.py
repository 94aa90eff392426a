"""The compiled programs of one fit, on one device or with its rows split over a mesh."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from cemjax import loop, stages
from cemjax.components import Components
from cemjax.loop import Plan, State
from cemjax.priors import Penalty
from cemjax.result import FitResult
from cemjax.stages import Problem, Request, finish
from cemjax.statistics import Statistics, evaluator, gather
from cemjax.status import RUNNING
from cemjax.survey import survey
from cemjax.table import ROWS, Table
from cemjax.trees import take

T = TypeVar("T")


def _over_rows(plan: Plan, function: Callable[..., T], table: Table, *shared: Any) -> T:
    """`function(table, *shared)`, with the rows split over the plan's mesh if it has one."""
    if plan.mesh is None:
        return function(table, *shared)
    return jax.shard_map(
        lambda part, *shared: function(dataclasses.replace(part, axis=ROWS), *shared),
        mesh=plan.mesh,
        in_specs=(PartitionSpec(None, ROWS), *[PartitionSpec()] * len(shared)),
        out_specs=PartitionSpec(),
        check_vma=False,
    )(table, *shared)


@partial(jax.jit, static_argnums=0)
def begin(plan: Plan, table: Table, request: Request, index: Array) -> tuple[Problem, State]:
    """The problem and start number `index`, for a centred table that is on the devices."""

    def local(table: Table, request: Request, index: Array) -> tuple[Problem, State]:
        problem, start = stages.pose(plan, survey(table), request)
        return problem, start(index)

    return _over_rows(plan, local, *lax.stop_gradient((table, request)), index)


def _pass(
    plan: Plan, state: State, trial: Components, whitened: Table, n_rows: Array | None
) -> Statistics:
    probe = plan.method.probe(state.memory, trial)
    return gather(evaluator(trial, state.beta), trial, whitened, probe, n_rows)


@partial(jax.jit, static_argnums=0)
def measure(plan: Plan, state: State, whitened: Table, n_rows: Array) -> Statistics:
    """The pass over some of the rows, for a driver that adds up the parts itself."""
    return _pass(plan, state, state.trial, whitened, n_rows)


@partial(jax.jit, static_argnums=0)
def update(plan: Plan, problem: Problem, state: State, statistics: Statistics) -> State:
    return loop.update(plan, state, statistics, problem.penalty, problem.tol)


def iterate(
    plan: Plan,
    whitened: Table,
    penalty: Penalty,
    tol: Array,
    state: State,
    n_rows: Array | None,
    until: Array | int | None,
) -> State:
    """Alternate passes and updates until the fit stops, or has made `until` passes.

    Rows after the first `n_rows` are padding.
    """

    def unfinished(state: State) -> Array:
        running = state.status == RUNNING
        return running if until is None else running & (state.n_passes < until)

    def step(state: State) -> State:
        measure = partial(_pass, plan, state, whitened=whitened, n_rows=n_rows)
        return loop.update(plan, state, measure(state.trial), penalty, tol, measure)

    return lax.while_loop(unfinished, step, state)


@partial(jax.jit, static_argnums=0)
def advance(
    plan: Plan,
    table: Table,
    problem: Problem,
    state: State,
    n_rows: Array | None = None,
    until: Array | None = None,
) -> State:
    """`iterate` on a centred table, which may be split over a mesh."""

    def local(table: Table, problem: Problem, state: State, n_rows: Any, until: Any) -> State:
        whitened = problem.units.apply(lax.stop_gradient(table))
        return iterate(plan, whitened, problem.penalty, problem.tol, state, n_rows, until)

    return _over_rows(plan, local, table, problem, state, n_rows, until)


@partial(jax.jit, static_argnums=(0, 3))
def solve(plan: Plan, table: Table, request: Request, n_init: int) -> FitResult:
    """All stages of all starts in one program, for a caller that is itself being traced."""

    def from_start(index: Array) -> FitResult:
        problem, state = begin(plan, table, request, index)
        return finish(plan, problem, advance(plan, table, problem, state))

    if n_init == 1:
        return from_start(jnp.int32(0))
    results = lax.map(from_start, jnp.arange(n_init, dtype=jnp.int32))
    return take(results, results._merit.argmax())
