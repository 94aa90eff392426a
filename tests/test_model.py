import jax
import numpy as np
import pandas as pd
import pytest
from samples import log_terms, random_parameters, scipy_log_prob
from scipy import special, stats

import cemjax
from cemjax import Model
from cemjax._backend import linalg

X, Y = np.random.default_rng(0).normal(size=(2, 50, 2))


@pytest.mark.parametrize("seed", range(3))
def test_log_prob_matches_scipy(seed):
    theta = random_parameters(np.random.default_rng(seed))
    found = cemjax.log_prob(Model.from_parameters(theta), X, Y)
    np.testing.assert_allclose(found, scipy_log_prob(theta, X, Y), rtol=1e-5)


def test_from_joint_is_joint_minus_marginal(x64, rng):
    roots = rng.normal(size=(3, 4, 4))
    weights, means, covariances = [0.2, 0.3, 0.5], rng.normal(size=(3, 4)), roots @ roots.mT

    def log_density(columns, rows):
        parts = [
            stats.multivariate_normal(mean[columns], S[np.ix_(columns, columns)]).logpdf(rows)
            for mean, S in zip(means, covariances)
        ]
        return special.logsumexp(np.transpose(parts), 1, weights)

    model = Model.from_joint(weights, means, covariances, inputs=[3, 1])
    expected = log_density([3, 1, 0, 2], np.hstack([X, Y])) - log_density([3, 1], X)
    np.testing.assert_allclose(cemjax.log_prob(model, X, Y), expected, rtol=1e-9)


@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (1.7e9, 1), (0, 1e20), (0, 1e-20)])
def test_parameters_round_trip_in_any_units(shift, scale, rng):
    unit = random_parameters(rng)
    theta = unit._replace(
        log_alpha=unit.log_alpha,
        mu=unit.mu * scale + shift,
        Sigma=unit.Sigma * scale**2,
        nu=unit.nu - unit.Gamma.sum(-1) * shift / scale,
        Gamma=unit.Gamma / scale,
    )
    model = Model.from_parameters(theta)
    for found, expected in zip(model.parameters(), theta):
        assert found.dtype == np.float64
        np.testing.assert_allclose(found, expected, atol=1e-5 * abs(expected).max())
    found = cemjax.log_prob(model, X * scale + shift, Y)
    np.testing.assert_allclose(found, scipy_log_prob(unit, X, Y), rtol=1e-4)


@pytest.mark.parametrize("n_usual", [1, 2])
@pytest.mark.parametrize(
    ("mean", "variances"),
    [
        ([3, 5], [1e-20, 1e-20]),
        ([3, 5], [1e-30, 1]),
        ([3, 5], [1, 1e-30]),
        ([3, 5], [1e30, 1]),
        ([3, 5], [1, 1e30]),
        ([1e7, 5], [1, 1]),
        ([3, 1e7], [1, 1]),
        ([1e4, 1e4], [1e-8, 1e-8]),
        ([1e9, 1e9], [1e18, 1e18]),
    ],
    ids=str,
)
def test_an_odd_component_leaves_the_others_alone(mean, variances, n_usual):
    weights = np.array([0.1, 0.6, 0.3][: 1 + n_usual])
    means = np.array([mean, [0, 0], [1, -1]][: 1 + n_usual], float)
    covariances = np.array([np.diag(variances), *[[[1, 0.8], [0.8, 1]]] * n_usual])
    x, y = X[:, :1].clip(-2, 2), Y[:, :1]
    gates = np.log(weights) + stats.norm.logpdf(x, means[:, 0], covariances[:, 0, 0] ** 0.5)
    slopes = covariances[:, 0, 1] / covariances[:, 0, 0]
    lines = means[:, 1] + slopes * (x - means[:, 0])
    deviations = np.sqrt(covariances[:, 1, 1] - slopes * covariances[:, 0, 1])
    terms = special.log_softmax(gates, 1) + stats.norm.logpdf(y, lines, deviations)

    p = cemjax.predict(Model.from_joint(weights, means, covariances, [0]), x)
    np.testing.assert_allclose(p.means[:, 1:, 0], lines[:, 1:], atol=1e-4)
    np.testing.assert_allclose(p.log_prob(y), special.logsumexp(terms, 1), atol=1e-3)
    np.testing.assert_allclose(p.cdf(p.quantile(0.5)), 0.5, atol=1e-3)


