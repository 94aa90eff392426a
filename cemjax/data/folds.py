"""Groups of related rows, and the folds that hold them out together."""

from typing import Any

import numpy as np

from cemjax.data.checks import Data


def number_groups(data: Data, labels: Any, argument: str = "groups") -> tuple[np.ndarray, int]:
    """For each row, the number of its group (or of itself); and how many have any weight."""
    labels = np.arange(data.n_rows) if labels is None else np.asarray(labels)
    if labels.shape != (data.n_rows,):
        raise ValueError(
            f"{argument} must have a label for each of {data.n_rows} rows; got {labels.shape}."
        )
    if len(missing := np.flatnonzero((labels != labels) & data.present)):
        raise ValueError(f"{argument} must label every row, but row {missing[0]} is missing.")
    distinct, numbers = np.unique(labels[data.present], return_inverse=True)
    group_of = np.zeros(data.n_rows, int)
    group_of[data.present] = numbers
    return group_of, len(distinct)


def random_folds(rng: np.random.Generator, group_of: np.ndarray, n_folds: int) -> np.ndarray:
    """The fold of each row, with as many groups in one fold as in another."""
    return (rng.permutation(group_of.max() + 1) % n_folds)[group_of]
