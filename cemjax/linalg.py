"""Every matrix product and factorisation in the library.

Factorisations are Gaussian elimination in array operations: the matrices are small and many,
and two batched LAPACK calls in one program can deadlock jaxlib 0.10.2 on a CPU.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from cemjax import xp
from cemjax.xp import Array

matmul = xp.matmul


def matvec(matrix: Array, vector: Array) -> Array:
    """(..., I, J) times (..., J)."""
    return matmul(matrix, vector[..., None])[..., 0]


def gram(matrix: Array) -> Array:
    """`matrix.mT @ matrix`."""
    return matmul(matrix.mT, matrix)


def sandwich(outer: Array, inner: Array) -> Array:
    """`outer @ inner @ outer.mT`."""
    return matmul(matmul(outer, inner), outer.mT)


def identity_like(matrices: Array) -> Array:
    """Identities in the shape and dtype of (..., D, D) `matrices`."""
    space = matrices.__array_namespace__()
    return space.broadcast_to(space.eye(matrices.shape[-1], dtype=matrices.dtype), matrices.shape)


def diagonal(matrices: Array) -> Array:
    """(..., D, D) to (..., D)."""
    size = matrices.shape[-1]  # a strided slice fuses with its neighbours, where a gather does not
    flat = matrices.reshape(*matrices.shape[:-2], size * size)
    return (
        lax.slice_in_dim(flat, 0, None, size + 1, -1)
        if xp.on_device(flat)
        else flat[..., :: size + 1]
    )


def add_diagonal(matrices: Array, values: Array) -> Array:
    """Add (..., D) or (..., 1) `values` to the diagonals of (..., D, D) `matrices`."""
    return matrices + identity_like(matrices) * values[..., None]


def bordered(matrices: Array, corner: float) -> Array:
    """(..., D, D) matrices with a first row and column added, zero but for the `corner`."""
    padded = xp.pad(matrices, [(0, 0)] * (matrices.ndim - 2) + [(1, 0), (1, 0)])
    first = np.arange(padded.shape[-1]).reshape((1,) * (padded.ndim - 2) + (-1,)) == 0
    return add_diagonal(padded, (corner * first).astype(padded.dtype))


def jitter(dtype: DTypeLike) -> float:
    """The relative ridge that keeps a rounded moment matrix definite: 1e-5 in float32."""
    return float(np.finfo(dtype).eps) ** 0.72


def _eliminate(matrices: Array) -> tuple[Array, Array]:
    """The unit lower-triangular E that makes `E @ matrices` upper triangular, and the pivots."""
    size = matrices.shape[-1]
    rows = np.arange(size).reshape((1,) * (matrices.ndim - 2) + (size, 1))

    def clear_column(k: Array, work: Array) -> Array:
        row, column = xp.slab(work, k, -2), xp.slab(work, k, -1)
        return work - xp.where(rows > k, column / xp.slab(row, k, -1), 0) * row

    work = xp.concatenate([matrices, identity_like(matrices)], axis=-1)
    work = xp.iterate(size - 1, clear_column, work)
    return work[..., size:], diagonal(work[..., :size])


def inverse_cholesky(matrices: Array) -> Array:
    """The lower-triangular W with `W @ matrices @ W.mT = I`; not finite unless definite."""
    eliminator, pivots = _eliminate(matrices)
    return eliminator / xp.sqrt(pivots)[..., None]


def invert_lower(matrices: Array) -> Array:
    """The inverses of lower-triangular (..., D, D) `matrices`."""
    eliminator, pivots = _eliminate(matrices)
    return eliminator / pivots[..., None]


def invert_definite(matrices: Array) -> Array:
    """The inverses of symmetric positive definite (..., D, D) `matrices`."""
    return gram(inverse_cholesky(matrices))


def log_determinant(triangular: Array) -> Array:
    """Of (..., D, D) triangular matrices with positive diagonals."""
    return xp.log(diagonal(triangular)).sum(-1)


def triangularize(roots: Array) -> Array:
    """The lower-triangular L with `L @ L.mT = roots @ roots.mT`, for (..., D, C) of rank D.

    Modified Gram-Schmidt on the rows: forming the product would square the condition number.
    """
    size = roots.shape[-2]
    rows = jnp.arange(size).reshape((1,) * (roots.ndim - 2) + (size,))

    def project_out(work: Array, k: Array) -> tuple[Array, Array]:
        row = lax.dynamic_index_in_dim(work, k, -2, keepdims=False)
        unit = row / jnp.linalg.norm(row, axis=-1, keepdims=True)
        column = jnp.where(rows >= k, matvec(work, unit), 0)
        return work - column[..., None] * unit[..., None, :], column

    return jnp.moveaxis(lax.scan(project_out, roots, jnp.arange(size))[1], 0, -1)
