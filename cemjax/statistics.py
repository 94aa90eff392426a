"""The pass: everything that a step needs from the data, as sums over rows.

Blocks, threads, devices, hosts and streams all combine by adding `Statistics`. Nothing of size
N x M outlives a block.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cemjax.components import Components, apply_each, features, with_intercept
from cemjax.linalg import matmul
from cemjax.sizes import block_size
from cemjax.table import Table

T = TypeVar("T")


class Terms(NamedTuple):
    """A model evaluated on a block of B whitened rows. `g` and `h` include the rows' weights."""

    rows: Array  # (1 + Dx + Dy, B): [1; x; y]
    features: Array  # (F, B)
    weights: Array  # (1 or 2, B)
    logits: Array  # (M, B): log(alpha Nhat(x))
    residuals: Array  # (Dy, M, B): e = U (y - B xt)
    log_normalizer: Array  # (B,): -log r
    log_likelihood: Array  # (B,)
    g: Array  # (M, B): p(m | x)
    h: Array  # (M, B): p(m | x, y)


class Statistics(NamedTuple):
    """Weighted sums over rows."""

    weight: Array  # (1 or 2,): of the training rows, then of any held out
    log_likelihood: Array  # (1 or 2,): likewise
    moments: Array  # (M, F): h features
    gate_gradient: Array  # (M, K): (h - g) features
    residual_moments: Array  # (M, Dy, 1 + Dx + Dy): h e [1; x; y]'
    probed: Array | None  # what a method's probe asked for

    @property
    def counts(self) -> Array:
        """(M,) rows that each component explains."""
        return self.moments[:, 0]


Probe = Callable[[Terms], Array]
"""Further sums over a block, for a method that needs them."""


def evaluator(components: Components, beta: Array | float = 1.0) -> Callable[[Table], Terms]:
    """Eq. 7.15 on a block, with h tempered to the inverse temperature `beta`."""
    residual_map, log_peak = components.experts.residual_map, components.experts.log_peak

    def evaluate(block: Table) -> Terms:
        rows = with_intercept(block.values)
        F = features(rows[: 1 + block.n_inputs])
        logits = components.gates.logits(F)
        residuals = apply_each(residual_map, rows)

        top_gate = logits.max(0)
        gate = logits - top_gate[None]
        joint = gate + log_peak[:, None] - 0.5 * jnp.square(residuals).sum(0)
        top_joint = joint.max(0)
        g, h = jnp.exp(gate), jnp.exp(beta * (joint - top_joint[None]))
        g_sum, h_sum = g.sum(0), h.sum(0)
        return Terms(
            rows,
            F,
            block.weights,
            logits,
            residuals,
            log_normalizer=top_gate + jnp.log(g_sum),
            log_likelihood=top_joint + jnp.log(h_sum) / beta - jnp.log(g_sum),
            g=g * (block.counts / g_sum)[None],
            h=h * (block.counts / h_sum)[None],
        )

    return evaluate


def summarize(terms: Terms, n_gate_features: int, probe: Probe | None = None) -> Statistics:
    """The statistics of one block, transposed: components are last, where XLA is fastest."""
    n_outputs, n_components, size = terms.residuals.shape
    weighted = (terms.h[None] * terms.residuals).reshape(-1, size)
    return Statistics(
        weight=terms.weights.sum(-1),
        log_likelihood=matmul(terms.weights, terms.log_likelihood),
        moments=matmul(terms.features, terms.h.T),
        gate_gradient=matmul(terms.features[:n_gate_features], (terms.h - terms.g).T),
        residual_moments=matmul(terms.rows, weighted.T).reshape(-1, n_outputs, n_components),
        probed=None if probe is None else probe(terms).T,
    )


def sum_blocks(
    function: Callable[[Table], T], table: Table, n_components: int, n_rows: Array | None = None
) -> T:
    """Add up `function` over the blocks of `table`, on every device that shares it.

    If `n_rows` is given, the rows after that many are padding and their blocks are skipped.
    """
    capacity = table.values.shape[-1]
    size = block_size(capacity, n_components, table.n_inputs, len(table.y))

    def of_block(index: Array | int) -> T:
        # The last block may overlap the one before; rows already counted get no weight.
        start = jnp.minimum(index * size, capacity - size)
        values, weights = (
            lax.dynamic_slice_in_dim(array, start, size, -1, allow_negative_indices=False)
            for array in (table.values, table.weights)
        )
        if capacity % size:
            weights = jnp.where(start + jnp.arange(size)[None] >= index * size, weights, 0)
        return function(table.with_rows(values, weights))

    if size == capacity:
        return jax.tree.map(table.across, function(table))
    of_block = jax.jit(of_block)  # traced once, for its shapes and for the loop
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_block, jnp.int32(0)))
    total = lax.fori_loop(
        np.int32(0),
        -(-(np.int32(capacity) if n_rows is None else n_rows) // size),
        lambda index, total: jax.tree.map(jnp.add, total, of_block(index)),
        zero,
    )
    return jax.tree.map(table.across, total)


def gather(
    evaluate: Callable[[Table], Terms],
    components: Components,
    table: Table,
    probe: Probe | None = None,
    n_rows: Array | None = None,
) -> Statistics:
    """One pass over a whitened `table`."""
    n_components, n_gate_features = components.gates.coefficients.shape
    chex.assert_shape(
        components.experts.coefficients, (n_components, len(table.y), 1 + table.n_inputs)
    )
    total = sum_blocks(
        lambda block: summarize(evaluate(block), n_gate_features, probe),
        table,
        n_components,
        n_rows,
    )
    return jax.tree.map(jnp.transpose, total)
