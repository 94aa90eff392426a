"""A whole fit, from any source: set up, run each start to its end, and choose the best."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cemjax._backend import xp
from cemjax._backend.programs import program
from cemjax._backend.progress import Tick
from cemjax._backend.threads import in_parallel
from cemjax._backend.trees import is_traced, readable, stack, take
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.fitting import loop
from cemjax.fitting.loop import State
from cemjax.fitting.options import StaticOptions, TracedOptions
from cemjax.fitting.result import FitResult, finish
from cemjax.fitting.setup import Setup, prepare
from cemjax.fitting.sources import Advance, RowSource
from cemjax.fitting.stages import Search
from cemjax.fitting.status import RUNNING
from cemjax.model.components import Components, close_gates
from cemjax.model.model import Model
from cemjax.preparation.outliers import OutlierLimits

WORTHWHILE = 0.25
"""Nats, in all, by which the run that follows a search must beat the plain one."""


Run = tuple[State, Components]
"""Where one ended, and where it began."""


class Solution(NamedTuple):
    result: FitResult
    outliers: OutlierLimits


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
    components = setup.first_trial()
    if setup.n_runs > 1:
        _, components = _best_run(static, setup, source)
    whitening = setup.problem.preprocessing.whitening
    return Model.all_open(components, whitening, static.architecture.columns)


def _best_run(
    static: StaticOptions, setup: Setup, source: RowSource, tick: Tick = lambda _: None
) -> tuple[FitResult, Components]:
    """The result of the first of the best runs, and where it began. A failed one comes last."""
    problem, padding = setup.problem, setup.padding
    shared = static._replace(architecture=padding.padded, n_init=1, searches=False)
    advance = source.bind(shared, padding.widen(problem))
    if is_traced(problem):

        def run(index: Array) -> Run:
            return _run_between(first := setup.start(index), advance(first))

        runs = xp.stack_map(run, np.arange(setup.n_runs, dtype=np.int32), traced=True)
    else:
        runs = stack(_drive(setup, advance, source.runs_at_once(static), tick))
    merit = runs[0].merit
    if static.searches:  # Rounding must not choose between two runs that reach one optimum.
        margin = WORTHWHILE / setup.sample.sum() + loop.WINDOW * xp.minimum(problem.tol, 1)
        merit = merit - margin * np.arange(setup.n_runs, dtype=merit.dtype)
    state, origin = padding.narrow(take(runs, merit.argmax()))
    state = source.differentiable(static, problem, state, static.frozen and origin)
    components = state.chosen.components
    closed = xp.only_if(
        setup.sample.sum(setup.sample.x.far).any(),
        lambda: readable(_closed_gates(components, setup.sample)),
        xp.zeros_like(components.experts.coefficients[:, 0, 1:]),
    )
    with np.errstate(all="ignore"):
        return finish(static, problem, state, closed), origin


def _drive(setup: Setup, advance: Advance, at_once: int, tick: Tick) -> Iterator[Run]:
    """Each run to its end, a moment at a time, so that the host can answer Ctrl-C."""

    def begin(index: int) -> tuple[State, State]:
        return (first := setup.start(np.int32(index))), advance(first)

    for index in range(0, setup.n_runs, at_once):
        firsts, states = zip(*in_parallel(begin, range(index, setup.n_runs)[:at_once]))
        n_passes = 0
        while True:
            counts, statuses = np.transpose(readable([(s.n_passes, s.status) for s in states]))
            tick(-n_passes + (n_passes := int(counts.sum())))
            if RUNNING not in statuses:
                break
            states = tuple(in_parallel(advance, states))
        yield from map(_run_between, firsts, states)


def _run_between(first: State, last: State) -> Run:
    origin = first.trial
    if isinstance(first.stages, Search) and isinstance(last.stages, Search):
        origin = take(first.stages.starts, readable(last.stages.best))
    return readable(last._replace(memory=None, stages=None)), origin


@program(maps=100)
def _closed_gates(components: Components, sample: Rows) -> Array:
    return close_gates(sample.across(components.evaluate(sample).far_counts))
