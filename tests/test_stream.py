import itertools

import numpy as np
import pytest
from samples import score, unconverged, wave

import cemjax

X, Y = wave(70_000)
X, Y = X[np.argsort(Y)], np.sort(Y)
EDGES = [0, 1, 1, 700, 20_000, 20_003, 70_000]


def batches(x=X, y=Y):
    for start, stop in itertools.pairwise(EDGES):
        yield x[start:stop], y[start:stop]


@pytest.fixture(scope="module")
def in_memory():
    return cemjax.fit(0, X, Y, 4)


def test_uneven_sorted_batches_match_the_fit_in_memory(in_memory, tmp_path):
    np.save(tmp_path / "x.npy", X + 1.7e9)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    found = cemjax.fit_stream(0, lambda: batches(mapped), 4)
    np.testing.assert_allclose(
        found.history.objective[:6], in_memory.history.objective[:6], atol=1e-4
    )
    assert found.objective == pytest.approx(float(in_memory.objective), abs=1e-3)
    assert found.log_likelihood == pytest.approx(score(found.model, X + 1.7e9, Y), abs=1e-5)


def test_a_reader_may_reuse_its_buffer_and_reorder_its_batches(in_memory):
    rng, buffer = np.random.default_rng(0), np.empty((7000, 3))

    def reader():
        for start in 7000 * rng.permutation(10):
            buffer[:] = np.column_stack([X, Y])[start : start + 7000]
            yield buffer[:, :2], buffer[:, 2]

    found = cemjax.fit_stream(0, reader, 4, init=in_memory.model)
    assert found.log_likelihood == pytest.approx(float(in_memory.log_likelihood), abs=1e-3)


def test_a_fit_can_be_saved_and_continued(in_memory, tmp_path):
    with unconverged():
        first = cemjax.fit_stream(0, batches, 4, tol=1.0)
    cemjax.save(tmp_path / "model.npz", first.model)
    second = cemjax.fit_stream(0, batches, 4, init=cemjax.load(tmp_path / "model.npz"))
    assert second.history.objective[0] == pytest.approx(float(first.objective), abs=1e-5)
    assert second.objective == pytest.approx(float(in_memory.objective), abs=2e-3)


def test_weights_strays_and_a_level_seen_once():
    x, y, weights = X.copy(), Y.copy(), np.ones(len(Y))
    x[:, 1], x[30_001, 1], x[50_000, 0] = 0, 1, 1e6
    y[:5], weights[:5] = np.nan, 0
    with pytest.warns(cemjax.StrayRowWarning, match="row 50000"):
        found = cemjax.fit_stream(
            0, lambda: [(x[:3], y[:3], weights[:3]), (x[3:], y[3:], weights[3:])], 5
        )
    assert found.n_rows == len(Y) - 5
    assert found.log_likelihood > 0.08
    assert found.model.parameters().Gamma[..., 1].any()


def test_a_source_that_empties_or_changes_is_an_error():
    spent, rng = batches(), np.random.default_rng(0)
    with pytest.raises(ValueError, match="was empty on a later one"):
        cemjax.fit_stream(0, lambda: spent, 4)
    with pytest.raises(ValueError, match="changed values"):
        cemjax.fit_stream(0, lambda: batches(y=rng.permutation(Y)), 4)
    with pytest.raises(ValueError, match="no rows"):
        cemjax.fit_stream(0, list, 4)
    with pytest.raises(ValueError, match="must be a function"):
        cemjax.fit_stream(0, batches(), 4)
    with pytest.raises(ValueError, match="y must be finite, but row 66000"):
        cemjax.fit_stream(0, lambda: batches(y=np.where(np.arange(70_000) == 66_000, np.inf, Y)), 4)
