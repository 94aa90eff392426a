"""Merging repeated rows."""

import itertools

import numpy as np

from cemjax.data.checks import Data


def distinct_rows(data: Data) -> Data:
    """Valid rows in a fixed order, with repeats merged into weights.

    Tables that differ only by order, or by weights in place of repetition, come out the same.
    """
    numbers = np.flatnonzero(data.present)
    data = data.map(lambda array: array[numbers])
    weights = np.ones(data.n_rows) if data.weights is None else data.weights.astype(np.float64)
    weights /= min(1, weights.mean())
    arrays = [data.x, data.y]
    if data.y_high is not None:
        arrays[1:] = (
            part for e in data.ends for part in (np.where(np.isinf(e), 0, e), np.isinf(e))
        )
    place = np.zeros(data.n_rows)
    for index, column in enumerate(itertools.chain(*(array.T for array in arrays))):
        low, high = np.float64(column.min()), np.float64(column.max())
        place += (column - low) / (high - low or 1) * np.log(index + np.pi)
    order = place.argsort()
    differs = [(ordered[1:] != ordered[:-1]).any(1) for ordered in (a[order] for a in arrays)]
    firsts = np.flatnonzero(np.append(True, np.any(differs, 0)))
    weights, kept = np.add.reduceat(weights[order], firsts), order[firsts]
    return data.map(lambda array: array[kept])._replace(weights=weights, numbers=numbers[kept])
