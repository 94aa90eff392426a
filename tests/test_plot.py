"""What each picture holds."""

import dataclasses
import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.figure import Figure
from mixtures import Oracle, random_joint
from numpy.testing import assert_allclose, assert_array_equal

from cemjax import Model, Support, fit, plot, predict
from cemjax.tables.columns import Names

rng = np.random.default_rng(2)
JOINT = random_joint(rng, n_components=4, width=5)
X = rng.normal(size=(400, 2))
NAMES = Names(("a", r"$\nonsense$"), ("_u", "cost $^$", "w"))


@pytest.fixture(scope="module")
def model():
    return dataclasses.replace(Model.from_joint(*JOINT, inputs=[0, 1]), names=NAMES)


@pytest.fixture(scope="module")
def y(model):
    return np.asarray(predict(model, X).sample(0))


@pytest.fixture
def ax():
    ax = Figure().subplots()
    yield ax
    ax.figure.draw_without_rendering()  # fails if a name is taken for mathematics


def along_second_input(grid):
    rows = np.column_stack([np.full_like(grid, np.median(X[:, 0])), grid])
    return Oracle.conditioned(*JOINT, [0, 1], rows)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_density(model, y, ax):
    assert plot.density(model, X, y, input=1, output="cost $^$", ax=ax) is ax
    assert (ax.get_xlabel(), ax.get_ylabel()) == (NAMES.x[1], NAMES.y[1])
    assert_allclose(ax.collections[0].get_offsets(), np.column_stack([X[:, 1], y[:, 1]]), atol=1e-5)
    heights = ax.images[0].get_array()
    left, right, bottom, top = ax.images[0].get_extent()
    edges = np.linspace(bottom, top, len(heights) + 1)
    cdf = along_second_input(np.linspace(left, right, heights.shape[1])).cdf(edges[:, None, None])
    assert_allclose(heights, np.diff(cdf[..., 1], axis=0) / (edges[1] - edges[0]), atol=1e-3)


def test_gates_and_experts(model, ax):
    plot.gates(model, X, input=1, ax=ax)
    other = plot.experts(model, X, input=1, output=2, ax=Figure().subplots())
    expected = along_second_input(ax.lines[0].get_xdata())
    assert legend(ax) == legend(other)
    for m, gate, expert in zip(map(int, legend(ax)), ax.lines, other.lines, strict=True):
        assert gate.get_color() == expert.get_color()
        assert_allclose(gate.get_ydata(), expected.weights[:, m], atol=1e-4)
        drawn = np.isfinite(expert.get_ydata())
        assert drawn[expected.weights[:, m] > 0.1].all()
        assert not drawn[expected.weights[:, m] < 0.01].any()
        assert_allclose(expert.get_ydata()[drawn], expected.means[drawn, m, 2], atol=1e-4)


def test_calibration_shows_a_biased_output(model, y, ax):
    plot.calibration(model, X, y + np.array([0, 0, 1]), ax=ax)
    assert legend(ax) == list(NAMES.y)
    gaps = [np.abs(line.get_ydata() - line.get_xdata()).max() for line in ax.lines[1:]]
    assert max(gaps[:2]) < 0.08 < 0.15 < gaps[2]


def test_convergence_ends_where_each_fit_did(ax):
    history = SimpleNamespace(objective=np.array([-3, -2, -1, -1]), n_passes=np.array([1, 2, 5, 5]))
    results = {
        name: SimpleNamespace(history=history, n_iter=n) for name, n in [("_a", 2), ("b", 1)]
    }
    plot.convergence(results, quantity="objective", ax=ax)
    assert legend(ax) == ["_a", "b"]
    assert_array_equal(ax.lines[0].get_xydata(), [[1, -3], [2, -2], [5, -1]])
    assert_array_equal(ax.lines[1].get_xydata(), [[1, -3], [2, -2]])


def test_refusals(model, y, ax):
    with pytest.raises(ValueError, match="input refers to column 'z'"):
        plot.gates(model, X, input="z", ax=ax)
    with pytest.raises(ValueError, match="x has 400 rows, but y has 3"):
        plot.density(model, X, y[:3], ax=ax)


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "cemjax.plot")
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        importlib.import_module("cemjax.plot")


def test_counts_are_shaded_by_their_probabilities_without_stripes(ax, rng):
    x = rng.uniform(0, 3, (2000, 2))
    y = rng.poisson(3, 2000)
    model = fit(0, x, y, 1, support=Support(low=0, step=1)).model
    [image] = plot.density(model, x, y, ax=ax).images
    first = -round(image.get_extent()[2] + 0.5)
    shades = image.get_array()[first : first + 7, 150]
    np.testing.assert_allclose(shades, np.bincount(y)[:7] / 2000, atol=0.05)
