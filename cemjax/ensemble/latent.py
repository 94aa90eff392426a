"""Choosing the latent y that an ensemble describes, and fitting the trend in it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from cemjax.data.checks import Data
from cemjax.data.targets import with_link
from cemjax.ensemble import recipes
from cemjax.ensemble.judge import Judge
from cemjax.ensemble.links import LEAST_GAIN, candidate_links
from cemjax.ensemble.preparation import Setup
from cemjax.ensemble.search import WORST_ERROR, Trials
from cemjax.model.support import Link
from cemjax.trend.model import BLOCK_ROWS

WORTH_REFITTING = 0.1
"""Nats a row that a trend must promise under another link, if it is to be fitted again."""


class Contender(NamedTuple):
    """Rows in one latent y, and recipes that were tried on them: at first a few quick pilots."""

    data: Data
    setup: Setup
    trials: Trials

    @classmethod
    def of(cls, data: Data, setup: Setup) -> Self:
        return cls(
            data,
            setup,
            Trials.of(setup.fitter, recipes.pilots(setup.fitter.largest, data.n_outputs)),
        )

    @property
    def score(self) -> float:
        """The mean held-out log-likelihood, in the user's units."""
        return self.trials.score() + self.setup.log_jacobian

    @property
    def squared_error(self) -> np.ndarray:
        """(Dy,), of the best recipe, in the user's units."""
        held, (origin, offset, scale) = self.trials.held_out(), self.setup.preprocessing.whitening.y
        z = origin + offset + scale * held.y.T.astype(np.float64)
        fitted = z - scale * held.errors
        if link := self.data.link:
            z, fitted = (link.beside(each).seen(each) for each in (z, fitted))
        return np.nanmin(held.counts @ np.square(z - fitted), 0)

    def guided(self) -> Self:
        return self._replace(setup=self.setup.guided())

    def with_all_recipes(self) -> Self:
        fitter = self.setup.fitter
        others = recipes.others(fitter.largest, has_trend=self.setup.guide is not None)
        others = [recipe for recipe in others if recipe not in self.trials.recipes]
        return self._replace(trials=Trials.of(fitter, others).after(self.trials))


def choose_latent(data: Data, support: Any, prepare: Callable[[Data], Setup]) -> Contender:
    """The rows in the latent y that serves best, with any trend.

    Pilots are quick, but where a trend leaves far less unexplained, they mistake their own misfit
    for noise. So the trend has the last word.
    """

    def enter(link: Link | None) -> Contender:
        [latent] = with_link([data], link)
        return Contender.of(latent, prepare(latent))

    contenders = [enter(link) for link in candidate_links(data, support)]
    scores = [each.score - LEAST_GAIN * index for index, each in enumerate(contenders)]
    chosen = contenders[np.lexsort(np.array([scores, _are_sound(contenders)]))[-1]].guided()
    if chosen.setup.guide is None or data.n_outputs > 1 or support is None:
        return chosen

    numbers, fitted = chosen.setup.regression(BLOCK_ROWS)
    judge = Judge(data.map(lambda array: array[numbers]), fitted)
    link = candidate_links(data, support, judge)[-1]
    if judge.score(0, link) > max(judge.score(0, chosen.data.link) + WORTH_REFITTING, chosen.score):
        contenders.append(enter(link))
        return contenders[-1].guided() if _are_sound(contenders)[-1] else chosen
    return chosen


def _are_sound(contenders: Sequence[Contender]) -> np.ndarray:
    """A logarithm may suit the many small values of y, and yet spoil the mean of the large ones."""
    errors = np.array([each.squared_error for each in contenders])
    return (errors <= WORST_ERROR * errors.min(0)).all(1)
