"""The shapes that queries accept and return, and what they refuse."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from mixtures import random_joint
from numpy.testing import assert_allclose, assert_array_equal
from samples import compilations

from cemjax import Model, log_prob, predict
from cemjax.tables.columns import Flat, Names

rng = np.random.default_rng(1)
X = pd.DataFrame(rng.normal(size=(5, 2)), columns=["a", "b"])
Y = pd.DataFrame(rng.normal(size=(5, 3)), columns=["u", "v", "w"])
x, y = X["a"].to_numpy(), Y["u"].to_numpy()


@pytest.fixture(scope="module")
def named():
    model = Model.from_joint(*random_joint(rng, 4, 5), inputs=[0, 1])
    return dataclasses.replace(model, names=Names(tuple(X), tuple(Y)))


@pytest.fixture(scope="module")
def narrow():
    return Model.from_joint(*random_joint(rng, 4, 2), inputs=[0])


@pytest.fixture(scope="module")
def flat(narrow):
    return dataclasses.replace(narrow, flat=Flat(True, True))


@pytest.mark.parametrize("rows", [(), (0,), (1,), (4,), (2, 3)])
def test_shapes(named, flat, rows):
    for p, axis in (
        (predict(named, np.zeros((*rows, 2))), (3,)),
        (predict(flat, np.zeros(rows)), ()),
    ):
        assert p.shape == p.log_prob(p.mean()).shape == rows
        assert p.weights.shape == (*rows, 4)
        assert p.means.shape == (*rows, 4, *axis)
        assert p.covariances.shape == (4, *axis, *axis)
        assert p.mean().shape == p.cdf(p.mean()).shape == rows + axis
        assert p.covariance().shape == rows + axis + axis
        assert p.quantile([0.1, 0.9]).shape == (2, *rows, *axis)
        assert isinstance(p.mean(), jax.Array)


def test_no_rows_under_jit(flat):
    assert jax.jit(lambda x: predict(flat, x).std())(np.zeros(0)).shape == (0,)


def test_one_column_may_be_flat(narrow, flat):
    expected = log_prob(flat, x, y)
    for inputs in x, x[:, None], x.tolist():
        for outputs in y, y[:, None]:
            assert_array_equal(log_prob(narrow, inputs, outputs), expected)
    assert_array_equal(log_prob(flat, X[["a"]], Y[["u"]]), expected)


def test_grids(flat):
    expected = np.array([log_prob(flat, x, value) for value in y])
    assert_allclose(log_prob(flat, x[None, :], y[:, None]), expected, rtol=1e-6)
    assert_allclose(log_prob(flat, x[:, None], y[None, :]), expected.T, rtol=1e-6)
    assert_allclose(log_prob(flat, x, y[:3, None]), expected[:3], rtol=1e-6)
    traced = jax.jit(log_prob)(flat, x, y[:3, None])
    assert_allclose(traced, expected[:3], rtol=1e-5)


def test_a_stray_axis_makes_no_grid(flat):
    for inputs, outputs in (x, y[:, None]), (x[:, None], y):
        with pytest.raises(ValueError, match="pair every y with every x"):
            log_prob(flat, inputs, outputs)


def test_names(named):
    p = predict(named, X)
    rest = p.given({"v": Y["v"]}).marginal(["w"])
    assert_array_equal(rest.mean(), p.given({1: Y["v"].to_numpy()}).marginal([-1]).mean())
    assert repr(rest) == "Mixture(shape=(5,), n_components=4, outputs=['w'])"
    assert_array_equal(predict(named, X.iloc[2]).mean(), p.mean()[2])


def test_new_row_counts_compile_nothing(flat):
    predict(flat, np.zeros(9000)).mean()
    with compilations() as seen:
        for n_rows in 9001, 20_000, 150_000:
            predict(flat, np.zeros(n_rows)).mean()
    assert seen == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: predict(m, Y.to_numpy()), r"x must have 2 columns.*\(5, 3\)"),
        (lambda m: predict(m, X[["b", "a"]]), "columns of x are in another order"),
        (lambda m: predict(m, X[["b", "a"]].iloc[0]), "columns of x are in another order"),
        (lambda m: predict(m, X.rename(columns={"a": "c"})), "columns of x differ"),
        (lambda m: predict(m, [[0, 0], [0, np.inf]]), "x must be finite.*row 1, column 'b'"),
        (lambda m: predict(m, [[0, "1"]]), "x must hold real numbers"),
        (lambda m: predict(jax.tree.map(lambda a: a[None], m), X), r"result\[i\].*vmap"),
        (lambda m: log_prob(m, X, Y[:4]), r"y has rows of shape \(4,\)"),
        (lambda m: log_prob(m, X, Y[["v", "u", "w"]]), "columns of y are in another order"),
        (lambda m: log_prob(m, X, Y.assign(v=np.nan)), "y must.*row 0, column 'v' is NaN"),
        (lambda m: predict(m, X).quantile([0.5, np.nan]), r"q must lie in \[0, 1\]; got nan"),
        (lambda m: predict(m, X).interval(90), r"level must lie in \[0, 1\]; got 90"),
        (lambda m: predict(m, X).highest_density_region(0.9), "needs one output"),
        (lambda m: predict(m, X).sample(0.5), "key must be"),
        (lambda m: predict(m, X).sample(0, -1), "shape must"),
        (lambda m: predict(m, X).marginal([3]), "outputs refers to column 3"),
        (lambda m: predict(m, X).marginal(["u", 0]), "more than once"),
        (lambda m: predict(m, X).marginal([]), "at least one"),
        (lambda m: predict(m, X).given({"z": 0}), "values refers to column 'z'"),
        (lambda m: predict(m, X).given({0: y[:4]}), r"values\[0\] has rows of shape \(4,\)"),
        (lambda m: predict(m, X).given(Y), "leaves none"),
    ],
)
def test_refusals(named, call, message):
    with pytest.raises(ValueError, match=message):
        call(named)
