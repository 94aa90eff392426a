"""The time of `fit_ensemble`, cold and warm, against NGBoost with early stopping."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import cemjax
from benchmarks import datasets
from benchmarks.contenders import ngboost_stopped_early
from benchmarks.peers import installed
from benchmarks.records import Row, ratio
from benchmarks.settings import Settings
from benchmarks.timing import forget_programs, timed


def run(settings: Settings) -> Iterator[Row]:
    for data in datasets.real_or_generated(settings, datasets.with_standard_splits(settings)):
        x, y, *test = next(data.splits(settings))
        forget_programs(settings)
        fit = partial(cemjax.fit_ensemble, 0, x, y, effort=settings.effort, progress=False)
        cold, _ = timed(fit)
        seconds = nll = None
        if installed("ngboost"):
            import ngboost  # noqa: F401 (so that the import is not timed)

            limit = settings.choose(settings.peer_limit, 0.5)
            seconds, boosted = timed(partial(ngboost_stopped_early, x, y, limit))
            nll = -boosted(*test).mean() if boosted.finished else "cut short"
        warm, result = timed(fit)
        cells = {
            "Cold (s)": cold,
            "Warm (s)": warm,
            "NGBoost (s)": seconds,
            "Speed-up, warm": ratio(seconds, warm),
            "NLL": -np.asarray(cemjax.log_prob(result.model, *test)).mean(),
            "NGBoost's NLL": nll,
        }
        yield Row("First split", data.name, cells)
