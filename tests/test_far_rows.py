"""Every row counts, however far out it lies and however few are like it."""

import jax
import numpy as np
import pytest
from fitters import FITTERS, fitter_of
from samples import score, unconverged, wave

import cemjax
from cemjax import StrayRowWarning
from cemjax.preparation.sample import sample_ranks

pytestmark = pytest.mark.filterwarnings("ignore::cemjax.StrayRowWarning")
each_way = pytest.mark.parametrize("way", FITTERS)
(X, Y), (X_TEST, Y_TEST) = wave(), wave(seed=1)


def claims(n_large):
    rng = np.random.default_rng(0)
    small, large = rng.gamma(4, 250, 2000), rng.normal(250_000, 30_000, 2000)
    return np.where(np.arange(2000) < n_large, large, small)


@each_way
@pytest.mark.parametrize(("column", "distance"), [(0, 1e3), (1, -1e6), (2, 1e3), (2, 1e6)])
def test_one_far_row_is_named_and_costs_one_component(way, column, distance):
    rows = np.column_stack([X, Y])
    rows[123, column] = distance * rows[:, column].std()
    with unconverged(), pytest.warns(StrayRowWarning, match="row 123 .*kept"):
        model = fitter_of(way, 5)(rows[:, :2], rows[:, 2])
    assert score(model, X_TEST, Y_TEST) > score(FITTERS["fit"](X, Y), X_TEST, Y_TEST) - 0.05
    assert score(model, rows[[123], :2], rows[[123], 2]) > -25


@each_way
def test_a_few_large_claims_keep_their_share_and_their_mean(way):
    y = claims(10)
    p = cemjax.predict(FITTERS[way](X, y), X)
    assert p.mean().mean() == pytest.approx(y.mean(), rel=0.05)
    assert 1 - p.cdf(np.full(2000, 1e5)).mean() == pytest.approx(0.005, rel=0.15)


def test_the_figures_of_a_fit_cover_all_rows_under_jit_too():
    y, weights = claims(500), np.where(np.arange(2000) < 500, 0.012, 1)
    for fit in (cemjax.fit, jax.jit(cemjax.fit, static_argnums=3)):
        result = fit(0, X, y, 4, weights=weights)
        p = cemjax.predict(result.model, X)
        assert result.n_rows == pytest.approx(2000)
        assert result.log_likelihood == pytest.approx(
            np.average(p.log_prob(y), weights=weights), abs=1e-4
        )
        found, expected = np.average([p.mean(), y], 1, weights)
        assert found == pytest.approx(expected, rel=0.05)


def test_folds_resamples_and_validation_rows_keep_them_too():
    y = claims(8)
    search = cemjax.cross_validate(0, X, y, 1)
    held = search.folds == search.folds[0]
    alone = cemjax.fit(0, X, y, 1, weights=~held).model
    assert search.scores[0, search.folds[0]] == pytest.approx(
        score(alone, X[held], y[held]), abs=0.01
    )
    intercepts = cemjax.bootstrap(0, alone, X, y, 400).model.parameters().nu
    assert intercepts.std() == pytest.approx(y.std() / 2000**0.5, rel=0.15)
    far = Y_TEST + 1e3 * (np.arange(2000) == 7)
    with pytest.warns(StrayRowWarning, match="validation row 7 "):
        result = cemjax.fit(0, X[:48], Y[:48], 1, validation=(X_TEST, far))
    assert result.validation_log_likelihood == pytest.approx(score(result.model, X_TEST, far), 1e-3)


@pytest.mark.parametrize("effect", [200, 1e6])
def test_one_component_is_least_squares_whatever_lies_far_out(effect, rng):
    x = np.column_stack([X[:, 0], np.arange(2000) < 10])
    y = x @ [1, effect] + rng.normal(size=2000)
    p = cemjax.predict(cemjax.fit(0, x, y, 1).model, [[0, 1], [2, 0]])
    np.testing.assert_allclose(p.mean(), [effect, 2], atol=0.7)
    np.testing.assert_allclose(p.std(), 1, rtol=0.1)
    y = np.where(np.arange(2000) == 500, effect, y - x[:, 1] * effect)
    assert cemjax.predict(cemjax.fit(0, X, y, 1).model, X).mean().mean() == pytest.approx(
        y.mean(), rel=0.02
    )


@each_way
def test_a_regime_far_out_in_x_is_fitted(way, rng):
    x, y = X.copy(), X @ [1, 0.5] + rng.normal(size=2000)
    x[:40, 1], y[:40] = rng.normal(1000, 10, 40), rng.normal(5, 1, 40)
    with unconverged():
        interval = cemjax.predict(FITTERS[way](x, y), [[0, 1000]]).interval(0.9)
    np.testing.assert_allclose(
        np.ravel(interval), y[:40].mean() + y[:40].std() * np.array([-1.645, 1.645]), atol=0.5
    )


