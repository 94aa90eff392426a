"""Tables as users hold them: rows pair by position only where no index says otherwise."""

import datetime
import decimal
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from mixtures import random_joint
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import cemjax
from cemjax import plot, predict
from cemjax.data.checks import read
from cemjax.data.folds import number_groups
from cemjax.sklearn import CEMRegressor, log_likelihood_scorer

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(40, 2)), columns=["a", "b"])
Y = pd.DataFrame(rng.normal(size=(40, 3)))
x, y, w = X.to_numpy(), Y[0], pd.Series(np.arange(40) % 4 + 1)
ONE, THREE = (cemjax.Model.from_joint(*random_joint(rng, 2, n), [0, 1]) for n in (3, 5))

TABLES = {
    "pandas": lambda columns: pa.table(columns).to_pandas(),
    "arrow-backed": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "pyarrow": pa.table,
    "record batch": pa.record_batch,
}
each_table = pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)


def regressor():
    return CEMRegressor(1, 0).fit(X, y)


def pipeline():
    return make_pipeline(StandardScaler(), CEMRegressor(1, 0)).fit(X, y)


REORDERED = {
    "weights": lambda: cemjax.fit(0, X, y.to_numpy(), 1, weights=w[::-1]),
    "y and weights": lambda: cemjax.fit(0, x, y, 1, weights=w[::-1]),
    "x has other labels": lambda: read(X.set_axis(X.index + 99), y, w[::-1]),
    "repeated labels": lambda: read(X.set_axis(w), y.set_axis(w)[::-1]),
    "two levels": lambda: read(X.set_axis([w, y]), y.set_axis([w, y])[::-1]),
    "ensemble": lambda: cemjax.fit_ensemble(0, X, y, weights=w[::-1], effort=0.1),
    "groups": lambda: cemjax.cross_validate(0, x, y, [1], groups=w[::-1], folds=2),
    "folds": lambda: cemjax.cross_validate(0, X, y, [1], folds=w[::-1]),
    "bootstrap": lambda: cemjax.bootstrap(0, ONE, X, y, 2, groups=w[::-1]),
    "listed sets": lambda: cemjax.fit_many(0, [X, X], [y, y], 1, weights=[w, w[::-1]]),
    "stream": lambda: cemjax.fit_stream(0, lambda: [(X, y), (X, y, w[::-1])], 1),
    "log_prob": lambda: predict(ONE, X).log_prob(y[::-1]),
    "posterior": lambda: predict(THREE, X).posterior(Y[::-1]),
    "cdf": lambda: predict(THREE, X).marginal(0).cdf(y[::-1]),
    "crps": lambda: predict(ONE, X).crps(y[::-1]),
    "given": lambda: predict(THREE, X).given({0: y[::-1]}),
    "two given": lambda: predict(THREE, x).given({0: y, 1: y[::-1]}),
    "given and y": lambda: predict(THREE, x).given({0: y}).log_prob(Y[[0, 1]][::-1]),
    "density plot": lambda: plot.density(ONE, X, y[::-1], ax=Figure().subplots()),
    "experts plot": lambda: plot.experts(ONE, X, y[::-1], ax=Figure().subplots()),
    "regressor": lambda: CEMRegressor(1, 0).fit(X, y[::-1]),
    "regressor's weights": lambda: CEMRegressor(1, 0).fit(x, y, w[::-1]),
    "score": lambda: regressor().score(X, y[::-1]),
    "log_likelihood": lambda: regressor().log_likelihood(X, y, w[::-1]),
    "distribution": lambda: regressor().predict_distribution(X).cdf(y[::-1]),
    "scorer": lambda: log_likelihood_scorer(pipeline(), X, y[::-1]),
}


@pytest.mark.parametrize("call", REORDERED.values(), ids=REORDERED)
def test_reordered_rows_are_refused(call):
    with pytest.raises(ValueError, match="same index labels in different orders"):
        call()


def test_reordered_validation_rows_are_named():
    with pytest.raises(ValueError, match="validation x and y have the same index labels"):
        cemjax.fit(0, X, y, 1, validation=(X, y[::-1]))


