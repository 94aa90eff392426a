"""What each part of `fit_ensemble` is worth, on inner splits of the training rows."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np

import cemjax
from benchmarks import datasets
from benchmarks.records import Row
from benchmarks.settings import Settings
from cemjax.ensemble import recipes, search
from cemjax.ensemble.views import Reads
from cemjax.trend import model as trend

SETS = ["yacht", "energy", "concrete", "power", "kin8nm"]
N_PARTS, HELD_OUT = 8, 300
"""An inner split holds out one of these parts, and splits are added until so many rows are."""


def altered(owner: Any, name: str, change: Callable[[Any], Any]) -> Any:
    """A context in which `change` is applied to what the function `name` returns."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *a, **options: change(original(*a, **options)))


def with_chosen_priors(found: list[recipes.Recipe]) -> list[recipes.Recipe]:
    return found[:1] + [each._replace(prior=recipes.CHOSEN) for each in found[1:]]


def variants() -> dict[str, tuple[Any, dict[str, Any]]]:
    """For each part, a context and the options of a fit that goes without it."""
    as_it_is = contextlib.nullcontext()
    return {
        "The trend": (as_it_is, {"trend": False}),
        "A map of y": (as_it_is, {"support": None}),
        "Turned kernels": (mock.patch.object(trend, "MOST_TURNED", 0), {}),
        "x beside the trend": (
            altered(recipes, "others", lambda found: [r for r in found if r.reads != Reads.BOTH]),
            {},
        ),
        "Loose priors": (altered(recipes, "others", with_chosen_priors), {}),
        "The width": (altered(search.Trials, "calibrate", lambda c: c._replace(width=1.0)), {}),
    }


def inner_splits(split: datasets.Split) -> Iterator[datasets.Split]:
    x, y, parts = split.x, split.y, datasets.folds(len(split.x), N_PARTS)
    for held in parts[: 1 + HELD_OUT // len(parts[0])]:
        yield datasets.Split(np.delete(x, held, 0), np.delete(y, held, 0), x[held], y[held])


def held_out_nll(splits: list[datasets.Split], **options: Any) -> float:
    scores = []
    for x, y, *held in splits:
        model = cemjax.fit_ensemble(0, x, y, progress=False, **options).model
        scores.append(np.asarray(cemjax.log_prob(model, *held), float))
    return -float(np.concatenate(scores).mean())


def run(settings: Settings) -> Iterator[Row]:
    for data in datasets.real_or_generated(settings, SETS):
        splits = list(inner_splits(next(data.splits(settings))))[: settings.choose(3, 1)]
        cells = {"NLL": (whole := held_out_nll(splits, effort=settings.effort))}
        for name, (context, options) in list(variants().items())[settings.choose(0, -1) :]:
            with context:
                cells[name] = held_out_nll(splits, effort=settings.effort, **options) - whole
        yield Row("NLL, and its rise without", data.name, cells)
