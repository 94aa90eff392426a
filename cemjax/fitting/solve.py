"""A whole fit, from any source: set up, run each start to its end, and choose the best."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from cemjax._backend import xp
from cemjax._backend.progress import Tick
from cemjax._backend.trees import cast, is_traced, take
from cemjax._backend.xp import Array
from cemjax.fitting import loop
from cemjax.fitting.loop import Problem, State
from cemjax.fitting.options import StaticOptions, TracedOptions
from cemjax.fitting.result import FitResult, finish
from cemjax.fitting.sources import RowSource
from cemjax.fitting.status import RUNNING, Status
from cemjax.preparation.outliers import OutlierLimits
from cemjax.preparation.priors import resolve_prior
from cemjax.preparation.regression import fit_line
from cemjax.preparation.scaling import choose_preprocessing
from cemjax.preparation.starts import draw_uniforms, from_clusters, from_model


class Solution(NamedTuple):
    result: FitResult
    outliers: OutlierLimits


def solve(
    static: StaticOptions, traced: TracedOptions, source: RowSource, tick: Tick = lambda _: None
) -> Solution:
    """Traced rows are fitted in one program. Otherwise the host sets up, in NumPy, and drives."""
    problem, start = prepare(static, traced, source)
    advance = source.bind(static._replace(n_init=1), problem)

    def from_start(index: Array) -> FitResult:
        state, n_passes = advance(start(index)), 0
        while not is_traced(state):
            tick(-n_passes + (n_passes := int(np.asarray(state.n_passes))))
            if np.asarray(state.status) != RUNNING:
                with np.errstate(all="ignore"):
                    return finish(static, problem, jax.tree.map(np.asarray, state))
            state = advance(state)
        return finish(static, problem, state)

    results = xp.stack_map(from_start, np.arange(static.n_init, dtype=np.int32), is_traced(problem))
    # The first of the best. A failed start is chosen only if all failed.
    return Solution(take(results, results._merit.argmax()), problem.preprocessing.outliers)


@np.errstate(all="ignore")  # as silent about overflow as XLA
def prepare(
    static: StaticOptions, traced: TracedOptions, source: RowSource
) -> tuple[Problem, Callable[[Array], State]]:
    """Choose units and priors. Also returns a function from the number of a start to its state."""
    architecture, summary, dtype = static.architecture, source.summarize(), traced.origin.dtype
    preprocessing = choose_preprocessing(architecture, summary, traced.origin)
    sample = preprocessing.apply(summary.sample)
    active, line = (
        np.arange(architecture.n_components, dtype=np.int32) < traced.n_active,
        fit_line(sample),
    )
    asked = traced.prior
    if not static.method.penalizes_gates:
        asked = asked._replace(gate_quadratic=np.zeros((), dtype), gate_linear=np.zeros((), dtype))
    prior = resolve_prior(asked, sample, line, active)
    problem = cast(Problem(preprocessing, prior, traced.tol, (xp.stack(asked) != 0).any()), dtype)
    valid = summary.extent.valid & (summary.extent.n_rows > 0) & traced.valid

    @np.errstate(all="ignore")
    def start(index: Array) -> State:
        if traced.init is None:
            uniforms = draw_uniforms(traced.key, index, architecture.n_components)
            uniforms = uniforms if is_traced(sample) else np.asarray(uniforms)
            emphasis = _emphasis(static, index, dtype)
            first = from_clusters(architecture, uniforms, sample, line, active, emphasis)
        else:
            whitening = preprocessing.whitening
            first = from_model(architecture, traced.init, summary.sample, sample, whitening)
        state = loop.start(static, first, problem.prior, summary.n_scores, traced.anneal)
        status = xp.where(valid, state.status, np.int32(Status.INVALID_INPUT))
        return cast(state._replace(status=status), dtype)

    return problem, start


def _emphasis(static: StaticOptions, index: Array, dtype: np.dtype) -> Array:
    """How much y counts against x in the k-means of a start. Successive starts differ.

    A conditional fit must above all separate rows by y; a joint one must also explain x.
    """
    exponent = xp.take(np.array([1, -1, 3, 0], dtype), index % 4)
    return 2 ** (-exponent if static.method.models_inputs else exponent)
