"""The Gaussian processes under an ensemble, against scikit-learn, SciPy and brute force."""

import jax
import numpy as np
import pytest
from scipy import optimize, spatial, stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from cemjax._backend.trees import cast
from cemjax.trend import model, neighbours, smooth
from cemjax.trend.learning import Sample, Settings, loss
from cemjax.trend.neighbours import Neighbours
from cemjax.trend.smooth import fit_smooth

VARIANCES, SCALES = np.array([0.5, 4, 2, 0.7, 0.3]), np.array([[0.6, 0.2, 1.0], [0.3, 0.5, 0.1]])
SETTINGS = Settings(np.log(VARIANCES), np.log(SCALES), np.zeros((0, 0)))


def draw(n_rows, seed=0, group_size=1, n_outputs=1):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(3, n_rows))
    y = np.sin(2 * x[:n_outputs]) + 0.1 * rng.normal(size=(n_outputs, n_rows))
    groups = rng.permutation(n_rows) // group_size
    return Sample(np.r_[x, np.tanh(x)], y, rng.integers(1, 4, n_rows).astype(float), groups)


def places_of(sample):
    return sample.inputs[:3].T * SCALES[0] + sample.inputs[3:].T * SCALES[1]


def covariance(level):
    """scikit-learn divides distances by sqrt(2 nu), so lengths of that size undo it."""
    orders = (
        v * kernels.Matern(np.sqrt(2 * nu), nu=nu) for v, nu in zip(VARIANCES, (0.5, 1.5, 2.5))
    )
    return sum(orders, VARIANCES[3] * kernels.DotProduct(np.sqrt(level / VARIANCES[3])))


def process(sample, noise, level=1e4):
    fitted = GaussianProcessRegressor(covariance(level), alpha=noise, optimizer=None)
    return fitted.fit(places_of(sample), sample.y[0])


def test_the_loss_is_the_marginal_likelihood_at_its_best_noise():
    sample = draw(40, group_size=2)
    places, y = (each - each.mean(0) for each in (places_of(sample), sample.y[0]))
    same = sample.groups[:, None] == sample.groups
    shape = covariance(0)(places) + np.diag(1 / sample.weights) + VARIANCES[4] * same
    best = optimize.minimize_scalar(
        lambda t: -stats.multivariate_normal(cov=np.exp(t) * shape).logpdf(y)
    )
    found, _ = loss(SETTINGS, sample.blocks(np.arange(40)[None]))
    assert found + 20 * np.log(2 * np.pi * np.e) == pytest.approx(best.fun, abs=1e-3)


@pytest.mark.parametrize("group_size", [1, 2])
def test_the_gradient_of_the_loss_matches_finite_differences(group_size, rng):
    blocks = draw(50, group_size=group_size, n_outputs=2).blocks(np.r_[:50, -1, -1].reshape(2, -1))
    settings = SETTINGS._replace(turn=0.3 * rng.normal(size=(3, 3)))
    point, unravel = np.concatenate([each.ravel() for each in settings]), [5, 11]

    def at(point):
        parts = zip(np.split(point, unravel), settings)
        return loss(Settings(*(part.reshape(like.shape) for part, like in parts)), blocks)

    expected = [(at(point + step)[0] - at(point - step)[0]) / 2e-3 for step in 1e-3 * np.eye(20)]
    found = np.concatenate([each.ravel() for each in at(point)[1]])
    np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize("group_size", [1, 7])
def test_a_smooth_trend_is_the_process_and_leaves_whole_groups_out(group_size):
    sample, new = draw(300, group_size=group_size), draw(9, seed=1)
    (trend, left_out), noise = fit_smooth(SETTINGS, sample), SETTINGS.noise(sample)
    np.testing.assert_allclose(
        trend(new.inputs)[0], process(sample, noise).predict(places_of(new)), atol=2e-3
    )
    own = sample.groups == 3
    expected = process(sample.take(~own), noise[~own]).predict(places_of(sample.take(own)))
    np.testing.assert_allclose(left_out[0, own], expected, atol=2e-3)


