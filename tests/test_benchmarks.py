"""The harness's own logic. `python -m benchmarks --quick` exercises the suites."""

import re
import sys
import types

import numpy as np
import pytest
from scipy.stats import norm

from benchmarks import contenders, datasets, forests, network, peers, render, runner, survival
from benchmarks.__main__ import parse
from benchmarks.records import Record, Row, ratio
from benchmarks.settings import PUBLISHED, ROOT, Settings, Skipped
from benchmarks.suites import SUITES, raw_tables
from benchmarks.timing import interleave

ENVIRONMENT = {
    "hardware": "abacus",
    "versions": {"jax": "1"},
    "dtype": "float32",
    "date": "2000-01-01",
    "quick": False,
}


def test_contenders_take_turns_and_first_calls_are_kept_apart():
    calls = []
    timings = interleave({name: lambda name=name: calls.append(name) for name in "ab"}, 2)
    assert "".join(calls) == "ababab"
    assert timings["a"].first > 0
    assert len(timings["a"].warm) == 2


def test_a_missing_peer_is_shown_as_skipped(monkeypatch):
    monkeypatch.setitem(sys.modules, "gmmx", None)
    timings = interleave({"ours": int, "gmmx": peers.gmmx_iterations(np.eye(2), 1)}, 1)
    speed_up = ratio(timings["gmmx"].median(), timings["ours"].median())
    assert render.cell(speed_up) == "skipped"


@pytest.mark.parametrize(
    ("value", "text"),
    [(7.25349, "7.253"), (0.012345, "0.0123"), (np.nan, "nan"), (12345.6, "12,346")],
)
def test_a_figure_is_rounded_but_never_hidden(value, text):
    assert render.cell(value) == text


def test_rendering_rewrites_only_what_is_between_markers(tmp_path):
    row = Row("Query", "Means", {"Speed-up": np.float32(3)}, {"warm": np.ones(2)})
    Record(ENVIRONMENT, [row]).save(tmp_path / "queries.json")
    page = tmp_path / "benchmarks.md"
    parts = [f"<!-- begin {name} -->\nstale\n<!-- end {name} -->\n" for name in ("queries", "gpu")]
    page.write_text("Prose.\n".join(parts))
    render.publish(tmp_path, tmp_path)
    text = page.read_text("utf-8")
    assert "| Means | 3 |" in text
    assert "Prose.\n<!-- begin gpu -->\nNot measured.\n" in text
    assert "stale" not in text
    assert (tmp_path / "images" / "benchmark_queries.png").exists()
    render.publish(tmp_path, tmp_path)
    assert page.read_text("utf-8") == text


def test_the_page_has_a_place_for_every_suite():
    page = (ROOT / "docs" / "benchmarks.md").read_text("utf-8")
    assert [match[2] for match in render.MARKED.finditer(page)] == list(SUITES)


def test_rows_survive_a_skip_an_error_and_a_rerun_of_other_sets(tmp_path, monkeypatch):
    def run(label, ending, **options):
        def rows(settings):
            yield Row("Table", label, {})
            raise ending

        monkeypatch.setitem(sys.modules, "benchmarks.suites.toy", types.SimpleNamespace(run=rows))
        succeeded = runner.run("toy", Settings(quick=True, **options), tmp_path)
        return succeeded, [row.label for row in Record.load(tmp_path / "toy.json").rows]

    assert run("a", Skipped("the rest")) == (True, ["a"])
    assert run("b", RuntimeError(), sets=("b",)) == (False, ["a", "b"])
    assert run("a", Skipped("the rest"), sets=("a",)) == (True, ["a", "b"])
    assert run("c", Skipped("the rest")) == (True, ["c"])


def test_published_results_are_written_only_on_request(capsys):
    assert parse([]).out != PUBLISHED
    with pytest.raises(SystemExit):
        parse(["--quick", "--out", str(PUBLISHED)])
    assert "published" in capsys.readouterr().err