def test_steep_gates_keep_their_digits(rng):
    """Linear gates, as bells, have centres thousands of deviations from the data."""
    mu = np.array([[-3000.0], [2998.0], [3002.0], [-3001.0]])
    theta = random_parameters(rng, n_components=4)
    theta = theta._replace(
        log_alpha=mu[:, 0] ** 2 / 2, mu=np.c_[mu, 0 * mu], Sigma=np.tile(np.eye(2), (4, 1, 1))
    )
    found = cemjax.log_prob(Model.from_parameters(theta), X, Y)
    np.testing.assert_allclose(found, scipy_log_prob(theta, X, Y), atol=1e-2)


def test_like_keeps_the_shapes_and_names(rng):
    model = cemjax.initialize(0, pd.Series(X[:, 0], name="a"), pd.Series(Y[:, 0], name="u"), 2)
    copy = Model.from_parameters(model.parameters(), like=model)
    assert copy.names == (("a",), ("u",))
    found, expected = (cemjax.predict(each, X).mean() for each in (copy, model))
    np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)
    with pytest.raises(ValueError, match="like must have 2 input and 2 output columns"):
        Model.from_parameters(random_parameters(rng), like=model)


@pytest.mark.parametrize("gate", ["full", "linear"])
@pytest.mark.parametrize("gap", [500, 5000])
def test_em_finds_the_covariances_of_far_clusters(gap, gate, rng):
    clusters = rng.normal(size=(2, 100, 2)) @ [[1, -0.5], [0, 1]] + [[[0]], [[gap]]]
    x, y = clusters.reshape(-1, 2).T
    joint = cemjax.fit(0, x, y, 2, method="em", gate=gate, prior=cemjax.Prior.flat()).joint
    expected = np.array([np.cov(rows.T, ddof=0) for rows in clusters])
    found = joint.covariances[joint.means[:, 0].argsort()]
    if gate == "linear":
        np.testing.assert_allclose(found[:, 0, 0], expected[:, 0, 0].mean(), rtol=0.01)
    else:
        np.testing.assert_allclose(found, expected, rtol=0.01)


def test_responsibilities_are_the_posterior_and_the_prior(rng):
    theta = random_parameters(rng)
    model, (gates, experts) = Model.from_parameters(theta), log_terms(theta, X, Y)
    h, g = cemjax.responsibilities(model, X, Y), cemjax.responsibilities(model, X)
    np.testing.assert_allclose(h, special.softmax(gates + experts, 1), atol=1e-5)
    np.testing.assert_allclose(g, special.softmax(gates, 1), atol=1e-5)


def test_models_stack_and_export_as_a_batch(rng):
    thetas = [random_parameters(rng) for _ in range(2)]
    batch = jax.tree.map(lambda *a: np.stack(a), *map(Model.from_parameters, thetas))
    for parameters in (batch.parameters(), jax.jit(jax.vmap(Model.parameters))(batch)):
        np.testing.assert_allclose(parameters.Gamma[1], thetas[1].Gamma, atol=1e-4)
        np.testing.assert_allclose(parameters.Sigma[0], thetas[0].Sigma, atol=1e-4)
    assert batch.n_parameters == 3 * (6 + 3) + 2 * 6


def test_bad_parameters_are_named(rng):
    theta = random_parameters(rng)
    with pytest.raises(ValueError, match=r"Gamma must have shape \(M, Dy, Dx\)"):
        Model.from_parameters(theta._replace(Gamma=theta.Gamma[:, 0]))
    with pytest.raises(ValueError, match="positive definite"):
        Model.from_parameters(theta._replace(Omega=-theta.Omega))
    with pytest.raises(ValueError, match="inputs must list some"):
        Model.from_joint([1.0], np.zeros((1, 2)), np.eye(2)[None], inputs=[0, 1])


@pytest.mark.parametrize("place", [np.asarray, jax.numpy.asarray])
@pytest.mark.parametrize("size", [1, 5, 20, 50, 131])
def test_factorisations_match_lapack(place, size, x64):
    roots = np.random.default_rng(size).normal(size=(3, size, 2 * size))
    matrices = roots @ roots.mT
    lower = np.linalg.cholesky(matrices)
    for found in (linalg.inverse_cholesky(place(matrices)), linalg.invert_lower(place(lower))):
        np.testing.assert_allclose(found, np.linalg.inv(lower), atol=1e-10)
    matrices[1, -1, -1] = -1
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(linalg.inverse_cholesky(place(matrices))).all((1, 2))
    assert finite.tolist() == [True, False, True]
