"""A scikit-learn regressor that also gives the whole predictive distribution."""

import dataclasses
from typing import Any, Self

import numpy as np

try:
    from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.pipeline import Pipeline
    from sklearn.utils import check_array, check_random_state
    from sklearn.utils.metadata_routing import MetadataRequest
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        'cemjax.sklearn needs scikit-learn. In a clone of cemjax, run: pip install ".[sklearn]"'
    ) from error

from cemjax.data.checks import read_on_host
from cemjax.data.distinct import distinct_rows
from cemjax.data.intervals import Interval, named_ends
from cemjax.data.targets import with_support
from cemjax.ensemble.building import fit_ensemble
from cemjax.ensemble.fitter import N_PASSES_ALONE
from cemjax.fitting.options import MAX_ITER, TOL, Options
from cemjax.fitting.single import fit_data
from cemjax.model.experts import CovarianceKind, TailKind
from cemjax.model.gates import GateKind
from cemjax.model.support import Support
from cemjax.prediction.mixture import Mixture, predict
from cemjax.preparation.priors import Prior
from cemjax.tables.arrays import has_mask, to_floats
from cemjax.tables.encoding import encode, schema_for
from cemjax.tables.frames import as_table, require_paired

__all__ = ["CEMRegressor", "log_likelihood_scorer"]

_FLOATS = [np.float64, np.float32]


class CEMRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Conditional density estimation by Conditional Expectation Maximization.

    Args:
        n_components: a count for one `cemjax.fit`, or "auto" for `cemjax.fit_ensemble`.
        effort, trend: for "auto" only; see `cemjax.fit_ensemble`.
        support: a `Support`, or `None`. "auto" is as in `fit_ensemble`, and for a count is `None`.
        gate, covariance, tails, gate_inputs, expert_inputs, method, prior, n_init, max_iter, tol:
            for a count only; see `cemjax.fit`.

    Attributes:
        result_: what the fit returned.
        model_: its `Model` or `Ensemble`.
        n_iter_: iterations of the fit, or the most that a member of the ensemble may make.
    """

    def __init__(
        self,
        n_components: int | str = "auto",
        random_state: Any = None,
        *,
        effort: float = 1.0,
        trend: bool = True,
        gate: GateKind = "full",
        covariance: CovarianceKind | None = None,
        tails: TailKind = "gaussian",
        support: Support | str | None = "auto",
        gate_inputs: Any = None,
        expert_inputs: Any = None,
        method: Any = "accelerated",
        prior: Prior | None = None,
        n_init: int | None = None,
        max_iter: int = MAX_ITER,
        tol: float = TOL,
    ) -> None:
        self.n_components = n_components
        self.random_state = random_state
        self.effort = effort
        self.trend = trend
        self.gate = gate
        self.covariance = covariance
        self.tails = tails
        self.support = support
        self.gate_inputs = gate_inputs
        self.expert_inputs = expert_inputs
        self.method = method
        self.prior = prior
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit (N, Dx) `X` to (N,) or (N, Dy) `y`. Rows of weight 0 are absent."""
        _require_paired(X, y, sample_weight)
        unchecked = {"dtype": _FLOATS, "ensure_all_finite": False}
        outputs = table.names if (table := as_table("y", y)) else None
        if y is None:
            validate_data(self, X, y)  # which raises in scikit-learn's words
        if not isinstance(y, Interval):
            y = check_array(_screened("y", y), ensure_2d=False, input_name="y", **unchecked)
        X = self._checked(X, reset=True, **unchecked)
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31 - 1)

        self.result_: Any
        options: Any = {k: v for k, v in vars(self).items() if k in Options.__annotations__}
        if self.n_components == "auto":
            self.result_ = fit_ensemble(
                seed,
                X,
                y,
                weights=sample_weight,
                support=options["support"],
                trend=self.trend,
                effort=self.effort,
            )
            self.n_iter_ = N_PASSES_ALONE
        else:
            options["support"] = None if self.support == "auto" else self.support
            data = read_on_host(X, y, sample_weight, schema_for([(X, sample_weight)]))
            pieces = with_support([distinct_rows(data)], options)
            self.result_ = fit_data(seed, pieces, self.n_components, **options)
            self.n_iter_ = int(self.result_.n_iter)
        names = self.result_.model.names
        self.model_ = dataclasses.replace(
            self.result_.model, names=names._replace(y=outputs or names.y)
        )
        self.result_ = dataclasses.replace(self.result_, model=self.model_)
        return self

    def _checked(self, X: Any, reset: bool, **options: Any) -> Any:
        """A table stays one, with its categories and row labels."""
        if (table := as_table("X", X)) and not table.is_series:
            return validate_data(self, X, reset=reset, skip_check_array=True)
        return validate_data(self, _screened("X", X), reset=reset, **options)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.n_components == "auto"
        return tags

    def predict_distribution(self, X: Any) -> Mixture:
        """p(y | x) for each row."""
        check_is_fitted(self)
        finite = True if self.model_.schema is None else "allow-nan"
        rows = self._checked(X, reset=False, dtype=_FLOATS, ensure_all_finite=finite)
        # An array here is not yet encoded, whatever its width.
        if self.model_.schema and isinstance(rows, np.ndarray):
            rows = encode("X", self.model_.schema, rows)
        return predict(self.model_, rows)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The conditional means, and with `return_std` the standard deviations too."""
        distribution = self.predict_distribution(X)
        mean = np.array(distribution.mean(), np.float64)
        return (mean, np.array(distribution.std(), np.float64)) if return_std else mean

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The R^2 of the conditional means."""
        _require_paired(X, y, sample_weight)
        if isinstance(y, Interval):
            raise ValueError("R^2 needs exact y. Score an Interval with log_likelihood_scorer.")
        return super().score(X, _screened("y", y), _screened("sample_weight", sample_weight))

    def log_likelihood(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The mean of log p(y | x) over the rows."""
        _require_paired(X, y, sample_weight)
        weights = None if sample_weight is None else to_floats("sample_weight", sample_weight)
        log_prob = np.asarray(self.predict_distribution(X).log_prob(y), np.float64)
        if weights is not None and weights.shape == log_prob.shape:
            log_prob = np.where(weights == 0, 0, log_prob)
        return float(np.average(log_prob, weights=weights))


def log_likelihood_scorer(estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    """A `scoring=` function: the mean log-likelihood of a `CEMRegressor`, or a pipeline to one."""
    _require_paired(X, y, sample_weight)  # before a step drops labels
    while isinstance(estimator := getattr(estimator, "best_estimator_", estimator), Pipeline):
        X = estimator[:-1].transform(X) if len(estimator) > 1 else X
        estimator = estimator[-1]
    if isinstance(estimator, TransformedTargetRegressor):
        raise ValueError(
            "A TransformedTargetRegressor gives no density of the original y. Leave it out, and "
            "give CEMRegressor a support, such as Support(low=0) for a logarithm."
        )
    return estimator.log_likelihood(X, y, sample_weight)


def _require_paired(X: Any, y: Any, sample_weight: Any) -> None:
    require_paired({"X": X, **named_ends("y", y), "sample_weight": sample_weight})


def _request_weights() -> MetadataRequest:
    request = MetadataRequest(owner=log_likelihood_scorer.__name__)
    request.score.add_request(param="sample_weight", alias=True)
    return request


# scikit-learn reads no signature when it routes metadata, or when it has several scorers: it asks
# each scorer through these. As attributes, they leave a function that pickles by its name.
vars(log_likelihood_scorer).update(
    get_metadata_routing=_request_weights, _accept_sample_weight=lambda: True
)


def _screened(argument: str, value: Any) -> Any:
    """`value`, safe for scikit-learn, which would read under a mask and take dates as ticks."""
    if has_mask(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "mM"):
        return to_floats(argument, value)
    if as_table(argument, value):
        to_floats(argument, value)  # for its refusals; scikit-learn needs the table for its names
    return value