@each_way
def test_a_code_for_a_missing_input_is_not_extrapolated(way, rng, tmp_path):
    y = rng.uniform(0, 2, 2000)
    x = 22 + np.column_stack([y, np.sin(2 * y)]) + 0.2 * rng.normal(size=(2000, 2))
    x[:20, 0] = -999
    cemjax.save(tmp_path / "model", FITTERS[way](x, y))
    p = cemjax.predict(cemjax.load(tmp_path / "model"), x[:20])
    assert 0.5 < p.mean().mean() < 1.5
    assert p.std().max() < 1.5


def test_many_far_rows_are_a_mode_and_no_cause_for_a_warning(recwarn):
    y = Y + 1e3 * (np.arange(2000) % 50 == 0)
    assert cemjax.predict(FITTERS["fit"](X, y), X).mean().mean() == pytest.approx(20, abs=1)
    assert not recwarn


@pytest.mark.parametrize("way", ["fit", "stream"])
def test_far_rows_and_rare_inputs_count_where_the_sample_misses_them(way):
    x, y = wave(70_000)
    unseen = np.setdiff1d(np.arange(70_000), sample_ranks(70_000))
    far = y + 1e4 * np.isin(np.arange(70_000), unseen[[70, 40_000]])
    with pytest.warns(StrayRowWarning, match=f"row {unseen[70]} "):
        model = fitter_of(way, 5)(x, far)
    assert cemjax.predict(model, x).mean().mean() == pytest.approx(far.mean(), rel=0.15)
    assert score(model, X_TEST, Y_TEST) > 0.05

    # One input is nearly always zero; in the second table, nearly always the other.
    rare = np.isin(np.arange(70_000), unseen[::3000])
    for second in (rare, x[:, 0] + rare):
        inputs, target = np.column_stack([x[:, 0], second]), y + 5 * rare
        expected = np.linalg.lstsq(np.column_stack([inputs, np.ones(70_000)]), target)[0][:2]
        found = fitter_of(way, 1)(inputs, target).parameters().Gamma.ravel()
        np.testing.assert_allclose(found, expected, atol=0.05)


@pytest.mark.parametrize("seed", [2, 8])
def test_an_ensemble_keeps_the_effect_of_a_rare_level(seed):
    x = np.column_stack([X[:, 0], np.arange(2000) < 8])
    y = x @ [1, 5] + 0.3 * np.random.default_rng(seed).normal(size=2000)
    expected = np.linalg.lstsq(np.column_stack([x, np.ones(2000)]), y)[0][1]
    p = cemjax.predict(cemjax.fit_ensemble(seed - 2, x, y).model, X[:300] * [1, 0] + [0, 1])
    assert np.mean(p.mean() - X[:300, 0]) == pytest.approx(expected, abs=0.2)
    assert p.std().mean() < 1


def test_one_far_held_out_row_does_not_choose_the_model():
    x = X.copy()
    x[0, 0] = -999
    result = cemjax.fit(0, X_TEST[:1900], Y_TEST[:1900], 4, validation=(x[:100], Y[:100]))
    assert score(result.model, X, Y) > 0
    assert (
        cemjax.cross_validate(0, x[:500], Y[:500], [1, 4], np.arange(500) % 4, batch_size=2).best
        == 4
    )


def test_a_far_row_does_not_widen_a_tied_covariance():
    y = np.where(np.arange(2000) == 0, 1e6, Y)
    with unconverged():
        assert score(cemjax.fit(0, X, y, 5, covariance="tied").model, X_TEST, Y_TEST) > -0.25


def test_a_warm_start_keeps_an_input_that_varies_only_in_far_rows():
    x = np.column_stack([X[:, 0], np.arange(2000) < 10])
    y = Y + 200 * x[:, 1]
    model = cemjax.fit(0, x, y, 1).model
    start = cemjax.initialize(0, x, y, 1, init=model)
    np.testing.assert_allclose(*(cemjax.predict(m, x).mean() for m in (start, model)), atol=0.02)


def test_a_stream_may_begin_with_a_far_row():
    x = X.copy()
    x[0, 0] = 1e9
    with unconverged():
        model = cemjax.fit_stream(0, lambda: [(x[:1], Y[:1]), (x[1:], Y[1:])], 5).model
    assert score(model, X_TEST, Y_TEST) > 0


def test_any_row_can_be_in_the_sample():
    assert set(sample_ranks(6144) % 3) == {0, 1, 2}
