"""How `fit_ensemble` grows with the rows, and what its slowest queries cost."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import cemjax
from benchmarks.records import Row, ratio
from benchmarks.settings import Settings
from benchmarks.synthetic import SMALL, Shape
from benchmarks.timing import forget_programs, interleave, timed

N_QUERIED = 2048


def megabytes(model: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        cemjax.save(path := Path(folder) / "model", model)
        return path.stat().st_size / 1e6


def queries(model: Any, x: np.ndarray, y: np.ndarray, settings: Settings) -> Iterator[Row]:
    predict = partial(cemjax.predict, model, x)  # afresh, or all but one would be spared the trend
    runs: dict[str, Any] = {
        "log_prob": lambda: predict().log_prob(y),
        "mode": lambda: predict().mode(),
        "region": lambda: predict().highest_density_region(),
    }
    timings = interleave(runs, settings.repeats)
    for name, timing in timings.items():
        relative = ratio(timing.median(), timings["log_prob"].median())
        cells = {
            "For each row (us)": timing.median(len(x) / 1e6),
            "Ratio": relative,
        }
        yield Row("Queries, on the smallest", name, cells)


def run(settings: Settings) -> Iterator[Row]:
    sizes = settings.choose([10**4, 10**5, 10**6], [SMALL.n_rows])
    for n_rows in sizes:
        x, y = Shape(n_rows + N_QUERIED, settings.choose(4, SMALL.n_inputs), 1, 0).draw()
        training, test = (x[:n_rows], y[:n_rows]), (x[n_rows:], y[n_rows:])
        fit = partial(cemjax.fit_ensemble, 0, *training, effort=settings.effort, progress=False)
        forget_programs(settings)
        seconds, result = timed(fit)
        cells = {
            "Cold (s)": seconds,
            "For each row (ms)": 1e3 * seconds / n_rows,
            "Data (MB)": sum(each.nbytes for each in training) / 1e6,
            "File (MB)": megabytes(result.model),
            "NLL": -np.asarray(cemjax.log_prob(result.model, *test), float).mean(),
        }
        yield Row("Rows", f"{n_rows:,}", cells)
        if n_rows == sizes[0] and not settings.quick:
            yield from queries(result.model, *test, settings)
