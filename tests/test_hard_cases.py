"""Awkward but ordinary data, under default settings in float32, through each way to fit."""

import warnings

import numpy as np
import pytest
from fitters import FITTERS, coarse_trend, fitter_of
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from samples import score, unconverged, wave
from scipy import stats

import cemjax
from cemjax import Prior, StrayRowWarning
from cemjax.data.checks import read
from cemjax.data.targets import choose_link
from cemjax.ensemble import latent

(X, Y), (X_TEST, Y_TEST) = wave(), wave(seed=1)


@pytest.fixture(scope="module", params=FITTERS)
def fitter(request):
    return FITTERS[request.param]


@pytest.fixture(scope="module")
def base():
    found = score(FITTERS["fit"](X, Y), X_TEST, Y_TEST)
    truth = stats.norm(np.sin(1.5 * X_TEST[:, 0]), 0.05 + 0.06 * (X_TEST[:, 0] + 3))
    # Four lines cannot follow three periods exactly: the best of 40 starts is 0.09 short.
    assert found > truth.logpdf(Y_TEST).mean() - 0.12
    return found


@pytest.mark.parametrize(
    ("on_x", "on_y", "log_factor"),
    [
        (lambda x: x * [1e20, 1e-20], lambda y: y * 1e-20, np.log(1e-20)),
        (lambda x: x + 1.7e9, lambda y: y + 1.7e9, 0),
        (lambda x: np.float32(x + 1e4), lambda y: np.float32(y * 1e20), np.log(1e20)),
        (lambda x: x[:, [0, 0]], lambda y: np.float32(y + 1e4), 0),
        (lambda x: x * [1, 1e-16] + [0, 1], lambda y: y, 0),
    ],
    ids=["scaled", "timestamps", "float32", "repeated", "constant-up-to-rounding"],
)
def test_units_and_redundant_columns_change_nothing(fitter, base, on_x, on_y, log_factor):
    model = fitter(on_x(X), on_y(Y))
    assert base - 0.03 < score(model, on_x(X_TEST), on_y(Y_TEST)) + log_factor < base + 0.1


def test_absent_rows_and_normalised_weights(fitter, base):
    x, y, weights = X.copy(), Y.copy(), np.full(2000, 1e-4)
    x[::10], y[5::10], weights[::5] = np.nan, 1e30, 0
    assert score(fitter(x, y, weights), X_TEST, Y_TEST) > base - 0.05


def test_a_column_constant_in_training_is_ignored(fitter):
    model = fitter(X * [1, 0] + [0, 5], Y)
    means = [cemjax.predict(model, X_TEST * [1, 0] + [0, value]).mean() for value in (5, -1e6)]
    np.testing.assert_allclose(*means, atol=1e-5)


def test_tied_targets_give_no_spikes(fitter):
    with unconverged():
        model = fitter(X, np.round(2 * Y))
    assert np.sqrt(cemjax.predict(model, X_TEST).covariances).min() > 0.28


@pytest.mark.parametrize("way", FITTERS)
def test_tiny_noise_is_resolved(way, rng):
    fitter = fitter_of(way, 4, effort=0.3)
    noise = 1e-4 * rng.normal(size=(2, 2000))
    with unconverged():
        model = fitter(X, abs(X[:, 0]) + X[:, 1] / 2 + noise[0])
    found = score(model, X_TEST, abs(X_TEST[:, 0]) + X_TEST[:, 1] / 2 + noise[1])
    assert found > stats.norm(scale=1e-4).logpdf(noise[1]).mean() - 0.2


TWO_ROWS = X[np.arange(2000) % 2]
DEGENERATE = {
    "constant": (X, np.full(2000, 3.7)),
    "linear": (X, X @ [2, -1] + 5),
    "two-rows": (TWO_ROWS, Y[np.arange(2000) % 2]),
}


@pytest.mark.parametrize("case", DEGENERATE)
def test_degenerate_targets_give_the_right_means(fitter, case):
    x, y = DEGENERATE[case]
    with unconverged():
        models = fitter(x, y), cemjax.fit(0, x, y, 4, prior=Prior.flat()).model
    for model in models:
        np.testing.assert_allclose(cemjax.predict(model, x).mean(), y, atol=2e-3)
        assert np.isfinite(cemjax.log_prob(model, x, y)).all()