def test_loading_encodes_text_and_follows_the_splits(tmp_path):
    (tmp_path / "toy.csv").write_text("kind,size,y\nb,1,10\na,2,20\nc,3,30\na,4,40\nb,5,50\n")
    [data] = datasets.real(Settings(data=tmp_path))
    assert sorted(np.concatenate(data.tests)) == list(range(5))

    np.savez(tmp_path / "toy.splits.npz", test=[[0, 2], [1, 3]])
    [split] = datasets.load(tmp_path, "toy").splits(Settings(splits=1))
    assert split.x_test.tolist() == [[1, 0, 1], [0, 1, 3]]
    assert split.y.tolist() == [[20], [40], [50]]


def test_absent_data_is_skipped(tmp_path):
    with pytest.raises(Skipped, match=re.escape("--data")):
        next(datasets.real(Settings()))
    with pytest.raises(Skipped, match="abalone"):
        next(datasets.real(Settings(data=tmp_path), ["abalone"]))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("fit", [contenders.linear_gaussian, contenders.joint_mixture])
def test_contenders_give_densities_in_the_units_of_y(fit):
    x, noise = np.random.default_rng(0).normal(size=(2, 300, 1))
    y = 500 * x + 100 * noise
    assert fit(x, y)(x, y).mean() == pytest.approx(norm(0, 100).logpdf(100 * noise).mean(), abs=0.1)


def test_the_network_finds_two_modes_and_draws_from_its_density(monkeypatch):
    monkeypatch.setattr(network, "FEWEST_STEPS", 300)
    monkeypatch.setattr(network, "N_EPOCHS", 1)
    x, side, noise = np.random.default_rng(0).normal(size=(3, 2000, 1))
    y = 100 * (x + 3 * np.sign(side) + 0.5 * noise)
    fitted = network.fit_network(x, y)
    truth = norm(0, 50).logpdf(50 * noise).mean() - np.log(2)
    assert fitted.log_prob(x, y).mean() == pytest.approx(truth, abs=0.1)
    draws = fitted.sample(np.random.default_rng(0), np.ones(1), 2000)
    assert np.quantile(draws, [0.2, 0.8]) == pytest.approx([-213, 413], abs=25)


def test_the_pinball_grid_gives_a_gaussians_crps():
    y = np.array([-3.0, 0.0, 0.5])
    exact = y * (2 * norm.cdf(y) - 1) + 2 * norm.pdf(y) - np.pi**-0.5
    quantiles = norm.ppf(forests.LEVELS)[:, None]
    assert forests.crps(quantiles, y) == pytest.approx(exact.mean(), rel=1e-3)


def test_a_nan_interval_misses_and_a_mass_on_a_bound_is_possible():
    atoms = np.array([-1, 0, 0, 100, 101], np.float32)
    p = types.SimpleNamespace(
        interval=lambda level: (np.array([0, np.nan]), np.array([100, 100])),
        cdf=lambda y: np.mean(atoms[:, None] <= y.astype(np.float32), 0),
        quantile=lambda levels: np.zeros((len(levels), 2)),
    )
    scores = raw_tables.scores(p, np.array([0.0, 1.0]), (0, 100))
    assert (scores["coverage"], scores["impossible"]) == pytest.approx((50, 40))


def test_the_survival_baselines_see_through_censoring():
    x, noise, follow_up = np.random.default_rng(0).normal(size=(3, 4000))
    times, limit = np.exp(5 + x + 0.5 * noise), np.exp(5 + follow_up)
    rows = np.minimum(times, limit), times > limit
    assert survival.kaplan_meier(*rows, np.exp(5)) == pytest.approx(0.5, abs=0.03)
    log_likelihood = survival.log_normal(x[:, None], *rows)
    at_median = log_likelihood(np.ones((2, 1)), np.exp([6, 6]), np.array([True, False]))
    assert at_median == pytest.approx([np.log(0.5), norm(0, 0.5).logpdf(0) - 6], abs=0.06)
