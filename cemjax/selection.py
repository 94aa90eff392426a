"""Cross-validation and the bootstrap: many fits that weight one copy of the data differently."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from cemjax import chunks, lanes
from cemjax.data import Data, read_on_host
from cemjax.keys import generator
from cemjax.lanes import Lanes
from cemjax.loop import Plan
from cemjax.model import Model
from cemjax.options import count, read_options
from cemjax.packing import choose_origin, pack, require_in_range
from cemjax.progress import Tick, progress_bar
from cemjax.result import FitResult
from cemjax.sizes import bucket
from cemjax.stages import Request
from cemjax.status import Status, warn_unless_converged
from cemjax.strays import report_strays
from cemjax.trees import take


class CrossValidation(NamedTuple):
    """Held-out scores of C candidates on K folds.

    Attributes:
        n_components: (C,) the candidates.
        scores: (C, K) mean log-likelihoods of the held-out rows, in the user's units.
        status: (C, K) of each fit.
        folds: (N,) the fold that holds out each row.
        best: the candidate whose held-out rows score highest in all.
    """

    n_components: np.ndarray
    scores: np.ndarray
    status: np.ndarray
    folds: np.ndarray
    best: int

    def __repr__(self) -> str:
        means = zip(self.n_components, self.scores.mean(-1))
        listed = ", ".join(f"{size}: {score:.4g}" for size, score in means)
        return f"CrossValidation(best={self.best}, mean scores={{{listed}}})"


def cross_validate(
    key: ArrayLike,
    x: Any,
    y: Any,
    n_components: int | Sequence[int],
    folds: Any = 5,
    *,
    groups: Any = None,
    weights: Any = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> CrossValidation:
    """Score each number of components on held-out rows, which no stage of a fit sees.

    The fit for fold k uses `jax.random.fold_in(key, k)`.

    Args:
        folds: a count of random folds, or a label for each row.
        groups: a label for each row. Random folds then keep each group together.
        **options: as for `fit`. A `mesh` splits the fits over its devices.
    """
    data = read_on_host(x, y, weights)
    sizes = np.array([count("n_components", size) for size in np.ravel(n_components).tolist()])
    if len(sizes) == 0:
        raise ValueError("n_components must list at least one candidate.")
    fold_of = _folds(key, data, folds, groups)
    n_folds = fold_of.max() + 1

    def split(fold: int) -> np.ndarray:
        return np.stack([fold_of != fold, fold_of == fold])

    scores, status = np.empty((len(sizes), n_folds)), np.empty((len(sizes), n_folds), np.int32)
    # Candidates within a factor of about four share one program, padded to the largest.
    classes = np.log2(np.maximum(sizes - 1, 2) / 2) // 2
    with progress_bar(progress, "fits", scores.size) as tick:
        for members in (np.flatnonzero(classes == each) for each in np.unique(classes)):
            plan, request, n_init = read_options(key, data, sizes[members].max(), options)
            request = lanes.spread(request, 1)
            request = request._replace(n_active=np.repeat(sizes[members], n_folds).astype(np.int32))
            which = np.tile(np.arange(n_folds), len(members))
            result = _fit_reweighted(plan, data, request, which, split, n_init, batch_size, tick)
            scores[members] = np.asarray(result.validation_log_likelihood).reshape(-1, n_folds)
            status[members] = result.status.reshape(-1, n_folds)
    # A spare component that empties is only a candidate too large, which its score shows.
    warn_unless_converged(np.where(status == Status.EMPTY_COMPONENT, Status.CONVERGED, status))
    shares = np.bincount(fold_of, data.weights)
    totals = np.where((status < Status.NUMERICAL_FAILURE).all(-1), scores @ shares, -np.inf)
    return CrossValidation(sizes, scores, status, fold_of, int(sizes[np.nanargmax(totals)]))


def bootstrap(
    key: ArrayLike,
    model: Model,
    x: Any,
    y: Any,
    n_resamples: int,
    *,
    groups: Any = None,
    weights: Any = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> FitResult:
    """Refit `model` to resamples of the rows. Each starts at `model`, so labels do not switch.

    Args:
        groups: a label for each row. Whole groups are then resampled.
        weights: (N,) weights that rows take with them into a resample.
        **options: as for `fit`. Give the `prior` and `method` that `model` was fitted with.

    Returns:
        A batched result; `result.model.parameters()` has a leading axis of `n_resamples`.
    """
    data, n_resamples = read_on_host(x, y, weights), count("n_resamples", n_resamples)
    if not isinstance(model, Model):
        raise ValueError(
            f"model must be a Model, such as result.model; got {type(model).__name__}."
        )
    plan, request, _ = read_options(key, data, model.n_components, {**options, "init": model})
    unit_of, n_units = _number_units(data, groups)

    def resample(index: int) -> np.ndarray:
        draws = generator(key, index).integers(n_units, size=n_units)
        return np.bincount(draws, minlength=n_units)[unit_of][None]

    with progress_bar(progress, "fits", n_resamples) as tick:
        request, which = lanes.spread(request, 1), np.arange(n_resamples)
        result = _fit_reweighted(plan, data, request, which, resample, 1, batch_size, tick)
    warn_unless_converged(result.status)
    return jax.device_put(result).labelled(data.flat, data.names)


def _fit_reweighted(
    plan: Plan,
    data: Data,
    request: Request,
    which: np.ndarray,
    factors: Callable[[int], np.ndarray],
    n_init: int,
    batch_size: int | None,
    tick: Tick,
) -> FitResult:
    """A fit for each k in `which`, with the weights multiplied by the (1 or 2, N) `factors(k)`."""
    origin, capacity = choose_origin(data), bucket(data.n_rows)
    table = pack([data], origin, capacity, 1)
    require_in_range(data, origin, chunks.extent_of(table))
    values, request = jax.device_put(table.values[None]), request._replace(origin=origin[None])

    def load(numbers: np.ndarray) -> Lanes:
        scaled = np.stack([factors(k) for k in which[numbers].tolist()]).astype(origin.dtype)
        scaled = np.pad(scaled, ((0, 0), (0, 0), (0, capacity - data.n_rows))) * table.weights
        folds, n_rows = which[numbers].astype(np.int32), np.full(1, data.n_rows, np.int32)
        return Lanes(
            table.with_rows(values, scaled), lanes.of_lanes(request, numbers), folds, n_rows
        )

    columns = data.n_inputs, data.n_outputs
    width = lanes.choose_width(plan, len(which), capacity, *columns, batch_size)
    ending = lanes.run(plan, load, len(which), width, n_init, tick)
    fences = take(ending.fences, ending.fences.drops[:, 0].argmax())
    report_strays([data], origin, fences._replace(drops=fences.drops[:1]))
    return ending.result


def _number_units(data: Data, labels: Any, name: str = "groups") -> tuple[np.ndarray, int]:
    """For each row, the number of its group (or of itself), counting those with weight."""
    labels = np.arange(data.n_rows) if labels is None else np.asarray(labels)
    if labels.shape != (data.n_rows,):
        raise ValueError(
            f"{name} must have a label for each of {data.n_rows} rows; got {labels.shape}."
        )
    if missing := [i for i in np.flatnonzero(labels != labels) if data.present[i]]:
        raise ValueError(f"{name} must label every row, but row {missing[0]} is missing.")
    distinct, numbers = np.unique(labels[data.present], return_inverse=True)
    unit_of = np.zeros(data.n_rows, int)
    unit_of[data.present] = numbers
    return unit_of, len(distinct)


def _folds(key: ArrayLike, data: Data, folds: Any, groups: Any) -> np.ndarray:
    if np.ndim(folds) > 0:
        fold_of, n_folds = _number_units(data, folds, "folds")
        if n_folds < 2 or groups is not None:
            raise ValueError("folds must have two or more labels, and cannot go with groups.")
        return fold_of
    n_folds, (unit_of, n_units) = count("folds", folds, least=2), _number_units(data, groups)
    if n_units < n_folds:
        raise ValueError(f"folds is {n_folds}, but there are only {n_units} rows or groups.")
    return (generator(key).permutation(n_units) % n_folds)[unit_of]
