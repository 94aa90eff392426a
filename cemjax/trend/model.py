"""A trend as a pytree, and how one is fitted so that no training row is told its own y."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cemjax._backend.threads import in_parallel
from cemjax._backend.trees import cast, stack
from cemjax._backend.xp import Array
from cemjax.data.folds import random_folds
from cemjax.trend.learning import N_STEPS, Evidence, Sample, Settings, learn
from cemjax.trend.neighbours import Neighbours
from cemjax.trend.smooth import MOST_CENTRES, Smooth, fit_smooth
from cemjax.trend.tree import grow

BLOCK_ROWS = 704
"""A smooth trend's kernel is learnt on one or two blocks of neighbouring rows, of up to so many."""

LOCAL_ROWS, N_LOCAL_BLOCKS = 96, 32
"""That for the nearest rows goes on to small blocks, where rows are as dense as they really are."""

MOST_ROWS = 16384
"""Of a smooth trend, whose centres cannot follow all that more rows would show."""

TIE_BREAK = 1e-4
"""Noise in the stored inputs. Among rows that are equally near, chance then picks, not rounding."""

MOST_TURNED = 32
"""Inputs beyond which a turn has more numbers than a block has rows to learn them from."""

FEW_INPUTS = 32
"""With more, a kernel needs all the rows that it can be given."""


class Trend(NamedTuple):
    """Stacks of smooth trends and of trends by the nearest rows, each with a kernel of its own."""

    smooth: Smooth
    neighbours: Neighbours

    def __call__(self, inputs: Array, least: Array) -> Array:
        """(2 D, B) to (K, 3 Dy + 3, B): the smooth mean, and what K sets of neighbours say.

        Rows nearer than `least` are no neighbours.
        """
        mean = jax.vmap(lambda smooth: smooth(inputs))(self.smooth).mean(0)
        return jax.lax.map(
            lambda each: jnp.concatenate([mean, each(inputs, least)]), self.neighbours
        )

    @property
    def floats_per_row(self) -> int:
        return self.smooth.heights.shape[-1] + self.neighbours.floats_per_row


class _Fold(NamedTuple):
    """The numbers of some rows, in random order."""

    held: np.ndarray
    others: np.ndarray
    seen: np.ndarray  # the first of the others
    rng: np.random.Generator


def fit_trend(sample: Sample, rng: np.random.Generator) -> tuple[Trend, np.ndarray]:
    """The trend, and what it would say of each row had it never seen that row's group.

    Leaving a row out of a process does not undo its part in choosing the kernel. So each kernel is
    learnt without one fold, and speaks only for rows that did not shape it.
    """
    # Until it has freed a block this large, glibc returns each matrix's pages to the system.
    np.empty(30 << 20, np.uint8)
    folds, n_rows = _folds(sample, rng), len(sample.groups)
    candidates, losses = zip(*in_parallel(lambda fold: _candidates(sample, fold), folds))
    jobs = [(each[np.sum(losses, 0).argmin()], fold) for each, fold in zip(candidates, folds)]
    jobs = in_parallel(lambda job: _refined(sample, *job), jobs)
    smooths, means = zip(*in_parallel(lambda job: _smooth(sample, *job), jobs))
    sample = sample._replace(
        inputs=sample.inputs + TIE_BREAK * rng.normal(size=sample.inputs.shape)
    )
    # Beside so many rows, those that shape a kernel are too few to matter.
    jobs = jobs if n_rows <= MOST_ROWS else jobs[:1]
    neighbours, groups = zip(*in_parallel(lambda job: _neighbours(sample, *job), jobs))
    nearby = np.empty((2 * len(sample.y) + 3, n_rows))
    for index, fold in enumerate(folds):
        own = neighbours[index % len(jobs)], groups[index % len(jobs)]
        nearby[:, fold.held] = _nearby(sample, *own, fold.held)
    return Trend(stack(smooths), stack(neighbours)), np.concatenate([np.nanmean(means, 0), nearby])


