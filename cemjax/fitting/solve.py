"""A whole fit, from any source: set up, run each start to its end, and choose the best."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from cemjax._backend import xp
from cemjax._backend.programs import program
from cemjax._backend.progress import Tick
from cemjax._backend.trees import cast, is_traced, take
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.fitting import loop
from cemjax.fitting.loop import Problem, State
from cemjax.fitting.options import StaticOptions, TracedOptions
from cemjax.fitting.result import FitResult, finish
from cemjax.fitting.sources import RowSource
from cemjax.fitting.stages import Annealing, Search, Stages, affordable_starts
from cemjax.fitting.status import RUNNING, Status
from cemjax.model.components import Components, close_gates
from cemjax.model.gates import FullGates
from cemjax.model.model import Model
from cemjax.preparation.outliers import OutlierLimits
from cemjax.preparation.priors import resolve_prior
from cemjax.preparation.scaling import choose_preprocessing
from cemjax.preparation.starts import Starter, from_model

WORTHWHILE = 0.25
"""Nats, in all, by which the run that follows a search must beat the plain one."""


class Solution(NamedTuple):
    result: FitResult
    outliers: OutlierLimits


class Setup(NamedTuple):
    """A problem, and the first state of each of its `n_runs` runs, by number."""

    problem: Problem
    start: Callable[[Array], State]
    n_runs: int
    sample: Rows  # whitened


def solve(
    static: StaticOptions, traced: TracedOptions, source: RowSource, tick: Tick = lambda _: None
) -> Solution:
    """Traced rows are fitted in one program. Otherwise the host sets up, in NumPy, and drives."""
    setup = prepare(static, traced, source)
    result, _ = _best_run(static, setup, source, tick)
    return Solution(result, setup.problem.preprocessing.outliers)


def first_start(static: StaticOptions, traced: TracedOptions, source: RowSource) -> Model:
    """The model from which `solve` climbs to its result; or with `n_init`, its first start."""
    setup = prepare(static._replace(n_init=1), traced, source)
    components = setup.start(np.int32(0)).trial
    if setup.n_runs > 1:
        _, components = _best_run(static, setup, source)
    whitening = setup.problem.preprocessing.whitening
    return Model.all_open(components, whitening, static.architecture.columns)


def _best_run(
    static: StaticOptions, setup: Setup, source: RowSource, tick: Tick = lambda _: None
) -> tuple[FitResult, Components]:
    """The result of the first of the best runs, and where it began. A failed one comes last."""
    problem = setup.problem
    advance = source.bind(static._replace(n_init=1, searches=False), problem)

    def run(index: Array) -> tuple[State, Components]:
        first = setup.start(index)
        state, n_passes = advance(first), 0
        while not is_traced(state):
            tick(-n_passes + (n_passes := int(np.asarray(state.n_passes))))
            if np.asarray(state.status) != RUNNING:
                state = jax.tree.map(np.asarray, state)
                break
            state = advance(state)
        search = state.stages
        origin = take(search.starts, search.best) if isinstance(search, Search) else first.trial
        return state._replace(memory=None, stages=None), origin

    runs = xp.stack_map(run, np.arange(setup.n_runs, dtype=np.int32), is_traced(problem))
    merit = runs[0].merit
    if static.searches:  # Rounding must not choose between two runs that reach one optimum.
        margin = WORTHWHILE / setup.sample.sum() + loop.WINDOW * xp.minimum(problem.tol, 1)
        merit = merit - margin * np.arange(setup.n_runs, dtype=merit.dtype)
    state, origin = take(runs, merit.argmax())
    components = state.chosen.components
    closed = xp.zeros_like(components.experts.coefficients[:, 0, 1:])
    if problem.preprocessing.whitening.gate_limit is not None:
        closed = _closed_gates(components, setup.sample)
    with np.errstate(all="ignore"):
        return finish(static, problem, state, closed), origin


@program(maps=100)
def _closed_gates(components: Components, sample: Rows) -> Array:
    return close_gates(sample.across(components.far_counts(sample.x, sample.y, sample.counts)))


@np.errstate(all="ignore")  # as silent about overflow as XLA
def prepare(static: StaticOptions, traced: TracedOptions, source: RowSource) -> Setup:
    """Choose units, priors and starts."""
    architecture, summary, dtype = static.architecture, source.summarize(), traced.origin.dtype
    method, asked = static.method, traced.prior
    preprocessing, centred = choose_preprocessing(
        architecture, summary, traced.origin, method.penalizes_gates
    )
    sample, variances = preprocessing.apply(centred), preprocessing.variances
    active = np.arange(architecture.n_components, dtype=np.int32) < traced.n_active
    starter = Starter.of(architecture, sample, variances, active)
    if not method.penalizes_gates:
        asked = asked._replace(gate_quadratic=np.zeros((), dtype), gate_linear=np.zeros((), dtype))
    held = architecture._replace(gates=FullGates) if method.models_inputs else architecture
    prior = resolve_prior(held, asked, starter.bulk, starter.line, variances, active, sample)
    problem = cast(Problem(preprocessing, prior, traced.tol, (xp.stack(asked) != 0).any()), dtype)
    valid = summary.extent.valid & (summary.extent.n_rows > 0) & traced.valid

    def begin(components: Components, stages: Stages | None, runs: Array = True) -> State:
        state = loop.start(static, components, problem.prior, summary.n_scores)
        status = xp.where(valid & runs, state.status, np.int32(Status.INVALID_INPUT))
        if static.anneals:
            # Its random slopes let experts that the heat has merged part again.
            origin = state.trial._replace(experts=take(starter.assorted(traced.key, 1), 0).experts)
            stages = Annealing(origin, traced.anneal, np.int32(0))
        return cast(state._replace(status=status, stages=stages), dtype)

    def plain(index: Array) -> Components:
        if traced.init is None:
            return starter.clustered(traced.key, index, _emphasis(static, index, dtype))
        return from_model(architecture, traced.init, centred, starter.bulk, preprocessing.whitening)

    # Calls from the host share one program, so each leaves room for a search, wanted or not.
    room = int(affordable_starts(architecture, static.max_iter, 4.0 * architecture.n_components))
    room = 0 if is_traced(sample) and not static.searches else room
    n_starts = xp.minimum(affordable_starts(architecture, static.max_iter, sample.sum()), room)
    n_starts = xp.where(traced.n_active > 1, n_starts, 0)
    searches = static.searches and room > 0 and (is_traced(n_starts) or n_starts > 0)
    if searches:
        # Run 0 is the plain one, so that a search can only gain. Run 1 begins with the search.
        first, others = plain(np.int32(0)), starter.assorted(traced.key, room)

        def start(index: Array) -> State:
            starts = jax.tree.map(lambda a, b: xp.where(index == 0, a[None], b), first, others)
            search = Search.among(starts, index * n_starts)
            return begin(take(starts, 0), search, (index == 0) | (n_starts > 0))

    else:

        def start(index: Array) -> State:
            first = plain(index)
            starts = jax.tree.map(lambda a: xp.broadcast_to(a, (room, *a.shape)), first)
            return begin(first, Search.among(starts, np.int32(0)) if room else None)

    return Setup(
        problem, np.errstate(all="ignore")(start), 2 if searches else static.n_init, sample
    )


def _emphasis(static: StaticOptions, index: Array, dtype: np.dtype) -> Array:
    """How much y counts against x in the k-means of a start. Successive starts differ.

    A conditional fit must above all separate rows by y; a joint one must also explain x.
    """
    exponent = xp.take(np.array([1, -1, 3, 0], dtype), index % 4)
    return 2 ** (-exponent if static.method.models_inputs else exponent)


@jax.custom_jvp
def not_differentiable(arguments: Any) -> Any:
    """The identity, for the arguments of a traced fit."""
    return arguments


@not_differentiable.defjvp
def _refuse(*_: Any) -> Any:
    raise NotImplementedError(
        "A fit cannot be differentiated in its data, weights, prior or init. To hold the fitted "
        "model fixed, pass those through jax.lax.stop_gradient."
    )
