"""Weighted rows as compiled code sees them, on one device or as one shard of many."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from jax import lax

from cemjax._backend import xp
from cemjax._backend.xp import Array
from cemjax.model.noise import Observed
from cemjax.model.whitening import Whitening


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """N rows, along the last axis of every leaf.

    Attributes:
        x: (Dx, N) centred inputs; once whitened, `Inputs`.
        y: (Dy, N), centred or standard.
        weights: (1, N) row counts; or (2, N), the second being counts of held-out rows, which are
            scored and never fitted.
        observed: how y was really seen, if it is latent.
        axis: the mesh axes over which other devices hold the other rows, if any.
    """

    x: Any
    y: Array
    weights: Array
    observed: Observed | None = None
    axis: tuple[str, ...] | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def counts(self) -> Array:
        """(N,) weights of the training rows."""
        return self.weights[0]

    @property
    def columns(self) -> Array:
        """(Dx + Dy, N), of rows that are not whitened."""
        return xp.concatenate([self.x, self.y])

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    def map(self, function: Callable[[Array], Array]) -> Self:
        return jax.tree.map(function, self)

    def whitened(self, whitening: Whitening) -> Self:
        """Of centred rows."""
        observed = self.observed and self.observed.standardized(whitening.y.scale)
        x, y = whitening.inputs(self.x), whitening.y.standardize(self.y)
        return self.replace(x=x, y=y, observed=observed)

    def errors(self, predicted: Array) -> Array:
        """(Dy, N): y less `predicted`, where an interval stands for its nearest point."""
        errors = self.y - predicted
        if self.observed is None or self.observed.below is None:
            return errors
        return errors - xp.clip(errors, -self.observed.above, self.observed.below)

    def only(self, kept: Array) -> Self:
        """With weight only on the (N,) rows that are `kept`."""
        return self.replace(weights=xp.where(kept[None], self.weights, 0))

    def masked(self) -> Self:
        """With zeros in the rows of no weight, whatever they held."""
        present = (self.weights != 0).any(-2, keepdims=True)
        if not xp.on_device(present) and present.all():
            return self
        return self.map(lambda leaf: xp.where(present, leaf, 0))

    def training(self) -> Self:
        """Without the held-out rows; and on the host, where shapes are free, any others absent."""
        rows = self.replace(weights=self.weights[:1])
        if xp.on_device(self.weights):
            return rows.masked()
        present = np.flatnonzero(self.counts)
        is_prefix = len(present) == 0 or present[-1] == len(present) - 1
        return rows.map(lambda leaf: leaf[:, slice(len(present)) if is_prefix else present])

    def across(self, local: Array) -> Array:
        """Add up what each device has found."""
        return local if self.axis is None else lax.psum(local, self.axis)

    def before(self, local: Array) -> Array:
        """The sum of a scalar over the devices that hold earlier rows."""
        if self.axis is None:
            return 0 * local
        devices, own = np.arange(lax.axis_size(self.axis)), lax.axis_index(self.axis)
        return self.across(xp.where(devices > own, local, 0))[own]

    def sum(self, per_row: Array | None = None) -> Array:
        """The weighted sum of (..., N) over the training rows; by default, their weight."""
        if per_row is None:
            return self.across(self.counts.sum())
        return self.across(xp.matmul(per_row.astype(self.counts.dtype), self.counts))

    def mean(self, per_row: Array) -> Array:
        return self.sum(per_row) / self.sum()

    def products(self, first: Array, second: Array | None = None) -> Array:
        """(I, N) and (J, N) to (I, J) weighted sums of products; by default, `first` twice."""
        # NumPy finds that half the work will do; under XLA a root would only spoil derivatives.
        if second is None and not xp.on_device(first, self.weights):
            rooted = first * xp.sqrt(self.weights[:1])
            return rooted @ rooted.T
        return self.across(
            xp.matmul(first * self.weights[:1], (first if second is None else second).T)
        )

    def max(self, per_row: Array, where: Array | None = None) -> Array:
        """The largest of (..., N) among the training rows that `where` keeps."""
        kept = (self.counts > 0).reshape((1,) * (per_row.ndim - 1) + (-1,))
        kept = kept if where is None else kept & where
        if xp.on_device(kept) or not kept.all():
            per_row = xp.where(kept, per_row, -np.inf)
        local = per_row.max(-1, initial=-np.inf)
        return local if self.axis is None else _largest(self.axis, local)

    def min(self, per_row: Array, where: Array | None = None) -> Array:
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


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _largest(axis: tuple[str, ...], local: Array) -> Array:
    """`lax.pmax`, which has no derivative of its own."""
    return lax.pmax(local, axis)


@_largest.defjvp
def _of_the_largest(axis: tuple[str, ...], primals: Any, tangents: Any) -> tuple[Array, Array]:
    top = _largest(axis, *primals)
    is_top = (primals[0] == top).astype(top.dtype)
    return top, lax.psum(is_top * tangents[0], axis) / lax.psum(is_top, axis)
