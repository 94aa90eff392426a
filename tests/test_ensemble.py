import jax
import numpy as np
import pytest
from samples import compilations, score, wave
from scipy import integrate, optimize

import cemjax
from cemjax.ensemble.search import stack


def bumpy(n_rows, seed):
    x, y = wave(n_rows, seed)
    return x, y * np.cos(x[:, 1])


(X, Y), (X_TEST, Y_TEST) = bumpy(500, 0), bumpy(4000, 1)


@pytest.fixture(scope="module")
def result():
    return cemjax.fit_ensemble(0, X, Y)


def test_it_beats_any_one_size_and_is_calibrated(result):
    found = score(result.model, X_TEST, Y_TEST)
    assert found > score(cemjax.fit(0, X, Y, 4, n_init=4).model, X_TEST, Y_TEST) + 0.2
    assert result.validation_log_likelihood == pytest.approx(found, abs=0.2)
    low, high = cemjax.predict(result.model, X_TEST).interval(0.9)
    assert 0.87 < np.mean((low < Y_TEST) & (high > Y_TEST)) < 0.95


def test_every_query_describes_the_same_density(result):
    grid, p = np.linspace(-8, 8, 16001), cemjax.predict(result.model, X_TEST[:3])
    density = np.exp(np.asarray(p.log_prob(grid[:, None]), np.float64))
    cdf = integrate.cumulative_trapezoid(density, grid, axis=0, initial=0)
    np.testing.assert_allclose(cdf[-1], 1, atol=1e-4)
    np.testing.assert_allclose(
        p.mean(), np.trapezoid(grid[:, None] * density, grid, axis=0), atol=1e-3
    )
    np.testing.assert_allclose(p.mode(), grid[density.argmax(0)], atol=2e-3)
    np.testing.assert_allclose(p.quantile(0.3), grid[(cdf > 0.3).argmax(0)], atol=2e-3)
    crps = np.trapezoid((cdf - (grid[:, None] >= Y_TEST[:3])) ** 2, grid, axis=0)
    np.testing.assert_allclose(p.crps(Y_TEST[:3]), crps, atol=2e-3)
    np.testing.assert_allclose(p.sample(0, 20_000).std(0), p.std(), rtol=0.05)


def test_gradients_are_finite_however_far_out(result):
    def total(x):
        return cemjax.log_prob(result.model, x, np.zeros(3)).sum()

    value, gradient = jax.value_and_grad(total)(np.float32([[0, 1], [1e3, 0], [-1e8, 1e8]]))
    assert np.isfinite(value)
    assert np.isfinite(gradient).all()


def test_members_of_all_sizes_share_a_program_and_a_key_fixes_the_result(result):
    assert len(set(result.n_components)) > 1
    with compilations() as seen:
        again, _ = (
            cemjax.fit_ensemble(0, X, Y),
            cemjax.fit_ensemble(1, X[:450], -Y[:450], effort=0.3),
        )
    assert seen == []
    jax.tree.map(np.testing.assert_array_equal, again.model, result.model)


def test_weights_and_several_outputs():
    y = np.column_stack([Y, Y + 0.1 * np.random.default_rng(3).normal(size=500)])
    wrong = np.arange(500) % 2 == 0
    y[wrong, 1] += 1
    model = cemjax.fit_ensemble(0, X, y, weights=np.where(wrong, 1, 3), effort=0.3).model
    means = cemjax.predict(model, X_TEST).mean()
    assert np.mean(means[:, 1] - means[:, 0]) == pytest.approx(0.25, abs=0.06)
    given = cemjax.predict(model, X_TEST).given({0: Y_TEST}).quantile(0.35)
    assert np.median(abs(given[:, 0] - Y_TEST)) < 0.1


def test_stacking_approaches_the_best_weights():
    y = np.random.default_rng(0).normal(size=2000) + 3 * (np.arange(2000) < 500)
    log_densities = -((y - np.array([[0], [3]])) ** 2) / 2
    best = optimize.minimize_scalar(
        lambda w: -np.log([w, 1 - w] @ np.exp(log_densities)).sum(), bounds=(0, 1)
    )
    assert stack(log_densities, np.ones(2000))[0] == pytest.approx(best.x, abs=1e-3)


def test_bad_effort_is_named():
    with pytest.raises(ValueError, match="effort must be"):
        cemjax.fit_ensemble(0, X, Y, effort=0)
