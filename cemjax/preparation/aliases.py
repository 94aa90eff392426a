"""Terms of the gates that only repeat others, such as the square of a dummy."""

from collections.abc import Callable

import numpy as np

from cemjax._backend import xp
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.model.architecture import Architecture


def find_aliases(
    architecture: Architecture, sample: Rows, sum_over_rows: Callable[..., Array], is_dummy: Array
) -> Array:
    """(K, 3): for each term, 1 and the a, b with (x_i - a)(x_j - b) = 0 on all rows; or zeros.

    x is standard, and `is_dummy` says which inputs have two values and are not ignored.
    """
    none = np.zeros((architecture.n_gate_terms, 3), sample.y.dtype)
    if not architecture.gate_terms[0].any():
        return none
    return xp.only_if(
        is_dummy.any(), lambda: _find(architecture, sample, sum_over_rows, is_dummy), none
    )


def _find(
    architecture: Architecture, sample: Rows, sum_over_rows: Callable[..., Array], is_dummy: Array
) -> Array:
    i, j = architecture.gate_terms
    read = architecture.columns.among(architecture.n_inputs)[1][: i.max()]
    low, high = sample.min(sample.x[read]), sample.max(sample.x[read])
    is_product, i, j = i > 0, np.maximum(i - 1, 0), np.where(i > 0, j - 1, 0)

    def corners(rows: Rows) -> Array:
        is_high = rows.x[read] > ((low + high) / 2)[:, None]
        return rows.products(xp.concatenate([~is_high, is_high]).astype(low.dtype))

    # Where no row has x_i = u and x_j = v, every row has one of the two other values.
    u, v = np.array([[0], [0], [1], [1]]), np.array([[0], [1], [0], [1]])
    is_empty = sum_over_rows(corners)[u * len(read) + i, v * len(read) + j] == 0
    corner = is_empty.argmax(0)
    roots = xp.where(corner < 2, high[i], low[i]), xp.where(corner % 2 == 0, high[j], low[j])
    is_alias = is_empty.any(0) & is_dummy[read][i] & is_dummy[read][j] & is_product
    return xp.where(is_alias[:, None], xp.stack([xp.ones_like(low[i]), *roots], -1), 0)
