"""Cross-validation and the bootstrap: many fits that weight one copy of the data differently."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Unpack

import jax
import numpy as np
from jax.typing import ArrayLike

from cemjax._backend.hardware import bucket
from cemjax._backend.keys import read_key
from cemjax._backend.placement import placed, put_home
from cemjax._backend.progress import progress_bar
from cemjax._backend.trees import take
from cemjax.data.checks import Data, read_on_host
from cemjax.data.folds import number_groups, random_folds
from cemjax.data.packing import choose_origin, pack
from cemjax.data.targets import with_support
from cemjax.fitting import batching
from cemjax.fitting.batching import Batch, Group
from cemjax.fitting.options import Options, count, read_options
from cemjax.fitting.reports import report_outliers
from cemjax.fitting.result import FitResult
from cemjax.fitting.sources import DeviceRows
from cemjax.fitting.status import Status, warn_unless_converged
from cemjax.model.model import Model
from cemjax.preparation.outliers import OutlierLimits
from cemjax.tables.encoding import schema_for


class CrossValidation(NamedTuple):
    """Held-out scores of C candidates on K folds.

    Attributes:
        n_components: (C,) the candidates.
        scores: (C, K) mean log-likelihoods of the held-out rows, in the user's units.
        status: (C, K) of each fit.
        folds: (N,) the fold that holds out each row.
        best: the candidate whose held-out rows score highest in all, where no one row can cost
            much more than ten nats.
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


@placed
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
    **options: Unpack[Options],
) -> CrossValidation:
    """Score each number of components on held-out rows.

    Only a table's coding and a support's link are learnt from all the rows.
    The fit for fold k uses `jax.random.fold_in(key, k)`.

    Args:
        folds: a count of random folds, or a label for each row.
        groups: a label for each row. Random folds then keep each group together.
        **options: as for `fit`. A `mesh` splits the fits over its devices.
    """
    data = _read(x, y, weights, options)
    sizes = np.array([count("n_components", size) for size in np.ravel(n_components).tolist()])
    if len(sizes) == 0:
        raise ValueError("n_components must list at least one candidate.")
    if options.get("init") is not None and len(set(sizes)) > 1:
        raise ValueError("init has one number of components, so it can serve only one candidate.")
    fold_of = _folds(key, data, folds, groups)
    n_folds, shared = fold_of.max() + 1, _SharedRows(key, data, batch_size)

    def split(fold: int) -> np.ndarray:
        return np.stack([fold_of != fold, fold_of == fold])

    def group_of(numbers: np.ndarray) -> Group:
        group = shared.group(numbers, np.repeat(sizes, n_folds), n_folds, split, options)

        def scores_of(numbers: np.ndarray, n_wanted: int) -> Any:
            result, outliers = group.run(numbers, n_wanted)
            return result.validation_log_likelihood, result._bounded_score, result.status, outliers

        return group._replace(run=scores_of)

    # Candidates within a factor of about four share one program, padded to the largest.
    classes = np.repeat(np.log2(np.maximum(sizes - 1, 2) / 2) // 2, n_folds)
    groups_of_fits = [
        group_of(np.flatnonzero(classes == each)) for each in np.unique(classes)[::-1]
    ]
    with progress_bar(progress, "fits", len(classes)) as tick:
        *found, outliers = batching.run_groups(groups_of_fits, tick, options.get("mesh") is None)
    scores, bounded, status = (each.reshape(-1, n_folds) for each in found)
    shared.report(outliers)
    # A spare component that empties is only a candidate too large, which its score shows.
    warn_unless_converged(np.where(status == Status.EMPTY_COMPONENT, Status.CONVERGED, status))
    shares = np.bincount(fold_of, data.weights)
    totals = np.where((status < Status.NUMERICAL_FAILURE).all(-1), bounded @ shares, -np.inf)
    return CrossValidation(
        sizes, scores.astype(float), status, fold_of, int(sizes[np.nanargmax(totals)])
    )


@placed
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
    **options: Unpack[Options],
) -> FitResult:
    """Refit `model` to resamples of the rows. Each starts at `model`, so labels do not switch.

    Args:
        groups: a label for each row. Whole groups are then resampled.
        weights: (N,) weights that rows take with them into a resample.
        **options: as for `fit`. Give the `prior` and `method` that `model` was fitted with.

    Returns:
        A batched result; `result.model.parameters()` has a leading axis of `n_resamples`.
    """
    n_resamples, options["init"] = count("n_resamples", n_resamples), model
    if not isinstance(model, Model):
        raise ValueError(
            f"model must be a Model, such as result.model; got {type(model).__name__}."
        )
    data = _read(x, y, weights, options)
    group_of, n_groups = number_groups(data, groups)
    shared, host_key = _SharedRows(key, data, batch_size), read_key(key)

    def resample(index: int) -> np.ndarray:
        draws = host_key.generator(index).integers(n_groups, size=n_groups)
        return np.bincount(draws, minlength=n_groups)[group_of][None]

    sizes = np.full(n_resamples, model.n_components)
    fits = shared.group(np.arange(n_resamples), sizes, n_resamples, resample, options)
    with progress_bar(progress, "fits", n_resamples) as tick:
        result, outliers = batching.run_groups([fits], tick, options.get("mesh") is None)
    shared.report(outliers)
    warn_unless_converged(result.status)
    link = jax.tree.map(lambda leaf: np.tile(leaf, (n_resamples, 1)), data.link)
    return put_home(result).labelled(data._replace(link=link))