@pytest.mark.parametrize("prior", [None, Prior.flat()], ids=["default", "flat"])
@pytest.mark.parametrize("method", ["accelerated", "cem", "em"])
def test_repeated_outputs(prior, method):
    y = np.column_stack([Y, Y])
    with unconverged():
        result = cemjax.fit(0, X, y, 4, prior=prior, method=method)
    assert result.status < cemjax.Status.NUMERICAL_FAILURE
    errors = cemjax.predict(result.model, X_TEST).mean() - np.sin(1.5 * X_TEST[:, :1])
    assert np.sqrt(np.mean(errors**2)) < 0.25


@coarse_trend()
def test_rare_levels_and_collinear_columns(base, rng):
    def widened(x, levels):
        return np.column_stack([x, x @ [1, 2], np.eye(5)[levels]])

    levels = np.concatenate([rng.integers(2, size=1996), [2, 2, 2, 3]])
    x = widened(X, levels)
    for model in (FITTERS["fit"](x, Y), cemjax.fit_ensemble(0, x, Y, effort=0.15).model):
        assert score(model, widened(X_TEST, levels % 2), Y_TEST) > base - 0.1
        for rare in (2, 3, 4):
            queries = widened(X_TEST, np.full(2000, rare))
            errors = cemjax.predict(model, queries).mean() - np.sin(1.5 * X_TEST[:, 0])
            assert np.sqrt(np.mean(errors**2)) < 0.4
            assert score(model, queries, Y_TEST) > base - 1


def test_many_irrelevant_columns(base, rng):
    x, y = wave(5000)
    noise = rng.uniform(-3, 3, (7000, 98))
    model = cemjax.fit(0, np.hstack([x, noise[:5000]]), y, 4).model
    assert score(model, np.hstack([X_TEST, noise[5000:]]), Y_TEST) > base - 0.25


def test_a_hundred_inputs_with_256_components(rng):
    x = rng.normal(size=(512, 100))
    with unconverged():
        objective = cemjax.fit(0, x, np.sin(x[:, 0]), 256, max_iter=2).history.objective
    assert objective[2] > objective[0]


@pytest.mark.parametrize("n_rows", [1, 2, 4, 12])
def test_fewer_rows_than_columns_or_components(n_rows, rng):
    x, y = rng.normal(size=(1000, 20)), rng.normal(size=1000)
    with unconverged():
        assert np.isfinite(score(FITTERS["fit"](x[:n_rows], y[:n_rows]), x, y))
    found = score(cemjax.fit_ensemble(0, x[:n_rows], y[:n_rows]).model, x[12:], y[12:])
    assert np.isfinite(found)
    if n_rows > 2:
        marginal = stats.norm(y[:n_rows].mean(), y[:n_rows].std()).logpdf(y[12:]).mean()
        assert found > marginal - 0.5


@pytest.mark.parametrize("skewed", ["x", "y", "x-linear"])
@coarse_trend()
def test_an_ensemble_on_log_normal_data_is_no_worse_than_a_line(skewed, rng):
    z, noise = rng.normal(size=(6000, 2)), 0.5 * rng.normal(size=6000)
    x = z if skewed == "y" else np.exp(1.5 * z)
    y = {"x": z[:, 0] + noise, "y": np.exp(z[:, 0] + 2 * noise), "x-linear": x[:, 0] + noise}[
        skewed
    ]
    design = np.column_stack([np.ones(6000), x])
    residuals = y - design @ np.linalg.lstsq(design[:2000], y[:2000])[0]
    line = stats.norm(scale=residuals[:2000].std()).logpdf(residuals[2000:]).mean()
    # Where the line is the true model nothing can beat it, and not knowing that has a small cost.
    allowance = 0.03 if skewed == "x-linear" else 0.01
    found = score(cemjax.fit_ensemble(0, x[:2000], y[:2000]).model, x[2000:], y[2000:])
    assert found > line - allowance


def many_decades(rng):
    x = np.exp(4 * rng.normal(size=(4000, 2)))
    return x, x @ [1, 0.5] * (1 + 1e-3 * rng.normal(size=4000))


@pytest.mark.filterwarnings("ignore::cemjax.StrayRowWarning")
def test_gradients_of_many_decades_do_not_break_the_steps():
    x, y = many_decades(np.random.default_rng(3))
    with unconverged():
        fits = [cemjax.fit(key, x[:2000], y[:2000], 32, max_iter=60) for key in range(6)]
    assert max(fit.status for fit in fits) < cemjax.Status.NUMERICAL_FAILURE


