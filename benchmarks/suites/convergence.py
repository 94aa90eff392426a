"""Passes and time for `fit` to reach the likelihood that a baseline reaches."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import cemjax
from benchmarks import autodiff, datasets, peers
from benchmarks.records import Row, ratio
from benchmarks.settings import Settings
from benchmarks.synthetic import SMALL, SMALL_ITERATIONS, Shape
from benchmarks.timing import Run, forget_programs, interleave, raw

SHAPES = [Shape(40_000, 2, 1, 8), Shape(20_000, 8, 2, 8)]
LARGE_SHAPES = [Shape(100_000, 2, 1, 8), Shape(100_000, 8, 1, 16)]
REAL = {"concrete": 6, "power": 8, "abalone": 4}
LEARNING_RATES = (0.01, 0.03, 0.1, 0.3)


def reaching(result: cemjax.FitResult, goal: float) -> tuple[int | None, float]:
    """The first iteration at `goal` or above and its count of passes, or (None, inf)."""
    scores, passes = np.asarray(result.history.log_likelihood), np.asarray(result.history.n_passes)
    there = np.flatnonzero(scores >= goal)
    return (int(there[0]), int(passes[there[0]])) if len(there) else (None, math.inf)


def race(
    label: str,
    baseline: Run,
    goal: float,
    fit: Any,
    scout: cemjax.FitResult,
    settings: Settings,
) -> Row:
    """Time `baseline` against a `fit` that stops at the iteration where `scout` got to `goal`."""
    n_iter, n_passes = reaching(scout, goal)
    stopped = None if n_iter is None else partial(fit, **settings.choose({"max_iter": n_iter}, {}))
    forget_programs(settings)
    timings = interleave({"baseline": baseline, "cemjax": stopped}, settings.repeats)
    theirs, ours = timings["baseline"].median(), timings["cemjax"].median() or math.inf
    cells = {
        "Log-likelihood": goal,
        "Baseline (s)": theirs,
        "cemjax (s)": ours,
        "Passes": n_passes,
        "cemjax's last": float(scout.log_likelihood),
        "Speed-up": ratio(theirs, ours),
        "Baseline, cold (s)": timings["baseline"].first,
        "cemjax, cold (s)": timings["cemjax"].first or math.inf,
    }
    return Row("Time to a baseline's likelihood", label, cells, raw(timings))


def against_autodiff(label: str, x: Any, y: Any, size: int, settings: Settings) -> Iterator[Row]:
    x, y = autodiff.whiten(x, y)
    placed = jax.device_put((x, y))
    models = [cemjax.initialize(seed, x, y, size, n_init=1) for seed in range(settings.repeats)]
    starts = [autodiff.free(model) for model in models]
    options: dict[str, Any] = {
        "prior": cemjax.Prior.flat(),
        "max_iter": settings.choose(400, SMALL_ITERATIONS),
    }
    fits = [
        partial(cemjax.fit, 0, x, y, size, init=model, tol=0, progress=False, **options)
        for model in models
    ]
    scouts = [fit() for fit in fits]
    rate = max(LEARNING_RATES, key=lambda rate: autodiff.adam(starts[0], *placed, rate).best())
    traces = {
        "L-BFGS": [autodiff.lbfgs(start, *placed, 100, 160) for start in starts],
        "Adam": [autodiff.adam(start, *placed, rate) for start in starts],
    }
    ours, theirs = scouts[0].history.log_likelihood[0], traces["L-BFGS"][0].log_likelihood[0]
    np.testing.assert_allclose(ours, theirs, atol=1e-2, err_msg="The starts differ.")

    passes = {
        name: [reaching(scout, trace.best(n_passes=160))[1] for scout, trace in zip(scouts, each)]
        for name, each in traces.items()
    }
    cells = {
        "L-BFGS": np.median(passes["L-BFGS"]),
        "Adam": np.median(passes["Adam"]),
    }
    yield Row("Passes to match 160 of", label, cells, passes | {"learning_rate": rate})

    goals = [trace.best(n_steps=100) for trace in traces["L-BFGS"]]
    middle = np.argsort([reaching(*each)[1] for each in zip(scouts, goals)])[len(goals) // 2]
    start, rest = starts[middle], (fits[middle], scouts[middle])
    lbfgs = partial(autodiff.lbfgs, start, *placed, 100, 0)
    yield race(f"L-BFGS, {label}", lbfgs, goals[middle], *rest, settings)
    adam = partial(autodiff.adam, start, *placed, rate)
    yield race(f"Adam, {label}", adam, traces["Adam"][middle].best(), *rest, settings)


def against_sklearn(shape: Shape, settings: Settings) -> Row:
    x, y = shape.draw()
    baseline = partial(peers.gaussian_mixture(shape.n_components).fit, np.hstack([x, y]))
    goal = peers.conditional_log_prob(baseline(), x, y).mean()
    options: dict[str, Any] = {
        "max_iter": settings.choose(200, SMALL_ITERATIONS),
        "tol": 0,
        "progress": False,
    }
    fit: Any = partial(cemjax.fit, 0, x, y, shape.n_components, **options)
    return race(f"scikit-learn, {shape}", baseline, goal, fit, fit(), settings)


def run(settings: Settings) -> Iterator[Row]:
    for shape in settings.choose(SHAPES, [SMALL]):
        yield from against_autodiff(str(shape), *shape.draw(), shape.n_components, settings)
    for shape in settings.choose(LARGE_SHAPES, [SMALL]):
        yield against_sklearn(shape, settings)
    for data in datasets.real(settings, REAL):
        x, y, *_ = next(data.splits(settings))
        size = settings.choose(REAL[data.name], SMALL.n_components)
        yield from against_autodiff(f"{data.name} M={size}", x, y, size, settings)
