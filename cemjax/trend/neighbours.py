"""A Gaussian process given only the nearest rows, which a tree finds in logarithmic time."""

import math
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from cemjax._backend import xp
from cemjax._backend.linalg import diagonal, gram, matmul
from cemjax._backend.xp import Array
from cemjax.trend.kernel import Kernel, distances
from cemjax.trend.learning import ABSENT, Sample, Settings
from cemjax.trend.tree import Tree, grow

N_NEIGHBOURS = 32

LEAF_ROWS, N_NEAR = 32, 32
"""The most rows in a leaf; and how many leaves are searched, its own among them."""

N_AXES = 12
"""The tree, and the choice of leaves to search, read this many principal axes of the places."""


class Neighbours(NamedTuple):
    """All the training rows, by leaf.

    Attributes:
        axes: (A, D), the principal axes of the places, along which the tree divides them.
        near: (leaves, P), the leaves to search from each.
        places: (leaves, D, L).
        y: (leaves, L, Dy).
        noise: (leaves, L) variances.
    """

    kernel: Kernel
    axes: Array
    tree: Tree
    near: Array
    places: Array
    y: Array
    noise: Array

    @classmethod
    def of(cls, settings: Settings, sample: Sample) -> tuple[Self, np.ndarray]:
        """Also the (leaves, L) groups of its rows."""
        from scipy.spatial import KDTree  # spares other users its import time

        kernel = settings.kernel
        places = kernel.places(sample.inputs)
        axes = np.linalg.eigh(np.atleast_2d(np.cov(places, bias=True)))[1].T[-N_AXES:]
        tree, rows = grow(leading := axes @ places, LEAF_ROWS)
        sizes = np.maximum((rows >= 0).sum(1, keepdims=True), 1)
        middles = (leading[:, rows] * (rows >= 0)).sum(-1).T / sizes
        _, near = KDTree(middles).query(middles, range(1, 1 + min(N_NEAR, len(rows))))
        noise = np.where(rows < 0, ABSENT, settings.noise(sample)[rows])
        stored = places[:, rows].swapaxes(0, 1), sample.y.T[rows], noise
        return cls(kernel, axes, tree, near.astype(np.int32), *stored), sample.groups[rows]

    @property
    def floats_per_row(self) -> int:
        return self.near.shape[-1] * math.prod(self.places.shape[-2:]) + 4 * N_NEIGHBOURS**2

    def __call__(self, inputs: Array, least: Array = 0, groups: Any = None) -> Array:
        """(2 D, B) inputs to (2 Dy + 3, B) values.

        They are the mean and the nearest row's y; and the logs of how far off the neighbours are,
        of how much they vary, and of the distance to the nearest.

        Args:
            least: rows nearer than this are left out.
            groups: those of the stored rows and of the inputs, whose own are then left out.
        """
        offsets, y, noise = self._nearest(self.kernel.places(inputs), least, groups)
        lengths = xp.sqrt(xp.square(offsets).sum(1) + 1e-12)

        # The covariance of each neighbour's y, less the trend at the row itself.
        shared = self.kernel.polynomial[0] / 2 - self.kernel.matern(lengths)
        covariance = self.kernel.matern(distances(offsets, offsets))
        covariance += self.kernel.line * gram(offsets) + shared[..., None] + shared[:, None]
        # This keeps it definite in float32.
        noise += 1e-5 * diagonal(covariance) + 3e-6 * self.kernel.polynomial[0]
        level = y[:, :1]
        columns = xp.concatenate([xp.ones_like(y[..., :1]), y - level], -1)
        whitened = _whiten(covariance, noise, columns)
        ones, y = whitened[:, :1], whitened[:, 1:]
        information = xp.square(ones).sum(0)
        mean = (ones * y).sum(0) / information
        scatter = xp.square(y - ones * mean[None]).mean((0, 1))[None]
        logs = xp.log(xp.concatenate([1 + 1 / information, scatter + 1e-12])) / 2
        return xp.concatenate([mean + level[:, 0].T, level[:, 0].T, logs, xp.log(lengths.T[:1])])

    def _nearest(self, places: Array, least: Array, groups: Any) -> list[Array]:
        """Of the K nearest rows in order: (B, D, K) offsets, (B, K, Dy) y and (B, K) noise."""
        leaves = xp.take(self.near, self.tree.leaf(matmul(self.axes, places)), 0)
        size, noise = self.noise.shape[1], xp.take(self.noise, leaves, 0)
        if groups is not None:
            noise = np.where(groups[0][leaves] == groups[1][:, None, None], ABSENT, noise)
        squares = xp.square(xp.take(self.places, leaves, 0) - places.T[:, None, :, None]).sum(2)
        noise = xp.where(squares < least * abs(least), ABSENT, noise)
        squares = xp.where(noise < ABSENT / 2, squares, np.inf).reshape(len(leaves), -1)
        chosen = _least(squares, min(N_NEIGHBOURS, squares.shape[1]))
        leaf, slot = xp.take_along_axis(leaves, chosen // size, 1), chosen % size
        noise = xp.take_along_axis(noise.reshape(len(leaves), -1), chosen, 1)
        offsets, is_absent = self.places[leaf, :, slot].mT - places.T[..., None], noise > ABSENT / 2
        y = xp.where(is_absent[..., None], 0, self.y[leaf, slot])
        return [xp.where(is_absent[:, None], 10, offsets), y, noise]


def _least(values: Array, count: int) -> Array:
    """The (B, count) positions of the least of (B, P) values, in order."""
    if xp.on_device(values):
        return jax.lax.top_k(-jax.lax.stop_gradient(values), count)[1]
    least = np.argpartition(values, count - 1)[:, :count]
    return np.take_along_axis(least, np.take_along_axis(values, least, 1).argsort(), 1)


def _whiten(covariance: Array, noise: Array, columns: Array) -> Array:
    """(K, C, B) values of L^-1 `columns`, where L L' is (B, K, K) `covariance` plus `noise`.

    Elimination with the rows of the batch last, where each step is one wide operation.
    """
    size, noise = noise.shape[1], noise.T
    work = xp.concatenate([covariance, columns], -1).transpose(1, 2, 0)
    later = np.arange(size)[:, None, None]

    def pivot_at(k: Array, work: Array) -> Array:
        return xp.maximum(xp.slab(xp.slab(work, k, 0), k, 1), 0) + xp.slab(noise, k, 0)[None]

    def clear(k: Array, work: Array) -> Array:
        row, pivot = xp.slab(work, k, 0), pivot_at(k, work)
        factors = xp.where(later > k, xp.slab(work, k, 1) / pivot, 0)
        return work - xp.where(later == k, 1 - pivot**-0.5, factors) * row

    return xp.iterate(size, clear, work if xp.on_device(work) else work.copy())[:, size:]
