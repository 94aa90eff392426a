import jax
import numpy as np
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
@pytest.mark.parametrize("size", [5, 20, 50])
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
