"""The links between y and a latent y that an ensemble chooses among."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cemjax._backend.trees import cast, concatenate
from cemjax.data.checks import Data
from cemjax.data.targets import choose_link, with_link
from cemjax.ensemble.bounds import End, Output
from cemjax.ensemble.judge import Judge
from cemjax.model.support import NO_KNEE, Link, Side, Support

LEAST_GAIN = 0.005
"""Nats a row, beyond three in all, that a curve must gain; and so must each bound that it adds."""

BENDS = (1e-4, 0.02, 0.2)
"""A short bend spoils no line, but noise that is wider piles up against the bound. The first is
the least that float32 resolves."""


def candidate_links(data: Data, support: Any, judge: Judge | None = None) -> list[Link | None]:
    """The plainest link that keeps to the bounds, and any rivals that the `judge` prefers."""
    declared = None
    if isinstance(support, Support):
        declared = choose_link([data], {"support": support})
        with_link([data], declared)  # for its checks
    elif not (support is None or (isinstance(support, str) and support == "auto")):
        raise ValueError(f'support must be "auto", a cemjax.Support or None; got {support!r}.')
    if declared is None and not isinstance(support, str):
        return [None]

    judge = judge or Judge.by_ridge(data)
    each = [
        _rivals(data, k, declared and declared.select([k]), judge) for k in range(data.n_outputs)
    ]
    return [
        cast(_joined([own[min(rank, len(own) - 1)] for own in each]), data.dtype)
        for rank in range(max(map(len, each)))
    ]


def _rivals(data: Data, k: int, declared: Link | None, judge: Judge) -> list[Link]:
    """The links of output k that held-out rows should choose among, the plainest first."""
    low, high = (end[:, k] for end in data.ends)
    output = Output.of(low, high, data.weights)
    # Heaps would leave several outputs independent within each expert, which costs more.
    lowers, uppers = output.both_ends(declared, may_be_heaped=data.n_outputs == 1)
    if lowers[0].shift == uppers[0].shift == 0:
        logit = _link(lowers[0], uppers[0], declared)
        return [*(_cut_open(logit, bent) for bent in BENDS), logit]

    links = [
        link
        for index, ends in enumerate(itertools.product(lowers, uppers))
        for link in _straightened(_link(*ends, declared), output, may_be_straight=index == 0)
    ]
    bounds = np.array(
        [[*link.support.arrays(1), link.lower.heaped, link.upper.heaped] for link in links]
    )
    n_changes = (bounds != bounds[0]).sum((1, 2)) + (np.arange(len(links)) > 0)
    scores = [judge.score(k, link) for link in links] - n_changes * (
        LEAST_GAIN + 3 / judge.data.n_rows
    )
    return [links[index] for index in sorted({0, np.nan_to_num(scores, nan=-np.inf).argmax()})]


def _link(lower: End, upper: End, declared: Link | None) -> Link:
    def side(end: End, knee: float) -> Side:
        return Side(*np.array([[end.heaped], [end.shift is not None], [end.shift or 0], [knee]]))

    support = Support(lower.bound, upper.bound) if declared is None else declared.support
    censors = bool(lower.heaped or upper.heaped or support.step)
    return Link(side(lower, -NO_KNEE), side(upper, NO_KNEE), support, censors, declared is None)


def _straightened(link: Link, output: Output, may_be_straight: bool) -> Iterator[Link]:
    """A lone logarithm goes straight beyond the data; sooner, if it is only there for a bound."""
    if link.lower.curved == link.upper.curved:
        yield link
        return
    name, sign = ("upper", 1) if link.lower.curved else ("lower", -1)
    seen = output if sign > 0 else output.mirrored()
    at = link.beside(output.values[:1])
    asymptote = at.floor if sign > 0 else -at.ceiling
    distances = np.array([seen.quantile(level) for level in (0, 0.25, 1)]) - asymptote
    distances = np.maximum(distances, np.finfo(np.float32).eps * (distances[-1] or 1))
    for distance in distances if may_be_straight else distances[-1:]:
        side = getattr(link, name)._replace(knee=sign * np.log([distance]))
        yield dataclasses.replace(link, **{name: side})


def _cut_open(logit: Link, bent: float) -> Link:
    """A logit bends every row. This is straight, except in a `bent` share of its range."""
    knee = np.full(1, 2 / bent - 2)
    lower, upper = logit.lower._replace(knee=knee), logit.upper._replace(knee=-knee)
    return dataclasses.replace(logit, lower=lower, upper=upper)


def _joined(links: Sequence[Link]) -> Link | None:
    """Those of single outputs, as one; `None` for the identity."""
    support = Support(*np.hstack([np.stack(link.support.arrays(1)) for link in links]))
    if support == Support():
        return None
    lower, upper = concatenate([(link.lower, link.upper) for link in links])
    return Link(lower, upper, support, any(link.censors for link in links), links[0].inferred)
