"""A whole fit, from any source: set up, run each start to its end, and choose the best."""

from typing import NamedTuple

import jax
import numpy as np

from cemjax._backend import xp
from cemjax._backend.programs import program
from cemjax._backend.progress import Tick
from cemjax._backend.trees import is_traced, take
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.fitting import loop
from cemjax.fitting.loop import State
from cemjax.fitting.options import StaticOptions, TracedOptions
from cemjax.fitting.result import FitResult, finish
from cemjax.fitting.setup import Setup, prepare
from cemjax.fitting.sources import RowSource
from cemjax.fitting.stages import Search
from cemjax.fitting.status import RUNNING
from cemjax.model.components import Components, close_gates
from cemjax.model.model import Model
from cemjax.preparation.outliers import OutlierLimits

WORTHWHILE = 0.25
"""Nats, in all, by which the run that follows a search must beat the plain one."""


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
        origin = first.trial
        if isinstance(first.stages, Search) and isinstance(state.stages, Search):
            origin = take(first.stages.starts, state.stages.best)
        return state._replace(memory=None, stages=None), origin

    runs = xp.stack_map(run, np.arange(setup.n_runs, dtype=np.int32), is_traced(problem))
    merit = runs[0].merit
    if static.searches:  # Rounding must not choose between two runs that reach one optimum.
        margin = WORTHWHILE / setup.sample.sum() + loop.WINDOW * xp.minimum(problem.tol, 1)
        merit = merit - margin * np.arange(setup.n_runs, dtype=merit.dtype)
    state, origin = take(runs, merit.argmax())
    state = source.differentiable(static, problem, state, static.frozen and origin)
    components = state.chosen.components
    closed = xp.only_if(
        setup.sample.sum(setup.sample.x.far).any(),
        lambda: _closed_gates(components, setup.sample),
        xp.zeros_like(components.experts.coefficients[:, 0, 1:]),
    )
    with np.errstate(all="ignore"):
        return finish(static, problem, state, closed), origin


@program(maps=100)
def _closed_gates(components: Components, sample: Rows) -> Array:
    return close_gates(sample.across(components.evaluate(sample).far_counts))
