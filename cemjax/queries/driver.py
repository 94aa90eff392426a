"""Run a kernel over any number of rows, in bounded memory."""

import math
import sys
from collections.abc import Callable
from functools import lru_cache, partial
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
from cemjax.workers import in_parallel, n_workers, on_cpu

_BLOCKS_PER_CALL = 16
"""Enough to hide the cost of a call from Python, and few enough to keep buffers small."""


class Query(NamedTuple):
    """The static description of a compiled program.

    Attributes:
        kernel: `kernel(block, *values, *shared)` gives a (..., B) array.
        outputs: the outputs that the block is over.
        footprint: how many values the kernel holds for each component of a row, relative to the
            simple kernels.
    """

    kernel: Callable[..., Array]
    outputs: Outputs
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
    leaves, structure = jax.tree.flatten(model)
    return _count_components(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))


@lru_cache
def _count_components(structure: Any, types: tuple[tuple[Shape, Any], ...]) -> int:
    model = structure.unflatten(jax.ShapeDtypeStruct(*leaf) for leaf in types)
    return jax.eval_shape(lambda model: model.factor, model).shape[-3]


def _block_size(query: Query, model: Predictor) -> int:
    n_inputs, n_outputs = len(model.whitening.x.scale), len(model.whitening.y.scale)
    size = block_size(sys.maxsize, count_components(model), n_inputs, n_outputs)
    return max(8, size >> (query.footprint.bit_length() - 1))


def _answerer(query: Query, model: Predictor, shared: tuple[Any, ...]) -> Callable[[Rows], Array]:
    """A function from a block of (C, B) columns to its (..., B) answers."""
    build = block_builder(model, query.outputs)

    def answer(block: Rows) -> Array:
        return query.kernel(build(block.x, block.given), *block.values, *shared)

    return answer


@partial(jax.jit, static_argnums=0)
def _on_device(query: Query, model: Predictor, rows: Rows, shared: tuple[Any, ...]) -> Array:
    """One differentiable program for these very shapes."""
    shape = rows.shape
    n_rows, size = math.prod(shape), _block_size(query, model)
    answer = _answerer(query, model, shared)

    def flatten(leaf: Array) -> Array:
        return jnp.broadcast_to(leaf, (*shape, leaf.shape[-1])).reshape(n_rows, leaf.shape[-1]).T

    def split(leaf: Array) -> Array:
        padded = jnp.pad(leaf, ((0, 0), (0, -n_rows % size)), mode="edge")
        return padded.reshape(len(leaf), -1, size).swapaxes(0, 1)

    columns = jax.tree.map(flatten, rows)
    if n_rows <= size:
        answers = jnp.moveaxis(answer(columns), -1, 0)
    else:
        # Without the checkpoint a gradient would keep the intermediates of every block.
        blocks = lax.map(jax.checkpoint(answer, prevent_cse=False), jax.tree.map(split, columns))
        answers = jnp.moveaxis(blocks, -1, 1).reshape(-1, *blocks.shape[1:-1])[:n_rows]
    return answers.reshape(shape + answers.shape[1:])


def _from_host(query: Query, model: Predictor, rows: Rows, shared: tuple[Any, ...]) -> np.ndarray:
    """Share the rows among the workers, in buffers whose size seldom depends on their count."""
    shape = rows.shape
    n_rows = max(1, math.prod(shape))
    size = min(bucket(n_rows), _block_size(query, model))
    capacity = size * (_BLOCKS_PER_CALL if n_rows > size and on_cpu() else 1)
    n_calls = n_workers() * math.ceil(n_rows / (capacity * n_workers()))
    share = size * math.ceil(n_rows / (size * n_calls))
    fillers = jax.tree.map(lambda leaf: _buffer_filler(np.asarray(leaf), shape, capacity), rows)

    def run(start: int) -> np.ndarray:
        count = min(share, math.prod(shape) - start)
        span = slice(start, start + count)
        columns = jax.tree.map(lambda fill: fill(span), fillers)
        answers = _leading_blocks(query, size, math.ceil(count / size), model, columns, shared)
        return np.asarray(answers)[..., :count]

    answers = np.concatenate(in_parallel(run, range(0, n_rows, share)), axis=-1)
    return np.moveaxis(answers, -1, 0).reshape(shape + answers.shape[:-1])


@partial(jax.jit, static_argnums=(0, 1))
def _leading_blocks(
    query: Query, size: int, n_blocks: int, model: Predictor, columns: Rows, shared: tuple[Any, ...]
) -> Array:
    """The answers for (C, N) columns, of which only the first `n_blocks` blocks are computed."""
    answer = _answerer(query, model, shared)
    capacity = columns.x.shape[-1]
    if capacity == size:
        return answer(columns)

    @jax.jit  # traced once, for both the shape and the loop
    def answer_from(start: Array) -> Array:
        cut = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size, axis=1)
        return answer(jax.tree.map(cut, columns))

    def fill(i: Array, answers: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(answers, answer_from(i * size), i * size, -1)

    first = answer_from.eval_shape(n_blocks)
    return lax.fori_loop(0, n_blocks, fill, jnp.zeros((*first.shape[:-1], capacity), first.dtype))


def _buffer_filler(array: np.ndarray, shape: Shape, size: int) -> Callable[[slice], np.ndarray]:
    """A function from a span of the rows in `shape` to (C, size) padded columns of `array`."""
    columns = array.reshape(-1, array.shape[-1]).T
    if columns.shape[1] == 1:
        repeated = np.repeat(columns, size, axis=1)
        return lambda span: repeated
    # Broadcasting row numbers, not rows, keeps a large grid from ever being written out.
    numbers = None
    if array.shape[:-1] != shape:
        numbers = np.broadcast_to(np.arange(columns.shape[1]).reshape(array.shape[:-1]), shape)

    def fill(span: slice) -> np.ndarray:
        buffer = np.zeros((len(columns), size), columns.dtype)
        part = columns[:, span] if numbers is None else columns.take(numbers.flat[span], axis=1)
        buffer[:, : part.shape[1]] = part
        return buffer

    return fill
