"""Sizes that fill a large GPU. Needs only JAX and scikit-learn; uses gmmx if it is there."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

import cemjax
from benchmarks.records import Row
from benchmarks.settings import Settings, Skipped
from benchmarks.suites import batches, passes
from benchmarks.synthetic import SMALL, SMALL_ITERATIONS, Shape
from benchmarks.timing import interleave, raw


def one_pass(shape: Shape, settings: Settings) -> Row:
    """Two lengths of fit tell the cost of a pass from that of setting up and moving the data."""
    fit = partial(cemjax.fit, 0, *shape.draw(), shape.n_components, tol=0, progress=False)
    runs = {"short": partial(fit, max_iter=SMALL_ITERATIONS), "long": partial(fit, max_iter=200)}
    timings = interleave(runs, settings.repeats)
    short, long = (np.array([each.median(), each.output.n_passes]) for each in timings.values())
    seconds, n_passes = long - short
    cells = {
        "One more pass (ms)": 1e3 * seconds / n_passes,
        "Whole fit, for each pass (ms)": 1e3 * long[0] / long[1],
        "First fit (s)": timings["short"].first,
    }
    return Row("Many rows", str(shape), cells, raw(timings))


def many_sets(n_sets: int, settings: Settings) -> Row:
    timings = interleave({"cemjax": batches.fit_many(*SMALL.draw_many(n_sets))}, settings.repeats)
    [timing] = timings.values()
    cells = {"Warm (s)": timing.median(), "Cold (s)": timing.first}
    return Row("Many sets", f"{n_sets:,} sets, {SMALL}", cells, raw(timings))


def agreement(shape: Shape) -> Row:
    """By "cem", whose steps do not amplify rounding as those of L-BFGS do."""
    (x, y), size = shape.draw(), shape.n_components
    start = jax.device_get(cemjax.initialize(0, x, y, size, n_init=1))

    def log_densities(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        result = cemjax.fit(
            0, x, y, size, init=start, method="cem", max_iter=SMALL_ITERATIONS, tol=0,
            progress=False,
        )  # fmt: skip
        return np.asarray(cemjax.log_prob(result.model, x, y), float)

    single = log_densities(x, y)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        gap = single - log_densities(x.astype(float), y.astype(float))
    cells = {"Mean log-likelihood": abs(gap.mean()), "Worst row's log density": abs(gap).max()}
    return Row("Float32 less CPU float64", str(shape), cells)


def run(settings: Settings) -> Iterator[Row]:
    if jax.default_backend() == "cpu" and not settings.quick:
        raise Skipped("all of it, since JAX finds no accelerator")
    large = Shape(10**7, 8, 1, 16)
    yield one_pass(settings.choose(large, SMALL), settings)
    yield many_sets(settings.choose(10_000, batches.QUICK_SETS), settings)
    yield agreement(settings.choose(large._replace(n_rows=10**5), SMALL))
    yield passes.compare(settings.choose(large._replace(n_rows=10**6), SMALL), settings)
