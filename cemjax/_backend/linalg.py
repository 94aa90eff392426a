"""Every matrix product and factorisation in the library, and the matrices' small tools.

On a device, factorisations are Gaussian elimination in array operations, because two batched LAPACK
calls in one program can deadlock jaxlib 0.10.2 on a CPU, and Python 3.11 can install no later one.
"""

import contextlib
import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from cemjax._backend import xp
from cemjax._backend.xp import Array

PANEL = 16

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


def with_intercept(x: Array) -> Array:
    """(D, B) to (1 + D, B): xt."""
    return xp.pad(x, ((1, 0), (0, 0)), constant_values=1)


def about_mean(values: Array, active: Array) -> tuple[Array, Array]:
    """(M, ...) values less their mean over the (M,) `active` ones, and that mean."""
    active = active.reshape((-1,) + (1,) * (values.ndim - 1))
    mean = xp.where(active, values, 0).sum(0, keepdims=True) / active.sum(dtype=values.dtype)
    return xp.where(active, values - mean, 0), mean


def bordered(matrices: Array, corner: float) -> Array:
    """(..., I, J) matrices with a first row and column added, zero but for the `corner`."""
    padded = xp.pad(matrices, [(0, 0)] * (matrices.ndim - 2) + [(1, 0), (1, 0)])
    is_corner = np.indices(padded.shape[-2:]).sum(0) == 0
    return xp.where(np.broadcast_to(is_corner, padded.shape), corner, padded)


@functools.lru_cache(32)
def upper_triangle(size: int) -> tuple[np.ndarray, ...]:
    """The indices (i, j) with i <= j, row by row: int32, so that they serve with x64 on or off."""
    return tuple(index.astype(np.int32) for index in np.triu_indices(size))


def symmetric(packed: Array, size: int, terms: tuple[np.ndarray, ...]) -> Array:
    """(..., size, size) symmetric matrices, with (..., K) values at the K `terms` (i, j)."""
    i, j = terms
    position = np.full((size, size), len(i), np.int32)
    position[i, j] = position[j, i] = np.arange(len(i))
    if (position == len(i)).any():
        packed = xp.pad(packed, [(0, 0)] * (packed.ndim - 1) + [(0, 1)])
    return packed[..., position]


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
    size, on_device = matrices.shape[-1], xp.on_device(matrices)
    if size > 2 * PANEL:
        return (_inverse_cholesky_by_panels if on_device else _inverse_cholesky_by_halves)(matrices)
    if not on_device:
        # LAPACK refuses a whole stack if one is not definite; elimination marks only that one.
        with contextlib.suppress(np.linalg.LinAlgError):
            return invert_lower(np.linalg.cholesky(matrices))
    eliminator, pivots = _eliminate(matrices)
    return eliminator / xp.sqrt(pivots)[..., None]


def invert_lower(matrices: Array) -> Array:
    """The inverses of lower-triangular (..., D, D) `matrices`."""
    if not xp.on_device(matrices):
        with contextlib.suppress(np.linalg.LinAlgError):
            return np.linalg.inv(matrices.mT).mT  # of upper triangles, so that no rows are swapped
    eliminator, pivots = _eliminate(matrices)
    return eliminator / pivots[..., None]


def _inverse_cholesky_by_halves(matrices: np.ndarray) -> np.ndarray:
    """NumPy has no triangular inverse. SciPy's has threads of its own, which fight NumPy's."""
    a, b = np.s_[: matrices.shape[-1] // 2], np.s_[matrices.shape[-1] // 2 :]
    whitener = np.zeros_like(matrices)
    whitener[..., a, a] = first = inverse_cholesky(matrices[..., a, a])
    cross = matrices[..., b, a] @ first.mT
    whitener[..., b, b] = second = inverse_cholesky(matrices[..., b, b] - cross @ cross.mT)
    whitener[..., b, a] = -second @ cross @ first
    return whitener


def _inverse_cholesky_by_panels(matrices: Array) -> Array:
    """Elimination of `PANEL` columns at a time, so that nearly all the work is in products."""
    size = matrices.shape[-1]
    extra = -size % PANEL
    padded = jnp.pad(matrices, [(0, 0)] * (matrices.ndim - 2) + [(0, extra)] * 2)
    rows = np.arange(size + extra).reshape((1,) * (matrices.ndim - 2) + (-1, 1))

    def clear_panel(k: Array, work: Array) -> Array:
        panel = lax.dynamic_slice_in_dim(work, k * PANEL, PANEL, -2)
        corner = lax.dynamic_slice_in_dim(panel, k * PANEL, PANEL, -1)
        panel = matmul(inverse_cholesky(corner), panel)
        below = jnp.where(rows >= (k + 1) * PANEL, panel[..., : size + extra].mT, 0)
        return lax.dynamic_update_slice_in_dim(work - matmul(below, panel), panel, k * PANEL, -2)

    identity = identity_like(padded)
    work = jnp.concatenate([jnp.where(rows >= size, identity, padded), identity], -1)
    work = lax.fori_loop(0, (size + extra) // PANEL, clear_panel, work)
    return work[..., :size, size + extra : 2 * size + extra]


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
