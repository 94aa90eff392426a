"""The pass: everything that a step needs from the data, as sums over rows.

Nothing of size N x M outlives a block.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cemjax._backend.linalg import matmul
from cemjax._backend.trees import add
from cemjax.data.rows import Rows
from cemjax.model.components import Components, Statistics, Terms

T = TypeVar("T")

LOG_BACKGROUND_WEIGHT = -10.0
"""Held-out rows are also scored with this much of a Cauchy density mixed in. Choices go by that
score, since one far row that training never saw would otherwise always choose the vaguest model."""


def block_statistics(
    components: Components, terms: Terms, weights: Array, moments: Array | bool, exact: bool
) -> Statistics:
    """The sums over one block, whose `weights` include any held out.

    Args:
        moments: whether to take the sums that give curvatures. If it is traced and false, they
            are zero.
        exact: whether the experts' must be whole.
    """
    expert_sums, gate_sums = components.sums(terms)

    @jax.jit  # traced once, for its shapes and for its values
    def take() -> tuple[Array, Array]:
        return components.moments(terms, gate_sums, exact)

    taken: Any = ()
    if not isinstance(moments, bool):
        taken = lax.cond(moments, take, lambda: jax.tree.map(jnp.zeros_like, take.eval_shape()))
    elif moments:
        taken = take()
    log_likelihood = matmul(weights, terms.log_likelihood)
    if len(weights) > 1:
        background = LOG_BACKGROUND_WEIGHT - jnp.log(np.pi * (1 + jnp.square(terms.y))).sum(0)
        if terms.observed:  # the background too is a density of latent y
            background += terms.observed.log_jacobian[0]
        bounded = matmul(weights[1:], jnp.logaddexp(terms.log_likelihood, background))
        log_likelihood, weights = jnp.append(log_likelihood, bounded), weights[np.array([0, 1, 1])]
    return Statistics(weights.sum(-1), log_likelihood, expert_sums, gate_sums, *taken)


def sum_blocks(function: Callable[[Rows], T], rows: Rows, size: int, n_rows: Any = None) -> T:
    """Add up `function` over blocks of `size` rows, on every device that shares them.

    If `n_rows` is given, the rows after that many are padding and their blocks are skipped.
    """
    capacity = len(rows.counts)
    if capacity <= size:
        return jax.tree.map(rows.across, function(rows))

    @jax.jit  # traced once, for its shapes and for the loop
    def of_block(index: Array) -> T:
        # The last block may overlap the one before; rows already counted get no weight.
        start = jnp.minimum(index * size, capacity - size)
        block = rows.map(
            lambda leaf: lax.dynamic_slice_in_dim(
                leaf, start, size, -1, allow_negative_indices=False
            )
        )
        if capacity % size:
            is_new = start + np.arange(size, dtype=np.int32)[None] >= index * size
            block = block.replace(weights=jnp.where(is_new, block.weights, 0))
        return function(block)

    total = lax.fori_loop(
        np.int32(0),
        -(-(np.int32(capacity) if n_rows is None else n_rows) // size),
        lambda index, total: add(total, of_block(index)),
        jax.tree.map(jnp.zeros_like, of_block.eval_shape(np.int32(0))),
    )
    return jax.tree.map(rows.across, total)
