import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from samples import compilations, score, unconverged, wave
from scipy import integrate, optimize, stats

import cemjax
from cemjax._backend.trees import cast
from cemjax.data.rows import Rows
from cemjax.ensemble import building, calibration, recipes, search
from cemjax.ensemble.groups import equal_inputs
from cemjax.ensemble.model import Member
from cemjax.ensemble.views import Reads
from cemjax.model.components import Components
from cemjax.model.experts import Experts
from cemjax.model.gates import ConstantGates
from cemjax.prediction import mixture


def bumpy(n_rows, seed):
    x, y = wave(n_rows, seed)
    return x, y * np.cos(x[:, 1])


(X, Y), (X_TEST, Y_TEST) = bumpy(500, 0), bumpy(4000, 1)


@pytest.fixture(scope="module")
def result():
    return cemjax.fit_ensemble(0, X, Y)


def test_it_beats_every_one_size_and_is_calibrated(result):
    found = score(result.model, X_TEST, Y_TEST)
    with unconverged():
        singles = [cemjax.fit(0, X, Y, size).model for size in (4, 8, 16)]
    assert found > max(score(model, X_TEST, Y_TEST) for model in singles) + 0.05
    assert result.validation_log_likelihood == pytest.approx(found, abs=0.2)
    # One fit calibrates on 500 rows, so its coverage has a standard error of 0.013.
    models = [result.model, *(cemjax.fit_ensemble(key, X, Y).model for key in (1, 2))]
    low, high = np.stack([cemjax.predict(each, X_TEST).interval(0.9) for each in models], 1)
    assert 0.87 < np.mean((low < Y_TEST) & (high > Y_TEST)) < 0.94


def test_a_trend_finds_the_direction_that_matters(rng):
    x = rng.normal(size=(2500, 6))
    y = np.sin(x.sum(1)) + 0.1 * rng.normal(size=2500)
    found = score(cemjax.fit_ensemble(0, x[:500], y[:500]).model, x[500:], y[500:])
    assert found > stats.norm(0, 0.1).logpdf(y - np.sin(x.sum(1))).mean() - 0.3


def test_a_trend_sees_how_the_noise_grows_where_pilots_cannot(rng):
    x = rng.uniform(-3, 3, (2500, 2))
    mean = np.exp(2.5 * np.sin(1.5 * x[:, 0]) * np.cos(x[:, 1]))
    deviation = 0.01 * (mean + 1)
    y = mean + deviation * rng.normal(size=2500)
    model = cemjax.fit_ensemble(0, x[:500], y[:500]).model
    assert model.support.low == 0
    assert 0.1 < model.link.lower.shift[0] < 2


def test_a_mixture_finds_its_trend_once_and_keeps_no_tracer(result, monkeypatch):
    calls, original = [], mixture.with_trend
    monkeypatch.setattr(mixture, "with_trend", lambda *a: calls.append(0) or original(*a))
    p = cemjax.predict(result.model, X_TEST)
    p.log_prob(Y_TEST), p.interval(0.9)
    assert len(calls) == 1

    def in_two_traces(x):
        p = cemjax.predict(result.model, x)
        return jax.lax.cond(x[0] > 0, p.mean, p.std)

    jax.eval_shape(in_two_traces, X[0])
    assert len(calls) == 3


def test_a_box_bends_no_line_and_a_useless_trend_is_dropped(rng):
    t = rng.uniform(-1, 1, 2500)
    x = np.c_[abs(t) + 0.01 * rng.normal(size=2500), rng.normal(size=2500)]
    model = cemjax.fit_ensemble(0, x[:500], t[:500], support=cemjax.Support(-1, 1)).model
    assert model.guide is None
    truth = np.log(0.5) - stats.norm(0, 0.01).entropy()
    assert score(model, x[500:], t[500:]) > truth - 0.1
    assert abs(cemjax.predict(model, [1.0, 0]).sample(0, 2000)).max() < 1


