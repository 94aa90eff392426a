"""A balanced k-d tree in two arrays, which compiled code can descend."""

from typing import NamedTuple

import numpy as np

from cemjax._backend import xp
from cemjax._backend.xp import Array


class Tree(NamedTuple):
    """Nodes in breadth-first order, each of which halves its rows along one axis."""

    axes: Array
    thresholds: Array

    def leaf(self, places: Array) -> Array:
        """(D, B) to (B,)."""
        node = xp.zeros_like(places[0], dtype=np.int32)
        for _ in range(len(self.axes).bit_length()):
            value = xp.take_along_axis(places, xp.take(self.axes, node)[None], 0)[0]
            node = 2 * node + 1 + (value > xp.take(self.thresholds, node)).astype(np.int32)
        return node - len(self.axes)


def grow(places: np.ndarray, most: int) -> tuple[Tree, np.ndarray]:
    """A tree, and the (leaves, up to `most`) numbers of the rows in it, padded with -1."""
    n_rows = places.shape[1]
    depth = (-(-n_rows // most) - 1).bit_length()
    size = -(-n_rows // (4 << depth)) * 4
    rows: Array = np.arange(n_rows - (size << depth), n_rows)[None]
    axes, thresholds = [np.zeros(0, np.int32)], [np.zeros(0)]
    for _ in range(depth):
        own = places[:, rows % n_rows]  # padding stands beside other rows, and so is spread out
        axis = own.var(-1).argmax(0)
        values = own[axis, np.arange(len(rows))]
        order, half = values.argsort(-1, stable=True), rows.shape[1] // 2
        axes.append(axis.astype(np.int32))
        thresholds.append(np.take_along_axis(values, order[:, half - 1 : half + 1], 1).mean(1))
        rows = np.take_along_axis(rows, order, 1).reshape(-1, half)
    return Tree(np.concatenate(axes), np.concatenate(thresholds)), np.maximum(rows, -1)
