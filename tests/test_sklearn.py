import pickle

import numpy as np
import pandas as pd
import pytest
from samples import score, wave
from sklearn.base import clone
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


def test_the_default_is_an_ensemble():
    regressor = CEMRegressor(random_state=0, effort=0.15).fit(X, Y)
    assert isinstance(regressor.model_, cemjax.Ensemble)
    assert regressor.score(*wave(seed=1)) > 0.85