def test_wide_noise_does_not_pile_up_on_a_bound(rng):
    share = rng.uniform(0, 1, 500)
    x = np.c_[share + 0.05 * rng.normal(size=500), rng.normal(size=500)]
    model = cemjax.fit_ensemble(0, x, share, trend=False).model
    assert cemjax.predict(model, [0.0, 0]).cdf(1e-6) < 1e-3
    assert model.guide is None


def test_a_trend_learns_nothing_from_noise(rng):
    x, y = rng.normal(size=(2500, 6)), rng.normal(size=2500)
    model = cemjax.fit_ensemble(0, x[:500], y[:500]).model
    assert score(model, x[500:], y[500:]) > stats.norm.logpdf(y[500:]).mean() - 0.02


def test_a_table_of_categories_is_not_told_apart_by_chance_neighbours(rng):
    x = rng.integers(3, size=(4500, 2)).astype(float)
    means = np.sin(3 * x[:, 0] * x[:, 1]) + x[:, 0]
    y = means + 0.3 * rng.normal(size=4500)
    found = score(cemjax.fit_ensemble(0, x[:500], y[:500]).model, x[500:], y[500:])
    assert found > stats.norm(means, 0.3).logpdf(y)[500:].mean() - 0.06


def test_it_widens_away_from_the_data(result):
    near, far = cemjax.predict(result.model, [[0.0, 0.0], [8.0, 8.0]]).std()
    assert far > 0.8 * Y.std() > near


def test_it_is_saved_whole_and_answers_alike_under_jit_and_vmap(result, tmp_path):
    cemjax.save(tmp_path / "model", result.model)
    loaded = cemjax.load(tmp_path / "model")
    jax.tree.map(np.testing.assert_array_equal, loaded, result.model)
    each = jax.jit(jax.vmap(cemjax.log_prob, (None, 0, 0)))(loaded, X_TEST[:50], Y_TEST[:50])
    np.testing.assert_allclose(each, cemjax.log_prob(loaded, X_TEST, Y_TEST)[:50], atol=0.01)


def test_calibration_finds_how_much_too_narrow_the_members_are(rng):
    """y has a deviation of 0.7, and the members one of 0.5."""
    experts = Experts(np.zeros((2, 1, 1, 2)), np.full((2, 1, 1), np.log(2)), np.zeros((2, 1, 1, 1)))
    members = Member(
        Components(experts, ConstantGates(np.zeros((2, 1, 1)), 1)),
        np.zeros(2, int),
        np.zeros((2, 1, 1)),
    )
    rows = Rows(np.ones((3, 4000)), 0.7 * rng.normal(size=(1, 4000)), np.ones((1, 4000)))
    held = cast(
        calibration.HeldOut(members, np.log([0.5, 0.5]), np.zeros((1, 2, 3)), rows), np.float32
    )
    found = calibration.calibrate([held], 4000, np.full(1, 10.0))
    assert found.width == pytest.approx(1.4, rel=0.05)
    assert found.log_likelihood == pytest.approx(stats.norm(0, 0.7).logpdf(rows.y).mean(), abs=0.01)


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
    low, high = map(np.asarray, p.highest_density_region(0.8))
    is_in = ((grid[:, None, None] > low) & (grid[:, None, None] < high)).any(-1)
    np.testing.assert_allclose(np.trapezoid(density * is_in, grid, axis=0), 0.8, atol=5e-3)
    assert (np.where(is_in, density, np.inf).min(0) > 0.99 * (density * ~is_in).max(0)).all()
    variance = np.trapezoid((grid[:, None] - np.asarray(p.mean())) ** 2 * density, grid, axis=0)
    np.testing.assert_allclose(p.std(), np.sqrt(variance), rtol=0.01)
    for draws, own in zip(np.asarray(p.sample(0, 20_000)).T, cdf.T):
        assert stats.kstest(np.interp(draws, grid, own), "uniform").pvalue > 1e-3


def test_regions_hold_their_level_among_many_small_peaks(result):
    p = cemjax.predict(result.model, X_TEST[:128])
    low, high = (np.nan_to_num(end[:, :12].T) for end in p.highest_density_region(0.95))
    np.testing.assert_allclose((p.cdf(high) - p.cdf(low)).sum(0), 0.95, atol=1e-3)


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


