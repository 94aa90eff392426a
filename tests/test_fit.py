"""The interface of `fit`: options, results, transformations and the input edge."""

import pickle
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from samples import compilations, score, unconverged, wave

import cemjax
from cemjax import ConvergenceWarning, Prior, Status
from cemjax._backend import hardware
from cemjax._backend.keys import read_key
from cemjax.fitting import single

X, Y = wave()
START = cemjax.initialize(0, X, Y, 4, n_init=1)
FRAME = pd.DataFrame(X, columns=["speed", "load $1"])


@pytest.fixture(scope="module")
def result():
    return cemjax.fit(0, X, Y, 4)


def test_every_figure_is_the_returned_models(result):
    n_iter, history = int(result.n_iter), result.history
    assert (result.status, result.converged) == (Status.CONVERGED, True)
    assert result.message == Status.CONVERGED.message
    assert result.log_likelihood == pytest.approx(score(result.model, X, Y), abs=1e-5)
    start = cemjax.initialize(0, X, Y, 4)
    assert history.log_likelihood[0] == pytest.approx(score(start, X, Y), abs=1e-5)
    for series, last in zip(history, (result.objective, result.log_likelihood, result.n_passes)):
        assert series.shape == (1001,)
        np.testing.assert_array_equal(series[n_iter:], last)
    deviance = -2 * 2000 * float(result.log_likelihood)
    assert result.bic == pytest.approx(deviance + 34 * np.log(2000), abs=0.01)
    assert result.aic == pytest.approx(deviance + 68, abs=0.01)
    h = cemjax.responsibilities(result.model, X, Y)
    np.testing.assert_allclose(result.shares, h.mean(0), atol=1e-5)


def test_a_fitted_model_touches_its_export(result):
    exported = cemjax.Model.from_parameters(result.model.parameters())
    assert abs(cemjax.bound(exported, result.model, X, Y)) < 0.05


def test_new_values_compile_nothing(result):
    x, y = wave(1900, seed=1)
    key = jax.random.key(5)
    jax.random.key_data(key)
    with compilations() as seen:
        cemjax.fit(key, x, y, 4, tol=1e-4, prior=Prior(slope=2.0), weights=np.ones(1900), n_init=2)
        cemjax.fit(1, X, Y, 4, prior=Prior.flat(), init=result.model)
    assert seen == []
    with compilations() as seen:
        jax.jit(lambda a: a + 1)(0)
    assert len(seen) == 1


def test_seeds_and_keys_agree(result):
    for key in (0, jax.random.key(0), jax.random.PRNGKey(0), np.int64(0)):
        assert cemjax.fit(key, X, Y, 4).objective == result.objective
    assert cemjax.fit(1, X, Y, 4).history.objective[0] != result.history.objective[0]


def test_keys_of_other_kinds_are_told_apart():
    starts, draws = set(), set()
    for impl in ("rbg", "unsafe_rbg"):
        for key in (jax.random.key(seed, impl=impl) for seed in (1, 2)):
            model = cemjax.initialize(key, X, Y, 4, n_init=1)
            starts.add((impl, model.gates.coefficients.sum().item()))
            draws.add((impl, cemjax.predict(START, X[:1]).sample(key).item()))
    assert len(starts) == len(draws) == 4
    assert len({read_key(jax.random.key(k, impl="rbg")).generator().random() for k in (1, 2)}) == 2


def test_more_starts_never_score_lower():
    x, y = wave(seed=2)
    y = y + np.sin(3 * x[:, 1])
    n_optima = []
    for key in range(8):
        results = [cemjax.fit(key, x, y, 4, n_init=n) for n in range(1, 7)]
        objectives = [float(each.objective) for each in results]
        assert objectives == sorted(objectives)
        assert results[-1].log_likelihood == pytest.approx(score(results[-1].model, x, y), abs=1e-5)
        n_optima.append(len(set(objectives)))
    assert any(1 < count < 6 for count in n_optima)


def test_runs_side_by_side_end_as_they_do_in_turn():
    """Each takes many calls here, and they do not end in the same one."""
    found = []
    for n_threads in (1, 3):
        with hardware.forced(hardware.CPU._replace(n_threads=n_threads, work_per_call=10**7)):
            found.append(cemjax.fit(0, X, Y, 4, n_init=5))
    assert found[0].n_passes > 20
    jax.tree.map(np.testing.assert_array_equal, *found)


def test_a_warm_start_begins_at_its_model_whatever_the_new_data(result):
    x, y = wave(seed=1)
    x, y = 0.5 * x + 1, y[::-1] + 0.3
    with unconverged():
        warm = cemjax.fit(0, x, y, 4, init=result.model)
    assert warm.history.log_likelihood[0] == pytest.approx(score(result.model, x, y), rel=1e-4)


