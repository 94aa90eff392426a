"""The one place that accepts trials, records progress and stops. Sources only supply sums."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cemjax._backend import xp
from cemjax._backend.trees import is_traced, put, select
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.fitting.options import StaticOptions
from cemjax.fitting.stages import Stages
from cemjax.fitting.statistics import block_statistics, sum_blocks
from cemjax.fitting.status import RUNNING, STAGE_OVER, Status
from cemjax.methods.base import Evaluation
from cemjax.model.components import Components, ResolvedPrior, Statistics
from cemjax.preparation.scaling import Preprocessing

WINDOW = 10
"""Convergence is judged over this many iterations, since a single one can gain next to nothing."""

PATIENCE = 20
"""Iterations without a better validation score before stopping."""

EMPTY = 0.1
"""A component that explains fewer rows than this has emptied."""

MAX_REJECTIONS = 40


class Problem(NamedTuple):
    """What stays fixed during a fit."""

    preprocessing: Preprocessing
    prior: ResolvedPrior
    tol: Array
    stated: Array  # the fields of the `Prior` that was asked for, stacked; negative by default


class Iterate(NamedTuple):
    """An accepted model and its figures, for each row, in whitened units."""

    components: Components
    objective: Array
    log_likelihood: Array  # (1 or 3,), as in `Statistics`
    weight: Array  # of the training rows
    counts: Array  # (2, M): the sums of h, and of g
    n_iter: Array

    @classmethod
    def of(cls, trial: Components, statistics: Statistics, log_prior: Array, n_iter: Array) -> Self:
        h, weight = statistics.experts.counts, statistics.weight
        objective = (statistics.log_likelihood[0] + log_prior) / weight[0]
        counts = jnp.stack([h, h - statistics.gates[0]])
        return cls(trial, objective, statistics.log_likelihood / weight, weight[0], counts, n_iter)

    def has_emptied(self, active: Array) -> Array:
        return (active & (self.counts[0] < EMPTY)).any()

    def retired(self, active: Array) -> Components:
        """The components with the emptied ones retired, where that hardly moves the figures."""
        h, g = self.counts
        emptied = active & (h < EMPTY) & (g < EMPTY + 1e-3 * self.weight) & (self.n_iter > 0)
        return self.components.retired(emptied, h)


class State(NamedTuple):
    trial: Components
    memory: Any
    current: Iterate
    best: Iterate | None  # by the held-out rows, if they are to stop the fit
    history: Array  # (max_iter + 1, 3): objective, log-likelihood, passes
    n_passes: Array
    n_rejections: Array
    status: Array
    stages: Stages | None = None

    @property
    def chosen(self) -> Iterate:
        """What the fit would return now."""
        return self.best or self.current

    @property
    def merit(self) -> Array:
        """By which runs that have ended are ranked."""
        merit = self.current.objective if self.best is None else self.best.log_likelihood[..., 2]
        return xp.where((self.status < Status.NUMERICAL_FAILURE) & ~xp.isnan(merit), merit, -np.inf)


def measure(
    static: StaticOptions, state: State, rows: Rows, n_rows: Any, trial: Components | None = None
) -> Statistics:
    """A pass over whitened `rows`, of which all after `n_rows` are padding."""
    method, memory = static.method, state.memory
    components = state.trial if trial is None else trial
    beta = 1.0 if state.stages is None else state.stages.beta
    moments = trial is None and method.needs_moments(memory)
    # An accelerator waits for the host at each branch, so its loop over blocks has none.
    is_straight = static.hardware.is_accelerator

    def sweep(moments: Any) -> Statistics:
        def of_block(block: Rows) -> Statistics:
            terms = components.evaluate(block, beta)
            statistics = block_statistics(components, terms, block.weights, moments, method.exact)
            return statistics._replace(extra=method.extra_sums(memory, components, terms))

        return sum_blocks(of_block, rows, static.block_rows, None if is_straight else n_rows)

    if is_straight and len(rows.counts) > static.block_rows and is_traced(moments):
        return lax.cond(moments, partial(sweep, np.True_), partial(sweep, np.False_))
    return sweep(moments)


def iterate(
    static: StaticOptions,
    rows: Rows,
    prior: ResolvedPrior,
    tol: Array,
    state: State,
    n_rows: Any = None,
    until: Any = None,
) -> State:
    """Alternate passes and updates until the fit stops, or has made `until` passes."""

    def unfinished(state: State) -> Array:
        running = state.status == RUNNING
        return running if until is None else running & (state.n_passes < until)

    def step(state: State) -> State:
        measure_at = partial(measure, static, state, rows, n_rows)
        return update(static, state, measure_at(), prior, tol, measure_at)

    def stage(state: State) -> State:
        return next_stage(static, lax.while_loop(unfinished, step, state), prior)

    return lax.while_loop(unfinished, step if state.stages is None else stage, state)


def start(
    static: StaticOptions, components: Components, prior: ResolvedPrior, n_scores: int
) -> State:
    """The state before the first pass, which evaluates the start as iteration 0."""
    trial, memory = static.method.start(
        components.floored(prior).with_part(static.frozen, components)
    )
    dtype = components.gates.coefficients.dtype
    nowhere = Iterate(
        trial,
        objective=np.full((), -np.inf, dtype),
        log_likelihood=np.full(3 if n_scores > 1 else 1, -np.inf, dtype),
        weight=np.zeros((), dtype),
        counts=np.zeros((2, static.architecture.n_components), dtype),
        n_iter=np.int32(-1),
    )
    return State(
        trial,
        memory,
        current=nowhere,
        best=nowhere if static.stops_early else None,
        history=xp.zeros_like(trial.gates.coefficients, shape=(static.max_iter + 1, 3)),
        n_passes=np.int32(0),
        n_rejections=np.int32(0),
        status=np.int32(RUNNING),
    )


def update(
    static: StaticOptions,
    state: State,
    statistics: Statistics,
    prior: ResolvedPrior,
    tol: Array,
    measure_at: Callable[[Components], Statistics] | None = None,
) -> State:
    """Judge the trial by its `statistics`, and propose the next."""
    method, last, weight = static.method, state.current, statistics.weight[0]
    log_prior, gradient = state.trial.score(statistics, prior)
    gradient = gradient.masked(static.frozen)
    if method.models_inputs:
        log_prior += statistics.extra.log_density
    reached = Iterate.of(state.trial, statistics, log_prior, last.n_iter)

    accepted = jnp.isfinite(objective := reached.objective)
    if method.monotone:
        # A fall within rounding is no evidence against a trial.
        rounding = 4 * jnp.finfo(objective.dtype).eps * (1 + abs(objective))
        accepted &= objective >= last.objective - rounding
    evaluation = Evaluation(state.trial, statistics, gradient, objective, prior, measure_at)
    trial, memory = lax.cond(
        accepted,
        lambda: method.advance(state.memory, evaluation),
        lambda: method.retreat(
            state.memory, evaluation, last.components, (last.objective - objective) * weight
        ),
    )

    def unless_padding(new: Array, old: Array) -> Array:
        # A leaf that all components share goes with the first, which is never padding.
        return jnp.where(prior.active[: len(new)].reshape((-1,) + (1,) * (new.ndim - 1)), new, old)

    trial = trial.floored(prior).with_part(static.frozen, state.trial)
    completed = accepted & method.completes(state.memory)
    reached = reached._replace(n_iter=last.n_iter + completed.astype(jnp.int32))
    if (best := state.best) is not None:
        best = select(
            completed & ~(reached.log_likelihood[2] < best.log_likelihood[2]), reached, best
        )
    n_passes = state.n_passes + 1
    entry = jnp.stack(
        [reached.objective, reached.log_likelihood[0], n_passes.astype(objective.dtype)]
    )
    # Until an iteration completes, its slot in the history is scratch space.
    state = state._replace(
        trial=jax.tree.map(unless_padding, trial, state.trial),
        memory=memory,
        current=select(accepted, reached, last),
        best=best,
        history=put(state.history, last.n_iter + 1, entry),
        n_passes=n_passes,
        n_rejections=jnp.where(accepted, 0, state.n_rejections + 1),
    )
    # A rare component's share can be far out, and hardly show in the objective.
    imbalance = abs(gradient.gates.coefficients[:, 0]) / (reached.counts[0] + 1)
    is_balanced = method.models_inputs | (imbalance.max() < 1e3 * tol)
    tol = jnp.where(is_balanced, tol, tol / 100)
    return state._replace(status=_status(static, state, completed, tol))


def _status(static: StaticOptions, state: State, completed: Array, tol: Array) -> Array:
    n_iter = state.current.n_iter
    size = min(WINDOW, static.max_iter) + 1
    recent = lax.dynamic_slice_in_dim(state.history, n_iter + 1 - size, size)[:, 0]
    settled = completed & (n_iter >= WINDOW) & (recent.max() - recent.min() < WINDOW * tol)
    endings = {
        Status.NUMERICAL_FAILURE: (n_iter < 0) | (state.n_rejections >= MAX_REJECTIONS),
        Status.CONVERGED: settled,
        Status.STOPPED_EARLY: n_iter - state.chosen.n_iter >= PATIENCE,
        Status.MAX_ITER: n_iter >= static.max_iter,
    }
    status = jnp.int32(RUNNING)
    for ending, holds in reversed(endings.items()):
        status = jnp.where(holds, jnp.int32(ending), status)
    if state.stages is None:
        return status
    is_over = (status != RUNNING) | (n_iter >= state.stages.n_iterations)
    return jnp.where(state.stages.pending & is_over, np.int32(STAGE_OVER), status)


def next_stage(static: StaticOptions, state: State, prior: ResolvedPrior) -> State:
    """`state`, or if it has ended a stage, the first of the next."""
    if (stages := state.stages) is None:
        return state

    def afresh() -> State:
        components, following = stages.advance(state.current.components, state.current.objective)
        fresh = start(static, components, prior, len(state.current.log_likelihood))
        return fresh._replace(n_passes=state.n_passes, stages=following)

    return lax.cond(state.status == STAGE_OVER, afresh, lambda: state)
