"""What the default starts and the default prior promise."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import crossing_lines, score, unconverged, wave
from scipy import optimize

import cemjax
from cemjax import Prior
from cemjax.fitting.solve import WORTHWHILE
from cemjax.model import evidence


def tent():
    x = np.linspace(0, 2, 200)
    return x, 4 - 3 * abs(x - 1) + 0.01 * np.random.default_rng(0).normal(size=200)


def star():
    x, noise = np.random.default_rng(0).normal(size=(2, 250))
    return x, 3 * (np.arange(250) % 3 - 1) * x + 0.4 * noise


@pytest.mark.parametrize(
    ("data", "size", "gate", "least"),
    [
        (crossing_lines, 2, "constant", -1394 / 250),
        (tent, 2, "full", 3.1),
        (star, 3, "constant", -1.45),
    ],
)
def test_default_starts_find_the_best_optimum(data, size, gate, least):
    x, y = data()
    found = [cemjax.fit(key, x, y, size, gate=gate) for key in range(20)]
    assert sum(each.log_likelihood.item() > least for each in found) >= 19
    for key, result in enumerate(found):
        with unconverged():
            assert result.objective >= cemjax.fit(key, x, y, size, gate=gate, n_init=1).objective
    start = cemjax.initialize(0, x, y, size, gate=gate)
    assert found[0].history.log_likelihood[0] == pytest.approx(score(start, x, y), abs=1e-4)


def test_a_batch_searches_as_a_single_fit_does():
    x, y = star()
    fits = cemjax.fit_many(0, [x] * 4, [y] * 4, 3, gate="constant")
    assert (fits.log_likelihood > -1.45).all()


def line(seed, n_rows, n_inputs):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n_rows, n_inputs))
    return x, x[:, 0] + 0.5 * rng.normal(size=n_rows)


@pytest.mark.parametrize(
    ("n_rows", "n_inputs", "gate"), [(120, 10, "full"), (200, 20, "full"), (100, 60, "linear")]
)
def test_a_crowded_fit_is_calibrated(n_rows, n_inputs, gate):
    (x, y), found = line(0, 2000, n_inputs), []
    for seed in range(1, 9):
        with unconverged():
            many, one = (
                cemjax.fit(0, *line(seed, n_rows, n_inputs), m, gate=gate).model for m in (4, 1)
            )
        covered = abs(np.asarray(cemjax.predict(many, x).cdf(y)) - 0.5) < 0.45
        found.append([covered.mean(), score(many, x, y) - score(one, x, y)])
    coverage, loss = np.mean(found, 0)
    assert 0.85 < coverage < 0.95
    assert loss > -0.2


@pytest.mark.parametrize("squares", [0.0, 0.03, 40.0])
def test_the_chosen_precision_maximises_the_evidence(squares):
    count, information = 12.0, 50.0
    smoothed = squares + evidence.SMOOTHING * count / information

    def loss(log_precision):
        precision = np.exp(log_precision)
        return (precision * smoothed + count * np.log1p(information / precision)) / 2

    best = optimize.minimize_scalar(loss, bounds=(-10, 15))
    arguments = np.float32([squares, count, information, evidence.CHOSEN])
    (value, precision), slope = jax.value_and_grad(evidence.gaussian_prior, has_aux=True)(
        *arguments
    )
    np.testing.assert_allclose(
        [-value, precision, -2 * slope], [best.fun, *[np.exp(best.x)] * 2], 1e-3
    )


def test_a_stated_prior_is_the_prior_that_is_used(x64):
    """On inputs that are white already, the documented log prior can be written down.

    The ridge in the whitening changes their variance by a thousandth.
    """
    x, y = wave(500)
    x = np.linalg.qr(x - x.mean(0))[0] * 500**0.5
    y = (y - y.mean()) / y.std()
    result = cemjax.fit(0, x, y, 3, prior=Prior(2.0, 0.5, 0.3, 0.05, 3.0, 4.0, 0.0))
    theta = result.model.parameters()
    precision = np.linalg.inv(theta.Sigma)
    pull = (precision @ theta.mu[..., None])[..., 0]
    height = theta.log_alpha - (pull * theta.mu).sum(-1) / 2

    def spread(values):
        return np.square(values - values.mean(0)).sum()

    of_gates = 2.0 * spread(precision / 2) + 0.5 * spread(pull) + 0.01 * spread(height)
    of_slopes = 0.3 * np.square(theta.Gamma).sum() + 4.0 * spread(theta.Gamma)
    of_noise = 3.0 * (np.log(theta.Omega) + 0.05 / theta.Omega).sum()
    expected = -(of_gates + of_slopes + of_noise + np.log1p(0.01 * theta.nu**2).sum()) / 2
    assert 500 * (result.objective - result.log_likelihood) == pytest.approx(expected, rel=3e-3)


def correlated(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(400, 4)) @ (np.eye(4) + 0.5 * rng.normal(size=(4, 4)))
    x[:, 3] = x[:, 3] > 0
    return x, 2 * abs(x[:, 0]) + x[:, 1] - x[:, 3] + 0.3 * rng.normal(size=400)


CHANGES = {
    "order of columns": lambda x, rng: x[:, rng.permutation(4)],
    "units": lambda x, rng: x * rng.choice([-1, 1], 4) * 10 ** rng.uniform(-6, 6, 4) + 0.0,
    "a constant column": lambda x, rng: np.insert(x, rng.integers(5), 7.0, 1),
    "a repeated column": lambda x, rng: np.insert(x, rng.integers(5), 3 * x[:, rng.integers(4)], 1),
}


@pytest.mark.parametrize("change", CHANGES)
@settings(max_examples=8)
@given(seed=st.integers(0, 2**31))
def test_the_form_of_the_table_does_not_matter(change, seed):
    x, y = correlated(seed)
    changed = CHANGES[change](x, np.random.default_rng(seed))
    first, second = (cemjax.fit(0, each, y, 2, tol=1e-7) for each in (x, changed))
    assert second.objective == pytest.approx(float(first.objective), abs=1e-4)
    means = cemjax.predict(first.model, x).mean(), cemjax.predict(second.model, changed).mean()
    np.testing.assert_allclose(*means, atol=0.01)


@settings(max_examples=8)
@given(seed=st.integers(0, 2**31))
def test_the_order_of_rows_does_not_matter(seed):
    (x, y), order = correlated(seed), np.random.default_rng(seed).permutation(400)
    first, second = cemjax.fit(0, x, y, 2, tol=1e-7), cemjax.fit(0, x[order], y[order], 2, tol=1e-7)
    # A search keeps the plain run unless another beats it by this much.
    assert second.objective == pytest.approx(float(first.objective), abs=WORTHWHILE / 400)