@pytest.mark.parametrize("jitter", [0, 1e-3], ids=["equal inputs", "named groups"])
def test_repeated_measures_are_calibrated_for_new_subjects(jitter, rng):
    subject = np.repeat(np.arange(900), 5)
    x = rng.normal(size=(900, 2))[subject] + jitter * rng.normal(size=(4500, 2))
    y = x[:, 0] + rng.normal(size=900)[subject] + 0.1 * rng.normal(size=4500)
    model = cemjax.fit_ensemble(0, x[:500], y[:500], groups=subject[:500] if jitter else None).model
    assert np.mean(abs(cemjax.predict(model, x[500:]).cdf(y[500:]) - 0.5) < 0.45) > 0.85


def test_levels_are_not_taken_for_subjects(rng):
    level = np.arange(500) % 25
    effects, x = rng.normal(size=25), np.eye(25)[level]
    assert equal_inputs(x).max() == 499
    assert equal_inputs(effects[level, None]).max() == 24
    mostly_zero = np.where(np.arange(500) < 400, 0, effects[level])
    assert equal_inputs(mostly_zero[:, None]).max() == 424


def test_stacking_approaches_the_best_weights():
    y = np.random.default_rng(0).normal(size=2000) + 3 * (np.arange(2000) < 500)
    log_densities = -((y - np.array([[0], [3]])) ** 2) / 2
    best = optimize.minimize_scalar(
        lambda w: -np.log([w, 1 - w] @ np.exp(log_densities)).sum(), bounds=(0, 1)
    )
    assert search.stacking_weights(log_densities, np.ones(2000))[0] == pytest.approx(
        best.x, abs=1e-3
    )


def test_scipys_blas_is_held_to_one_thread_though_it_loads_late():
    script = """
from threadpoolctl import threadpool_info
from cemjax._backend.threads import one_blas_thread
with one_blas_thread():
    pass
with one_blas_thread(with_scipy=True):
    import scipy.optimize
    assert all(each["num_threads"] == 1 for each in threadpool_info())
"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="effort must be"):
        cemjax.fit_ensemble(0, X, Y, effort=0)
    with pytest.raises(ValueError, match="trend must be"):
        cemjax.fit_ensemble(0, X, Y, trend="auto")
    with pytest.raises(ValueError, match="groups must have two or more"):
        cemjax.fit_ensemble(0, X, Y, groups=np.zeros(500))


@pytest.mark.parametrize(
    ("n_rows", "guided", "large", "gain", "keeps_trend"),
    [
        (10_000, 0.8, 0.1, 1, True),
        (10_000, 0.5, 0.4, 1, False),
        (10_000, 0.5, 0.4, -1, True),
        (150, 0.5, 0.4, 1, True),  # too few rows for larger members
        (150, 0.05, 0.1, -1, False),
    ],
)
def test_a_trend_gives_way_to_larger_members_that_do_better(
    n_rows, guided, large, gain, keeps_trend
):
    kinds = [(16, Reads.TREND), (16, Reads.PLAIN), (8, Reads.PLAIN)]
    found, plain = mock.Mock(score=0), mock.Mock(score=gain)
    found.trials.recipes = [recipes.Recipe(*kind, recipes.CHOSEN) for kind in kinds]
    found.trials.shares.return_value = np.array([guided, large, 1 - guided - large])
    found.setup.fitter = SimpleNamespace(n_rows=n_rows, largest=16)
    parts = dict.fromkeys(["choose_latent", "Contender", "prepare"], mock.DEFAULT)
    with mock.patch.multiple(building, **parts) as fakes:
        fakes["choose_latent"]().with_all_recipes.return_value = found
        fakes["Contender"].of().with_all_recipes.return_value = plain
        chosen = building._search(SimpleNamespace(n_inputs=2), None, None, True, mock.Mock(), None)
    assert chosen is (found if keeps_trend else plain)
