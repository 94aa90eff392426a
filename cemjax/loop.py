"""The one place that accepts trials, records progress and stops. Drivers only supply sums."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from cemjax import xp
from cemjax.components import Components, GateKind
from cemjax.methods.protocol import Method, Outcome
from cemjax.methods.steps import score
from cemjax.priors import Penalty
from cemjax.statistics import Statistics
from cemjax.status import RUNNING, Status
from cemjax.trees import blend, put, select
from cemjax.xp import Array

WINDOW = 10
"""Convergence is judged over this many iterations, since a single one can gain next to nothing."""

PATIENCE = 20
"""Iterations without a better validation score before stopping."""

MAX_REJECTIONS = 40
N_TEMPERATURES, ITERATIONS_PER_TEMPERATURE = 8, 2


class Plan(NamedTuple):
    """What fixes a compiled program."""

    n_components: int
    gate: GateKind
    method: Method
    max_iter: int
    anneals: bool = False
    stops_early: bool = False
    mesh: Mesh | None = None


class Visit(NamedTuple):
    """An accepted model and its figures, for each row, in whitened units."""

    components: Components
    objective: Array
    log_likelihood: Array  # (1 or 2,): on the training rows, then on any held out
    weight: Array  # of the training rows
    counts: Array  # (M,)
    n_iter: Array


class Annealing(NamedTuple):
    origin: Components
    first_beta: Array
    stage: Array

    @property
    def beta(self) -> Array:
        """Rises geometrically, to exactly 1 in the fit proper."""
        return self.first_beta ** (1 - self.stage.astype(self.first_beta.dtype) / N_TEMPERATURES)


class State(NamedTuple):
    trial: Components
    memory: Any
    current: Visit
    best: Visit | None  # by the held-out rows, if they are to stop the fit
    history: Array  # (max_iter + 1, 3): objective, log-likelihood, passes
    n_passes: Array
    n_rejections: Array
    status: Array
    annealing: Annealing | None

    @property
    def chosen(self) -> Visit:
        """What the fit would return now."""
        return self.best or self.current

    @property
    def beta(self) -> Array | float:
        return 1.0 if self.annealing is None else self.annealing.beta


def start(
    plan: Plan, components: Components, penalty: Penalty, n_scores: int, beta: Array
) -> State:
    """The state before the first pass, which evaluates the start as iteration 0."""
    components = components._replace(experts=penalty.floored(components.experts))
    trial, memory = plan.method.start(components, penalty)
    dtype = components.gates.coefficients.dtype
    nowhere = Visit(
        trial,
        objective=np.full((), -np.inf, dtype),
        log_likelihood=np.full(n_scores, -np.inf, dtype),
        weight=np.zeros((), dtype),
        counts=np.zeros(plan.n_components, dtype),
        n_iter=np.int32(-1),
    )
    return State(
        trial,
        memory,
        current=nowhere,
        best=nowhere if plan.stops_early else None,
        history=xp.zeros_like(trial.gates.coefficients, shape=(plan.max_iter + 1, 3)),
        n_passes=np.int32(0),
        n_rejections=np.int32(0),
        status=np.int32(RUNNING),
        annealing=Annealing(trial, beta.astype(dtype), np.int32(0)) if plan.anneals else None,
    )


def update(
    plan: Plan,
    state: State,
    statistics: Statistics,
    penalty: Penalty,
    tol: Array,
    measure: Callable[[Components], Statistics] | None = None,
) -> State:
    """Judge the trial by its `statistics`, and propose the next."""
    method, last, weight = plan.method, state.current, statistics.weight[0]
    log_prior, gradient = score(state.trial, statistics, penalty)
    of_inputs: Array = statistics.probed if method.models_inputs else 0
    objective = (statistics.log_likelihood[0] + of_inputs + log_prior) / weight

    accepted = jnp.isfinite(objective)
    if method.monotone:
        # A fall within rounding is no evidence against a trial, and is not recorded as one.
        rounding = 4 * jnp.finfo(objective.dtype).eps * (1 + abs(objective))
        accepted &= objective >= last.objective - rounding
    outcome = Outcome(state.trial, statistics, gradient, objective, penalty, measure)
    trial, memory = lax.cond(
        accepted,
        lambda: method.advance(state.memory, outcome),
        lambda: method.retreat(
            state.memory, outcome, last.components, (last.objective - objective) * weight
        ),
    )
    trial = trial._replace(experts=penalty.floored(trial.experts))

    completed = accepted & method.completes(state.memory)
    visit = Visit(
        state.trial,
        jnp.maximum(objective, last.objective) if method.monotone else objective,
        statistics.log_likelihood / statistics.weight,
        weight,
        statistics.counts,
        last.n_iter + completed.astype(jnp.int32),
    )
    if (best := state.best) is not None:
        best = select(completed & ~(visit.log_likelihood[1] < best.log_likelihood[1]), visit, best)
    n_passes = state.n_passes + 1
    entry = jnp.stack([visit.objective, visit.log_likelihood[0], n_passes.astype(objective.dtype)])
    # Until an iteration completes, its slot in the history is scratch space.
    state = state._replace(
        trial=select(penalty.active, trial, state.trial),
        memory=memory,
        current=select(accepted, visit, last),
        best=best,
        history=put(state.history, last.n_iter + 1, entry),
        n_passes=n_passes,
        n_rejections=jnp.where(accepted, 0, state.n_rejections + 1),
    )
    state = state._replace(status=_status(plan, state, completed, tol))
    return state if state.annealing is None else _cool(plan, state, state.annealing, penalty)


def _status(plan: Plan, state: State, completed: Array, tol: Array) -> Array:
    n_iter = state.current.n_iter
    size = min(WINDOW, plan.max_iter) + 1
    recent = lax.dynamic_slice_in_dim(state.history, n_iter + 1 - size, size)[:, 0]
    settled = completed & (n_iter >= WINDOW) & (recent.max() - recent.min() < WINDOW * tol)
    endings = {
        Status.NUMERICAL_FAILURE: (n_iter < 0) | (state.n_rejections >= MAX_REJECTIONS),
        Status.CONVERGED: settled,
        Status.STOPPED_EARLY: n_iter - state.chosen.n_iter >= PATIENCE,
        Status.MAX_ITER: n_iter >= plan.max_iter,
    }
    status = jnp.int32(RUNNING)
    for ending, reached in reversed(endings.items()):
        status = jnp.where(reached, jnp.int32(ending), status)
    return status


def _cool(plan: Plan, state: State, annealing: Annealing, penalty: Penalty) -> State:
    """After a few iterations at one temperature, start afresh at the next."""
    done = (state.current.n_iter >= ITERATIONS_PER_TEMPERATURE) | (state.status != RUNNING)
    # Heat makes components identical; a trace of the start lets them part again.
    components = blend(state.current.components, annealing.origin, 0.1)
    fresh = start(
        plan, components, penalty, len(state.current.log_likelihood), annealing.first_beta
    )
    fresh = fresh._replace(
        n_passes=state.n_passes, annealing=annealing._replace(stage=annealing.stage + 1)
    )
    return select(done & (annealing.stage < N_TEMPERATURES), fresh, state)
