"""The two ends of a fit: `begin` and `finish`. Both run on the host or on a device."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from cemjax import loop, xp
from cemjax.bells import narrowed
from cemjax.components import Gates
from cemjax.loop import Plan, State
from cemjax.model import Model
from cemjax.pilot import fit_line
from cemjax.priors import Penalty, settle
from cemjax.result import FitResult, History
from cemjax.starts import from_clusters, from_model
from cemjax.status import Status
from cemjax.survey import Survey
from cemjax.trees import cast
from cemjax.units import Units, choose_units
from cemjax.workers import host_arithmetic
from cemjax.xp import Array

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


def _emphasis(plan: Plan, index: Array) -> Array:
    """How much y counts against x in the k-means of a start. Successive starts differ.

    A conditional fit must above all separate rows by y; a joint one must also explain x.
    """
    exponent = xp.take(np.array([1.0, -1.0, 3.0, 0.0]), index % 4)
    return 2 ** (-exponent if plan.method.models_inputs else exponent)


def begin(
    plan: Plan, surveyed: Survey, request: Request, index: Array, n_scores: int
) -> tuple[Problem, State]:
    """Choose units, priors and start number `index`."""
    dtype = surveyed.sample.values.dtype
    units, sample = choose_units(surveyed, request.origin)
    active = np.arange(plan.n_components) < request.n_active
    line = fit_line(sample)
    penalty = settle(request.prior, sample, line, active)
    strengths = request.prior if plan.method.penalizes_gates else request.prior[2:]
    if not plan.method.penalizes_gates:
        penalty = penalty._replace(gate=0 * penalty.gate)

    if request.init is None:
        emphasis = _emphasis(plan, index).astype(dtype)
        components = from_clusters(request.key, index, sample, line, active, plan.gate, emphasis)
    else:
        components = from_model(request.init, surveyed.sample, sample, units.whitening, plan.gate)
    state = loop.start(plan, components, penalty, n_scores, request.beta)

    extent = surveyed.extent
    valid = extent.valid & (extent.n_rows > 0) & (request.tol >= 0)
    valid &= ((request.prior >= 0) | (request.prior == -np.inf)).all()
    valid &= (request.beta > 0) & (request.beta <= 1)
    state = state._replace(status=xp.where(valid, state.status, np.int32(Status.INVALID_INPUT)))
    has_strays = ((extent.low < units.low) | (extent.high > units.high)).any()
    problem = Problem(units, penalty, request.tol, (strengths != 0).any(), has_strays)
    return cast((problem, state), dtype)


def finish(plan: Plan, problem: Problem, state: State) -> FitResult:
    """The best model of a stopped fit, and its figures in the user's units."""
    best, units, penalty = state.chosen, problem.units, problem.penalty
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
    n_iter = xp.maximum(best.n_iter, 0)
    history = state.history[xp.minimum(np.arange(plan.max_iter + 1), n_iter)]
    scores = best.log_likelihood + jacobian

    emptied = (state.status == Status.CONVERGED) & (penalty.active & (best.counts < EMPTY)).any()
    status = xp.where(emptied, np.int32(Status.EMPTY_COMPONENT), state.status)
    merit = scores[1] if plan.stops_early else best.objective
    deviance = -2 * n_rows * scores[0]
    return FitResult(
        model=model,
        log_likelihood=scores[0],
        objective=best.objective + gained,
        validation_log_likelihood=scores[1] if len(scores) > 1 else None,
        history=History(
            history[:, 0] + gained, history[:, 1] + jacobian, history[:, 2].astype(np.int32)
        ),
        n_iter=n_iter,
        n_passes=state.n_passes,
        status=status,
        converged=status <= Status.STOPPED_EARLY,
        shares=best.counts / best.counts.sum(),
        n_rows=n_rows,
        bic=deviance + model.n_parameters * xp.log(n_rows),
        aic=deviance + 2 * model.n_parameters,
        is_map=problem.is_map,
        _merit=xp.where((status < Status.NUMERICAL_FAILURE) & ~xp.isnan(merit), merit, -np.inf),
        _joint_gates=gates if plan.method.models_inputs else None,
    )


T = TypeVar("T")


def on_host(stage: Callable[..., T], plan: Plan, *arguments: Any) -> T:
    """Run a stage in NumPy, which spares an eager call most of its compile time."""
    with host_arithmetic():
        return stage(plan, *jax.tree.map(np.asarray, arguments))
