"""Means, log densities and quantiles of one joint mixture, against gmr, cgmm and SciPy."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import cemjax
from benchmarks import peers
from benchmarks.records import Row, ratio
from benchmarks.settings import Settings
from benchmarks.synthetic import SMALL, Shape
from benchmarks.timing import Run, interleave, raw

LEVEL = 0.9


def root_search(p: cemjax.Mixture) -> Run:
    """SciPy is handed each row's mixture and a tight bracket, and asked only for float32 digits."""
    from scipy.optimize.elementwise import find_root
    from scipy.special import ndtr, ndtri

    weights, means = np.asarray(p.weights, float), np.asarray(p.means, float)[..., 0]
    deviations = np.sqrt(np.asarray(p.covariances, float)[..., 0, 0])
    each = means + deviations * ndtri(LEVEL)
    bracket, rows = (each.min(-1) - 1e-3, each.max(-1) + 1e-3), np.arange(len(means))

    def excess(y: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return (weights[rows] * ndtr((y[:, None] - means[rows]) / deviations)).sum(-1) - LEVEL

    return lambda: find_root(excess, bracket, args=(rows,), tolerances={"xatol": 1e-6}).x


def run(settings: Settings) -> Iterator[Row]:
    shape = settings.choose(Shape(50_000, 4, 1, 8), SMALL)
    (x, y), size, inputs = shape.draw(), shape.n_components, np.arange(shape.n_inputs)
    training = x[:5000].astype(float), y[:5000].astype(float)
    joint = peers.gaussian_mixture(size, max_iter=200).fit(np.hstack(training))
    parameters = joint.weights_, joint.means_, joint.covariances_
    model = cemjax.Model.from_joint(*parameters, inputs.tolist())
    gmr: Any = None
    cgmm: Any = None
    if peers.installed("gmr"):
        from gmr import GMM

        gmr = GMM(size, *parameters)
    if peers.installed("cgmm"):
        from cgmm import ConditionalGMMRegressor

        # It takes no parameters, but makes the very fit above; the last column checks that.
        cgmm = ConditionalGMMRegressor(size, max_iter=200, random_state=0).fit(*training)

    def compare(label: str, ours: Run, theirs: Run | None, per: Any = (1, 1)) -> Row:
        timings = interleave(
            {"cemjax": ours, "peer": theirs}, settings.choose(9, 1), settings.choose(0.2, 0)
        )
        times = [each.median(share / 1e3) for each, share in zip(timings.values(), per)]
        got, expected = (np.ravel(each.output) for each in timings.values())
        cells = {
            "cemjax (ms)": times[0],
            "Peer (ms)": times[1],
            "Speed-up": ratio(times[1], times[0]),
            "First call (s)": timings["cemjax"].first,
            "Largest difference": theirs and np.abs(got[: len(expected)] - expected).max(),
        }
        return Row(str(shape), label, cells, raw(timings))

    yield compare(
        "Means, gmr",
        lambda: cemjax.predict(model, x).mean(),
        gmr and (lambda: gmr.predict(inputs, x)),
    )
    few = len(x) // 50
    yield compare(
        f"Log densities, cgmm (scaled from {few:,} rows)",
        lambda: cemjax.log_prob(model, x, y),
        cgmm and (lambda: cgmm.log_prob(x[:few], y[:few])),
        per=(1, few / len(x)),
    )
    yield compare(
        "Quantiles, SciPy's find_root",
        lambda: cemjax.predict(model, x).quantile(LEVEL),
        root_search(cemjax.predict(model, x)),
    )
    mean, some = jax.jit(lambda row: cemjax.predict(model, row).mean()), x[:100]
    yield compare(
        "Mean of one row, gmr",
        lambda: np.stack([np.asarray(mean(row)) for row in some]),
        gmr and (lambda: np.stack([gmr.predict(inputs, row[None]) for row in some])),
        per=(len(some), len(some)),
    )
