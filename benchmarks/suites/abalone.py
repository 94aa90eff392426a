"""The thesis's experiment: the exact ring count of abalone, by EM and by CEM."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import cemjax
from benchmarks import datasets
from benchmarks.records import Row
from benchmarks.settings import Settings
from benchmarks.synthetic import SMALL, SMALL_ITERATIONS

METHODS = {"EM": "em", "CEM": "accelerated"}
PUBLISHED = {
    "Cascade-correlation, no hidden nodes": 24.86,
    "Cascade-correlation, five hidden nodes": 26.25,
    "C4.5": 21.5,
}


def score(model: cemjax.Model, x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    p = cemjax.predict(model, x)
    return {
        "Exact, by the mean (%)": 100 * np.mean(np.rint(np.asarray(p.mean())) == y),
        "Exact, by the mode (%)": 100 * np.mean(np.rint(np.asarray(p.mode())) == y),
        "NLL": -np.asarray(p.log_prob(y), float).mean(),
    }


def run(settings: Settings) -> Iterator[Row]:
    options: dict[str, Any] = settings.choose({}, {"max_iter": SMALL_ITERATIONS})
    sizes, seeds = settings.choose([1, 2, 4, 8], [SMALL.n_components]), settings.choose(5, 2)
    for data in datasets.real(settings, ["abalone"]):
        x, y, *test = next(data.splits(settings))
        for size, (name, method) in itertools.product(sizes, METHODS.items()):
            results = [
                cemjax.fit(seed, x, y, size, method=method, progress=False, **options)
                for seed in range(seeds)
            ]
            scores = [score(result.model, *test) for result in results]
            raw = {heading: [each[heading] for each in scores] for heading in scores[0]}
            cells = {key: f"{np.mean(v):.2f} ± {np.std(v, ddof=1):.2f}" for key, v in raw.items()}
            yield Row("Test rows", f"{name}, M={size}", cells, raw)
        for name, share in PUBLISHED.items():
            yield Row("Published", name, {"Exact (%)": share})
