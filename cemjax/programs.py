"""The compiled stages of one fit: `begin`, then `advance` until it stops, then `finish`."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from cemjax import loop
from cemjax.bells import narrowed
from cemjax.components import Components, Gates
from cemjax.loop import Plan, State
from cemjax.model import Model
from cemjax.priors import Penalty, settle
from cemjax.result import FitResult, History
from cemjax.starts import from_clusters, from_model
from cemjax.statistics import Statistics, evaluator, gather
from cemjax.status import RUNNING, Status
from cemjax.survey import Survey, survey
from cemjax.table import Table
from cemjax.trees import take
from cemjax.units import Units, choose_units

T = TypeVar("T")

ROWS = "rows"
"""The axis of a plan's mesh."""

EMPTY = 0.1
"""A component that explains fewer rows than this has emptied."""


class Request(NamedTuple):
    """The options of a fit that can change without compiling anything."""

    key: Any  # the data of a key
    prior: Any  # encoded
    tol: Any
    beta: Any  # the first inverse temperature
    n_active: Any  # components in use; the plan's others are padding
    origin: Any  # (Dx + Dy,): what the data were centred on
    init: Model | None


class Problem(NamedTuple):
    """What stays fixed during a fit."""

    units: Units
    penalty: Penalty
    tol: Array
    is_map: Array
    has_strays: Array


def _over_rows(plan: Plan, function: Callable[..., T], table: Table, *shared: Any) -> T:
    """`function(table, *shared)`, with the table's rows split over the plan's mesh if it has one."""
    if plan.mesh is None:
        return function(table, *shared)
    return jax.shard_map(
        lambda part, *shared: function(dataclasses.replace(part, axis=ROWS), *shared),
        mesh=plan.mesh,
        in_specs=(PartitionSpec(None, ROWS), *[PartitionSpec()] * len(shared)),
        out_specs=PartitionSpec(),
        check_vma=False,
    )(table, *shared)


def _emphasis(plan: Plan, index: Array) -> Array:
    """How much y counts against x in the k-means of a start. Successive starts differ.

    A conditional fit must above all separate rows by y; a joint one must also explain x.
    """
    exponent = jnp.array([1.0, -1.0, 3.0, 0.0])[index % 4]
    return 2 ** (-exponent if plan.method.models_inputs else exponent)


@partial(jax.jit, static_argnums=(0, 4))
def begin_from_survey(
    plan: Plan, surveyed: Survey, request: Request, index: Array, n_scores: int
) -> tuple[Problem, State]:
    """Choose units, priors and start number `index`."""
    surveyed, request = lax.stop_gradient((surveyed, request))
    dtype = surveyed.sample.values.dtype
    units, sample = choose_units(surveyed, request.origin)
    active = jnp.arange(plan.n_components) < request.n_active
    penalty = settle(request.prior, sample, active)
    strengths = request.prior if plan.method.penalizes_gates else request.prior[2:]
    if not plan.method.penalizes_gates:
        penalty = penalty._replace(gate=0 * penalty.gate)

    if request.init is None:
        key = jax.random.fold_in(jax.random.wrap_key_data(request.key, impl="threefry2x32"), index)
        emphasis = _emphasis(plan, index).astype(dtype)
        components = from_clusters(key, sample, active, plan.gate, emphasis)
    else:
        components = from_model(request.init, surveyed.sample, sample, units.whitening, plan.gate)
    state = loop.start(plan, components, penalty, n_scores, request.beta)

    extent = surveyed.extent
    valid = extent.valid & (extent.n_rows > 0) & (request.tol >= 0)
    valid &= ((request.prior >= 0) | (request.prior == -jnp.inf)).all()
    valid &= (request.beta > 0) & (request.beta <= 1)
    state = state._replace(status=jnp.where(valid, state.status, jnp.int32(Status.INVALID_INPUT)))
    has_strays = ((extent.low < units.low) | (extent.high > units.high)).any()
    return Problem(units, penalty, request.tol, (strengths != 0).any(), has_strays), state