def test_the_smoother_gives_each_row_the_process_without_it():
    sample = draw(40)
    smoother = smooth.leave_one_out(SETTINGS.kernel, sample.inputs, sample.weights)
    others = sample.take(np.arange(1, 40))
    expected = process(others, 1 / others.weights).predict(places_of(sample)[:1])
    assert smoother[0] @ sample.y[0] == pytest.approx(expected[0], abs=1e-4)


@pytest.mark.parametrize("group_size", [1, 100])
def test_with_few_centres_a_group_still_has_no_say_in_its_own_mean(group_size, monkeypatch):
    monkeypatch.setattr(smooth, "MOST_CENTRES", 40)
    sample = draw(400, group_size=group_size)
    own = sample.groups == 3
    first, second = (fit_smooth(SETTINGS, sample._replace(y=sample.y + k * own))[1] for k in (0, 9))
    np.testing.assert_allclose(first[:, own], second[:, own], atol=1e-6)
    assert abs(first - second).max() > 0.01


def test_neighbours_give_the_process_on_the_nearest_rows_on_host_and_device():
    sample, new = draw(500), draw(6, seed=1)
    trend, _ = Neighbours.of(SETTINGS, sample)
    found = trend(new.inputs)
    distances, nearest = spatial.KDTree(places_of(sample)).query(places_of(new), 32)
    np.testing.assert_allclose(found[[1, 4]], [sample.y[0, nearest[:, 0]], np.log(distances[:, 0])])
    for row, own in enumerate(map(sample.take, nearest)):
        mean, std = process(own, 1 / own.weights, 1e6).predict(places_of(new)[[row]], True)
        np.testing.assert_allclose(found[[0, 2], row], [*mean, *np.log1p(std**2) / 2], atol=2e-3)
    on_device = jax.jit(Neighbours.__call__)(*cast((trend, new.inputs), np.float32))
    np.testing.assert_allclose(on_device, found, atol=2e-3)


@pytest.mark.parametrize("order", range(3))
def test_neighbours_in_tight_clusters_stay_finite_in_float32(order, rng):
    sample, new = draw(400), draw(200, seed=1)
    inputs = 30 * sample.inputs[:, np.arange(400) % 20] + 1e-4 * rng.normal(size=(6, 400))
    settings = SETTINGS._replace(log_variances=np.where(np.arange(5) == order, np.log(1e5), -9))
    trend, _ = Neighbours.of(settings, sample._replace(inputs=inputs))
    queries = inputs[:, :200] + new.inputs
    found = Neighbours.__call__(*cast((trend, queries), np.float32))
    assert np.isfinite(found).all()
    exact = trend(queries)
    assert (abs(found - exact)[0] < 0.02 * np.exp(exact[2])).all()  # of its own standard error


def test_a_rough_trend_over_equal_inputs_far_apart_is_finite():
    sample = draw(400)
    inputs = 500 * sample.inputs[:, np.arange(400) % 20]
    settings = SETTINGS._replace(log_variances=np.log([1e5, 1, 1, 1, 1]))
    assert np.isfinite(fit_smooth(settings, sample._replace(inputs=inputs))[1]).all()


def test_the_tree_finds_the_nearest_of_many_rows():
    sample, new = draw(20_001), draw(200, seed=1)
    trend, _ = Neighbours.of(SETTINGS, sample)
    assert trend.near.shape[1] == neighbours.N_NEAR < len(trend.near)
    distances, _ = spatial.KDTree(places_of(sample)).query(places_of(new))
    assert np.isclose(trend(new.inputs)[-1], np.log(distances)).mean() > 0.97


@pytest.mark.parametrize("most_rows", [model.MOST_ROWS, 50])
def test_no_row_is_told_anything_of_its_own_group(most_rows, monkeypatch):
    monkeypatch.setattr(model, "MOST_ROWS", most_rows)
    monkeypatch.setattr(model, "MOST_TURNED", 0)  # that one choice is made from all folds
    sample = draw(120, group_size=3)
    own = sample.groups == 5
    first, second = (
        model.fit_trend(sample._replace(y=sample.y + k * own), np.random.default_rng(0))[1]
        for k in (0, 2)
    )
    said = np.s_[:] if most_rows > 120 else np.s_[:1]  # a large table has one local kernel
    np.testing.assert_allclose(first[said, own], second[said, own], atol=1e-4)
    assert np.corrcoef(first[0], sample.y[0])[0, 1] > 0.8
