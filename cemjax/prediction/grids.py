"""Kernels that find the likeliest values of a y that lies on a grid."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cemjax.prediction.blocks import Block
from cemjax.prediction.linked import covering

N_CELLS = 512


class Cells(NamedTuple):
    """A grid's values in runs, in order, which are single values where the mass is dense.

    Every field is (P, Dy, B).
    """

    first: Array  # the standard latent y of the lowest value in each run
    last: Array
    masses: Array
    heights: Array  # the mass of each value; -1 in a run that is empty

    @classmethod
    def of(cls, block: Block) -> Self:
        block = lax.stop_gradient(block)
        frame = block.frame.in_rank(2)
        last = frame.seen(covering(block, frame, N_CELLS))
        step = jnp.where(frame.map.step > 0, frame.map.step, 1)[None]
        counts = jnp.round(jnp.diff(last, axis=0, prepend=last[:1] - step) / step)
        below = lax.map(block.cdf, jax.vmap(frame.at_most)(last))
        masses = jnp.where(counts > 0, jnp.diff(below, axis=0, prepend=0.0), 0)
        first, last = (jax.vmap(frame.latent)(end) for end in (last - (counts - 1) * step, last))
        return cls(first, last, masses, jnp.where(counts > 0, masses / counts, -1))


def grid_mode(block: Block) -> Array:
    """(1, B): the standard latent y of the likeliest value on the grid."""
    cells = Cells.of(block)
    return jnp.take_along_axis((cells.first + cells.last) / 2, cells.heights.argmax(0)[None], 0)[0]


def grid_region(block: Block, level: Array) -> Array:
    """(2, M + 2, B) standard latent ends of the fewest values that hold the (1, B) `level`."""
    first, last, masses, heights = (field[:, 0] for field in Cells.of(block))
    order = jnp.argsort(-heights, axis=0)
    before = jnp.cumsum(ordered := jnp.take_along_axis(masses, order, 0), 0) - ordered
    least = jnp.where(before < level, jnp.take_along_axis(heights, order, 0), jnp.inf).min(0)
    # An empty run goes with the one before it.
    filled = lax.cummax(jnp.where(heights >= 0, jnp.arange(len(heights))[:, None], 0))
    is_in = jnp.take_along_axis(heights >= least[None], filled, 0)
    padded = jnp.pad(is_in, ((1, 1), (0, 0)))
    ends = [
        jnp.where(is_in & ~padded[:-2], first, jnp.nan),
        jnp.where(is_in & ~padded[2:], last, jnp.nan),
    ]
    size = len(block.root) + 2
    padding = ((0, 0), (0, size), (0, 0))
    return jnp.pad(jnp.sort(jnp.stack(ends), axis=1), padding, constant_values=np.nan)[:, :size]
