"""What a fit returns."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from cemjax._backend import xp
from cemjax._backend.linalg import about_mean
from cemjax._backend.placement import placed, put_home
from cemjax._backend.trees import in_float64, is_traced, readable, take
from cemjax.fitting.loop import Problem, State
from cemjax.fitting.options import StaticOptions
from cemjax.fitting.status import Status
from cemjax.fitting.summary import Summary, summarize_fit
from cemjax.fitting.uncertainty import Uncertainty
from cemjax.model.components import Part
from cemjax.model.gates import Gates
from cemjax.model.model import Model
from cemjax.model.parameters import Joint, join
from cemjax.preparation.priors import Prior


class History(NamedTuple):
    """(max_iter + 1,) each. Entry 0 is the start, after any annealing; the last value repeats."""

    objective: Array
    log_likelihood: Array
    n_passes: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class FitResult:
    """A fitted model and its figures. In a batch, every field has a leading axis.

    Attributes:
        log_likelihood: the mean of log p(y | x) over the training rows, in the user's units.
        objective: what the method raised, for each row: the log-likelihood plus the log prior.
            For "em" that is the joint log-likelihood.
        validation_log_likelihood: the mean over the validation rows, if there were any.
        n_iter: the iteration that gave the model.
        n_passes: passes over the data made by the start that won.
        status: an int32 to compare with `Status`.
        shares: (M,) the share of the training rows that each component explains.
        n_rows: the total weight of the training rows.
    """

    model: Model
    log_likelihood: Array
    objective: Array
    validation_log_likelihood: Array | None
    history: History
    n_iter: Array
    n_passes: Array
    status: Array
    converged: Array
    shares: Array
    n_rows: Array
    bic: Array
    aic: Array
    _bounded_score: Array | None  # of the validation rows, by which choices are made
    _joint_gates: Gates | None
    _stated: Array  # as in a `Problem`
    _frozen: Part | None = dataclasses.field(metadata={"static": True})

    @property
    def is_map(self) -> Array:
        """Whether a prior shaped the fit.

        If so, `bic` and `aic` are evaluated at the MAP estimate, and not at the maximum of the
        likelihood that their theory assumes.
        """
        return (readable(self._stated) != 0).any(-1)

    @property
    def message(self) -> Any:
        """The status in words, with advice; a list for a batch."""
        return np.vectorize(lambda code: Status(code).message, [object])(self.status).tolist()

    @property
    def joint(self) -> Joint | None:
        """For `method="em"`, the mixture over [x; y] of Eq. 7.13, in the user's units."""
        if self._joint_gates is None:
            return None
        theta = dataclasses.replace(self.model, gates=self._joint_gates).parameters()
        return in_float64(join, theta)

    def summary(self, x: Any = None, y: Any = None, *, weights: Any = None) -> Summary:
        """A report in the user's units and column names. With the rows, it has standard errors."""
        if self.model.batch_shape:
            raise ValueError("summary describes one fit. Take one from the batch: result[i].")
        if x is None and y is None:
            return summarize_fit(self, None)
        if x is None or y is None or self._joint_gates is not None:
            raise ValueError('Standard errors need both x and y, and a method other than "em".')
        if self.status != Status.CONVERGED:
            raise ValueError(f"Standard errors need an optimum. {self.message}")
        prior = Prior._make(None if field < 0 else field for field in np.asarray(self._stated))
        uncertainty = Uncertainty.of(self.model, x, y, weights, prior, self._frozen)
        if not np.isclose(uncertainty.n_rows, self.n_rows, rtol=1e-4):
            raise ValueError(
                f"The fit had {self.n_rows:.8g} rows, but these count as {uncertainty.n_rows:.8g}. "
                "Pass the same rows and weights."
            )
        return summarize_fit(self, uncertainty)

    def labelled(self, like: Any) -> Self:
        """With the columns and the link of some data attached to the model."""
        return dataclasses.replace(self, model=self.model.labelled(like))

    def __len__(self) -> int:
        return len(self.status)

    def __bool__(self) -> bool:
        return True

    @placed
    def __getitem__(self, index: Any) -> Self:
        index = np.arange(len(self))[index]  # JAX would clamp an index past the end
        if is_traced(self):
            return jax.tree.map(lambda leaf: leaf[index], self)
        chosen = put_home(take(readable(self), index))
        return chosen.labelled(dataclasses.replace(self.model, link=chosen.model.link))

    def __repr__(self) -> str:
        if not isinstance(self.status, Array | np.ndarray) or is_traced(self):
            return f"FitResult({self.model})"
        if self.model.batch_shape:
            return f"FitResult({self.model}, converged={np.sum(np.asarray(self.converged))})"
        return (
            f"FitResult({self.model}, log_likelihood={float(self.log_likelihood):.5g}, "
            f"n_iter={int(self.n_iter)}, status={Status(int(self.status)).name})"
        )


def finish(static: StaticOptions, problem: Problem, state: State, closed: Array) -> FitResult:
    """The best model of a stopped fit, and its figures in the user's units."""
    best, units, active = state.chosen, problem.preprocessing, problem.prior.active
    best = best._replace(counts=best.counts[:, : len(active)])  # without any padding
    n_rows, counts = best.weight, best.counts[0]
    is_final = static.method.models_inputs or static.frozen
    experts, held = best.components if is_final else best.retired(active)
    gates = held
    if static.method.models_inputs:
        gates = static.architecture.gates.from_quadratic(held.quadratic)
    elif static.method.has_free_gates and static.frozen != "gates" and not held.shares_sigma.all():
        # As bells, the gates export as they are, so Q between a model and its export is zero.
        gates = held.replace(
            held.coefficients - about_mean(held.coefficients, active)[1]
        ).narrowed()
    model = Model(
        experts,
        gates,
        units.whitening.completed(),
        closed,
        units.aliases,
        static.architecture.columns,
    )

    jacobian = units.whitening.y.log_jacobian
    gained = jacobian + units.x_log_jacobian if static.method.models_inputs else jacobian
    n_iter = xp.maximum(best.n_iter, 0)
    history = state.history[xp.minimum(np.arange(static.max_iter + 1, dtype=np.int32), n_iter)]
    scores = best.log_likelihood + jacobian

    emptied = (state.status == Status.CONVERGED) & best.has_emptied(active)
    status = xp.where(emptied, np.int32(Status.EMPTY_COMPONENT), state.status)
    # A fit that never ran has no rows, and must not give `jax.debug_nans` a NaN to find.
    total = xp.maximum(n_rows, 1)
    deviance, size = -2 * total * scores[0], model.count_parameters(static.frozen)
    size = xp.asarray(size, total.dtype)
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
        shares=counts / xp.maximum(counts.sum(), 0.5),
        n_rows=n_rows,
        bic=deviance + size * xp.log(total),
        aic=deviance + 2 * size,
        _bounded_score=scores[2] if len(scores) > 1 else None,
        _joint_gates=held if static.method.models_inputs else None,
        _stated=problem.stated,
        _frozen=static.frozen,
    )
