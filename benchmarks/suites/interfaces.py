"""The first and the warm time of every way in, on a small and a large data set."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import cemjax
from benchmarks.peers import installed
from benchmarks.records import Row
from benchmarks.settings import Settings
from benchmarks.synthetic import SMALL, SMALL_ITERATIONS, Shape
from benchmarks.timing import Run, interleave, raw

SHAPES = {"Small": SMALL, "Large": Shape(50_000, 8, 1, 8)}
OPTIONS: dict[str, Any] = {"max_iter": SMALL_ITERATIONS, "tol": 0}


def fits(x: np.ndarray, y: np.ndarray, size: int) -> dict[str, Run | None]:
    fit: Any = partial(cemjax.fit, 0, n_components=size, progress=False, **OPTIONS)
    wide, fewer = (x.astype(float), y.astype(float)), len(x) * 97 // 100
    weights = np.random.default_rng(0).integers(1, 4, len(x))

    def in_float64() -> Any:
        with jax.enable_x64():
            return fit(*wide)

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return zip(np.array_split(x, 10), np.array_split(y, 10))

    runs: dict[str, Run | None] = {
        "fit": partial(fit, x, y),
        "fit, 3% fewer rows": partial(fit, x[:fewer], y[:fewer]),
        "fit, weights": partial(fit, x, y, weights=weights),
        "fit, DataFrame": None,
        "CEMRegressor.fit": None,
        "fit, float64": in_float64,
        **{f"fit, {m}": partial(fit, x, y, method=m) for m in ("cem", "thesis", "em")},
        "fit, optax.adam": partial(fit, x, y, method=optax.adam(0.03)),
        "fit, linear gates": partial(fit, x, y, gate="linear"),
        "fit, constant gates": partial(fit, x, y, gate="constant"),
        "fit_stream": partial(cemjax.fit_stream, 0, batches, size, progress=False, **OPTIONS),
        "cross_validate, 5 folds": partial(
            cemjax.cross_validate, 0, x, y, size, progress=False, **OPTIONS
        ),
    }
    if installed("pandas"):
        from pandas import DataFrame

        runs["fit, DataFrame"] = partial(fit, DataFrame(x).add_prefix("x"), DataFrame(y)[0])
    if installed("sklearn"):
        from cemjax.sklearn import CEMRegressor

        regressor = CEMRegressor(size, random_state=0, **OPTIONS)
        runs["CEMRegressor.fit"] = partial(regressor.fit, x, y[:, 0])
    return runs


def uses(model: cemjax.Model, x: np.ndarray, y: np.ndarray, path: Path) -> dict[str, Run]:
    def query(name: str, *arguments: Any) -> Run:
        return lambda: getattr(cemjax.predict(model, x), name)(*arguments)

    arguments: dict[str, list[Any]] = {
        "mean": [], "covariance": [], "std": [], "mode": [], "log_prob": [y], "cdf": [y],
        "crps": [y], "quantile": [0.9], "interval": [], "highest_density_region": [], "sample": [0],
    }  # fmt: skip
    return {
        "bootstrap, 10 resamples": partial(
            cemjax.bootstrap, 0, model, x, y, 10, progress=False, **OPTIONS
        ),
        **{name: query(name, *given) for name, given in arguments.items()},
        "save": lambda: cemjax.save(path, model),
        "load": lambda: cemjax.load(path),
    }


def run(settings: Settings) -> Iterator[Row]:
    rows: dict[str, Row] = {}
    for name, shape in settings.choose(SHAPES, {"Small": SMALL}).items():
        x, y = shape.draw()
        timings = interleave(fits(x, y, shape.n_components), settings.repeats)
        with tempfile.TemporaryDirectory() as folder:
            runs = uses(timings["fit"].output.model, x, y, Path(folder, "model.npz"))
            timings |= interleave(runs, settings.repeats)
        for label, timing in timings.items():
            row = rows.setdefault(label, Row("Call", label, {}))
            row.cells[f"{name}, first (s)"] = timing.first
            row.cells[f"{name}, warm (ms)"] = timing.median(1e-3)
            row.raw |= raw({str(shape): timing})
    yield from rows.values()
