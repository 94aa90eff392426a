"""`fit_ensemble` on the standard splits, beside published figures and a mixture density network."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import cemjax
from benchmarks import datasets
from benchmarks.network import fit_network
from benchmarks.records import Row
from benchmarks.settings import Settings

PUBLISHED = {  # the best NLL, and whose it is
    "yacht": (0.16, "Wasserstein boosting"),
    "energy": (0.53, "Wasserstein boosting"),
    "concrete": (2.83, "Wasserstein boosting"),
    "power": (2.60, "Wasserstein boosting"),
    "kin8nm": (-1.20, "deep ensembles"),
    "naval": (-5.63, "deep ensembles"),
    "protein": (2.70, "Wasserstein boosting"),
}


ROWS_FOR_NETWORK, SPLITS_FOR_NETWORK = 400, 5
"""The network is slow, so it stops at so many test rows, or at so many splits."""


def coverage(p: Any, y: np.ndarray) -> float:
    """The percentage of y in its 90% interval. One whose ends are NaN holds nothing."""
    low, high = (np.asarray(end, float) for end in p.interval(0.9))
    return 100 * float(np.mean((low <= y) & (y <= high)))


def score(seed: int, split: datasets.Split, effort: float) -> dict[str, float]:
    model = cemjax.fit_ensemble(seed, split.x, split.y, effort=effort, progress=False).model
    p, y = cemjax.predict(model, split.x_test), split.y_test
    return {
        "nll": -np.asarray(p.log_prob(y), float).mean(),
        "rmse": np.sqrt(np.mean((np.asarray(p.mean()) - y) ** 2)),
        "crps": np.asarray(p.crps(y), float).mean(),
        "coverage": coverage(p, y),
    }


def against_network(data: datasets.Dataset, ours: np.ndarray, settings: Settings) -> Row:
    """`ours` is the ensemble's NLL on each split."""
    count = min(SPLITS_FOR_NETWORK, 1 + ROWS_FOR_NETWORK // len(data.tests[0]))
    splits = itertools.islice(data.splits(settings), count)
    theirs = [-fit_network(x, y).log_prob(*test).mean(dtype=float) for x, y, *test in splits]
    cells = {"Splits": len(theirs), "cemjax": ours[:count].mean(), "Network": np.mean(theirs)}
    return Row("NLL on the first splits", data.name, cells, {"network": theirs})


def run(settings: Settings) -> Iterator[Row]:
    for data in datasets.real_or_generated(settings, datasets.with_standard_splits(settings)):
        scores = [score(*each, settings.effort) for each in enumerate(data.splits(settings))]
        raw = {name: np.array([each[name] for each in scores]) for name in scores[0]}
        published, method = PUBLISHED.get(data.name, (None, None))
        cells = {
            "Splits": f"{len(scores)} of {len(data.tests)}",
            "NLL": raw["nll"].mean(),
            "Standard error": raw["nll"].std(ddof=1) / len(scores) ** 0.5 if scores[1:] else "",
            "Best published": f"{published:.2f}, {method}" if method else "",
            "RMSE": raw["rmse"].mean(),
            "CRPS": raw["crps"].mean(),
            "90% coverage": raw["coverage"].mean(),
        }
        yield Row("Test rows", data.name, cells, raw)
        if not settings.quick:
            yield against_network(data, raw["nll"], settings)