def _read(x: Any, y: Any, weights: Any, options: Options) -> Data:
    """All the fits share one schema and one link, so that their scores and parameters compare."""
    data = read_on_host(x, y, weights, schema_for([(x, weights)], options.get("init")))
    return with_support([data], options)[0]


class _SharedRows:
    """One copy of the rows, for fits that differ in their weights and their sizes."""

    def __init__(self, key: ArrayLike, data: Data, batch_size: int | None) -> None:
        self.key, self.data, self.batch_size = key, data, batch_size
        self.origin = choose_origin(data)
        rows = pack([data], self.origin, bucket(data.n_rows))
        DeviceRows(rows, data=(data, self.origin)).summarize()  # for its checks
        # Scaled up here, since a resample's own count of distinct rows would be too few.
        self.weights = rows.weights / min(1, rows.weights[rows.weights > 0].mean())
        self.rows = take(rows, None)

    def group(
        self,
        numbers: np.ndarray,
        sizes: np.ndarray,
        period: int,
        factors: Callable[[int], np.ndarray],
        options: Options,
    ) -> Group:
        """Fit i has `sizes[i]` components, and weights times (1 or 2, N) `factors(i % period)`."""
        n_rows, capacity = self.data.n_rows, self.weights.shape[-1]
        static, traced = read_options(
            self.key, self.data, sizes[numbers].max(), options, self.origin
        )
        traced = batching.with_batch_axis(traced, 1)

        def load(numbers: np.ndarray) -> Batch:
            which = (numbers % period).astype(np.int32)
            scaled = np.stack([factors(k) for k in which.tolist()]).astype(self.origin.dtype)
            scaled = np.pad(scaled, ((0, 0), (0, 0), (0, capacity - n_rows))) * self.weights
            sized = traced._replace(n_active=sizes[numbers].astype(np.int32))
            return Batch(
                self.rows.replace(weights=scaled), sized, which, np.full(1, n_rows, np.int32)
            )

        return batching.group_of_fits(static, numbers, load, capacity, self.batch_size)

    def report(self, outliers: OutlierLimits) -> None:
        report_outliers(
            [self.data], self.origin, take(outliers, outliers.exceeded.sum(-1).argmax())
        )


def _folds(key: ArrayLike, data: Data, folds: Any, groups: Any) -> np.ndarray:
    if np.ndim(folds) > 0:
        fold_of, n_folds = number_groups(data, folds, "folds")
        if n_folds < 2 or groups is not None:
            raise ValueError("folds must have two or more labels, and cannot go with groups.")
        return fold_of
    n_folds, (group_of, n_groups) = count("folds", folds, least=2), number_groups(data, groups)
    if n_groups < n_folds:
        raise ValueError(f"folds is {n_folds}, but there are only {n_groups} rows or groups.")
    return random_folds(read_key(key).generator(), group_of, n_folds)
