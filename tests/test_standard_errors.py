"""Standard errors, against least squares, logistic regression and simulation."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import special

import cemjax
from cemjax import Prior


def two_lines(rng, shape=(500,), gap=1.0):
    x = rng.uniform(0, 2, (*shape, 2))
    is_steep = rng.logistic(size=shape) < 2 * x[..., 0] - 2
    means = np.where(is_steep, gap + 2 * x[..., 0], -gap - x[..., 0])
    return x, means + 0.5 * rng.normal(size=shape), is_steep


def in_brackets(summary, term):
    return [float(each) for each in re.findall(rf"^  {term} .*\((.*)\)$", summary, re.MULTILINE)]


@pytest.mark.parametrize("prior", [None, Prior.flat()])
def test_one_component_has_those_of_least_squares(prior, rng):
    x = rng.normal(size=(100, 2)) @ [[1, 30], [0, 20]] + [5, 1e4]
    y = x @ [2, 0.1] + rng.normal(size=100)
    design = np.c_[np.ones(100), x]
    variance = np.linalg.lstsq(design, y)[1][0] / 97
    model = cemjax.fit(0, x, y, 1, prior=prior).model
    errors = cemjax.standard_errors(model, x, y, prior=prior)
    expected = np.sqrt(variance * np.diag(np.linalg.inv(design.T @ design)))
    np.testing.assert_allclose(np.append(errors.nu, errors.Gamma), expected, rtol=1e-3)
    assert errors.Omega / model.parameters().Omega == pytest.approx(np.sqrt(2 / 97), rel=0.02)
    assert np.isnan(errors.mu).all()


def test_each_of_two_far_lines_has_those_of_its_own_least_squares(rng):
    x, y, is_steep = two_lines(rng, (40,), gap=10)
    model = cemjax.fit(0, x, y, 2, gate="constant", prior=Prior.flat()).model
    errors = cemjax.standard_errors(model, x, y, prior=Prior.flat())
    design = np.c_[np.ones(40), x][is_steep]
    variance = np.linalg.lstsq(design, y[is_steep])[1][0] / (is_steep.sum() - 3)
    expected = np.sqrt(variance * np.diag(np.linalg.inv(design.T @ design)))
    steep = model.parameters().nu.argmax()
    np.testing.assert_allclose(
        np.append(errors.nu[steep], errors.Gamma[steep]), expected, rtol=0.01
    )


def test_gates_between_far_lines_have_those_of_logistic_regression(rng):
    x, y, is_steep = two_lines(rng, gap=10)
    design, beta = np.c_[np.ones(500), x], np.zeros(3)
    for _ in range(10):
        p = special.expit(design @ beta)
        covariance = np.linalg.inv(design.T * p * (1 - p) @ design)
        beta += covariance @ design.T @ (is_steep - p)
    table = pd.DataFrame(x, columns=["dose", "age"])
    summary = cemjax.fit(0, table, y, 2, gate="linear", prior=Prior.flat()).summary(table, y)
    found = [in_brackets(summary, term)[-1] for term in ("intercept", "dose", "age")]
    np.testing.assert_allclose(found, np.sqrt(np.diag(covariance)), rtol=0.01)
    sizes = is_steep.sum(), (~is_steep).sum()
    assert (
        min(abs(in_brackets(summary, "noise sd")[0] * np.sqrt(2 * n) - 0.5) for n in sizes) < 0.05
    )


def test_an_expert_without_noise_leaves_the_errors_of_another_alone(rng):
    x, y, is_steep = two_lines(rng, gap=10)
    y = np.where(is_steep, y, 0)
    model = cemjax.fit(0, x, y, 2, gate="linear").model
    design = np.c_[np.ones(500), x][is_steep]
    variance = np.linalg.lstsq(design, y[is_steep])[1][0] / (len(design) - 3)
    expected = np.sqrt(variance * np.diag(np.linalg.inv(design.T @ design)))[1:]
    found = cemjax.standard_errors(model, x, y).Gamma[model.parameters().nu.argmax(), 0]
    np.testing.assert_allclose(found, expected, rtol=0.03)


def test_intervals_for_two_lines_cover_as_they_should(rng):
    covered = []
    for x, y, _ in zip(*two_lines(rng, (150, 500))):
        model = cemjax.fit(0, x, y, 2, gate="linear").model
        theta, errors = model.parameters(), cemjax.standard_errors(model, x, y)
        order = theta.nu[:, 0].argsort()
        found, error = (np.c_[each.nu, each.Gamma[:, 0]][order] for each in (theta, errors))
        covered.append(abs(found - [[-1, -1, 0], [1, 2, 0]]) < 1.96 * error)
    assert 0.92 < np.mean(covered) < 0.97


def test_other_rows_than_those_fitted_are_refused(rng):
    x, y, _ = two_lines(rng)
    result = cemjax.fit(0, x, y, 2, gate="linear")
    with pytest.raises(ValueError, match="not at an optimum"):
        cemjax.standard_errors(result.model, x, y + 0.3)
    with pytest.raises(ValueError, match="same rows and weights"):
        result.summary(x, y, weights=np.full(500, 2))
    with pytest.raises(ValueError, match="one Model"):
        cemjax.standard_errors(result, x, y)
    wide = cemjax.initialize(0, x := rng.normal(size=(500, 40)), y, 3, n_init=1)
    with pytest.raises(ValueError, match="over the limit of 2048"):
        cemjax.standard_errors(wide, x, y)