@partial(jax.jit, static_argnums=0)
def begin(plan: Plan, table: Table, request: Request, index: Array) -> tuple[Problem, State]:
    """`begin_from_survey` for a centred table that is on the devices."""

    def local(table: Table, request: Request, index: Array) -> tuple[Problem, State]:
        return begin_from_survey(plan, survey(table), request, index, len(table.weights))

    return _over_rows(plan, local, table, request, index)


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


@partial(jax.jit, static_argnums=0)
def advance(
    plan: Plan,
    table: Table,
    problem: Problem,
    state: State,
    n_rows: Array | None = None,
    until: Array | None = None,
) -> State:
    """Alternate passes and updates on the devices, until the fit stops or has made `until` passes.

    Rows of the centred `table` after the first `n_rows` are padding.
    """

    def local(table: Table, problem: Problem, state: State, n_rows: Any, until: Any) -> State:
        whitened = problem.units.apply(lax.stop_gradient(table))

        def unfinished(state: State) -> Array:
            running = state.status == RUNNING
            return running if until is None else running & (state.n_passes < until)

        def step(state: State) -> State:
            measure = partial(_pass, plan, state, whitened=whitened, n_rows=n_rows)
            statistics = measure(state.trial)
            return loop.update(plan, state, statistics, problem.penalty, problem.tol, measure)

        return lax.while_loop(unfinished, step, state)

    return _over_rows(plan, local, table, problem, state, n_rows, until)


@partial(jax.jit, static_argnums=0)
def finish(plan: Plan, problem: Problem, state: State) -> FitResult:
    """The best model of a stopped fit, and its figures in the user's units."""
    best, units, penalty = state.best, problem.units, problem.penalty
    n_rows = best.weight
    experts, gates = best.components
    if plan.method.penalizes_gates and plan.gate == "full":
        # As bells, the gates export as they are, so Q between a model and its export is zero.
        centred = Gates(gates.coefficients - penalty.deviations(gates.coefficients)[1])
        quadratic = narrowed(centred.quadratic(best.components.n_inputs))
    else:
        quadratic = best.components.quadratic
    model = Model(experts, Gates.from_quadratic(quadratic, plan.gate), units.whitening)

    jacobian = units.whitening.y.log_jacobian
    gained = jacobian + units.log_volume if plan.method.models_inputs else jacobian
    n_iter = jnp.maximum(best.n_iter, 0)
    history = state.history[jnp.minimum(jnp.arange(plan.max_iter + 1), n_iter)]
    scores = best.log_likelihood + jacobian

    emptied = (state.status == Status.CONVERGED) & (penalty.active & (best.counts < EMPTY)).any()
    status = jnp.where(emptied, jnp.int32(Status.EMPTY_COMPONENT), state.status)
    merit = scores[1] if plan.stops_early else best.objective
    deviance = -2 * n_rows * scores[0]
    return FitResult(
        model=model,
        log_likelihood=scores[0],
        objective=best.objective + gained,
        validation_log_likelihood=scores[1] if len(scores) > 1 else None,
        history=History(
            history[:, 0] + gained, history[:, 1] + jacobian, history[:, 2].astype(jnp.int32)
        ),
        n_iter=n_iter,
        n_passes=state.n_passes,
        status=status,
        converged=status <= Status.STOPPED_EARLY,
        shares=best.counts / best.counts.sum(),
        n_rows=n_rows,
        bic=deviance + model.n_parameters * jnp.log(n_rows),
        aic=deviance + 2 * model.n_parameters,
        is_map=problem.is_map,
        _merit=jnp.where((status < Status.NUMERICAL_FAILURE) & ~jnp.isnan(merit), merit, -jnp.inf),
        _joint_gates=gates if plan.method.models_inputs else None,
    )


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
