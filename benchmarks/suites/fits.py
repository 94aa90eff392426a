"""Default `fit` against joint EM on every real data set, and against a published optimum."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import cemjax
from benchmarks import datasets
from benchmarks.records import Row
from benchmarks.settings import Settings
from benchmarks.synthetic import SMALL_ITERATIONS

CO2_OPTIMUM = -66.93977
CO2_START: dict[str, Any] = {
    "log_alpha": np.log([0.25, 0.75]),
    "mu": np.zeros((2, 1)),
    "Sigma": np.ones((2, 1, 1)),
    "nu": np.array([[8.0], [1.0]]),
    "Gamma": np.array([[[-1.0]], [[1.0]]]),
    "Omega": np.array([[[4.0]], [[1.0]]]),
}


def n_components(n_rows: int) -> int:
    return int(np.clip(round(n_rows ** (1 / 3) / 2), 2, 16))


def against_em(data: datasets.Dataset, settings: Settings) -> Row:
    x, y, *test = next(data.splits(settings))
    size = n_components(len(x))
    options: dict[str, Any] = settings.choose({}, {"max_iter": SMALL_ITERATIONS})
    ours, em = results = [
        cemjax.fit(0, x, y, size, method=method, progress=False, **options)
        for method in ("accelerated", "em")
    ]
    held_out = [np.mean(np.asarray(cemjax.log_prob(each.model, *test))) for each in results]
    training = [float(each.log_likelihood) for each in results]
    cells = {
        "M": size,
        "Status": cemjax.Status(int(ours.status)).name.lower(),
        "Iterations": int(ours.n_iter),
        "Training": training[0],
        "Gain over EM": training[0] - training[1],
        "Held out": held_out[0],
        "Held-out gain over EM": held_out[0] - held_out[1],
    }
    raw = {"training": training, "held_out": held_out, "em_status": int(em.status)}
    return Row("Mean log-likelihood", data.name, cells, raw)


def published_optimum(data: datasets.Dataset) -> Iterator[Row]:
    start = cemjax.Model.from_parameters(cemjax.Parameters(**CO2_START))
    options: dict[str, Any] = {"gate": "constant", "prior": cemjax.Prior.flat(), "init": start}
    for method in ("cem", "accelerated"):
        result = cemjax.fit(0, data.x, data.y, 2, method=method, **options)
        total = float(result.log_likelihood) * len(data.x)
        cells = {"Total log-likelihood": f"{total:.5f}", "Published": f"{CO2_OPTIMUM:.5f}"}
        yield Row("co2data, all rows", method, cells | {"Iterations": int(result.n_iter)})


def run(settings: Settings) -> Iterator[Row]:
    for data in datasets.real_or_generated(settings):
        yield against_em(data, settings)
    for data in datasets.real(settings, ["co2data"]):
        yield from published_optimum(data)
