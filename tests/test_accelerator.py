"""What a GPU or TPU would be given: its profile, forced on whatever device there is."""

import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from samples import compilations, unconverged, wave

import cemjax
from cemjax._backend import hardware, programs
from cemjax._backend.trees import is_traced
from cemjax.fitting import batching, stream

X, Y = wave(500)
PROFILE = hardware.ACCELERATOR._replace(block_floats=2**20)


def assert_portable(text):
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
    assert not re.search(r"lapack|callback|stablehlo\.(send|recv|infeed|outfeed)|xf64", text)
    return products


@pytest.fixture
def lowered(monkeypatch):
    """The text, for CUDA and TPU, of each program that is run under an accelerator's profile."""
    fetch, texts = programs._fetch, {}

    def fetch_and_lower(key, *others):
        jitted = fetch(key, *others)

        def call(*arguments):
            is_new = hardware.current().is_accelerator and key not in texts
            if is_new and not is_traced(arguments):
                traced = jitted.trace(*arguments)
                texts[key] = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
            return jitted(*arguments)

        return call

    monkeypatch.setattr(programs, "_fetch", fetch_and_lower)
    return texts


@pytest.fixture(scope="module")
def model():
    return cemjax.fit(0, X, Y, 4).model


def ensemble_score(_):
    x, y = wave(1500)
    y = x[:, 0] + y / 10
    return cemjax.log_prob(cemjax.fit_ensemble(0, x[:150], y[:150], effort=0.15).model, x, y).mean()


def queries(model):
    p = cemjax.predict(model, X[:50])
    region = np.nan_to_num(p.highest_density_region()[0][:, 0])
    return [p.mode(), p.crps(Y[:50]), p.sample(0), p.quantile(0.2), region]


ENTRY_POINTS = {
    "fit": lambda _: cemjax.fit(0, X, Y, 4, n_init=1).objective,
    "fit_stream": lambda _: cemjax.fit_stream(0, lambda: [(X, Y)], 4, n_init=1).objective,
    "cross_validate": lambda _: cemjax.cross_validate(0, X, Y, 2, folds=2, n_init=1).scores,
    "bootstrap": lambda model: cemjax.bootstrap(0, model, X, Y, 2).objective,
    "standard_errors": lambda model: cemjax.standard_errors(model, X, Y).Gamma,
    "fit_ensemble": ensemble_score,
    "queries": queries,
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_an_accelerator_gets_portable_programs_that_give_the_same_answers(name, model, lowered):
    with hardware.forced(PROFILE):
        found = ENTRY_POINTS[name](model)
    assert sum(len(assert_portable(text)) for text in lowered.values()) > 10
    # An ensemble's many choices amplify rounding.
    np.testing.assert_allclose(
        found, ENTRY_POINTS[name](model), atol=0.1 if "ensemble" in name else 2e-3
    )


@pytest.mark.parametrize("method", ["accelerated", "cem", "thesis", "em"])
def test_a_large_traced_fit_lowers_at_full_precision(method):
    def fit_and_predict(x, y):
        return cemjax.predict(cemjax.fit(0, x, y, 3, method=method).model, x).mean()

    rows = jax.ShapeDtypeStruct((20_000_000, 2), np.float32)
    with hardware.forced(hardware.ACCELERATOR):
        traced = jax.jit(fit_and_predict).trace(rows, rows)
    products = assert_portable(traced.lower(lowering_platforms=("cuda", "tpu")).as_text())
    assert any(f"x{2**23}x" in product or f"x{2**22}x" in product for product in products)


def test_no_query_loops_over_components(model):
    def loops(ask):
        with hardware.forced(PROFILE):
            text = str(jax.make_jaxpr(lambda x: ask(cemjax.predict(model, x)))(X[:50]))
        return text.count("length=4")

    assert loops(lambda p: (p.sample(0), p.crps(Y[:50]), p.mode())) == 0
    assert "length=4" in str(jax.make_jaxpr(lambda x: cemjax.predict(model, x).mode())(X[:50]))


def test_rows_on_a_device_never_come_to_the_host(monkeypatch):
    """The guard sees no read of a CPU's arrays, so the reads themselves are watched as well."""
    x, y = (each.astype(np.float32) for each in wave(2**21))
    y[77] = 1e6
    placed = jnp.asarray(x), jnp.asarray(y)

    def fit_and_ask(x, y):
        with unconverged(), pytest.warns(cemjax.StrayRowWarning, match="row 77 "):
            result = cemjax.fit(0, x, y, 2, max_iter=1, gate="linear")
        p = cemjax.predict(result.model, x)
        return result.objective, p.mean(), p.log_prob(y)

    def watch(module, name):
        sizes, read = [], getattr(module, name)

        def watched(tree, *args, **options):
            sizes.extend(a.size for a in jax.tree.leaves(tree) if isinstance(a, jax.Array))
            return read(tree, *args, **options)

        monkeypatch.setattr(module, name, watched)
        return sizes

    with hardware.forced(PROFILE):
        expected = fit_and_ask(x, y)
        fit_and_ask(*placed)
        explicit, implicit = watch(jax, "device_get"), watch(np, "asarray")
        tracemalloc.start()
        with jax.transfer_guard_device_to_host("disallow"):
            found = fit_and_ask(*placed)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    monkeypatch.undo()
    assert 0 < max(explicit) < 10_000
    assert implicit == []
    assert peak < y.nbytes / 2
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), found, expected
    )


def test_time_stamps_keep_their_digits_beside_rows_on_a_device():
    x, noise = np.random.default_rng(0).normal(size=(2, 70_000)).astype(np.float32)
    stamps = 1_700_000_000 + np.round(100 * x).astype(np.int32)
    with hardware.forced(PROFILE):
        as_input = cemjax.fit(0, jnp.asarray(stamps), jnp.asarray(x + noise / 100), 1).model
        as_output = cemjax.fit(0, jnp.asarray(x), stamps, 1).model
        found = cemjax.predict(as_output, jnp.asarray(x)).mean()
    assert as_input.parameters().Omega.item() ** 0.5 < 0.012
    np.testing.assert_allclose(found, stamps, rtol=0, atol=0.6)


def test_a_stream_reads_ahead_of_the_sums_that_it_waits_for():
    n_read = 0

    def batches():
        nonlocal n_read
        for n_read in range(1, 9):
            yield X[:128] + n_read, Y[:128]

    with hardware.forced(PROFILE._replace(chunk_floats=8 * 128)):
        source = stream.Stream(batches, None, {})
        list(source.map_chunks(lambda rows: None))
        seen = [n_read for _ in source.map_chunks(lambda rows: None)]
    assert seen == [4, 4, 6, 6, 8, 8, 8, 8]


def test_other_numbers_of_sets_share_a_program(monkeypatch):
    monkeypatch.setattr(batching, "FEWEST_IN_STEP", 8)
    xs, ys = (jnp.asarray(each.reshape(5, 100, -1)) for each in (X, Y))
    sets = [(xs[:n], ys[:n]) for n in (5, 2)]
    with hardware.forced(PROFILE), jax.debug_nans():
        first = cemjax.fit_many(0, *sets[0], 1)
        with compilations() as seen:
            second = cemjax.fit_many(0, *sets[1], 1)
    assert seen == []
    np.testing.assert_array_equal(second.objective, first.objective[:2])
