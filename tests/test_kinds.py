"""Kinds of gate and of covariance, and each part's own inputs."""

import dataclasses

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from samples import gradient_of_the_pass, log_terms, scipy_log_prob, score, unconverged
from scipy import special

import cemjax
from cemjax import Model, Prior
from cemjax.sklearn import CEMRegressor


def draw(n_rows=1000):
    """Correlated inputs and outputs. Column 0 picks the regime, and column 2 has the slopes."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n_rows, 3)) @ [[1, 0.5, 0.3], [0, 1, 0.5], [0, 0, 1]] * [1, 10, 0.1] + 2
    inner = rng.logistic(size=n_rows) < 3 - 4 * (x[:, 0] - 2) ** 2
    means = np.where(inner[:, None], [3, 1] + x[:, 2:] * [5, -5], x[:, 2:] * [-5, 2])
    return x, means + rng.normal(size=(n_rows, 2)) @ [[0.3, 0.2], [0, 0.2]]


X, Y = draw()
KINDS = {
    "diagonal gates": {"gate": "diagonal"},
    "diagonal covariance": {"covariance": "diagonal"},
    "tied covariance": {"covariance": "tied"},
    "own inputs": {"gate_inputs": [0], "expert_inputs": [2, 1]},
    "no slopes": {"expert_inputs": [], "gate": "diagonal", "gate_inputs": [0, 1]},
}
each_kind = pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
EVERYTHING = {"gate": "diagonal", "covariance": "tied", "gate_inputs": [0, 1], "expert_inputs": [2]}


@each_kind
def test_the_gradient_of_a_pass_is_that_of_the_bound(options, x64):
    model, weights = cemjax.initialize(0, X, Y, 3, n_init=1, **options), np.arange(1000.0) % 3

    def bound(components):
        new = dataclasses.replace(model, experts=components.experts, gates=components.gates)
        return cemjax.bound(new, model, X, Y, weights)

    expected = jax.jit(jax.grad(bound))(model.components)
    found = jax.jit(gradient_of_the_pass)(model, X, Y, weights)
    assert min(abs(part.coefficients).max() for part in expected) > 1
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-8), found, expected)
    assert abs(cemjax.bound(Model.from_parameters(model.parameters()), model, X, Y)) < 1e-6


@each_kind
def test_the_expert_step_is_least_squares_within_the_kind(options, x64):
    old = cemjax.initialize(0, X, Y, 3, n_init=1, **options)
    new = cemjax.expert_step(old, X, Y)
    theta, h = new.parameters(), special.softmax(sum(log_terms(old.parameters(), X, Y)), 1)
    read = sorted(options.get("expert_inputs", range(3)))
    design, scatters = np.column_stack([np.ones(1000), X[:, read]]), []
    for m, root in enumerate(np.sqrt(h.T)[..., None]):
        coefficients, slopes = np.linalg.lstsq(root * design, root * Y)[0], np.zeros((2, 3))
        slopes[:, read] = coefficients[1:].T
        np.testing.assert_allclose(theta.Gamma[m], slopes, atol=1e-6)
        residuals = root * (Y - design @ coefficients)
        scatters.append(residuals.T @ residuals)
    full = np.array(scatters) / h.sum(0)[:, None, None]
    expected = {"full": full, "diagonal": full * np.eye(2), "tied": [sum(scatters) / 1000] * 3}
    np.testing.assert_allclose(theta.Omega, expected[new.covariance], atol=1e-6)
    stepped = cemjax.gate_step(new, X, Y, old=old)
    assert cemjax.bound(stepped, old, X, Y) > cemjax.bound(new, old, X, Y) > 0


@each_kind
def test_a_fit_keeps_its_kind_through_export_files_and_warm_starts(options, tmp_path):
    result = cemjax.fit(0, X, Y, 2, **options)
    theta = result.model.parameters()
    assert result.log_likelihood == pytest.approx(scipy_log_prob(theta, X, Y).mean(), abs=1e-4)
    assert np.diff(result.history.objective).min() > -2e-6
    cemjax.save(tmp_path / "model", result.model)
    loaded = cemjax.load(tmp_path / "model")
    jax.tree.map(np.testing.assert_array_equal, loaded, result.model)
    with unconverged():
        warm = cemjax.fit(0, 2 * X[:900] - 1, Y[:900], 2, init=loaded)
    assert repr(warm.model) == repr(result.model)
    expected = score(loaded, 2 * X[:900] - 1, Y[:900])
    assert warm.history.log_likelihood[0] == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def restricted():
    return cemjax.fit(0, X, Y, 2, **EVERYTHING)


def test_the_restricted_model_is_the_true_one(restricted):
    theta = restricted.model.parameters()
    inner, outer = np.argsort(-theta.Gamma[:, 0, 2])
    np.testing.assert_allclose(theta.Gamma[[inner, outer], :, 2], [[5, -5], [-5, 2]], atol=0.4)
    np.testing.assert_allclose(theta.Omega, [[[0.09, 0.06], [0.06, 0.08]]] * 2, atol=0.01)
    precisions = np.linalg.inv(theta.Sigma)
    odds = (precisions[outer] - precisions[inner]) / 2
    np.testing.assert_allclose(odds, np.diag([-4, 0, 0]), atol=0.6)
    np.testing.assert_allclose(odds[[0, 0, 1, 2], [1, 2, 2, 2]], 0, atol=1e-6)
    assert restricted.model.n_parameters == 2 * 2 * 2 + 3 + 5


def test_unread_columns_have_no_effect(restricted):
    p, others = cemjax.predict(restricted.model, X), X[::-1]
    moved = cemjax.predict(restricted.model, np.where([0, 0, 1], others, X))
    np.testing.assert_array_equal(moved.weights, p.weights)
    moved = cemjax.predict(restricted.model, np.where([1, 1, 0], others, X))
    np.testing.assert_array_equal(moved.means, p.means)


WAYS = {
    "cem": lambda: cemjax.fit(0, X, Y, 2, method="cem", **EVERYTHING),
    "optax": lambda: cemjax.fit(0, X, Y, 2, method=optax.lbfgs(), tol=1e-6, **EVERYTHING),
    "jit": lambda: jax.jit(lambda x, y: cemjax.fit(0, x, y, 2, **EVERYTHING))(X, Y),
    "mesh": lambda: cemjax.fit(0, X, Y, 2, mesh=jax.make_mesh((4,), ("a",)), **EVERYTHING),
    "stream": lambda: cemjax.fit_stream(0, lambda: [(X, Y)], 2, **EVERYTHING),
    "many": lambda: cemjax.fit_many(0, [X], [Y], 2, **EVERYTHING)[0],
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_fit_takes_the_options(way, restricted):
    result = WAYS[way]()
    assert repr(result.model) == repr(restricted.model)
    assert result.objective == pytest.approx(float(restricted.objective), abs=1e-3)


def test_padding_does_not_disturb_a_tied_covariance(restricted):
    search = cemjax.cross_validate(0, X, Y, [1, 2, 3], **EVERYTHING)
    assert search.scores[1].mean() == pytest.approx(float(restricted.log_likelihood), abs=0.03)


def test_columns_go_by_name_into_the_summary(restricted):
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    options = EVERYTHING | {"gate_inputs": ["b", "a"], "expert_inputs": "c"}
    result = CEMRegressor(2, 0, **options).fit(frame, Y).result_
    assert (result.model.gate_inputs, result.model.expert_inputs) == ((0, 1), (2,))
    *_, experts, gates = result.summary().split("\n\n")
    assert [line.split()[0] for line in experts.splitlines()[2:]] == ["intercept", "c", "noise"]
    terms = dict(line.split() for line in gates.splitlines()[2:])
    assert list(terms) == ["intercept", "a", "b", "a^2", "b^2"]
    assert abs(float(terms["a^2"])) == pytest.approx(4, abs=0.6)


def test_diagonal_gates_warm_start_exactly_on_repeated_columns():
    x = X[:, [0, 0, 2]]
    model = cemjax.fit(0, x, Y, 2, gate="diagonal").model
    warm = cemjax.fit(0, x[:900], Y[:900], 2, init=model)
    assert warm.history.log_likelihood[0] == pytest.approx(score(model, x[:900], Y[:900]), abs=1e-4)


@pytest.mark.parametrize("gate", ["linear", "diagonal"])
def test_wide_inputs_reach_the_optimum_of_exact_steps(gate, rng):
    """Past a few dozen inputs, the default method's curvature is only a diagonal."""
    x = rng.normal(size=(2000, 60)) @ (np.eye(60) + 0.2 * rng.normal(size=(60, 60)))
    y = np.where(rng.logistic(size=2000) < x[:, 0], 3 + x[:, 1], -x[:, 2]) + rng.normal(size=2000)
    options = {"gate": gate, "prior": Prior(100, 10, 1, slope_spread=1)}
    found = cemjax.fit(0, x, y, 2, **options)
    exact = cemjax.fit(0, x, y, 2, init=found.model, method="cem", **options)
    assert found.n_passes < 300
    assert found.objective == pytest.approx(float(exact.objective), abs=1e-3)


def test_few_gate_inputs_lift_the_limit_on_full_gates(rng):
    x = rng.normal(size=(400, 300))
    assert cemjax.initialize(0, x, x[:, 0], 2, gate_inputs=[0, 1], n_init=1).n_parameters == 610


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariance": "spherical"}, "covariance must be one of"),
        ({"gate_inputs": [3]}, "gate_inputs refers to column 3"),
        ({"gate_inputs": [True, False, True]}, "gate_inputs refers to column True"),
        ({"expert_inputs": ["a"]}, "expert_inputs refers to column 'a'"),
        ({"expert_inputs": [2, -1]}, "more than once"),
        *[({**kind, "method": "em"}, "only the original model") for kind in KINDS.values()],
        ({"gate": "diagonal", "method": "thesis"}, "only the original model"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        cemjax.fit(0, X, Y, 2, **options)