def _folds(sample: Sample, rng: np.random.Generator) -> list[_Fold]:
    """Four while rows are scarce, and otherwise two that learn from twice as many."""
    (width, n_rows), order = sample.inputs.shape, rng.permutation(len(sample.groups))
    is_small = n_rows < 2 * MOST_CENTRES and width <= 2 * FEW_INPUTS
    n_folds = min(4 if is_small else 2, sample.groups.max() + 1)
    fold_of, n_seen = random_folds(rng, sample.groups, n_folds)[order], BLOCK_ROWS * (2 - is_small)
    return [
        _Fold(order[fold_of == k], order[fold_of != k], order[fold_of != k][:n_seen], own)
        for k, own in enumerate(rng.spawn(n_folds))
    ]


def _candidates(sample: Sample, fold: _Fold) -> tuple[list[Settings], list[float]]:
    """Settings without a turn and with one; and their losses on held-out rows, given some seen."""
    width, size = len(sample.inputs) // 2, BLOCK_ROWS // 2
    start = Settings.initial(width)
    found = [plain := learn(start, _blocks(start, sample, fold.seen, size))]
    if not 1 < width <= MOST_TURNED:
        return found, [0]
    found.append(learn(plain.with_turn(), _blocks(plain, sample, fold.seen, size)))
    both, alone = (sample.blocks(np.r_[fold.seen[:size], fold.held[:n]][None]) for n in (size, 0))
    return found, [Evidence.of(each, both).loss - Evidence.of(each, alone).loss for each in found]


def _refined(sample: Sample, settings: Settings, fold: _Fold) -> tuple[Settings, _Fold]:
    """A few steps on whole blocks, which cost three times as much as on their halves."""
    return learn(settings, _blocks(settings, sample, fold.seen, BLOCK_ROWS), N_STEPS // 2), fold


def _blocks(
    settings: Settings, sample: Sample, rows: np.ndarray, size: int, rng: Any = None
) -> Sample:
    """`rows` in blocks of neighbours; with `rng`, only a few of the blocks."""
    _, leaves = grow(settings.kernel.places(sample.inputs[:, rows]), size)
    leaves = leaves[(leaves >= 0).any(1)]
    leaves = leaves if rng is None else rng.permutation(leaves)[:N_LOCAL_BLOCKS]
    return sample.blocks(np.where(leaves < 0, -1, rows[leaves]))


def _smooth(sample: Sample, settings: Settings, fold: _Fold) -> tuple[Smooth, np.ndarray]:
    """A smooth trend, and its (Dy, N) means for unseen rows, with NaN for the others."""
    n_rows = len(sample.groups)
    if n_rows <= MOST_ROWS:
        order, told = fold.rng.permutation(n_rows), fold.seen
        smooth, left_out = fit_smooth(settings, sample.take(order))
        means = left_out[:, order.argsort()]
    else:
        smooth, _ = fit_smooth(
            settings, sample.take(told := fold.others[:MOST_ROWS]), leaves_out=False
        )
        means = _in_blocks(lambda rows: smooth(sample.inputs[:, rows]), np.arange(n_rows), 32, map)
    return smooth, np.where(np.isin(sample.groups, sample.groups[told]), np.nan, means)


def _neighbours(sample: Sample, start: Settings, fold: _Fold) -> tuple[Neighbours, np.ndarray]:
    settings = learn(start, _blocks(start, sample, fold.others, LOCAL_ROWS, fold.rng))
    return Neighbours.of(settings, sample)


def _nearby(sample: Sample, neighbours: Neighbours, groups: Array, rows: np.ndarray) -> np.ndarray:
    """What `neighbours`, of these `groups`, say of `rows` without each one's own group."""
    neighbours = cast(neighbours, np.float32)

    def of_block(rows: np.ndarray) -> np.ndarray:
        return neighbours(
            sample.inputs[:, rows].astype(np.float32), 0, (groups, sample.groups[rows])
        )

    return _in_blocks(of_block, rows, min(128, 1 + 2**21 // neighbours.floats_per_row), in_parallel)


def _in_blocks(function: Callable[..., Any], rows: np.ndarray, size: int, mapper: Any) -> Any:
    return np.concatenate(list(mapper(function, np.split(rows, range(size, len(rows), size)))), -1)
