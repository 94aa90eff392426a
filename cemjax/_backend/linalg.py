"""Matrix products and factorisations for the host or a device, and the matrices' small tools.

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
    identity = matrices.__array_namespace__().eye(matrices.shape[-1], dtype=matrices.dtype)
    return matrices + identity[(None,) * (matrices.ndim - 2)] * values[..., None]


def with_intercept(x: Array) -> Array:
    """(D, B) to (1 + D, B): xt."""
    return xp.pad(x, (1, 0), (0, 0), value=1)


def about_mean(values: Array, active: Array) -> tuple[Array, Array]:
    """(M, ...) values less their mean over the (M,) `active` ones, and that mean."""
    active = active.reshape((-1,) + (1,) * (values.ndim - 1))
    mean = xp.where(active, values, 0).sum(0, keepdims=True) / active.sum(dtype=values.dtype)
    return xp.where(active, values - mean, 0), mean


def bordered(matrices: Array, corner: float) -> Array:
    """(..., I, J) matrices with a first row and column added, zero but for the `corner`."""
    width = matrices.shape[-1]
    top = xp.pad(xp.full_like(matrices, corner, shape=(*matrices.shape[:-2], 1, 1)), (0, width))
    return xp.concatenate([top, xp.pad(matrices, (1, 0))], -2)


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
        packed = xp.pad(packed, (0, 1))
    return packed[..., position]


def jitter(dtype: DTypeLike) -> float:
    """The relative ridge that keeps a rounded moment matrix definite: 1e-5 in float32."""
    return float(np.finfo(dtype).eps) ** 0.72


def _eliminate(matrices: Array) -> tuple[Array, Array]:
    """The unit lower-triangular E that makes `E @ matrices` upper triangular, and the pivots."""
    size = matrices.shape[-1]
    rows = np.arange(size).reshape((1,) * (matrices.ndim - 2) + (size, 1))

    # Each column of E takes the place of the one that it clears.
    def clear_column(k: Array, work: Array) -> Array:
        row = xp.slab(work, k, -2)
        factors = xp.slab(work, k, -1) / xp.slab(row, k, -1)
        return xp.where(rows > k, xp.where(k == rows.mT, -factors, work - factors * row), work)

    work = xp.iterate(size - 1, clear_column, matrices) if size > 1 else matrices
    return xp.where(rows > rows.mT, work, (rows == rows.mT).astype(work.dtype)), diagonal(work)


def inverse_cholesky(matrices: Array) -> Array:
    """The lower-triangular W with `W @ matrices @ W.mT = I`; not finite unless definite."""
    size = matrices.shape[-1]
    if xp.on_device(matrices):
        if size > 2 * PANEL:
            return _inverse_cholesky_by_panels(matrices)
    elif _is_worth_halving(matrices):
        return _inverse_cholesky_by_halves(matrices, np.zeros_like(matrices))
    else:  # LAPACK refuses a whole stack if one is not definite; elimination marks only that one.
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


def _is_worth_halving(matrices: np.ndarray) -> bool:
    """Products are far quicker than NumPy's inverse, unless their calls cost more than they do."""
    return matrices.shape[-1] > 32 and matrices.size > 64**2


def _inverse_cholesky_by_halves(matrices: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Into zeros. NumPy has no triangular inverse, and SciPy's holds the GIL."""
    if not _is_worth_halving(matrices):
        out[...] = inverse_cholesky(matrices)
        return out
    a, b = np.s_[: matrices.shape[-1] // 2], np.s_[matrices.shape[-1] // 2 :]
    first = _inverse_cholesky_by_halves(matrices[..., a, a], out[..., a, a])
    cross = matrices[..., b, a] @ first.mT
    pulled = cross @ first
    np.negative(pulled, out=pulled)
    rest = cross @ cross.mT
    second = _inverse_cholesky_by_halves(
        np.subtract(matrices[..., b, b], rest, out=rest), out[..., b, b]
    )
    np.matmul(second, pulled, out=out[..., b, a])
    return out


def _inverse_cholesky_by_panels(matrices: Array) -> Array:
    """Elimination of `PANEL` columns at a time, so that nearly all the work is in products."""
    size = matrices.shape[-1]
    extra = -size % PANEL
    padded = xp.pad(matrices, (0, extra), (0, extra))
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
