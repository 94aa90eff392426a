"""The one set-up of a fit: from a source of rows to a problem, and the starts of its runs."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from cemjax._backend import xp
from cemjax._backend.trees import cast, is_traced, take
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.fitting import loop
from cemjax.fitting.loop import Problem, State
from cemjax.fitting.options import StaticOptions, TracedOptions
from cemjax.fitting.sources import RowSource
from cemjax.fitting.stages import Annealing, Search, affordable_starts
from cemjax.fitting.status import Status
from cemjax.model.components import Components
from cemjax.model.gates import FullGates
from cemjax.model.padding import Padding
from cemjax.preparation.priors import resolve_prior
from cemjax.preparation.scaling import choose_preprocessing
from cemjax.preparation.starts import Starter
from cemjax.preparation.warm import from_model


class Setup(NamedTuple):
    """A problem, and the first state of each of its `n_runs` runs, by number."""

    problem: Problem
    start: Callable[[Array], State]
    n_runs: int
    sample: Rows  # whitened
    padding: Padding  # which the states have, and the problem has not

    def first_trial(self) -> Components:
        return self.padding.narrow(self.start(np.int32(0)).trial)


@np.errstate(all="ignore")  # as silent about overflow as XLA
def prepare(static: StaticOptions, traced: TracedOptions, source: RowSource) -> Setup:
    """Choose units, priors and starts."""
    architecture, summary, dtype = static.architecture, source.summarize(), traced.origin.dtype
    method, asked = static.method, traced.prior
    preprocessing, centred = choose_preprocessing(
        architecture, summary, traced.origin, method.has_free_gates
    )
    sample, variances = preprocessing.apply(centred), preprocessing.variances
    active = np.arange(architecture.n_components, dtype=np.int32) < traced.n_active
    starter = Starter.of(architecture, sample, variances, active)
    if not method.has_free_gates:
        asked = asked._replace(gate_quadratic=np.zeros((), dtype), gate_linear=np.zeros((), dtype))
    held = architecture._replace(gates=FullGates) if method.models_inputs else architecture
    prior = resolve_prior(held, asked, starter.bulk, starter.line, variances, active, sample)
    stated = xp.maximum(xp.stack(asked), -1)
    problem = cast(Problem(preprocessing, prior, traced.tol, stated), dtype)
    valid = summary.extent.valid & (summary.extent.n_rows > 0) & traced.valid

    def plain(index: Array) -> Components:
        if traced.init is None:
            return starter.clustered(traced.key, index, _emphasis(static, index, dtype))
        return from_model(architecture, traced.init, centred, starter.bulk, preprocessing.whitening)

    plan, n_runs = _plan_runs(static, traced, starter, plain)

    padding = source.padding(static)
    padded, padded_prior = (
        static._replace(architecture=padding.padded),
        padding.widen(problem.prior),
    )

    @np.errstate(all="ignore")
    def start(index: Array) -> State:
        components, search, is_needed = padding.widen(plan(index))
        state = loop.start(padded, components, padded_prior, summary.n_scores)
        status = xp.where(valid & is_needed, state.status, np.int32(Status.INVALID_INPUT))
        state = state._replace(status=status, stages=search)
        if static.anneals:
            # Its random slopes let experts that the heat has merged part again.
            experts = padding.widen(take(starter.assorted(traced.key, 1), 0)).experts
            origin = state.trial._replace(experts=experts)
            state = state._replace(stages=Annealing(origin, traced.anneal, np.int32(0)))
        return cast(state, dtype)

    return Setup(problem, start, n_runs, sample, padding)


Plan = Callable[[Array], tuple[Components, Search | None, Array]]
"""From the number of a run to its start, any search that comes first, and whether it is needed."""


def _plan_runs(
    static: StaticOptions,
    traced: TracedOptions,
    starter: Starter,
    plain: Callable[[Array], Components],
) -> tuple[Plan, int]:
    """A run from each `plain` start; or the first of those, and one that follows a search."""
    architecture, n_rows = static.architecture, starter.bulk.sum()
    # Calls from the host share one program, so each leaves room for a search, wanted or not.
    size = architecture.n_components
    room = int(affordable_starts(architecture, static.max_iter, min(size, 2), 4 * size))
    room = 0 if is_traced(n_rows) and not static.searches else room
    n_active = starter.active.sum(dtype=n_rows.dtype)
    n_starts = xp.minimum(affordable_starts(architecture, static.max_iter, n_active, n_rows), room)

    def without_search(index: Array) -> tuple[Components, Search | None, Array]:
        first = plain(index)
        starts = jax.tree.map(lambda leaf: xp.broadcast_to(leaf, (room, *leaf.shape)), first)
        return first, Search.among(starts, np.int32(0)) if room else None, True

    if not (static.searches and room and (is_traced(n_starts) or n_starts)):
        return without_search, static.n_init
    first, others = plain(np.int32(0)), starter.assorted(traced.key, room)

    def with_search(index: Array) -> tuple[Components, Search | None, Array]:
        starts = jax.tree.map(lambda a, b: xp.where(index == 0, a[None], b), first, others)
        return (
            take(starts, 0),
            Search.among(starts, index * n_starts),
            (index == 0) | (n_starts > 0),
        )

    return with_search, 2


def _emphasis(static: StaticOptions, index: Array, dtype: np.dtype) -> Array:
    """How much y counts against x in the k-means of a start. Successive starts differ.

    A conditional fit must above all separate rows by y; a joint one must also explain x.
    """
    exponent = xp.take(np.array([1, -1, 3, 0], dtype), index % 4)
    return 2 ** (-exponent if static.method.models_inputs else exponent)