def test_other_labels_pair_by_position_and_stay_out_of_the_tree():
    p = predict(ONE, X)
    for labels in (y.index + 1, y.index.astype(str), [w, w]):
        assert_array_equal(p.log_prob(y.set_axis(labels)), p.log_prob(y))
    assert jax.tree.structure(p) == jax.tree.structure(predict(ONE, X[::-1]))
    # The index of a lone row labels its columns.
    assert predict(ONE, pd.Series([0.0, 1.0])).log_prob(y[1::-1]).shape == (2,)


@each_table
def test_names_numbers_and_nulls(table):
    columns = {
        "real": [0.5, None],
        "whole": [2**60 + 1, None],
        "flag": [True, None],
        "price": [decimal.Decimal("1.25"), None],
        "void": [None, None],
    }
    data = read(table(columns), table(columns)["whole"])
    assert data.names.x == tuple(columns)
    assert data.names.y in (None, ("whole",))
    assert_array_equal(data.x, [[0.5, 2.0**60, 1, 1.25, np.nan], [np.nan] * 5])
    assert_array_equal(data.y, data.x[:, 1:2])
    assert read(table({"a": np.ones(2, np.float32)}), [0, 1]).x.dtype == np.float32


def test_unusual_pandas_columns():
    frame = X.assign(c=pd.arrays.SparseArray(w), d=(w > 1).astype("boolean").mask(w == 4))
    data = read(frame.set_axis(["a", "a", 1, 2], axis=1), pl.Series(y.to_numpy()))
    assert data.names == (("a", "a", "1", "2"), None)
    assert_array_equal(data.x, np.c_[x, w, np.where(w == 4, np.nan, w > 1)])


@each_table
@pytest.mark.parametrize(
    "time", [datetime.datetime(2020, 1, 1), datetime.timedelta(days=1)], ids=["date", "duration"]
)
def test_times_are_refused_with_advice(table, time):
    rows = table({"a": [0.0, 1.0], "b": [time, time]})
    for call in (
        lambda: read(rows, [0, 1]),
        lambda: predict(ONE, rows),
        lambda: CEMRegressor(1, 0).fit(rows, [0, 1]),
    ):
        with pytest.raises(ValueError, match=r"column 'b' holds dates or durations.*Convert"):
            call()
    with pytest.raises(ValueError, match="holds dates or durations"):
        read([0, 1], rows["b"])


@each_table
def test_text_is_refused_by_column(table):
    cities = pa.array([None, "Oslo"])
    for column in (cities, cities.dictionary_encode()):
        with pytest.raises(ValueError, match="row 1, column 'city' is 'Oslo'"):
            read(table({"a": [0.0, 1.0], "city": column}), [0, 1])


def test_a_lazy_table_is_refused():
    with pytest.raises(ValueError, match=r"x\.collect\(\)"):
        read(pl.LazyFrame({"a": [0.0]}), [0])


@each_table
def test_a_null_label_is_missing(table):
    labels = table({"group": ["b", None, "a"]})["group"]
    with pytest.raises(ValueError, match="row 1 is missing"):
        number_groups(read(x[:3], y[:3]), labels)
    assert_array_equal(number_groups(read(x[:3], y[:3], [1, 0, 1]), labels)[0], [1, 0, 0])


@pytest.mark.parametrize(
    "listed", [list, lambda rows: [tuple(row) for row in rows], lambda rows: rows.astype(object)]
)
def test_masks_survive_lists(listed):
    rows = listed(np.ma.masked_equal([[0, 1], [2, -9], [4, 5]], -9))
    for fit in (lambda *data: cemjax.fit(0, *data, 1), CEMRegressor(1, 0).fit):
        with pytest.raises(ValueError, match="row 1, column 1 is NaN or missing"):
            fit(rows, [0, 1, 2])


@pytest.mark.parametrize("dtype", [">i4", ">u4"])
def test_big_endian_integers_keep_their_digits(dtype):
    times = 1_700_000_001 + np.arange(3)
    assert_array_equal(read(times.astype(dtype), times).x[:, 0], times)


def test_arrays_need_no_table_library():
    code = (
        "import sys, numpy as np; from cemjax.data.checks import read;"
        "read(np.ones(2), [0, 1], (1, 1)); assert 'narwhals' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
