"""What a gradient through `fit` costs, and how often intervals from its curvature are right."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cemjax
from benchmarks import datasets
from benchmarks.records import Row, ratio
from benchmarks.settings import Settings, Skipped
from benchmarks.timing import interleave, raw

FITS = {
    "concrete": (3, "full"),
    "abalone": (4, "linear"),
    "power": (8, "full"),
    "protein": (4, "diagonal"),
}
N_SETS, N_ROWS = 1000, 500


def held_out(size: int, gate: Any, x: Any, y: Any, weights: Any, x_test: Any, y_test: Any) -> Any:
    result = cemjax.fit(0, x, y, size, gate=gate, weights=weights, n_init=1)
    return cemjax.log_prob(result.model, x_test, y_test).mean(), result.n_passes


def cost(data: datasets.Dataset, settings: Settings) -> Row:
    (size, gate), (x, y, *test) = FITS[data.name], next(data.splits(settings))
    arguments = jax.tree.map(jnp.float32, (x, y, np.ones(len(x)), *test))
    score = partial(held_out, size, gate)
    functions: dict[str, Any] = {"fit": score, "grad": jax.grad(score, (0, 1, 2), has_aux=True)}
    runs = {name: partial(jax.jit(each), *arguments) for name, each in functions.items()}
    timings = interleave(runs, settings.repeats)
    fit, grad = timings.values()
    gradients, n_passes = grad.output
    cells = {
        "Passes": int(n_passes),
        "Fit (s)": fit.median(),
        "With gradients (s)": grad.median(),
        "Backward, in fits": (ratio(grad.median(), fit.median()) or np.nan) - 1,
        "Finite": "yes" if all(np.isfinite(each).all() for each in gradients) else "**no**",
        "Fit, cold (s)": fit.first,
        "With gradients, cold (s)": grad.first,
    }
    return Row("Gradients", f"{data.name}, M={size}, {gate} gates", cells, raw(timings))


def coverage() -> Row:
    rng = np.random.default_rng(0)
    xs = rng.uniform(0, 2, (N_SETS, N_ROWS))
    is_steep = rng.logistic(size=xs.shape) < 2 * xs - 2
    ys = np.where(is_steep, 1 + 2 * xs, -xs) + 0.5 * rng.normal(size=xs.shape)
    covered = []
    for x, y in zip(xs, ys):
        model = cemjax.fit(0, x, y, 2, gate="linear").model
        theta, errors = model.parameters(), cemjax.standard_errors(model, x, y)
        order = theta.Gamma.ravel().argsort()
        found, error = (np.array([a.ravel()[order] for a in each[3:]]) for each in (theta, errors))
        covered.append(abs(found - [[0, 1], [-1, 2], [0.25, 0.25]]) < 1.96 * error)
    shares = 100 * np.mean(covered, (0, 2))
    cells = dict(zip(("nu", "Gamma", "Omega"), shares))
    return Row("Coverage of 95% intervals", f"{N_SETS:,} sets of {N_ROWS} rows, M=2", cells)


def run(settings: Settings) -> Iterator[Row]:
    if settings.quick:
        raise Skipped("everything, since compiling would take nearly as long")
    yield coverage()
    yield from (cost(data, settings) for data in datasets.real(settings, FITS))