def test_validation_stops_early_and_keeps_the_best():
    (x, y), held_out = wave(60), wave(60, seed=1)
    result = cemjax.fit(0, x, y, 8, prior=Prior.flat(), validation=held_out)
    with unconverged():
        overfitted = cemjax.fit(0, x, y, 8, prior=Prior.flat())
    assert (result.status, result.converged) == (Status.STOPPED_EARLY, True)
    assert result.validation_log_likelihood == pytest.approx(
        score(result.model, *held_out), abs=1e-4
    )
    assert result.log_likelihood == pytest.approx(score(result.model, x, y), abs=1e-4)
    assert result.validation_log_likelihood > score(overfitted.model, *held_out) + 1


def test_running_out_of_iterations_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter") as caught:
        result = cemjax.fit(0, X, Y, 4, tol=0)
    assert caught[0].filename == __file__
    assert (result.status, result.converged, result.n_iter) == (Status.MAX_ITER, False, 1000)


def test_an_emptied_component_warns(result):
    theta = result.model.parameters()
    theta.nu[0] += 1e3
    with pytest.warns(ConvergenceWarning, match="almost no rows"):
        emptied = cemjax.fit(
            0, X, Y, 4, init=cemjax.Model.from_parameters(theta), prior=Prior.flat()
        )
    assert (emptied.status, emptied.converged) == (Status.EMPTY_COMPONENT, False)
    assert emptied.log_likelihood == pytest.approx(score(emptied.model, X, Y), abs=1e-3)
    beyond = np.random.default_rng(0).uniform(-50, 50, (2000, 2))
    assert cemjax.responsibilities(emptied.model, beyond)[:, 0].max() < 1e-15


def test_fit_works_under_jit_and_vmap(result):
    @jax.jit
    @jax.vmap
    def fit(key, y, slope):
        return cemjax.fit(key, X.astype(np.float32), y, 4, prior=Prior(slope=slope), n_init=2)

    ys = np.stack([Y, np.where(np.arange(2000) == 7, np.nan, Y), Y])
    batch = fit(jnp.zeros(3, int), ys, jnp.array([0.5, 0.5, -1]))
    expected = cemjax.fit(0, X, Y, 4, prior=Prior(slope=0.5), n_init=2)
    assert batch[0].objective == pytest.approx(float(expected.objective), abs=1e-3)
    assert list(batch.status) == [Status.CONVERGED, Status.INVALID_INPUT, Status.INVALID_INPUT]


def test_dtype_follows_the_data(x64):
    for dtype in (np.float32, np.float64):
        result = cemjax.fit(0, X.astype(dtype), Y.astype(dtype), 4)
        assert {leaf.dtype for leaf in jax.tree.leaves(result.model)} == {np.dtype(dtype)}
        assert result.converged


def test_threads_match_the_device_loop(monkeypatch):
    x, y = wave(20_011)
    weights = np.random.default_rng(0).integers(3, size=len(y))
    histories = []
    for threshold in (0, np.inf):
        monkeypatch.setattr(single, "WORTH_THREADS", threshold)
        result = cemjax.fit(0, x, y, 4, weights=weights)
        expected = np.average(cemjax.log_prob(result.model, x, y), weights=weights)
        assert result.log_likelihood == pytest.approx(expected, abs=1e-5)
        histories.append(result.history.objective[:8])
    np.testing.assert_allclose(*histories, atol=1e-4)


