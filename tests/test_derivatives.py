"""Derivatives of a fit, against finite differences and closed forms; and `freeze`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from samples import score, unconverged, wave
from sklearn.datasets import load_diabetes

import cemjax
from cemjax import Interval, Prior, Support
from cemjax.fitting.adjoint import conjugate_gradients

DIABETES = load_diabetes(scaled=False)
X, Y = np.c_[DIABETES.data[:, [2, 8]], np.ones(442)], DIABETES.target
TRAIN, TEST = np.s_[:300], np.s_[300:]


def held_out(t, y=Y, seen=lambda y: y, **options):
    """Of four numbers, which move x, y, the weights and the prior."""
    turn = np.sin(np.arange(300.0))
    x = X[TRAIN] + t[0] * np.cos(X[TRAIN] * [0.2, 2, 0])
    prior = Prior(slope=20 * jnp.exp(t[3]), noise_count=5 * jnp.exp(t[3]))
    options = {"weights": 1.3 * jnp.exp(t[2] * turn), "prior": prior, "tol": 1e-13} | options
    moved = y[TRAIN] + t[1] * 10 * np.sin(y[TRAIN] / 50)
    result = cemjax.fit(0, x, seen(moved), 2, n_init=1, **options)
    return cemjax.log_prob(result.model, X[TEST], y[TEST]).mean() + result.log_likelihood


def censored(y):
    return Interval(y, jnp.where(Y[TRAIN] > 250, np.inf, y))


def latent_and_frozen():
    kinds = {"gate": "linear", "covariance": "tied", "tails": "heavy", "support": Support(low=0)}
    return {
        "seen": censored,
        "freeze": "gates",
        "init": cemjax.initialize(0, X, Y, 2, n_init=1, **kinds),
    }


KINDS = {"two outputs": lambda: {"y": np.c_[Y, DIABETES.data[:, 3]]}, "latent": latent_and_frozen}


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_match_finite_differences_on_real_rows(kind, x64):
    options = KINDS[kind]()
    both = jax.jit(jax.value_and_grad(lambda t: held_out(t, **options)))
    expected = [(both(step)[0] - both(-step)[0]) / 2e-2 for step in 1e-2 * np.eye(4)]
    np.testing.assert_allclose(both(np.zeros(4))[1], expected, rtol=0.01)


def test_least_squares_has_its_known_derivatives_and_a_failed_fit_has_none():
    x, y = (each.astype(np.float32) for each in wave(200))
    hat = np.linalg.pinv(np.c_[np.ones(200), x])[1]

    def figures(ys):
        options = {"gate": "constant", "prior": Prior.flat(), "max_iter": 30}
        fits = cemjax.fit_many(0, np.stack([x, x]), ys, 1, **options)
        return fits.model.parameters().Gamma[:, 0, 0, 0], fits.history.objective[0, 0]

    @jax.jit
    def derivatives(ys):
        _, linear = jax.linearize(figures, ys)
        return linear(jnp.stack([x[:, 1] ** 3] * 2)), jax.linear_transpose(linear, ys)(first)[0]

    first = np.float32([1, 0]), np.float32(0)
    (slopes, of_history), pulled = derivatives(np.stack([y, np.where(x[:, 0] > 2.9, np.inf, y)]))
    assert slopes[0] == pytest.approx(hat @ x[:, 1] ** 3, rel=0.01)
    np.testing.assert_allclose(pulled[0], hat, atol=1e-5)
    assert np.isnan([slopes[1], of_history]).all()


@pytest.mark.parametrize("options", [{"method": "em"}, {"validation": (X[TEST], Y[TEST])}])
def test_a_fit_that_seeks_no_optimum_refuses(options):
    def loss(t):
        return cemjax.fit(0, X, Y, 1, prior=Prior(slope=t), **options).log_likelihood

    with pytest.raises(ValueError, match="has no derivative"):
        jax.eval_shape(jax.grad(loss), 1.0)


def test_conjugate_gradients_solve_or_say_that_they_did_not(rng):
    root, target = rng.normal(size=(2, 12, 12)).astype(np.float32)
    matrix = jnp.asarray(root @ root.T + np.eye(12), np.float32)

    def solve(most_steps, target=1e-25 * target[0]):
        return conjugate_gradients(matrix.dot, lambda v: v / 12, target, 1e-10, most_steps)

    np.testing.assert_allclose(1e25 * solve(100), np.linalg.solve(matrix, target[0]), atol=1e-3)
    assert np.isnan(solve(2)).all()
    assert not solve(100, 0 * target[0]).any()


@pytest.mark.parametrize(
    ("part", "method"),
    [
        ("gates", "accelerated"),
        ("experts", "cem"),
        ("experts", optax.adamw(0.05, weight_decay=0.01)),
    ],
)
def test_a_frozen_part_is_that_of_init_and_the_other_is_fitted(part, method):
    (x, y), (new_x, new_y) = wave(), wave(seed=1)
    new_x, new_y = 0.8 * new_x + 0.3, new_y + 0.2
    init = cemjax.fit(0, x, y, 4).model
    with unconverged():
        result = cemjax.fit(0, new_x, new_y, 4, init=init, freeze=part, method=method)
    old, new = (cemjax.predict(model, x) for model in (init, result.model))
    changes = {
        "gates": abs(new.weights - old.weights).max(),
        "experts": abs(new.means - old.means).max() + abs(new.covariances - old.covariances).max(),
    }
    assert changes.pop(part) < 1e-3
    assert changes.popitem()[1] > 0.1
    assert result.log_likelihood > score(init, new_x, new_y) + 0.1
    n_free = (result.aic + 4000 * result.log_likelihood) / 2
    assert n_free == pytest.approx({"gates": 4 * 4, "experts": 3 * 6}[part], abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": "both"}, "freeze must be"),
        ({"init": None}, "needs one"),
        ({"method": "em"}, "cannot go with"),
        ({"anneal": 0.5}, "cannot go with"),
        ({"gate": "linear"}, "must be init's"),
    ],
)
def test_what_cannot_be_frozen_is_refused(options, message):
    options = {"freeze": "gates", "init": cemjax.initialize(0, X, Y, 2, n_init=1)} | options
    with pytest.raises(ValueError, match=message):
        cemjax.fit(0, X, Y, 2, **options)
