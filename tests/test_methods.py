import itertools

import numpy as np
import optax
import pytest
from samples import crossing_lines, random_parameters, scipy_log_prob, score, unconverged, wave
from sklearn.mixture import GaussianMixture

import cemjax
from benchmarks.synthetic import Shape
from cemjax import Model, Prior, Status
from cemjax.demo import four_clusters

ROUNDING = 2e-6
X, Y = wave()
PAIR = np.column_stack([Y, X[:, 1] * Y + 0.3 * np.random.default_rng(1).normal(size=len(Y))])


@pytest.mark.parametrize(
    ("method", "gate", "y"),
    [
        ("accelerated", "full", Y),
        ("accelerated", "linear", PAIR),
        ("cem", "full", PAIR),
        ("cem", "constant", Y),
        ("thesis", "full", PAIR),
        ("thesis", "linear", Y),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{value.ndim}d",
)
def test_no_step_lowers_the_objective(method, gate, y):
    for seed, prior in enumerate([None, Prior.flat()]):
        with unconverged():
            result = cemjax.fit(seed, X, y, 4, method=method, gate=gate, prior=prior)
        objective, log_likelihood, _ = result.history
        assert result.status <= Status.MAX_ITER
        assert np.diff(objective).min() > -ROUNDING
        expected = scipy_log_prob(result.model.parameters(), X, y).mean()
        assert result.log_likelihood == pytest.approx(expected, abs=1e-4)
    # Without a prior the objective is the likelihood, which is recorded as it was measured.
    assert np.diff(log_likelihood).min() > -2e-6
    assert log_likelihood[-1] > log_likelihood[0] + 0.03


def test_the_thesis_steps_need_no_backtracking():
    with unconverged():
        history = cemjax.fit(0, X, PAIR, 4, method="thesis", prior=Prior.flat()).history
    np.testing.assert_array_equal(np.diff(history.n_passes[:30]), 4)


def test_acceleration_needs_far_fewer_passes():
    plain, accelerated = (
        cemjax.fit(1, X, PAIR, 4, method=m, n_init=1) for m in ("cem", "accelerated")
    )
    reached = np.asarray(accelerated.history.objective) >= plain.objective - 0.01
    assert reached.any()
    assert accelerated.history.n_passes[reached.argmax()] * 3 < plain.n_passes


def test_variances_at_their_ceiling_do_not_stall_the_rest():
    x, y = Shape(2000, 1000, 1, 4).draw()  # so few rows that most experts are emptied
    with unconverged():
        result = cemjax.fit(0, x, y, 4, gate="constant", max_iter=100, tol=0)
    assert result.n_passes < 130


def test_em_follows_scikit_learn(x64):
    rows = np.column_stack([X, PAIR])
    weights, means = np.full(3, 1 / 3), rows[:3]
    covariances = np.tile(np.cov(rows.T), (3, 1, 1))
    peer = GaussianMixture(
        3, tol=0, reg_covar=0, max_iter=8, weights_init=weights, means_init=means,
        precisions_init=np.linalg.inv(covariances),
    )  # fmt: skip
    with pytest.warns(UserWarning, match="did not converge"):
        peer.fit(rows)
    start = Model.from_joint(weights, means, covariances, [0, 1])
    with unconverged():
        result = cemjax.fit(
            0, X, PAIR, 3, method="em", init=start, prior=Prior.flat(), max_iter=8, tol=0
        )
    for found, expected in zip(result.joint, (peer.weights_, peer.means_, peer.covariances_)):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    assert result.objective == pytest.approx(peer.score(rows), abs=1e-5)


def test_em_with_linear_gates_shares_sigma():
    result = cemjax.fit(0, X, Y, 4, method="em", gate="linear")
    Sigma = result.joint.covariances[:, :2, :2]
    np.testing.assert_allclose(Sigma, np.broadcast_to(Sigma[0], Sigma.shape), atol=1e-5)
    conditioned = Model.from_joint(*result.joint, [0, 1])
    assert score(conditioned, X, Y) == pytest.approx(score(result.model, X, Y), abs=1e-4)
    assert np.diff(result.history.objective).min() > -1e-5


def test_one_component_is_least_squares():
    design = np.column_stack([np.ones(len(X)), X])
    expected = np.linalg.lstsq(design, PAIR)[0]
    theta = cemjax.fit(0, X, PAIR, 1, prior=Prior.flat()).model.parameters()
    np.testing.assert_allclose(np.vstack([theta.nu, theta.Gamma[0].T]), expected, atol=1e-4)
    np.testing.assert_allclose(theta.Omega[0], np.cov((PAIR - design @ expected).T, ddof=0), 2e-3)


def test_a_known_model_is_recovered():
    truth = random_parameters(np.random.default_rng(3), n_components=4)
    truth = truth._replace(Omega=truth.Omega / 25)
    x = 1.5 * np.random.default_rng(0).normal(size=(4000, 2))
    y = np.asarray(cemjax.predict(Model.from_parameters(truth), x).sample(0))
    result = cemjax.fit(0, x[:2000], y[:2000], 4, n_init=8)
    expected = scipy_log_prob(truth, x[2000:], y[2000:]).mean()
    assert score(result.model, x[2000:], y[2000:]) > expected - 0.05
    slopes = result.model.parameters().Gamma
    assert abs(slopes[:, None] - truth.Gamma).max((2, 3)).min(0).max() < 0.1


def test_four_clusters_separate_cem_from_em():
    x, y = four_clusters()
    for seed in range(20):
        assert cemjax.fit(seed, x, y, 2).log_likelihood == pytest.approx(-1.8, abs=0.05)
    joint = cemjax.fit(0, x, y, 2, method="em", n_init=4)
    assert joint.log_likelihood == pytest.approx(-2.4, abs=0.05)
    assert joint.objective == pytest.approx(-4.2, abs=0.06)


@pytest.mark.parametrize("optimizer", [optax.adam(0.05), optax.lbfgs()], ids=["adam", "lbfgs"])
def test_optax_optimisers_climb_the_same_objective(optimizer):
    with unconverged():
        result = cemjax.fit(0, X, Y, 4, method=optimizer)
    assert result.objective == pytest.approx(float(cemjax.fit(0, X, Y, 4).objective), abs=0.05)


def test_a_diverging_optimiser_returns_its_last_good_model():
    with pytest.warns(cemjax.ConvergenceWarning, match="finite"):
        result = cemjax.fit(0, X, Y, 4, method=optax.sgd(1e30))
    assert result.status == Status.NUMERICAL_FAILURE
    assert result.log_likelihood == pytest.approx(score(result.model, X, Y), rel=1e-4)


def test_annealing_escapes_a_poor_start_and_precedes_a_monotone_fit():
    x, y = crossing_lines()
    plain = cemjax.fit(0, x, y, 2, gate="constant", n_init=1)
    gains = []
    for key, beta in itertools.product(range(10), (0.05, 0.5)):
        result = cemjax.fit(key, x, y, 2, gate="constant", n_init=1, anneal=beta)
        assert result.history.n_passes[0] > 20
        assert np.diff(result.history.objective).min() > -2 * ROUNDING
        assert result.log_likelihood == pytest.approx(score(result.model, x, y), abs=1e-4)
        gains.append(result.log_likelihood - plain.log_likelihood)
    assert np.median(gains) > 0.5
