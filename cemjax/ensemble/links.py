"""The links between y and a latent y that an ensemble chooses among: bounds, heaps and skew."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from cemjax._backend.trees import cast
from cemjax.data.checks import Data
from cemjax.data.targets import choose_link, in_latent
from cemjax.model.noise import truncated
from cemjax.model.support import NO_KNEE, Link, Side, Support

MOST_ROWS = 2000
N_EM_STEPS = 15

LEAST_GAIN = 0.005
"""Nats a row by which a curve must beat the straightest link, beyond three in all."""


class _End(NamedTuple):
    """One end of an output. `bound` is infinite if there is none; `shift`, if it is not curved."""

    bound: float
    heaped: bool
    shift: float


def candidate_links(data: Data, support: Any) -> list[Link | None]:
    """The straightest link that keeps to the bounds; and any under which a line fits better."""
    if support is None:
        return [None]
    if not isinstance(support, Support) and support != "auto":
        raise ValueError(f'support must be "auto", a cemjax.Support or None; got {support!r}.')
    declared = None
    if isinstance(support, Support):
        if (declared := choose_link([data], {"support": support})) is None:
            return [None]
        in_latent(data, declared, data.y_high is not None)  # for its checks

    some = data.map(lambda array: array[:: 1 + data.n_rows // MOST_ROWS])
    smoother, straight, best = _Smoother(some.x, some.weights), [], []
    for k in range(data.n_outputs):
        links = list(_links_of(data, k, declared and declared.select([k])))
        scores = np.array([smoother.score(_output(some, k), link) for link in links])
        # Each bound that is a mere guess must pay for itself.
        bounds = np.array([np.ravel(link.support.arrays(1)) for link in links])
        n_changes = (bounds != bounds[0]).sum(1) + (np.arange(len(links)) > 0)
        scores -= n_changes * (LEAST_GAIN + 3 / some.n_rows)
        straight.append(links[0])
        best.append(links[int(np.nan_to_num(scores, nan=-np.inf).argmax())])
    is_same = all(a is b for a, b in zip(straight, best))
    return [cast(_joined(links), data.dtype) for links in [straight, best][: 2 - is_same]]


def _output(data: Data, k: int) -> Data:
    return data._replace(
        y=data.y[:, [k]], y_high=None if data.y_high is None else data.y_high[:, [k]]
    )


def _links_of(data: Data, k: int, declared: Link | None) -> Iterator[Link]:
    """For one output, the straightest first."""
    low, high = (np.asarray(end[:, k], np.float64) for end in data.ends)
    finite = np.concatenate([low[np.isfinite(low)], high[np.isfinite(high) & (high != low)]])
    values, which = np.unique(finite if len(finite) else [0.0], return_inverse=True)
    is_exact = (low == high)[np.isfinite(low)]
    counts = np.bincount(
        which[: len(is_exact)], is_exact * data.weights[np.isfinite(low)], len(values)
    )
    step = 0.0 if declared is None else declared.support.arrays(1)[2].item()

    def ends(sign: int) -> list[_End]:
        """Those for the lower end of `sign` times y, as they are for y."""
        own, index = sign * values[::sign], (1 - sign) // 2
        distances = (
            np.quantile(sign * finite[sign * finite > own[0]] - own[0], 0.5) if len(own) > 1 else 0
        )
        if declared is not None:
            side = (declared.lower, declared.upper)[index]
            bound, heaped = (
                sign * declared.support.arrays(1)[index].item(),
                bool(side.heaped.item()),
            )
        else:
            heaped = data.n_outputs == 1 and _is_heap(own, counts[::sign], _natural(values, sign))
            bound = own[0] if heaped else _natural(values, sign)
            bound = bound if heaped or 0 < own[0] - bound < 2 * finite.std() else -np.inf
        if heaped:
            shifts = np.array([np.inf, 1, 0.2, 0.03][: 4 if distances else 1]) * (distances or 1)
            return [_End(sign * bound, True, shift + step) for shift in shifts]
        if np.isfinite(bound):
            return [_End(sign * bound, False, 0)]
        # The tenth value lies so far in that a new row will hardly ever lie as far out.
        room = [own[10] - own[0], 4 * (own[10] - own[0]), distances] if len(own) > 50 else []
        beyond = [own[0] - max(each, room[0]) for each in room if declared is None]
        return [_End(-sign * np.inf, False, np.inf), *(_End(sign * b, False, 0) for b in beyond)]

    firsts = ends(1), ends(-1)
    for lower, upper in itertools.product(*firsts):
        link = Link(
            _side(lower, -NO_KNEE),
            _side(upper, NO_KNEE),
            Support(lower.bound, upper.bound, step),
            censors=bool(lower.heaped or upper.heaped or step),
            inferred=declared is None,
        )
        is_needed = (lower, upper) == (firsts[0][0], firsts[1][0])
        yield from _with_knees(
            link, np.quantile(finite if len(finite) else values, [0, 0.25, 0.75, 1]), is_needed
        )


def _natural(values: np.ndarray, sign: int) -> float:
    """The round lower bound of `sign` times y, if it keeps to one: zero, or the top of a share."""
    if (sign * values).min() >= 0:
        return 0.0
    tops = [top for top in (1.0, 100.0) if values[0] >= 0 and 0.9 * top < values[-1] <= top]
    return -tops[0] if tops and sign < 0 else -np.inf


def _is_heap(values: np.ndarray, counts: np.ndarray, natural: float) -> bool:
    """Whether the first of sorted `values` recurs on a round bound, or far more than others."""
    if len(values) < 2:
        return False
    usual = counts[1:4].mean()
    return (
        counts[0] >= 2 if values[0] == natural else counts[0] > 2 * usual + 3 * np.sqrt(usual + 1)
    )


def _side(end: _End, knee: float) -> Side:
    is_curved = np.isfinite(end.shift)
    return Side(
        *np.array([[end.heaped], [is_curved], [end.shift if is_curved else 0], [knee]], float)
    )


def _with_knees(link: Link, quartiles: np.ndarray, is_needed: bool) -> Iterator[Link]:
    """A lone logarithm goes straight beyond the data; or, if only a bound calls for it, sooner."""
    lower, upper = link.lower.curved.item(), link.upper.curved.item()
    if lower == upper:
        yield link
        return
    places = (quartiles if lower else quartiles[::-1])[[0, 1, 3] if is_needed else [3], None]
    for knee in link.beside(places).latent(places):
        name = "upper" if lower else "lower"
        if np.isfinite(knee).all():
            yield dataclasses.replace(link, **{name: getattr(link, name)._replace(knee=knee)})
    if not np.isfinite(knee).all():  # every row is an interval from the bound
        yield link


def _joined(links: list[Link]) -> Link | None:
    """Those of single outputs, as one; `None` for the identity."""
    support = Support(*np.hstack([np.stack(link.support.arrays(1)) for link in links]))
    low, high, step = support.arrays(len(links))
    if not (np.isfinite(low) | np.isfinite(high) | (step > 0)).any():
        return None
    lower, upper = jax.tree.map(
        lambda *leaves: np.concatenate(leaves), *((a.lower, a.upper) for a in links)
    )
    return Link(lower, upper, support, any(link.censors for link in links), links[0].inferred)


class _Smoother:
    """A ridge regression by which links are compared, as Box and Cox compare powers."""

    def __init__(self, x: np.ndarray, weights: np.ndarray) -> None:
        self.shares = weights / weights.sum()
        x = np.asarray(x, np.float64) / np.maximum(abs(x).max(0), 1e-300)
        x -= self.shares @ x
        x /= np.sqrt(self.shares @ np.square(x)) + 1e-12
        rooted = x * np.sqrt(self.shares)[:, None]
        ridge = (x.shape[1] / len(x)) ** 2 * np.eye(x.shape[1])
        self.x, self.solver = x, np.linalg.solve(rooted.T @ rooted + ridge, x.T * self.shares)

    def score(self, data: Data, link: Link) -> float:
        """The mean log-likelihood of one output under a Gaussian line in its latent y, by EM."""
        y, observed = link.observe(*(np.asarray(end, np.float64) for end in data.ends))
        y, below, above = y[:, 0], observed.below[:, 0], observed.above[:, 0]
        unit = abs(y - self.shares @ y).max() or 1
        y, below, above = (
            np.clip(each / unit, -1e9, 1e9) for each in (y - self.shares @ y, below, above)
        )
        is_exact, filled, excess = below + above == 0, y, 0.0
        for _ in range(1 if is_exact.all() else N_EM_STEPS):
            mean = self.shares @ filled + self.x @ (self.solver @ filled)
            deviation = np.sqrt(self.shares @ (np.square(filled - mean) + excess) + 1e-12)
            log_mass, e, square = truncated(
                (y - mean) / deviation, below / deviation, above / deviation
            )
            filled, excess = mean + deviation * e, deviation**2 * np.maximum(square - e**2, 0)
        return self.shares @ (
            log_mass - is_exact * np.log(deviation * unit) + observed.log_jacobian[:, 0]
        )
