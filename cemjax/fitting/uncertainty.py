"""`standard_errors`: the inverse curvature of the objective, carried to the user's units."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cemjax._backend.hardware import bucket
from cemjax._backend.linalg import invert_lower, jitter
from cemjax._backend.programs import program
from cemjax._backend.trees import cast, is_traced
from cemjax.data.checks import read_on_host, require_alike
from cemjax.data.packing import choose_origin, pack
from cemjax.data.targets import with_link
from cemjax.fitting.optimum import Given, Optimum
from cemjax.fitting.options import StaticOptions, read_options
from cemjax.fitting.setup import prepare
from cemjax.fitting.sources import DeviceRows
from cemjax.model.architecture import Architecture
from cemjax.model.components import Components, Part
from cemjax.model.model import Model
from cemjax.model.parameters import Parameters, regressions
from cemjax.preparation.priors import Prior

MOST_PARAMETERS = 2048
"""The curvature takes a pass for each, and is factorised whole."""

MOST_GAIN, MOST_GAIN_PER_ROW = 2, 1e-3
"""In nats. A model that one Newton step would raise by more is no fit to these rows."""


def standard_errors(
    model: Model,
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    prior: Prior | None = None,
    freeze: Part | None = None,
) -> Parameters:
    """The standard errors of `model.parameters()`, from the curvature of the fit's objective.

    Gates are identified only as log-odds, so `log_alpha`, `mu` and `Sigma` are NaN here;
    `result.summary(x, y)` has theirs.

    Args:
        x, y, weights, prior, freeze: those that `model` was fitted with.

    Example:
        >>> import numpy as np, cemjax
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 400))
        >>> model = cemjax.fit(0, x, x + noise, 1).model
        >>> cemjax.standard_errors(model, x, x + noise).Gamma.round(2).item()
        0.05
    """
    return Uncertainty.of(model, x, y, weights, prior, freeze).of_parameters()


class Uncertainty(NamedTuple):
    """A model in float64, and a stack of changes to it, whose squares add up to its covariance."""

    model: Model
    changes: Components
    n_rows: float

    @classmethod
    def of(
        cls, model: Model, x: Any, y: Any, weights: Any, prior: Any, frozen: Part | None
    ) -> Self:
        _require_one(model)
        data = read_on_host(x, y, weights, model.schema)
        require_alike("the data", data, model)
        [data] = with_link([data], model.link)
        origin = choose_origin(data)
        options: dict[str, Any] = {"init": model, "prior": prior, "freeze": frozen, "max_iter": 0}
        if model.n_components == 1 and frozen is None:  # then the gate is never read
            options["gate"] = "constant"
        static, traced = read_options(0, data, model.n_components, options, origin)

        _require_small(static.architecture)

        # The set-up of the fit again, since the prior is stated in its units.
        rows = pack([data], origin, bucket(data.n_rows))
        setup = prepare(static, traced, DeviceRows(rows, data=(data, origin)))
        components, units = setup.first_trial(), setup.problem.preprocessing
        with np.errstate(all="ignore"):
            given = Given(units.apply(rows), setup.problem.prior, frozen and components)
        curvature = cast(jax.device_get(_curvature(static, components, given)), np.float64)
        changes = _changes(curvature, cast(components, np.float64), given)
        model = Model.all_open(components, units.whitening, model.columns)
        model = dataclasses.replace(model, aliases=units.aliases)
        return cls(cast(model, np.float64), changes, float(given.rows.sum()))

    def of_parameters(self) -> Parameters:
        """By the delta method. Only Omega is not linear, so short differences serve."""
        model, step = self.model, 1e-4
        y = model.whitening.y
        whitening = model.whitening._replace(y=y._replace(origin=0 * y.origin))

        def moved(by: float) -> tuple[np.ndarray, ...]:
            experts = jax.tree.map(lambda a, b: a + by * b, model.experts, self.changes.experts)
            return regressions(experts, whitening)

        errors = (
            np.linalg.norm(a - b, axis=0) / (2 * step) for a, b in zip(moved(step), moved(-step))
        )
        shapes = ((model.n_components, *(model.n_inputs,) * rank) for rank in range(3))
        return Parameters(*(np.full(shape, np.nan) for shape in shapes), *errors)


def _require_one(model: Any) -> None:
    if not isinstance(model, Model) or model.batch_shape or is_traced(model):
        raise ValueError(
            "model must be one Model, such as result.model, outside any JAX transformation; got "
            f"{type(model).__name__}."
        )


def _require_small(architecture: Architecture) -> None:
    if (size := architecture.n_components * architecture.floats_per_component) > MOST_PARAMETERS:
        raise ValueError(
            f"model holds {size} numbers, over the limit of {MOST_PARAMETERS} for standard errors. "
            "Use bootstrap, fewer components or simpler gates."
        )


class _Curvature(NamedTuple):
    gradient: Any
    hessian: Any
    projection: Any  # on the directions that are free
    dispersion: Any  # (M or 1, Dy, Dy): the mean square of the residuals e
    count: Any  # (M or 1, 1): the rows behind each of those


@program(maps=600, n_static=1)
def _curvature(static: StaticOptions, components: Components, given: Given) -> _Curvature:
    optimum = Optimum.at(static, components, given)
    axes = jnp.eye(len(optimum.vector), dtype=optimum.vector.dtype)
    point = optimum.point(optimum.vector, given)
    experts, sums = components.experts, point.statistics.experts
    count, scatter = experts.pool(sums.counts[:, None], experts.scatter(sums), given.prior.active)
    return _Curvature(
        optimum.free(point.gradient),
        lax.map(optimum.hessian(), axes),
        jax.vmap(optimum.project)(axes),
        scatter / (count[..., None] + 1e-10),
        count,
    )


def _changes(curvature: _Curvature, like: Components, given: Given) -> Components:
    gradient, hessian, projection, dispersion, count = curvature
    n_rows = float(given.rows.sum())
    roots, is_firm = _inverse_root(hessian, projection, jitter(given.rows.y.dtype) ** 1.25)
    if not np.square(roots[is_firm] @ gradient).sum() / 2 < MOST_GAIN + MOST_GAIN_PER_ROW * n_rows:
        raise ValueError(
            "model is not at an optimum of these rows under this prior, so its curvature says "
            "nothing. Pass the rows, weights, prior and freeze of its fit; or fit to a lower tol."
        )
    leaves, structure = jax.tree.flatten(like)
    parts = np.split(roots, np.cumsum([leaf.size for leaf in leaves])[:-1], 1)
    changes = jax.tree.unflatten(
        structure, [a.reshape(len(a), *b.shape) for a, b in zip(parts, leaves)]
    )
    # As in least squares, the coefficients answer to an unbiased noise, whatever the prior's is.
    prior, factor = given.prior.experts, like.experts.factor
    n_lines = len(factor) if prior.slope_spread == 0 else 1  # a prior may pool the slopes
    spare = count - (len(factor) + n_lines * float(prior.n_slopes)) / len(count)
    squares, axes = np.linalg.eigh(dispersion)
    sizes = np.sqrt(abs(squares) * count / np.where(spare > 0, spare, np.nan))
    stretch = invert_lower(factor) @ (axes * sizes[:, None]) @ axes.mT @ factor
    changes.experts.coefficients[:] = stretch @ changes.experts.coefficients
    return changes


def _inverse_root(hessian: np.ndarray, projection: np.ndarray, least: float) -> tuple[Any, Any]:
    """R with R'R = H^-1; and which of its rows have a relative curvature above the `least`.

    The others get that much, so whatever the rows do not determine has a huge standard error.
    """
    diagonal, unread = abs(np.diag(hessian)), np.eye(len(hessian)) - projection
    is_read = diagonal > 0
    scale = diagonal[is_read] ** -0.5
    definite = ((hessian + hessian.T) / 2 + (unread * diagonal) @ unread)[is_read][:, is_read]
    curvatures, axes = np.linalg.eigh(np.nan_to_num(scale[:, None] * definite * scale))
    roots = (axes / np.sqrt(np.maximum(curvatures, least))).T * scale
    return roots @ projection[is_read], curvatures > least
