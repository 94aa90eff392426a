"""Eq. 7.16, checked against SciPy and autodiff."""

import dataclasses

import jax
import numpy as np
import pytest
from samples import gradient_of_the_pass, log_terms, random_parameters, scipy_log_prob, wave
from scipy import special

import cemjax
from cemjax import Model
from cemjax.methods.thesis import log_width

pytestmark = pytest.mark.usefixtures("x64")
X, Y = 1.5 * np.random.default_rng(0).normal(size=(2, 200, 2))
WEIGHTS = np.random.default_rng(1).integers(4, size=200).astype(float)
SEEDS = range(5)


def pair(seed, distance=0.2):
    rng = np.random.default_rng(seed)
    old, other = random_parameters(rng), random_parameters(rng)
    return old, jax.tree.map(lambda a, b: a + distance * (b - a), old, other)


@jax.jit
def bound_gradient(theta, old):
    return jax.grad(lambda t: cemjax.bound(Model.from_parameters(t), old, X, Y, WEIGHTS))(theta)


@jax.jit
def likelihood_gradient(theta):
    return jax.grad(lambda t: WEIGHTS @ cemjax.log_prob(Model.from_parameters(t), X, Y))(theta)


@jax.jit
def analytic_gradient(theta):
    """The pass's gradient, pulled back to the six parameters."""
    model, pull_back = jax.vjp(Model.from_parameters, theta)
    gradient = gradient_of_the_pass(model, X, Y, WEIGHTS)
    return pull_back(
        dataclasses.replace(jax.tree.map(jax.numpy.zeros_like, model), **gradient._asdict())
    )[0]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("distance", [0, 0.05, 1])
def test_bound_is_the_equation_and_lies_below_the_rise(seed, distance):
    old, new = pair(seed, distance)
    (old_gates, old_experts), (gates, experts) = log_terms(old, X, Y), log_terms(new, X, Y)
    z, r = old_gates + old_experts, 1 / np.exp(old_gates).sum(1)
    rows = (special.softmax(z, 1) * (gates + experts - z)).sum(1) - r * np.exp(gates).sum(1) + 1
    Q = cemjax.bound(Model.from_parameters(new), Model.from_parameters(old), X, Y, WEIGHTS)
    np.testing.assert_allclose(Q, WEIGHTS @ rows, rtol=1e-9, atol=1e-9)
    assert WEIGHTS @ (scipy_log_prob(new, X, Y) - scipy_log_prob(old, X, Y)) + 1e-9 >= Q
    assert (abs(Q) < 1e-9) == (distance == 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_three_gradients_agree_at_contact(seed):
    theta, _ = pair(seed)
    expected = likelihood_gradient(theta)
    for found in (bound_gradient(theta, Model.from_parameters(theta)), analytic_gradient(theta)):
        for name, a, b in zip(theta._fields, found, expected):
            assert abs(b).max() > 0.1
            np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-7, err_msg=name)


@pytest.mark.parametrize("seed", SEEDS)
def test_expert_step_zeroes_the_experts_gradient(seed):
    old, model = map(Model.from_parameters, pair(seed))
    stepped = cemjax.expert_step(model, X, Y, old=old, weights=WEIGHTS)
    gradient = bound_gradient(stepped.parameters(), old)
    for part in (gradient.nu, gradient.Gamma, gradient.Omega):
        np.testing.assert_allclose(part, 0, atol=1e-6)
    assert abs(gradient.mu).max() > 0.1


@pytest.mark.parametrize("seed", SEEDS)
def test_gate_steps_raise_the_bound(seed):
    old, model = map(Model.from_parameters, pair(seed))
    for _ in range(3):
        before = cemjax.bound(model, old, X, Y, WEIGHTS)
        model = cemjax.gate_step(model, X, Y, old=old, weights=WEIGHTS)
        assert cemjax.bound(model, old, X, Y, WEIGHTS) > before


@pytest.mark.parametrize("gate", ["full", "linear", "constant"])
def test_steps_keep_the_kind_of_gate_and_its_bound(gate):
    x, y = wave(200)
    old = cemjax.initialize(0, x, y, 3, gate=gate, n_init=1)
    new = cemjax.gate_step(cemjax.expert_step(old, x, y), x, y)
    exported = Model.from_parameters(old.parameters())
    assert new.gate == gate
    assert abs(cemjax.bound(exported, old, x, y)) < 1e-6
    rise = (cemjax.log_prob(new, x, y) - cemjax.log_prob(old, x, y)).sum()
    assert 0 < cemjax.bound(new, old, x, y) <= rise


def test_the_thesis_widths_have_their_known_values():
    f = np.exp(log_width(np.False_, np.array([1, np.sqrt(3), 4])))
    k = np.exp(log_width(np.True_, np.array([1.0, 2.0])))
    ratios = np.concatenate([f, k]) / [0.1560, 0.2231, 0.0718, 0.3225, 0.5413]
    assert ((ratios >= 1) & (ratios < 1.03)).all()


def test_the_thesis_bounds_hold_on_random_draws():
    """Each says that a bell, less its tangent, is at most the width times a convex penalty."""
    rng, n = np.random.default_rng(0), 100_000
    z = rng.normal(size=(n, 3)) * 10 ** rng.uniform(-2, 1.5, (n, 1))
    rho = np.linalg.norm(z, axis=1)
    bell = np.exp(-(rho**2) / 2)

    move = z * rng.uniform(-1, 2, (n, 1)) + rng.normal(size=(n, 3)) * 10 ** rng.uniform(
        -2, 1, (n, 1)
    )
    excess = np.exp(-np.sum((z - move) ** 2, 1) / 2) - bell * (1 + np.sum(z * move, 1))
    assert (excess <= np.exp(log_width(np.False_, rho)) * np.sum(move**2, 1)).all()

    precisions = np.exp(rng.normal(size=(n, 3)) * 10 ** rng.uniform(-1, 0.7, (n, 1)))
    u = np.sum(z**2 * (1 - precisions), 1) / 2
    excess = np.exp(u - rho**2 / 2) - bell * (1 + u)
    penalty = np.sum(precisions - 1 - np.log(precisions), 1)
    assert (excess <= np.exp(log_width(np.True_, rho)) * penalty).all()
