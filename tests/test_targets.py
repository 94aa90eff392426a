"""Fits of bounded, heaped, counted, censored and heavy-tailed targets, against SciPy."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from fitters import FITTERS, coarse_trend
from hypothesis import given
from hypothesis import strategies as st
from samples import score, unconverged, wave
from scipy import optimize, stats
from sklearn.model_selection import cross_val_score

import cemjax
from cemjax import Interval, Prior, Status, Support
from cemjax.fitting.options import read_prior
from cemjax.fitting.statistics import block_statistics
from cemjax.model import noise
from cemjax.preparation.priors import prior_on_rows
from cemjax.sklearn import CEMRegressor, log_likelihood_scorer

X, WAVE = wave()
LINE = 0.3 + X @ [0.4, -0.2]
LATENT = LINE + 0.7 * np.random.default_rng(1).normal(size=2000)
FLAT = {"prior": Prior.flat(), "tol": 1e-8}


def censored(y, limit=1.0):
    return Interval(np.minimum(y, limit), np.where(y < limit, y, np.inf))


def line_of(model):
    theta = model.parameters()
    return np.r_[theta.nu.ravel(), theta.Gamma.ravel(), np.sqrt(theta.Omega).ravel()]


@given(st.floats(-60, 60), st.floats(-7, 2), st.sampled_from(["both", "below", "above"]))
def test_truncated_moments_match_scipy_in_float32(middle, log_width, kind):
    half = 10**log_width / 2
    e, *ends = np.float32(
        [middle, 1e9 if kind == "below" else half, 1e9 if kind == "above" else half]
    )
    found = noise.truncated(*(np.array([each]) for each in (e, *ends)))
    low, high = float(e) - min(float(ends[0]), 200), float(e) + min(float(ends[1]), 200)
    peak = np.clip(0, low, high)
    places, weights = np.polynomial.legendre.leggauss(400)
    low, high = (
        max(low, peak - 12 / max(1, abs(peak) / 3)),
        min(high, peak + 12 / max(1, abs(peak) / 3)),
    )
    z = (low + high + (high - low) * places) / 2
    mass = weights * (high - low) / 2 * np.exp(stats.norm.logpdf(z) + peak**2 / 2)
    expected = np.log(mass.sum()) - peak**2 / 2, mass @ z / mass.sum(), mass @ z**2 / mass.sum()
    np.testing.assert_allclose(np.ravel(found), expected, rtol=1e-4, atol=1e-4)


def test_one_tobit_expert_is_the_maximum_likelihood_fit():
    y = np.maximum(LATENT, 0)

    def loss(theta):
        each = stats.norm(theta[0] + X @ theta[1:3], theta[3])
        return -np.where(y > 0, each.logpdf(y), each.logcdf(0)).mean()

    best = optimize.minimize(loss, [0, 0, 0, 1], bounds=[(None, None)] * 3 + [(0.1, 9)], tol=1e-12)
    heaped = cemjax.fit(0, X, y, 1, support=Support(low=0), **FLAT)
    as_intervals = cemjax.fit(0, X, Interval(np.where(y > 0, y, -np.inf), y), 1, **FLAT)
    for result in (heaped, as_intervals):
        np.testing.assert_allclose(line_of(result.model), best.x, atol=1e-3)
        assert result.log_likelihood == pytest.approx(-best.fun, abs=1e-5)
    assert score(heaped.model, X, y) == pytest.approx(-best.fun, abs=1e-5)


@pytest.mark.parametrize(
    ("seen", "support"),
    [
        (np.exp, Support(low=0)),
        (lambda z: 5 - np.exp(-z), Support(high=5)),
        (lambda z: 2 + 3 / (1 + np.exp(-z)), Support(2, 5)),
        (lambda z: np.clip(z, 0.1, 1.3), Support(0.1, 1.3)),
        (lambda z: np.maximum(z.round(), 0), Support(low=0, step=1)),
        (lambda z: (2 * z).round() / 2, Support(step=0.5)),
        (censored, None),
        (lambda z: Interval(np.floor(z), np.floor(z) + 1), None),
        (lambda z: censored(np.exp(z), 3), Support(low=0)),
    ],
)
def test_each_kind_of_target_recovers_its_latent_line(seen, support):
    result = cemjax.fit(0, X, seen(LATENT), 1, support=support)
    np.testing.assert_allclose(
        line_of(result.model), [0.3, 0.4, -0.2, 0.7], atol=0.06
    )  # three standard errors
    assert result.log_likelihood == pytest.approx(score(result.model, X, seen(LATENT)), abs=1e-4)


def test_heavy_tails_come_close_to_students_t(rng):
    errors = 0.3 * stats.t(2).ppf(
        [rng.permutation(np.linspace(0, 1, 4001)[1::2]) for _ in range(2)]
    )
    heavy = cemjax.fit(0, X, LINE + errors[0], 1, tails="heavy")
    np.testing.assert_allclose(line_of(heavy.model)[:3], [0.3, 0.4, -0.2], atol=0.02)
    best = stats.t(2, scale=0.3).logpdf(errors[1]).mean()
    assert score(heavy.model, X, LINE + errors[1]) == pytest.approx(best, abs=0.02)
    theta, scales = heavy.model.parameters(), np.array([1, 2, 4.5, 12, 40])
    each = stats.norm.pdf(
        (LINE + errors[1] - theta.nu[0] - X @ theta.Gamma[0, 0])[:, None],
        0,
        scales * theta.Omega.item() ** 0.5,
    )
    found = cemjax.log_prob(heavy.model, X, LINE + errors[1])
    np.testing.assert_allclose(found, np.log(each @ heavy.model.tail_weights[0]), atol=2e-4)
    assert cemjax.responsibilities(heavy.model, X).shape == (2000, 1)
    assert "4.5 times the noise sd" in heavy.summary()


def two_outputs():
    """Exact, censored, binned and missing values, of two outputs."""
    low = np.column_stack([WAVE, LATENT])
    high, kind = low.copy(), np.random.default_rng(0).integers(5, size=low.shape)
    high[kind == 1], low[kind == 2] = np.inf, np.floor(low[kind == 2])
    high[kind == 2] = low[kind == 2] + 1
    low[kind[:, 0] == 3, 0], high[kind[:, 0] == 3, 0] = -np.inf, np.inf
    return Interval(low, high)


def test_steps_on_intervals_never_lower_the_objective():
    with unconverged():
        result = cemjax.fit(
            0, X, two_outputs(), 3, method="cem", tails="heavy", max_iter=15, prior=Prior.flat()
        )
    assert result.model.covariance == "diagonal"
    assert np.diff(result.history.objective).min() > 1e-4
    np.testing.assert_array_equal(np.diff(result.history.n_passes)[3:], 2)  # so none was rejected
    assert result.log_likelihood == pytest.approx(score(result.model, X, two_outputs()), abs=1e-4)


@pytest.mark.parametrize("tails", ["gaussian", "heavy"])
def test_the_gradient_on_intervals_matches_autodiff(tails, x64):
    y = two_outputs()
    model = cemjax.initialize(0, X, y, 3, tails=tails, n_init=1)

    @jax.jit
    def both(model):
        rows = cemjax.equations._read(model, None, X, y, None).whitened(model.whitening)
        sums = block_statistics(
            model.components, model.components.evaluate(rows), rows.weights, False, False
        )
        flat = prior_on_rows(model.architecture, read_prior(Prior.flat(), np.float64), rows)

        def log_likelihood(components):
            moved = dataclasses.replace(model, experts=components.experts, gates=components.gates)
            return cemjax.log_prob(moved, X, y).sum()

        return model.components.score(sums, flat)[1], jax.grad(log_likelihood)(model.components)

    found, expected = both(model)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)


def test_a_row_with_every_output_missing_is_absent():
    y, is_gone = censored(LATENT), np.arange(2000) % 7 == 0
    gaps = Interval(np.where(is_gone, -np.inf, y.low), np.where(is_gone, np.inf, y.high))
    found, expected = cemjax.fit(0, X, gaps, 1), cemjax.fit(0, X[~is_gone], y[~is_gone], 1)
    assert found.n_rows == expected.n_rows
    assert found.log_likelihood == pytest.approx(float(expected.log_likelihood), abs=1e-5)


def test_a_huge_end_serves_as_infinity():
    seen = censored(LATENT)
    coded = Interval(seen.low, np.minimum(seen.high, 1e9))
    found, expected = (cemjax.fit(0, X, y, 1).model for y in (coded, seen))
    np.testing.assert_allclose(line_of(found), line_of(expected), atol=1e-4)
    np.testing.assert_allclose(*(cemjax.log_prob(found, X, y) for y in (coded, seen)), atol=1e-4)


def test_an_interval_that_ends_on_a_bound_is_a_heap():
    y, options = np.maximum(LATENT, 0), {"support": Support(low=0)}
    seen = Interval(np.where(y > 0, y, -np.inf), y)
    found, expected = (cemjax.fit(0, X, each, 1, **options).model for each in (seen, y))
    np.testing.assert_allclose(line_of(found), line_of(expected), atol=1e-3)


def test_a_stream_may_begin_with_an_output_missing():
    y, is_missing = 1e4 + np.column_stack([LATENT, WAVE]), np.arange(2000)[:, None] < [0, 1200]
    seen = Interval(np.where(is_missing, -np.inf, y), np.where(is_missing, np.inf, y))
    found = cemjax.fit_stream(0, [(X[:1200], seen[:1200]), (X[1200:], seen[1200:])].copy, 1)
    assert found.log_likelihood == pytest.approx(score(found.model, X, seen), abs=1e-3)
    np.testing.assert_allclose(
        found.model.parameters().Omega[0, 1, 1], WAVE[1200:].var(), rtol=0.15
    )


def test_a_fit_from_a_model_keeps_its_link():
    y, support = np.maximum(LATENT, 0), Support(low=0)
    heaped, logged = (cemjax.fit(0, X, v, 1, support=support).model for v in (y, np.exp(LATENT)))
    with unconverged():
        again = cemjax.fit(0, X, y, 1, weights=y > 0, init=heaped, max_iter=0).model
    assert score(again, X, y) == pytest.approx(score(heaped, X, y), abs=1e-4)
    with pytest.raises(ValueError, match="where the model given has no point mass"):
        cemjax.fit(0, X, y, 1, init=logged)
    with pytest.raises(ValueError, match="on another scale"):
        cemjax.fit(0, X, y + 1, 1, init=logged, support=Support(low=-1))


def test_intervals_can_be_listed_and_split():
    seen, x = censored(LATENT), [X, X[:1500]]
    ragged = Interval([seen.low, seen.low[:1500]], [seen.high, seen.high[:1500]])
    found = cemjax.fit_many(0, x, ragged, 1)[0].model
    np.testing.assert_allclose(line_of(found), line_of(cemjax.fit(0, X, seen, 1).model), atol=2e-3)
    series = Interval(pd.Series(seen.low), pd.Series(seen.high))
    scores = cross_val_score(CEMRegressor(1), X, series, scoring=log_likelihood_scorer, cv=3)
    assert scores.mean() == pytest.approx(score(found, X, seen), abs=0.01)


def test_a_row_of_no_weight_may_lie_outside_the_support():
    fitted = CEMRegressor(1, support=Support(low=0)).fit(X, np.exp(LATENT))
    assert fitted.log_likelihood(X[:2], [-1.0, 2.0], [0, 1]) == fitted.log_likelihood(X[1:2], [2.0])


def test_a_copy_keeps_its_heavy_tails():
    with unconverged():
        model = cemjax.initialize(0, X, LATENT, 1, tails="heavy", n_init=1)
    copy = cemjax.Model.from_parameters(model.parameters(), like=model)
    assert score(copy, X, 3 * LATENT) == pytest.approx(score(model, X, 3 * LATENT), abs=1e-4)


def test_a_support_works_in_every_way_to_fit():
    heaped, smooth, options = np.maximum(LATENT, 0), np.exp(LATENT), {"support": Support(low=0)}
    expected = [cemjax.fit(0, X, y, 1, **options) for y in (heaped, smooth)]
    wrong = np.where(np.arange(2000) == 9, -1, smooth)
    traced = jax.jit(lambda y: cemjax.fit(0, X, y, 1, **options))
    with unconverged():
        listed = cemjax.fit_many(0, [X] * 3, [heaped, smooth, wrong], 1, **options)
        stacked = cemjax.fit_many(
            0, np.stack([X] * 3), np.stack([heaped, smooth, wrong]), 1, **options
        )
    assert traced(wrong).status == listed[2].status == stacked[2].status == Status.INVALID_INPUT
    for index, y in enumerate([heaped, smooth]):
        parts = [(X[part], y[part]) for part in np.split(np.argsort(-y), [300])]
        streamed = cemjax.fit_stream(0, parts.copy, 1, **options)
        for result in (traced(y), listed[index], stacked[index], streamed):
            assert result.log_likelihood == pytest.approx(
                float(expected[index].log_likelihood), abs=1e-4
            )
            assert score(result.model, X, y) == pytest.approx(
                float(result.log_likelihood), abs=1e-4
            )
    folds = cemjax.cross_validate(0, X, heaped, 1, **options)
    assert folds.scores.mean() == pytest.approx(float(expected[0].log_likelihood), abs=0.01)
    again = cemjax.fit(0, X, heaped, 1, init=expected[0].model)
    assert again.history.objective[0] == pytest.approx(float(expected[0].objective), abs=1e-5)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (
            LATENT,
            {"support": Support(low=-1)},
            r"y must lie in Support\(low=-1.0\), but row \d+ is -",
        ),
        (LATENT, {"support": Support(step=1)}, r"Support\(step=1.0\), but row 0 is"),
        (Interval(LATENT, 0), {}, r"low <= high, but row \d+ is"),
        (Interval(LATENT, np.nan), {}, "row 0 is NaN"),
        (Interval(LATENT, LATENT[:5]), {}, "must have one shape"),
        (LATENT, {"support": "auto"}, "Only fit_ensemble"),
        (LATENT, {"support": Support(low=[-9, -8])}, "an entry for each of 1 outputs"),
        (LATENT, {"tails": "light"}, "tails must be one of"),
        (censored(LATENT), {"method": "em"}, "knows only the original model"),
        (LATENT, {"method": "thesis", "tails": "heavy"}, "knows only the original model"),
        (two_outputs(), {"covariance": "full"}, 'need covariance="diagonal"'),
    ],
)
def test_refusals_name_their_cause(y, options, message):
    with pytest.raises(ValueError, match=message):
        cemjax.fit(0, X, y, 2, **options)


@pytest.mark.parametrize("fields", [(1, 0), (0, 1, 0.3), (0, None, -1), ("zero",), (np.nan,)])
def test_a_support_that_means_nothing_is_refused(fields):
    with pytest.raises(ValueError, match=r"low|step"):
        Support(*fields)


@pytest.mark.parametrize("way", ["fit", "ensemble"])
def test_a_heap_does_not_blur_the_other_rows(way, rng):
    y = np.where(X[:, 0] > 0, 100 + 20 * X[:, 0] + 0.5 * rng.normal(size=2000), 0)
    with unconverged():
        p = cemjax.predict(FITTERS[way](X, y), [[1.0, 0]])
    np.testing.assert_allclose(np.ravel(p.interval(0.9)), [119.18, 120.82], atol=0.15)

    y = np.where(np.arange(2000) < 100, rng.uniform(500, 5000, 2000), 0)
    with unconverged():
        p = cemjax.predict(FITTERS[way](X, y), X)
    assert 1 - p.cdf(np.full(2000, 100)).mean() == pytest.approx(0.05, abs=0.005)
    assert abs(p.quantile(0.05)).max() < (1 if way == "fit" else 1e-9)


@coarse_trend()
def test_an_ensemble_finds_bounds_and_skew_unasked(rng):
    y = np.exp(0.5 * X[:, 0] + 1.4 * rng.normal(size=2000))
    result = cemjax.fit_ensemble(0, X, y, effort=0.15)
    p = cemjax.predict(result.model, np.zeros(2))
    assert p.mean() == pytest.approx(np.mean(y / np.exp(0.5 * X[:, 0])), rel=0.15)
    assert p.cdf(0.0) == 0
    assert -30 < p.log_prob(-1.0) < -10
    assert result.validation_log_likelihood == pytest.approx(score(result.model, X, y), abs=0.1)

    share = rng.uniform(0, 1, 2000)
    model = cemjax.fit_ensemble(
        0, share[:, None] + 0.3 * rng.normal(size=(2000, 2)), share, effort=0.15
    ).model
    assert model.support == Support(0, 1)


@coarse_trend()
def test_an_ensemble_takes_censored_rows():
    y = censored(np.exp(LATENT), 3)
    model = cemjax.fit_ensemble(0, X, y, effort=0.15).model
    found = np.exp(cemjax.predict(model, X).log_sf(np.full(2000, 2.9))).mean()
    assert found == pytest.approx(np.mean(np.exp(LATENT) > 2.9), abs=0.015)


def test_a_given_value_beyond_a_guessed_bound_counts_as_an_extreme_one(rng):
    y = np.c_[np.exp(LATENT), LATENT + 0.1 * rng.normal(size=2000)]
    model = cemjax.fit(0, X, y, 1, support=Support(low=[0, None])).model
    with pytest.raises(ValueError, match="must lie in"):
        cemjax.predict(model, X[:2]).given({0: [-1.0, 1.0]})
    guessed = dataclasses.replace(model, link=dataclasses.replace(model.link, inferred=True))
    means = cemjax.predict(guessed, X[:2]).given({0: [-1.0, 1.0]}).mean().ravel()
    np.testing.assert_allclose(means, [LATENT.mean() - 4 * LATENT.std(), 0], atol=0.15)


def test_the_ends_of_an_interval_must_have_their_columns_in_one_order():
    low = pd.DataFrame({"a": LATENT, "b": LATENT})
    with pytest.raises(ValueError, match="in another order"):
        cemjax.fit(0, X, Interval(low, low[["b", "a"]] + 1), 1)
