"""Run a kernel over any number of rows, in bounded memory."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cemjax.arrays import stays_on_device
from cemjax.model import Predictor
from cemjax.queries.block import Outputs, block_builder
from cemjax.queries.reading import Shape
from cemjax.sizes import block_size, bucket
from cemjax.workers import in_parallel, on_cpu

_BLOCKS_PER_CALL = 4
"""Enough to hide the cost of a call from Python, and few enough to waste little on padding."""


class Query(NamedTuple):
    """The static description of a compiled program.

    Attributes:
        kernel: `kernel(block, *values, *shared, *options)` gives a (..., B) array.
        outputs: the outputs that the block is over.
        options: hashable arguments that set a shape.
        footprint: how many values the kernel holds for each component of a row, relative to the
            simple kernels.
    """

    kernel: Callable[..., Array]
    outputs: Outputs
    options: tuple[Any, ...] = ()
    footprint: int = 1


class Rows(NamedTuple):
    """What differs from row to row: arrays of shape (..., C) whose leading axes broadcast."""

    x: Any
    given: tuple[Any, ...]
    values: tuple[Any, ...]

    @property
    def shape(self) -> Shape:
        return np.broadcast_shapes(*(leaf.shape[:-1] for leaf in jax.tree.leaves(self)))


def evaluate(query: Query, model: Predictor, rows: Rows, shared: tuple[Any, ...] = ()) -> Any:
    """The kernel's answers, with the shape of the rows in front; NumPy if the host may see them."""
    if stays_on_device(*jax.tree.leaves((model, rows, shared))):
        return _on_device(query, model, rows, shared)
    # Inside a caller's trace a jitted call would be staged even though every argument is known.
    with jax.core.eval_context():
        return _from_host(query, model, rows, shared)


def count_components(model: Predictor) -> int:
    """M, found from shapes alone."""
    return _factor.eval_shape(model).shape[-3]


@jax.jit
def _factor(model: Predictor) -> Array:
    return model.factor


def _block_size(query: Query, model: Predictor) -> int:
    n_inputs, n_outputs = len(model.whitening.x.scale), len(model.whitening.y.scale)
    size = block_size(sys.maxsize, count_components(model), n_inputs, n_outputs)
    return max(8, size >> (query.footprint.bit_length() - 1))


@partial(jax.jit, static_argnums=(0, 1))
def _over_blocks(
    query: Query, size: int, model: Predictor, columns: Rows, shared: tuple[Any, ...]
) -> Array:
    """(C, N) columns to (..., N) answers, `size` rows at a time."""
    build = block_builder(model, query.outputs)

    def answer(block: Rows) -> Array:
        return query.kernel(build(block.x, block.given), *block.values, *shared, *query.options)

    n_rows = columns.x.shape[-1]
    if n_rows <= size:
        return answer(columns)

    def split(leaf: Array) -> Array:
        padded = jnp.pad(leaf, ((0, 0), (0, -n_rows % size)), mode="edge")
        return padded.reshape(len(leaf), -1, size).swapaxes(0, 1)

    # Without the checkpoint a gradient would keep the intermediates of every block.
    answers = lax.map(jax.checkpoint(answer, prevent_cse=False), jax.tree.map(split, columns))
    return jnp.moveaxis(answers, 0, -2).reshape(*answers.shape[1:-1], -1)[..., :n_rows]


@partial(jax.jit, static_argnums=0)
def _on_device(query: Query, model: Predictor, rows: Rows, shared: tuple[Any, ...]) -> Array:
    shape = rows.shape
    n_rows = math.prod(shape)

    def flatten(leaf: Array) -> Array:
        return jnp.broadcast_to(leaf, (*shape, leaf.shape[-1])).reshape(n_rows, leaf.shape[-1]).T

    size = _block_size(query, model)
    answers = _over_blocks(query, size, model, jax.tree.map(flatten, rows), shared)
    return jnp.moveaxis(answers, -1, 0).reshape(shape + answers.shape[:-1])


def _from_host(query: Query, model: Predictor, rows: Rows, shared: tuple[Any, ...]) -> np.ndarray:
    """Feed chunks of one size to the workers, so that new row counts seldom compile."""
    shape = rows.shape
    n_rows = math.prod(shape)
    size = _block_size(query, model)
    chunk = min(bucket(n_rows), size * _BLOCKS_PER_CALL if on_cpu() else size)
    leaves, structure = jax.tree.flatten(rows)
    readers = [_chunk_reader(np.asarray(leaf), shape, chunk) for leaf in leaves]

    def run(start: int) -> np.ndarray:
        columns = structure.unflatten(read(start) for read in readers)
        return np.asarray(_over_blocks(query, size, model, columns, shared))

    answers = np.concatenate(in_parallel(run, range(0, max(n_rows, 1), chunk)), -1)[..., :n_rows]
    return np.moveaxis(answers, -1, 0).reshape(shape + answers.shape[:-1])


def _chunk_reader(array: np.ndarray, shape: Shape, size: int) -> Callable[[int], np.ndarray]:
    """A function from a first row to (C, size) columns of `array` broadcast to rows of `shape`."""
    columns = array.reshape(-1, array.shape[-1]).T
    count = columns.shape[-1]
    if count == 1:
        repeated = np.repeat(columns, size, axis=1)
        return lambda start: repeated
    # Broadcasting row numbers, not rows, keeps a large grid from ever being written out.
    is_whole = count == math.prod(shape)
    numbers = (
        None if is_whole else np.broadcast_to(np.arange(count).reshape(array.shape[:-1]), shape)
    )

    def read(start: int) -> np.ndarray:
        span = slice(start, start + size)
        part = columns[:, span] if numbers is None else columns.take(numbers.flat[span], axis=1)
        filled = np.empty((len(part), size), part.dtype)
        filled[:, : part.shape[1]] = part
        filled[:, part.shape[1] :] = part[:, -1:] if part.size else 0
        return filled

    return read
