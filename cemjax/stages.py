"""The two ends of a fit: `pose` and `finish`. Both run on the host or on a device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cemjax import loop, xp
from cemjax.bells import narrowed
from cemjax.components import Gates
from cemjax.loop import Plan, State
from cemjax.model import Model
from cemjax.pilot import fit_line
from cemjax.priors import Penalty, Prior, encode, settle
from cemjax.result import FitResult, History
from cemjax.starts import from_clusters, from_model
from cemjax.status import Status
from cemjax.survey import Survey
from cemjax.trees import cast
from cemjax.units import Units, choose_units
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


def _emphasis(plan: Plan, index: Array) -> Array:
    """How much y counts against x in the k-means of a start. Successive starts differ.

    A conditional fit must above all separate rows by y; a joint one must also explain x.
    """
    exponent = xp.take(np.array([1.0, -1.0, 3.0, 0.0]), index % 4)
    return 2 ** (-exponent if plan.method.models_inputs else exponent)


def pose(plan: Plan, survey: Survey, request: Request) -> tuple[Problem, Callable[[Array], State]]:
    """Choose units and priors. Also returns a function from the number of a start to its state."""
    dtype, extent = survey.sample.values.dtype, survey.extent
    units, sample = choose_units(survey, request.origin)
    active, line = np.arange(plan.n_components) < request.n_active, fit_line(sample)
    prior = Prior(*request.prior)
    if not plan.method.penalizes_gates:
        prior = prior._replace(gate_quadratic=0.0, gate_linear=0.0)
    penalty = cast(settle(encode(prior), sample, line, active), dtype)

    valid = extent.valid & (extent.n_rows > 0) & (request.tol >= 0)
    valid &= ((request.prior >= 0) | (request.prior == -np.inf)).all()
    valid &= (request.beta > 0) & (request.beta <= 1)

    def start(index: Array) -> State:
        if request.init is None:
            emphasis = _emphasis(plan, index).astype(dtype)
            first = from_clusters(request.key, index, sample, line, active, plan.gate, emphasis)
        else:
            first = from_model(request.init, survey.sample, sample, units.whitening, plan.gate)
        state = loop.start(plan, first, penalty, survey.n_scores, request.beta)
        status = xp.where(valid, state.status, np.int32(Status.INVALID_INPUT))
        return cast(state._replace(status=status), dtype)

    return cast(Problem(units, penalty, request.tol, (encode(prior) != 0).any()), dtype), start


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