@pytest.mark.parametrize(
    "convert",
    [
        lambda a: a.tolist(),
        lambda a: a.astype(np.int16),
        lambda a: a.astype(np.uint64),
        lambda a: a.astype(object),
        np.asfortranarray,
        np.ma.masked_invalid,
        jnp.asarray,
        lambda a: np.broadcast_to(a, a.shape),
        lambda a: (pd.DataFrame if a.ndim == 2 else pd.Series)(a).astype("Int64"),
    ],
)
def test_any_numeric_container_gives_the_same_fit(convert):
    x, y = np.round(100 * X) + 300, np.round(100 * Y) + 300
    found, expected = cemjax.fit(0, convert(x), convert(y), 4), cemjax.fit(0, x, y, 4)
    assert found.objective == pytest.approx(float(expected.objective), abs=1e-3)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": changed(X, (5, 1), np.nan)}, "x must be finite, but row 5, column 1 is NaN"),
        ({"y": changed(Y, 9, np.inf)}, "y must be finite, but row 9 is infinite"),
        ({"y": np.ma.masked_where(np.arange(2000) == 3, Y)}, "row 3 is NaN or missing"),
        ({"y": FRAME.astype("Float64").mask(X[4, 0] == FRAME)}, "row 4, column 'speed'"),
        ({"y": FRAME.assign(city="Oslo")}, "row 0, column 'city' is 'Oslo'"),
        ({"x": X.astype(str)}, "x must hold real numbers"),
        ({"y": Y + 1j}, "y must hold real numbers, but holds complex"),
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"x": X[:, :0]}, "at least one column"),
        ({"x": X[None]}, "x must have shape"),
        ({"x": FRAME, "y": pd.Series(Y)[::-1]}, "same index labels in different orders"),
        ({"y": Y[1:]}, "same number of rows"),
        ({"x": X * 1e60}, "Column 0 of x is too large or too small"),
        ({"y": Y * 1e-60}, "Column 0 of y is too large or too small"),
        ({"weights": changed(np.ones(2000), 2, -1)}, "weights must not be negative, but row 2"),
        ({"weights": np.zeros(2000)}, "all zero"),
        ({"weights": np.ones(3)}, "weights must have shape"),
        ({"n_components": 0}, "n_components must be an integer of at least 1"),
        ({"n_components": 2.5}, "n_components must be an integer"),
        ({"n_components": 5000}, "over the limit of 1024"),
        ({"x": np.broadcast_to(0.0, (2000, 5000))}, "limit of 256 for full gates"),
        ({"key": None}, "key must be"),
        ({"gate": "quadratic"}, "gate must be one of"),
        ({"method": "sgd"}, "method must be one of"),
        ({"tol": -1}, "tol must be"),
        ({"anneal": 0}, "anneal must be in"),
        ({"prior": Prior(slope=-1)}, "prior.slope must be"),
        ({"init": cemjax.initialize(0, X, Y, 2, n_init=1)}, "init has 2 components"),
        ({"validation": (X[:, :1], Y)}, "validation must have 2 input"),
        ({"x": FRAME, "validation": (FRAME.iloc[:, ::-1], Y)}, "in another order"),
    ],
)
def test_bad_input_is_named_before_anything_compiles(arguments, message):
    with compilations() as seen, pytest.raises(ValueError, match=message):
        cemjax.fit(**{"key": 0, "x": X, "y": Y, "n_components": 7, **arguments})
    assert seen == []


def test_summary_reports_in_the_users_units_and_names():
    x = FRAME * [10, 1] + [50, 0]
    result = pickle.loads(pickle.dumps(cemjax.fit(0, x, pd.Series(Y, name="wear"), 4)))
    _, _, experts, gates = result.summary().split("\n\n")
    assert "evaluated at the MAP estimate" in result.summary()
    assert experts.startswith("Experts for wear")
    slopes = np.array(experts.splitlines()[3].split()[1:], float)
    np.testing.assert_allclose(slopes, result.model.parameters().Gamma[:, 0, 0], rtol=1e-4)

    assert gates.splitlines()[-1].startswith("  load $1^2")
    table = np.array([line.split()[-3:] for line in gates.splitlines()[2:]], float)
    a, b, base = 52.0, 0.5, int(result.shares.argmax())
    log_weights = np.log(cemjax.predict(result.model, [[a, b]]).weights[0])
    expected = np.delete(log_weights - log_weights[base], base)
    np.testing.assert_allclose([1, a, b, a * a, a * b, b * b] @ table, expected, atol=0.02)
    assert len(repr(result)) < 160


def test_a_bar_shows_only_when_asked_and_changes_nothing(capsys):
    result = cemjax.fit(0, X, Y, 4, n_init=1)
    assert capsys.readouterr().err == ""
    assert cemjax.fit(0, X, Y, 4, n_init=1, progress=True).objective == result.objective
    assert f"{result.n_passes} passes" in capsys.readouterr().err


def test_ctrl_c_stops_a_fit_that_would_not_end():
    script = (
        "import signal, cemjax, numpy as np;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "x = np.random.default_rng(0).normal(size=(4000, 2));"
        "cemjax.fit(0, x[:, 0], x[:, 1], 2, tol=0, max_iter=10**6, progress=True)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as process:
        try:
            shown = b""
            while shown.count(b"passes/s") < 3 and process.poll() is None:
                shown += process.stderr.read1()
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()


def test_public_names_exist_and_importing_changes_no_setting():
    assert all(hasattr(cemjax, name) for name in cemjax.__all__)
    script = (
        "import jax; before = dict(jax.config.values); import cemjax;"
        "assert before.items() <= jax.config.values.items()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
