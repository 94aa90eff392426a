"""Run a kernel over any number of rows, in bounded memory."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cemjax._backend import hardware, xp
from cemjax._backend.placement import stays_on_device
from cemjax._backend.programs import program
from cemjax._backend.threads import in_parallel
from cemjax._backend.trees import is_traced, readable
from cemjax.data.queries import Shape
from cemjax.model.model import Model, Predictor
from cemjax.model.padding import Padding
from cemjax.prediction.blocks import Outputs, block_builder
from cemjax.prediction.frame import Frame
from cemjax.prediction.sharded import on_each_device


class Query(NamedTuple):
    """The static description of a compiled program.

    Attributes:
        kernel: `kernel(block, *values, *shared)` gives a (..., B) array.
        outputs: the outputs that the block is over.
        footprint: how many values the kernel holds for each component of a row, relative to the
            simple kernels.
        most_pairs: up to how many components it takes through `each_component`.
    """

    kernel: Callable[..., Array]
    outputs: Outputs
    footprint: int = 1
    most_pairs: int = 1

    def block_rows(self, model: Predictor) -> int:
        profile, footprint = hardware.current(), self.footprint
        if profile.is_accelerator:
            footprint *= min(model.architecture.n_gaussians, self.most_pairs)
        # With 8 rows along its last axis, a quadrature takes over three times as long.
        return max(32, profile.block_rows(model.floats_per_row) >> (footprint.bit_length() - 1))

    def bind(self, model: Predictor, frame: Frame | None, shared: Any) -> Callable[[Any], Array]:
        build = block_builder(model, self.outputs, frame)
        return lambda block: self.kernel(build(block.x, block.given), *block.values, *shared)


class QueryRows(NamedTuple):
    """What differs from row to row: arrays of shape (..., C) whose leading axes broadcast."""

    x: Any
    given: tuple[Any, ...]
    values: Any

    @property
    def shape(self) -> Shape:
        return np.broadcast_shapes(*(leaf.shape[:-1] for leaf in jax.tree.leaves(self)))


class _Trend:
    """In place of a `Query`: the inputs, followed by what the model's trend says of them."""

    def block_rows(self, model: Predictor) -> int:
        return hardware.current().block_rows(model.trend_floats_per_row)

    def bind(self, model: Predictor, *_: Any) -> Callable[[QueryRows], Array]:
        return lambda block: model.with_trend(block.x)


_TREND = _Trend()


def with_trend(model: Predictor, x: Any) -> Any:
    """The `x` that `evaluate` takes. A trend costs far more than a kernel, so it is found apart."""
    return (
        evaluate(_TREND, model, None, QueryRows(x, (), ()), ()) if model.trend_floats_per_row else x
    )


def evaluate(
    query: Query | _Trend, model: Any, frame: Frame | None, rows: QueryRows, shared: tuple[Any, ...]
) -> Any:
    """The kernel's answers, with the shape of the rows in front; NumPy if the host may see them."""
    # No kernel reads the link, whose bounds would force a compile for each table.
    model = dataclasses.replace(model, link=None)
    if is_traced(model, shared) or stays_on_device(rows):
        return on_each_device(_on_device, query, (model, frame, shared), rows)

    model, rows = _padded(model, rows)
    profile, shape, n_rows = hardware.current(), rows.shape, math.prod(rows.shape)
    answer, size = partial(_answer, query, model, frame, shared), query.block_rows(model)

    # Each thread takes an equal share, in buffers whose size seldom depends on the number of rows.
    size = min(size, hardware.bucket(n_rows))
    capacity = profile.blocks_per_call if n_rows > size else 1
    n_calls = profile.n_threads * math.ceil(max(n_rows, 1) / (capacity * size * profile.n_threads))
    share = size * math.ceil(max(n_rows, 1) / (size * n_calls))

    def call(start: int) -> Any:
        span = range(start, min(start + share, n_rows))
        blocks = jax.tree.map(lambda leaf: _host_blocks(leaf, shape, span, capacity, size), rows)
        n_blocks = max(1, math.ceil(len(span) / size))
        return readable(answer(blocks, n_blocks))[:n_blocks]

    # Inside a caller's trace a jitted call would be staged even though every argument is known.
    with jax.core.eval_context():
        return _unblocked(np.concatenate(in_parallel(call, range(0, max(n_rows, 1), share))), shape)


