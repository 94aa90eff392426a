"""Weighted rows as compiled code sees them, on one device or as one shard of many."""

import dataclasses
from typing import Self

import jax
import numpy as np
from jax import lax

from cemjax import xp
from cemjax.xp import Array

ROWS = "rows"
"""The one axis of a fit's mesh."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """N rows of [x; y], along the last axis.

    Attributes:
        values: (Dx + Dy, N), centred or whitened.
        weights: (1, N) row counts; or (2, N), the second being counts of held-out rows, which are
            scored and never fitted.
        n_inputs: Dx.
        axis: the mesh axis over which other devices hold the other rows, if any.
    """

    values: Array
    weights: Array
    n_inputs: int = dataclasses.field(metadata={"static": True})
    axis: str | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def x(self) -> Array:
        return self.values[: self.n_inputs]

    @property
    def y(self) -> Array:
        return self.values[self.n_inputs :]

    @property
    def counts(self) -> Array:
        """(N,) weights of the training rows."""
        return self.weights[0]

    def with_rows(self, values: Array, weights: Array) -> Self:
        return dataclasses.replace(self, values=values, weights=weights)

    def across(self, local: Array) -> Array:
        """Add up what each device has found."""
        return local if self.axis is None else lax.psum(local, self.axis)

    def before(self, local: Array) -> Array:
        """The sum of a scalar over the devices that hold earlier rows."""
        if self.axis is None:
            return 0 * local
        devices, own = np.arange(lax.axis_size(self.axis)), lax.axis_index(self.axis)
        return self.across(xp.where(devices > own, local, 0))[own]

    def sum(self, per_row: Array | float = 1.0) -> Array:
        """The weighted sum of (..., N) over the training rows."""
        counts = self.counts.reshape((1,) * (np.ndim(per_row) - 1) + (-1,))
        return self.across((counts * per_row).sum(-1))

    def max(self, per_row: Array, where: Array | bool = True) -> Array:
        """The largest of (..., N) among the training rows that `where` keeps."""
        present = (self.counts > 0).reshape((1,) * (per_row.ndim - 1) + (-1,))
        local = xp.where(present & where, per_row, -np.inf).max(-1)
        return local if self.axis is None else lax.pmax(local, self.axis)

    def min(self, per_row: Array, where: Array | bool = True) -> Array:
        return -self.max(-per_row, where)

    def draw(self, values: Array, odds: Array, uniform: Array) -> Array:
        """K columns of (C, N) `values`, drawn with (N,) `odds` by inverting (K,) `uniform`.

        The draws do not depend on padding or sharding, and a weight acts as repetition does.
        """
        running = xp.cumsum(odds)
        target = uniform * self.across(running[-1]) - self.before(running[-1])
        # Rounding can make a running sum rise at a row of no odds, which must not be drawn.
        reached = (running[None] >= target[:, None]) & (odds > 0)[None]
        mine = (target > 0) & (target <= running[-1])
        return self.across(xp.where(mine[None], values[:, reached.argmax(-1)], 0))