@coarse_trend()
def test_an_ensemble_keeps_the_precision_of_a_line_over_many_decades(rng):
    x, y = many_decades(rng)
    inside = (x[2000:] < x[:2000].max(0) / 10).all(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", StrayRowWarning)
        model = cemjax.fit_ensemble(0, x[:2000], y[:2000], effort=0.3).model
    errors = (cemjax.predict(model, x[2000:]).mean() - y[2000:])[inside]
    assert errors.std() < 0.02 * y[2000:][inside].std()


def test_a_logarithm_that_spoils_the_mean_is_passed_over(rng, monkeypatch):
    x, y = (each[:2000] for each in many_decades(rng))
    logarithm = choose_link([read(x, y)], {"support": cemjax.Support(low=0)})
    monkeypatch.setattr(latent, "candidate_links", lambda *_: [None, logarithm])
    monkeypatch.setattr(latent, "LEAST_GAIN", -100)  # as if its likelihood were far the higher
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", StrayRowWarning)
        assert cemjax.fit_ensemble(0, x, y, effort=0.3, trend=False).model.link is None


def test_a_far_group_of_inputs_is_kept_and_fitted(base, rng):
    x, y = X.copy(), Y.copy()
    x[:15, 1] += 150
    y[:15] = 2 + 0.1 * rng.normal(size=15)
    with unconverged():
        model = cemjax.fit(0, x, y, 4, n_init=4).model
    assert score(model, X_TEST, Y_TEST) > base - 0.15
    assert cemjax.predict(model, x[:15]).mean().mean() == pytest.approx(2, abs=0.2)


def early_path(x, y, **options):
    """Rounding grows along a fit, so exact properties are checked on its first steps."""
    with unconverged():
        return np.asarray(
            cemjax.fit(0, x, y, 4, tol=1e9, n_init=1, **options).history.objective[:5]
        )


@given(
    scales=arrays(float, 3, elements=st.floats(-20, 20)),
    shifts=arrays(float, 3, elements=st.floats(-1e8, 1e8)),
)
def test_rescaling_and_shifting_change_only_the_jacobian(scales, shifts):
    rows = (np.column_stack([X, Y]) + shifts) * 10**scales
    found = early_path(rows[:, :2], rows[:, 2]) + np.log(10) * scales[2]
    np.testing.assert_allclose(found, early_path(X, Y), atol=2e-3)


@given(seed=st.integers(0, 2**31))
def test_row_order_does_not_matter_from_a_given_start(seed):
    order, start = np.random.default_rng(seed).permutation(2000), cemjax.initialize(seed, X, Y, 4)
    found = early_path(X[order], Y[order], init=start)
    np.testing.assert_allclose(found, early_path(X, Y, init=start), atol=1e-4)


@given(seed=st.integers(0, 2**31))
def test_weights_equal_repetition(seed):
    counts = np.random.default_rng(seed).choice([0, 0, 0, 0, 1, 3], 2000)
    expected = early_path(X.repeat(counts, 0), Y.repeat(counts))
    np.testing.assert_allclose(early_path(X, Y, weights=counts), expected, atol=1e-3)


def test_no_finite_input_gives_nan_and_few_fail():
    statuses = []

    @settings(max_examples=150)
    @given(
        rows=arrays(
            np.float32,
            st.tuples(st.integers(1, 40), st.just(3)),
            elements=st.floats(width=32, allow_nan=False, allow_infinity=False),
        ),
        prior=st.sampled_from([None, Prior.flat()]),
    )
    def check(rows, prior):
        try:
            result = cemjax.fit(0, rows[:, :2], rows[:, 2], 4, prior=prior)
        except ValueError as error:
            if "too large or too small" not in str(error):
                raise
            return
        statuses.append(int(result.status))
        if result.status < cemjax.Status.NUMERICAL_FAILURE:
            assert np.isfinite(result.log_likelihood)
            assert not np.isnan(cemjax.log_prob(result.model, rows[:, :2], rows[:, 2])).any()

    with unconverged():
        warnings.simplefilter("ignore", StrayRowWarning)
        check()
    assert len(statuses) > 50
    assert np.mean(np.array(statuses) >= cemjax.Status.NUMERICAL_FAILURE) < 0.05
