import pickle

import numpy as np
import pandas as pd
import pytest
from fitters import coarse_trend
from samples import score, wave
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import cemjax
from cemjax.sklearn import CEMRegressor, log_likelihood_scorer

X, Y = wave()
FRAME = pd.DataFrame(X, columns=["a", "b"])


@pytest.mark.filterwarnings("ignore::cemjax.ConvergenceWarning")
@parametrize_with_checks([CEMRegressor(2, random_state=0)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_it_is_a_thin_layer_over_fit():
    y = pd.DataFrame({"u": Y, "v": Y * X[:, 1] + np.cos(50 * X[:, 0])})
    weights = np.arange(2000) % 3
    regressor = pickle.loads(pickle.dumps(clone(CEMRegressor(4, 7)).fit(FRAME, y, weights)))
    model = regressor.model_
    start = cemjax.fit(7, X, y, 4, weights=weights, init=model).history.objective[0]
    assert regressor.result_.objective == pytest.approx(float(start), abs=1e-4)
    mean, std = regressor.predict(FRAME, return_std=True)
    np.testing.assert_allclose(mean, cemjax.predict(model, X).mean(), atol=1e-6)
    np.testing.assert_allclose(std, cemjax.predict(model, X).std(), atol=1e-6)
    assert regressor.log_likelihood(FRAME, y) == pytest.approx(score(model, X, y))
    assert regressor.model_.names == (("a", "b"), ("u", "v"))
    with pytest.raises(ValueError, match="same order"):
        regressor.predict(FRAME[["b", "a"]])


def test_grid_search_sees_through_a_pipeline():
    search = GridSearchCV(
        make_pipeline(StandardScaler(), CEMRegressor(random_state=0)),
        {"cemregressor__n_components": [1, 4]},
        scoring=log_likelihood_scorer,
        cv=3,
    ).fit(FRAME, Y)
    assert search.best_params_ == {"cemregressor__n_components": 4}
    assert search.best_score_ == pytest.approx(0.1, abs=0.1)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("several", [False, True])
def test_grid_search_weights_the_scores(routing, several):
    weights, (train, test) = 1.0 + 9 * (X[:, 0] > 1), np.arange(2000).reshape(2, -1)
    fitted = CEMRegressor(1, 0).fit(X[train], Y[train], weights[train])
    scorer = pickle.loads(pickle.dumps(log_likelihood_scorer))
    with config_context(enable_metadata_routing=routing):
        regressor = CEMRegressor(1, 0)
        search = GridSearchCV(
            regressor.set_fit_request(sample_weight=True) if routing else regressor,
            {},
            scoring={"score": scorer} if several else scorer,
            cv=[(train, test)],
            refit=False,
        ).fit(X, Y, sample_weight=weights)
    expected = np.average(cemjax.log_prob(fitted.model_, X[test], Y[test]), weights=weights[test])
    assert search.cv_results_["mean_test_score"] == pytest.approx([expected])
    assert scorer(fitted, X[test], Y[test], weights[test]) == pytest.approx(expected)


@coarse_trend()
def test_the_default_is_an_ensemble():
    regressor = CEMRegressor(random_state=0, effort=0.15).fit(X, Y)
    assert isinstance(regressor.model_, cemjax.Ensemble)
    assert regressor.score(*wave(seed=1)) > 0.85


def test_the_scorer_refuses_a_transformed_target():
    wrapped = TransformedTargetRegressor(CEMRegressor(4, 0), transformer=StandardScaler())
    with pytest.raises(ValueError, match="give CEMRegressor a support"):
        log_likelihood_scorer(wrapped.fit(X, Y), X, Y)
