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
ROWS_FOR_ENSEMBLE = 2000
OPTIONS: dict[str, Any] = {"max_iter": SMALL_ITERATIONS, "tol": 0}


def fits(x: np.ndarray, y: np.ndarray, size: int, quick: bool) -> dict[str, Run | None]:
    fit: Any = partial(cemjax.fit, 0, n_components=size, progress=False, **OPTIONS)
    wide, fewer = (x.astype(float), y.astype(float)), len(x) * 97 // 100
    weights = np.random.default_rng(0).integers(1, 4, len(x))

    kinds: dict[str, Any] = {
        "diagonal gates": (y, {"gate": "diagonal"}),
        "tied covariance": (y, {"covariance": "tied"}),
        "gate_inputs": (y, {"gate_inputs": [0]}),
        "heavy tails": (y, {"tails": "heavy"}),
        "positive y": (np.exp(y), {"support": cemjax.Support(0)}),
        "censored y": (cemjax.Interval(np.minimum(y, 1), np.where(y < 1, y, np.inf)), {}),
    }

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
        **{
            f"fit, {label}": partial(fit, x, target, **own)
            for label, (target, own) in kinds.items()
            if not quick
        },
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


def uses(model: Any, x: np.ndarray, y: np.ndarray, path: Path) -> dict[str, Run]:
    def query(name: str, *arguments: Any) -> Run:
        return lambda: getattr(cemjax.predict(model, x), name)(*arguments)

    arguments: dict[str, list[Any]] = {
        "mean": [], "covariance": [], "std": [], "mode": [], "log_prob": [y], "cdf": [y],
        "crps": [y], "quantile": [0.9], "interval": [], "highest_density_region": [], "sample": [0],
    }  # fmt: skip
    return {
        **{name: query(name, *given) for name, given in arguments.items()},
        "save": lambda: cemjax.save(path, model),
        "load": lambda: cemjax.load(path),
    }


def run(settings: Settings) -> Iterator[Row]:
    rows: dict[str, Row] = {}
    for name, shape in settings.choose(SHAPES, {"Small": SMALL}).items():
        x, y = shape.draw()
        timings = interleave(fits(x, y, shape.n_components, settings.quick), settings.repeats)
        model, some = timings["fit"].output.model, np.s_[:ROWS_FOR_ENSEMBLE]
        resample = partial(cemjax.bootstrap, 0, model, x, y, 10, progress=False, **OPTIONS)
        timings |= interleave({"bootstrap, 10 resamples": resample}, settings.repeats)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.npz")
            timings |= interleave(uses(model, x, y, path), settings.repeats)
            if not settings.quick:
                ensemble = partial(cemjax.fit_ensemble, 0, x, y, progress=False)
                timings |= interleave({"fit_ensemble": ensemble}, 1)
                runs = uses(timings["fit_ensemble"].output.model, x[some], y[some], path)
                timings |= interleave({f"{k}, ensemble": v for k, v in runs.items()}, 1)
        for label, timing in timings.items():
            row = rows.setdefault(label, Row("Call", label, {}))
            row.cells[f"{name}, first (s)"] = timing.first
            row.cells[f"{name}, warm (ms)"] = timing.median(1e-3)
            row.raw |= raw({str(shape): timing})
    yield from rows.values()
