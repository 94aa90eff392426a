"""Tables with categories and gaps, against the same fits on dummies made by pandas."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from fitters import coarse_trend
from samples import unconverged

import cemjax
from cemjax import Prior, Support, UnseenValueWarning
from cemjax.sklearn import CEMRegressor

EFFECTS = {"north": 0.0, "south": 1.5, "$west_1$": -2.0, None: 0.7}


def survey(n_rows=2000, seed=0):
    rng = np.random.default_rng(seed)
    region = rng.choice(list(EFFECTS), n_rows, p=[0.5, 0.3, 0.15, 0.05])
    age, has_age = rng.uniform(20, 60, n_rows), rng.random(n_rows) < 0.9
    y = np.where(has_age, abs(age - 35) / 5, -1) + [EFFECTS[each] for each in region]
    frame = pd.DataFrame(
        {"region": region, "age": np.where(has_age, age, np.nan), "owns": rng.random(n_rows) < 0.4}
    )
    return frame, y + 0.3 * rng.normal(size=n_rows)


(FRAME, Y), (TEST, Y_TEST) = survey(), survey(seed=1)
INPUTS = ["region=$west_1$", "region=south", "region missing", "age", "age missing", "owns"]
BEST = -np.log(0.3 * np.sqrt(2 * np.pi * np.e))


@pytest.fixture(scope="module")
def result():
    return cemjax.fit(0, FRAME, Y, 3)


def means(model, frame):
    return np.asarray(cemjax.predict(model, frame).mean())


def test_a_raw_table_is_encoded_as_pandas_would_and_fitted(result):
    model, dummies = result.model, pd.get_dummies(TEST.region, dummy_na=True)
    assert (model.names.x, model.input_names) == (tuple(FRAME), INPUTS)
    expected = [
        *dummies.to_numpy().T[[0, 2, 3]],
        TEST.age.fillna(FRAME.age.median()),
        TEST.age.isna(),
        TEST.owns,
    ]
    np.testing.assert_allclose(model.encode(TEST), np.transpose(expected), atol=0.05)
    assert cemjax.log_prob(model, TEST, Y_TEST).mean() > BEST - 0.05
    traced = jax.jit(lambda model, x: cemjax.predict(model, x).mean())(model, model.encode(TEST))
    np.testing.assert_allclose(traced, means(model, TEST), atol=1e-4)
    assert means(model, TEST.iloc[3]) == pytest.approx(means(model, TEST)[3], abs=1e-5)


def test_gates_read_levels_but_never_multiply_them(result):
    summary = result.summary()
    assert "age^2" in summary
    assert "region=south" in summary
    assert not any(term in summary for term in ("south *", "* region", "missing^2", "owns^2"))
    assert result.model.n_parameters == 3 * (7 + 1) + 2 * (7 + 2)
    copy = cemjax.Model.from_parameters(result.model.parameters(), like=result.model)
    np.testing.assert_allclose(means(copy, TEST), means(result.model, TEST), atol=2e-3)


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.Table.from_pandas,
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.astype(object),
        lambda frame: frame.astype(
            {"region": pd.CategoricalDtype(["south", "unused", "north", "$west_1$"])}
        ),
        lambda frame: pl.from_pandas(frame).with_columns(pl.col("region").cast(pl.Categorical)),
    ],
)
def test_the_library_and_the_dtypes_change_nothing(result, convert):
    np.testing.assert_array_equal(means(result.model, convert(TEST)), means(result.model, TEST))
    assert cemjax.fit(0, convert(FRAME), Y, 3).objective == result.objective


def test_an_integer_categorical_has_levels_whatever_its_dtype_at_a_query():
    codes = FRAME.region.map({"north": 7, "south": 1, "$west_1$": 4}).fillna(2).astype(int)
    model = cemjax.initialize(0, FRAME.assign(region=codes.astype("category")), Y, 3, n_init=1)
    assert model.input_names[:3] == ["region=1", "region=2", "region=4"]
    found = [model.encode(FRAME.assign(region=codes.astype(kind))) for kind in (int, float, str)]
    np.testing.assert_array_equal(
        found, [model.encode(FRAME.assign(region=codes.astype("category")))] * 3
    )


def test_what_training_never_saw_is_typical_and_warns_once(result):
    odd = TEST[:4].assign(region="east", owns=[None, True, None, None])
    with pytest.warns(UnseenValueWarning, match=r"'region' \('east'\); 'owns' \(a gap\)") as seen:
        found = means(result.model, odd)
    assert len(seen) == 1
    typical = odd.assign(region="north", owns=[False, True, False, False])
    np.testing.assert_array_equal(found, means(result.model, typical))


def test_raw_codes_are_never_taken_for_encoded_inputs(result):
    with pytest.raises(ValueError, match="lost its levels"):
        cemjax.predict(jax.device_put(result.model), FRAME)
    with pytest.raises(ValueError, match=r"lie in \[0, 1\]"):
        cemjax.predict(result.model, result.model.encode(FRAME) + 1)
    codes = pd.DataFrame({"owns": pd.Categorical(1 - FRAME.owns)})  # where 1 is the commoner
    model = cemjax.initialize(0, codes, Y, 1, n_init=1)
    np.testing.assert_array_equal(model.encode(codes), codes.to_numpy(float))


def test_levels_do_not_change_with_gaps_or_merge_by_rounding():
    codes = pd.Categorical(FRAME.owns * 1e-9 + 0.5)
    frame = pd.DataFrame({"band": pd.cut(FRAME.age, [0, 30, 40, 99]), "code": codes})
    model = cemjax.initialize(0, frame, Y, 1, n_init=1)
    np.testing.assert_array_equal(
        model.encode(frame.dropna()), model.encode(frame)[FRAME.age.notna()]
    )
    np.testing.assert_array_equal(model.encode(frame)[:, -1], FRAME.owns)


def test_a_column_that_was_all_gaps_is_ignored_whatever_it_comes_to_hold():
    with unconverged():
        result = cemjax.fit(0, FRAME.assign(note=None), Y, 1)
    with pytest.warns(UnseenValueWarning, match="'note'"):
        found = means(result.model, TEST.assign(note="late"))
    np.testing.assert_array_equal(found, means(result.model, TEST.assign(note=np.nan)))
    assert "note" not in result.summary()


def test_copies_and_refits_are_saved_with_their_columns(result, tmp_path):
    model, inputs = result.model, result.model.encode(FRAME)
    with unconverged():
        refit = cemjax.fit(0, inputs, Y, 3, init=model, max_iter=0).model
    for each in (refit, cemjax.Model.from_parameters(model.parameters(), like=model)):
        cemjax.save(tmp_path / "model", each)
        loaded = cemjax.load(tmp_path / "model")
        assert loaded.input_names == INPUTS
        np.testing.assert_allclose(means(loaded, TEST), means(model, TEST), atol=0.01)


def test_rows_of_no_weight_add_no_level(result):
    extra = pd.concat([FRAME, TEST[:20].assign(region="east", owns=None)])
    found = cemjax.fit(0, extra, np.r_[Y, Y_TEST[:20]], 3, weights=np.arange(2020) < 2000)
    assert found.model.schema == result.model.schema


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([f"id{k}" for k in range(2000)], "Column 'odd' of x looks like identifiers"),
        ([f"${k % 90},250.50" for k in range(2000)], "Column 'odd' of x holds numbers as text"),
        (
            [k / 7 if k % 50 else "n/a" for k in range(2000)],
            "Column 'odd' of x holds numbers as text",
        ),
        (
            [f"2020-03-{1 + k % 28:02}" for k in range(2000)],
            "Column 'odd' of x holds dates or times as text",
        ),
        (
            [f"{1 + k % 28} Mar 2020" for k in range(2000)],
            "Column 'odd' of x holds dates or times as text",
        ),
        (pd.date_range("2020-01-01", periods=2000), "column 'odd' holds dates"),
    ],
)
def test_columns_that_are_not_categories_are_refused(column, message):
    with pytest.raises(ValueError, match=message):
        cemjax.fit_ensemble(0, FRAME.assign(odd=column), Y)


def test_too_many_levels_are_refused_by_name():
    frame = pd.DataFrame({"zip": [f"z{k // 3}" for k in range(6000)]})
    with pytest.raises(ValueError, match=r"1999 inputs.*Column 'zip'"):
        cemjax.fit(0, frame, np.arange(6000), 2)


def test_streams_batches_and_resamples_keep_one_schema(result):
    order = np.lexsort([FRAME.age, FRAME.region.fillna("z")])  # so that levels and gaps come late
    parts = [(FRAME.iloc[rows], Y[rows]) for rows in np.split(order, [20, 1500])]
    streamed = cemjax.fit_stream(0, parts.copy, 1, prior=Prior.flat())
    line = np.c_[np.ones(2000), result.model.encode(FRAME)]
    np.testing.assert_allclose(
        means(streamed.model, FRAME), line @ np.linalg.lstsq(line, Y)[0], atol=1e-3
    )
    fits = cemjax.fit_many(0, [FRAME, FRAME.dropna()], [Y, Y[FRAME.dropna().index]], 1)
    resamples = cemjax.bootstrap(0, fits[0].model, FRAME, Y, 2)
    for model in (streamed.model, fits[1].model, resamples[1].model):
        assert model.input_names == INPUTS
    assert resamples[1].model.parameters().Gamma[0, 0, 1] == pytest.approx(1.5, abs=0.2)


def test_a_part_reads_all_the_levels_of_a_column_that_it_names():
    options = {"gate_inputs": ["age"], "expert_inputs": [0], "gate": "diagonal", "n_init": 1}
    model = cemjax.initialize(0, FRAME, Y, 3, **options)
    assert (model.gate_inputs, model.expert_inputs) == ((1,), (0,))
    assert (model.parameters().Gamma[0, 0] != 0).tolist() == [True] * 3 + [False] * 3
    assert model.gates.coefficients.shape == (3, 4)


@coarse_trend()
def test_an_ensemble_takes_the_table_as_it_comes(tmp_path):
    regressor = CEMRegressor(random_state=0, effort=0.15).fit(FRAME, np.exp(Y))
    assert regressor.log_likelihood(TEST, np.exp(Y_TEST)) + Y_TEST.mean() > BEST - 0.08
    cemjax.save(tmp_path / "model.npz", regressor.model_)
    loaded = cemjax.load(tmp_path / "model.npz")
    assert (loaded.schema, loaded.support) == (regressor.model_.schema, Support(low=0))
    np.testing.assert_array_equal(means(loaded, TEST), means(regressor.model_, TEST))


@coarse_trend()
def test_only_an_ensemble_takes_gaps_in_an_array():
    x, test = FRAME.age.to_numpy(), TEST.age.to_numpy()
    with pytest.raises(ValueError, match=r"is NaN or missing\. A model that is fitted to a table"):
        cemjax.fit(0, x, Y, 2)
    model = cemjax.fit_ensemble(0, x, Y, effort=0.15).model
    own = Y[np.isnan(x)]
    error = own.std() / len(own) ** 0.5
    assert means(model, test)[np.isnan(test)] == pytest.approx(own.mean(), abs=2 * error)
    np.testing.assert_array_equal(means(model, model.encode(test)), means(model, test))


def test_only_terms_that_exist_are_counted_and_shown(rng):
    level = rng.integers(5, size=1000)
    dummies, y = 3 + 2 * np.eye(5)[level][:, 1:], level + rng.normal(size=1000) * (1 + level)
    with unconverged():
        result = cemjax.fit(0, dummies, y, 2)
    assert result.model.n_parameters == 17
    assert result.aic == pytest.approx(34 - 2000 * float(result.log_likelihood), rel=1e-6)
    lines = result.summary().partition("log-odds against component ")[2].splitlines()
    odds = np.array([float(line.split()[-1]) for line in lines[2:]])
    weights = np.asarray(cemjax.responsibilities(result.model, dummies))
    expected = np.log(weights[:, 0] / weights[:, 1]) * (2 * int(lines[0]) - 1)
    np.testing.assert_allclose(odds[0] + dummies @ odds[1:], expected, atol=0.01)
    unknown = dataclasses.replace(result.model, aliases=0 * result.model.aliases)
    assert unknown.n_parameters == 27


def test_plots_name_the_levels(result):
    from cemjax import plot

    ax = plot.experts(result.model, FRAME, Y, input="region")
    ticks = ax.get_xticklabels()
    assert [tick.get_text() for tick in ticks] == ["north", "$west_1$", "south", "missing"]
    assert not ticks[1].get_parse_math()
    assert plot.density(result.model, FRAME, Y, input="age").get_xlabel() == "age"
    plot.plt.close("all")


def test_models_that_code_levels_differently_are_not_mixed_up():
    fewer = (FRAME.region != "north") | (FRAME.index < 100)
    model, other = (cemjax.fit(0, FRAME[k], Y[k], 1).model for k in (FRAME.index >= 0, fewer))
    with pytest.raises(ValueError, match="code x or y differently"):
        cemjax.bound(model, other, FRAME, Y)
    with pytest.raises(ValueError, match="init has lost its levels"):
        cemjax.fit(0, FRAME[fewer], Y[fewer], 1, init=jax.device_get(model))