def _padded(model: Any, rows: QueryRows) -> tuple[Any, QueryRows]:
    """With as many inputs as other small queries have."""
    if not isinstance(model, Model):
        return model, rows
    padding = Padding.of(model.architecture, math.prod(rows.shape), components=False)
    if padding.padded == padding.own:
        return model, rows
    x = xp.pad(readable(rows.x), (0, padding.padded.n_inputs - model.n_inputs))
    return padding.widen(model), rows._replace(x=x)


def _on_device(query: Query | _Trend, known: Any, rows: QueryRows) -> Array:
    (model, frame, shared), n_rows = known, math.prod(rows.shape)
    most = n_rows if is_traced(model, rows) else hardware.bucket(n_rows)
    size = min(query.block_rows(model), most)
    blocks = jax.tree.map(lambda leaf: _device_blocks(leaf, rows.shape, size), rows)
    return _unblocked(_answer(query, model, frame, shared, blocks), rows.shape)


@program(maps=200, n_static=1)
def _answer(
    query: Query | _Trend,
    model: Any,
    frame: Frame | None,
    shared: tuple[Any, ...],
    blocks: QueryRows,
    n_blocks: Any = None,
) -> Array:
    """(K, ..., B) answers for (K, C, B) blocks, of which any after `n_blocks` are skipped."""
    answer = jax.jit(query.bind(model, frame, shared))  # traced once, for shapes and for values

    def answer_or_skip(job: tuple[Array, QueryRows]) -> Array:
        index, block = job
        if n_blocks is None:
            # Without the checkpoint a gradient would keep the intermediates of every block.
            return jax.checkpoint(answer, prevent_cse=False)(block)
        blank = jnp.zeros_like(answer.eval_shape(block))
        return lax.cond(index < n_blocks, answer, lambda _: blank, block)

    if len(blocks.x) == 1:
        return answer(jax.tree.map(lambda leaf: leaf[0], blocks))[None]
    return lax.map(answer_or_skip, (jnp.arange(len(blocks.x)), blocks))


def _device_blocks(leaf: Any, shape: Shape, size: int) -> Array:
    """All the rows in `shape`, as (K, C, size)."""
    n_rows, width = math.prod(shape), leaf.shape[-1]
    flat = jnp.broadcast_to(leaf, (*shape, width)).reshape(n_rows, width)
    if n_rows == size:
        return flat.T[None]
    return jnp.pad(flat, ((0, -n_rows % size), (0, 0)), mode="edge").reshape(-1, size, width).mT


def _host_blocks(leaf: Any, shape: Shape, span: range, capacity: int, size: int) -> np.ndarray:
    """A span of the rows in `shape`, as (capacity, C, size)."""
    columns = readable(leaf).reshape(-1, leaf.shape[-1]).T
    if columns.shape[1] == 1:
        return np.broadcast_to(columns, (capacity, len(columns), size))
    if leaf.shape[:-1] == shape:
        columns = columns[:, span.start : span.stop]
    else:  # Broadcasting row numbers, not rows, keeps a large grid from ever being written out.
        numbers = np.broadcast_to(np.arange(columns.shape[1]).reshape(leaf.shape[:-1]), shape)
        columns = columns.take(numbers.flat[span.start : span.stop], axis=1)
    blocks = np.empty((capacity, len(columns), size), columns.dtype)  # later ones are skipped
    blocks[max(len(span) - 1, 0) // size] = 0
    for block, start in zip(blocks, range(0, len(span), size)):
        block[:, : len(span) - start] = columns[:, start : start + size]
    return blocks


def _unblocked(answers: Any, shape: Shape) -> Any:
    """(K, ..., B) answers to `shape` + (...)."""
    n_blocks, *trailing, size = answers.shape
    in_order = answers.transpose(0, -1, *range(1, answers.ndim - 1))
    return in_order.reshape(n_blocks * size, *trailing)[: math.prod(shape)].reshape(
        (*shape, *trailing)
    )
