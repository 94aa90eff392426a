"""Groups of related rows, and the folds that hold them out together."""

from typing import Any

import numpy as np

from cemjax.data.checks import Data
from cemjax.tables.frames import as_table, require_paired


def number_groups(data: Data, labels: Any, argument: str = "groups") -> tuple[np.ndarray, int]:
    """For each row, the number of its group (or of itself); and how many have any weight."""
    require_paired({argument: labels}, data.indexes)
    labels = np.arange(data.n_rows) if labels is None else _read_labels(argument, labels)
    if labels.shape != (data.n_rows,):
        raise ValueError(
            f"{argument} must have a label for each of {data.n_rows} rows; got {labels.shape}."
        )
    if len(missing := np.flatnonzero(np.ma.getmaskarray(labels) & data.present)):
        raise ValueError(f"{argument} must label every row, but row {missing[0]} is missing.")
    distinct, numbers = np.unique(np.asarray(labels)[data.present], return_inverse=True)
    group_of = np.zeros(data.n_rows, int)
    group_of[data.present] = numbers
    return group_of, len(distinct)


def _read_labels(argument: str, labels: Any) -> np.ndarray:
    """Labels of any type, masked where they are missing."""
    if (table := as_table(argument, labels)) and table.is_series:
        [column] = table.columns
        labels = np.ma.array(column.to_numpy(), mask=column.is_null().to_numpy())
    labels = np.ma.asarray(labels)
    known = labels.compressed()
    missing = np.array(np.ma.getmaskarray(labels))
    missing[~missing] = (known != known) | (known == np.array(None))
    return np.ma.array(labels, mask=missing)


def random_folds(rng: np.random.Generator, group_of: np.ndarray, n_folds: int) -> np.ndarray:
    """The fold of each row, with as many groups in one fold as in another."""
    return (rng.permutation(group_of.max() + 1) % n_folds)[group_of]
