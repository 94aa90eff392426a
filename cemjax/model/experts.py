"""Experts: N(y; nu + Gamma x, Omega) of Eq. 7.15, for whitened x and standard y.

With xt = [1; x], expert m has the mean B xt and the precision U'U, so B holds (nu, Gamma), and the
lower-triangular U holds Omega. Its residuals are e = U (y - B xt). To add a kind of covariance,
subclass `Experts` with its `from_factor`, `pool` and `n_covariance_parameters`.
"""

import dataclasses
import math
from typing import ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from cemjax._backend import xp
from cemjax._backend.linalg import (
    about_mean,
    add_diagonal,
    diagonal,
    gram,
    identity_like,
    inverse_cholesky,
    invert_lower,
    jitter,
    matmul,
    sandwich,
    with_intercept,
)
from cemjax._backend.xp import Array
from cemjax.model.curvature import Curvature, Dense, cheapest, weighted_sums

CovarianceKind = Literal["full", "diagonal", "tied"]

LOG_SQRT_2PI = 0.5 * float(np.log(2 * np.pi))


def log_normal(log_determinant: Array, residuals: Array) -> Array:
    """Gaussian log densities, from (Dy, ...) `residuals` U (y - mean) and log det U."""
    return (log_determinant - len(residuals) * LOG_SQRT_2PI) - 0.5 * jnp.square(residuals).sum(0)


class ExpertPrior(NamedTuple):
    """Gaussian precisions for the slopes, and pseudo-rows for the noise."""

    active: Array  # (M,): false for components that are only padding
    slope: Array  # about zero
    slope_spread: Array  # about the mean over experts
    input_relevance: Array  # (Dx,): divides `slope_spread`
    noise_count: Array
    noise_variance: Array  # (Dy,)
    noise_pooling: Array  # 1 if the pseudo-rows also take the experts' mean variance, else 0
    max_log_diagonal: Array  # (Dy,): the floor on the variances

    @property
    def intercept(self) -> Array:
        """The precision of the intercepts near zero."""
        return jnp.minimum(self.slope, 0.01)


class ExpertSums(NamedTuple):
    counts: Array  # (M,): sum h
    residual_moments: Array  # (1 + Dx + Dy, Dy, M): sum h e [1; x; y]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Experts:
    """M linear regressions, with U = diag(exp(log_diagonal)) (I + lower).

    A gradient or a step has the type of the experts it belongs to.

    Attributes:
        coefficients: (M, Dy, 1 + Dx), B.
        log_diagonal: (M, Dy), minus the log deviation of each output given those before it.
        lower: (M, Dy, Dy), of which only the strictly lower triangle is read.
    """

    coefficients: Array
    log_diagonal: Array
    lower: Array

    kind: ClassVar[CovarianceKind] = "full"

    def __init_subclass__(cls, kind: CovarianceKind) -> None:
        cls.kind, COVARIANCES[kind] = kind, jax.tree_util.register_dataclass(cls)

    # Set-up and export, on the host or on a device.

    @classmethod
    def from_factor(cls, coefficients: Array, factor: Array) -> Self:
        """The experts of this kind whose covariances are nearest those of (M, Dy, Dy) U."""
        scale = diagonal(factor)
        return cls(coefficients, xp.log(scale), xp.tril(factor / scale[..., None], -1))

    @property
    def n_inputs(self) -> int:
        return self.coefficients.shape[-1] - 1

    @property
    def n_parameters(self) -> int:
        return math.prod(self.coefficients.shape[-3:]) + self.n_covariance_parameters

    @property
    def n_covariance_parameters(self) -> int:
        n_covariances, n_outputs = self.log_diagonal.shape[-2:]
        return n_covariances * n_outputs * (n_outputs + 1) // 2

    @property
    def factor(self) -> Array:
        """U, as (M, Dy, Dy)."""
        unit = identity_like(self.lower) + xp.tril(self.lower, -1)
        factor = xp.exp(self.log_diagonal)[..., None] * unit
        return xp.broadcast_to(factor, self.coefficients.shape[:-1] + factor.shape[-1:])

    def with_log_diagonal(self, log_diagonal: Array) -> Self:
        return dataclasses.replace(self, log_diagonal=log_diagonal)

    def floored(self, prior: ExpertPrior) -> Self:
        return self.with_log_diagonal(xp.minimum(self.log_diagonal, prior.max_log_diagonal[None]))

    # The pass.

    def means(self, x: Array) -> Array:
        """(Dx, B) to (Dy, M, B)."""
        return _apply_each(self.coefficients, with_intercept(x))

    @property
    def _residual_map(self) -> Array:
        """(M, Dy, 1 + Dx + Dy): takes a row [1; x; y] to e."""
        return jnp.concatenate([-matmul(self.factor, self.coefficients), self.factor], -1)

    def residuals(self, x: Array, y: Array) -> Array:
        """(Dx, B) and (Dy, B) to (Dy, M, B)."""
        return _apply_each(self._residual_map, _joined(x, y))

    def log_densities(self, residuals: Array) -> Array:
        """(Dy, M, B) to (M, B)."""
        return log_normal(self.log_diagonal.sum(-1, keepdims=True), residuals)

    def sums(self, x: Array, y: Array, residuals: Array, h: Array) -> ExpertSums:
        weighted = (h[None] * residuals).reshape(-1, h.shape[-1])
        moments = weighted_sums(_joined(x, y), weighted)
        return ExpertSums(h.sum(-1), moments.reshape(-1, *residuals.shape[:2]))

    def moments(self, x: Array, h: Array, exact: bool) -> Array:
        """What `curvature` needs: sum h xt xt', or unless `exact` perhaps a part of it."""
        return self._curvature_kind(exact).moments(with_intercept(x), h)

    # The prior and the step.

    def log_prior(self, prior: ExpertPrior) -> Array:
        intercepts, slopes = self.coefficients[..., 0], self.coefficients[..., 1:]
        spread, _ = about_mean(slopes, prior.active)
        spread_precision = prior.slope_spread / prior.input_relevance[None, None]
        ridge = (prior.slope * jnp.square(slopes) + spread_precision * jnp.square(spread)).sum(-1)
        # This keeps an emptied expert near the data, but has tails heavy enough for a far mode.
        ridge += jnp.log1p(prior.intercept * jnp.square(intercepts))
        # Pseudo-rows score each output given the earlier ones, which suits repeated outputs too.
        relative, _ = about_mean(self.log_diagonal, prior.active)
        pooled = prior.noise_pooling * (1 - jnp.exp(2 * relative)) / 2
        fixed = (1 - prior.noise_pooling) * self.log_diagonal
        fixed -= 0.5 * prior.noise_variance[None] * jnp.exp(2 * self.log_diagonal)
        each = prior.noise_count * (pooled + fixed) - 0.5 * ridge
        return jnp.where(prior.active[:, None], each, 0).sum()

    def tangent(self, sums: ExpertSums) -> Array:
        """A function of these experts with the gradient that Q has where `sums` were taken."""
        heights = (sums.counts[:, None] * self.log_diagonal).sum()
        return heights - (sums.residual_moments.T * self._residual_map).sum()

    def pool(self, count: Array, scatter: Array, active: Array) -> tuple[Array, Array]:
        """What each covariance is estimated from, given each expert's (M, Dy) and (M, Dy, Dy)."""
        return count, scatter

    def _curvature_kind(self, exact: bool) -> type[Curvature]:
        return Dense if exact else cheapest(self.n_inputs + 1)

    def blank_curvature(self) -> Curvature:
        return self._curvature_kind(exact=False).blank(self.coefficients, self.n_inputs + 1)

    def curvature(self, moments: Array, prior: ExpertPrior, exact: bool) -> Curvature:
        """For the coefficients. With several outputs, the trace of Omega bounds the ridge."""
        variance = jnp.square(invert_lower(self.factor)).sum((1, 2))
        slopes = prior.slope + prior.slope_spread / prior.input_relevance
        ridge = jnp.append(prior.intercept, slopes)[None] * variance[:, None]
        return self._curvature_kind(exact).factorize(moments, ridge)

    def maximize(
        self, gradient: Self, sums: ExpertSums, moments: Array, prior: ExpertPrior
    ) -> Self:
        """Least squares weighted by h, then the residuals' covariance: with no prior, Q's top."""
        U = self.factor
        change = self._coefficient_step(gradient, self.curvature(moments, prior, exact=True))
        shift = matmul(U, change)
        cross = matmul(shift, sums.residual_moments.T[..., : self.n_inputs + 1].mT)
        before = self._scatter(sums)
        after = before - cross - cross.mT + sandwich(shift, Dense.matrices(moments))
        pseudo_count, pseudo_scatter = self._pseudo_rows(prior)

        # A sliver of the old residuals covers what rounding took from the new ones.
        sliver, count = jitter(U.dtype), sums.counts[:, None]
        after = add_diagonal(after, pseudo_scatter + sliver * (abs(diagonal(before)) + 1e-3))
        count, after = self.pool(
            count + pseudo_count + sliver * (count + 1e-3), after, prior.active
        )
        factor = matmul(inverse_cholesky(after) * jnp.sqrt(count)[..., None], U)
        factor = jnp.where(jnp.isfinite(factor).all((1, 2), keepdims=True), factor, U)
        return self.from_factor(self.coefficients + change, factor).floored(prior)

    def step(
        self, gradient: Self, curvature: Curvature, sums: ExpertSums, prior: ExpertPrior
    ) -> Self:
        """The change that `maximize` makes, to first order. It is linear in the `gradient`."""
        pseudo_count, pseudo_scatter = self._pseudo_rows(prior)
        count = sums.counts[:, None] + pseudo_count + 1e-3
        count, scatter = self.pool(
            count, add_diagonal(self._scatter(sums), pseudo_scatter), prior.active
        )
        U, scatter = self.factor[: len(count)], abs(diagonal(scatter))
        # With the logarithmic mean as curvature, one step lands on the variance scatter / count.
        log_ratio = jnp.log(jnp.maximum(scatter / count, 1e-3))
        growth = jnp.where(abs(log_ratio) < 1e-3, 1, jnp.expm1(log_ratio) / log_ratio)
        rate = jnp.exp(-2 * self.log_diagonal) / jnp.maximum(count, scatter).max(-1, keepdims=True)
        lower = matmul(jnp.tril(matmul(gradient.lower, U.mT), -1), U)
        return type(self)(
            self._coefficient_step(gradient, curvature),
            gradient.log_diagonal / (2 * count * growth),
            jnp.tril(lower, -1) * rate[..., None],
        )

    def _coefficient_step(self, gradient: Self, curvature: Curvature) -> Array:
        # Omega is applied as L (L' G): formed whole, it would lose a nearly repeated output.
        root = invert_lower(self.factor)
        return matmul(root, curvature.solve(matmul(root.mT, gradient.coefficients)))

    def _scatter(self, sums: ExpertSums) -> Array:
        """Sum h e e': (M, Dy, Dy)."""
        scatter = matmul(sums.residual_moments.T, self._residual_map.mT)
        return (scatter + scatter.mT) / 2

    def _pseudo_rows(self, prior: ExpertPrior) -> tuple[Array, Array]:
        """What the prior adds to the (M, Dy) counts, and to the diagonal of the `_scatter`."""
        relative, _ = about_mean(self.log_diagonal, prior.active)
        pooled = prior.noise_pooling * jnp.exp(2 * relative)
        count = about_mean(pooled, prior.active)[1] + 1 - prior.noise_pooling
        fixed = prior.noise_variance[None] * jnp.exp(2 * self.log_diagonal)
        return prior.noise_count * count, prior.noise_count * (fixed + pooled)


COVARIANCES: dict[str, type[Experts]] = {"full": Experts}
"""Each kind of expert, by the name that users give its covariance."""


class DiagonalExperts(Experts, kind="diagonal"):
    """Outputs that are independent within each expert. `lower` is zero, and is not read."""

    @classmethod
    def from_factor(cls, coefficients: Array, factor: Array) -> Self:
        variances = xp.square(invert_lower(factor)).sum(-1)
        return cls(coefficients, -0.5 * xp.log(variances), xp.zeros_like(factor))

    @property
    def n_covariance_parameters(self) -> int:
        return math.prod(self.log_diagonal.shape[-2:])

    @property
    def factor(self) -> Array:
        return xp.exp(self.log_diagonal)[..., None] * identity_like(self.lower)

    def pool(self, count: Array, scatter: Array, active: Array) -> tuple[Array, Array]:
        return count, scatter * identity_like(scatter)


class TiedExperts(Experts, kind="tied"):
    """One covariance for all: `log_diagonal` and `lower` have a leading axis of 1."""

    @classmethod
    def from_factor(cls, coefficients: Array, factor: Array) -> Self:
        # Averaged in the units of the first, which keeps the digits of nearly repeated outputs.
        roots = matmul(factor[:1], invert_lower(factor))
        shared = matmul(inverse_cholesky(gram(roots.mT).mean(0, keepdims=True)), factor[:1])
        return super().from_factor(coefficients, shared)

    def pool(self, count: Array, scatter: Array, active: Array) -> tuple[Array, Array]:
        count, scatter = (
            jnp.where(active[:, None], count, 0),
            jnp.where(active[:, None, None], scatter, 0),
        )
        return count.sum(0, keepdims=True), scatter.sum(0, keepdims=True)


def _joined(x: Array, y: Array) -> Array:
    """[1; x; y]. On a CPU that is a plain copy, unless XLA fuses it with what made x and y."""
    return jnp.concatenate(jax.lax.optimization_barrier([jnp.ones_like(y[:1]), x, y]))


def _apply_each(maps: Array, rows: Array) -> Array:
    """(M, Dy, C) linear maps on (C, B) rows, as one product: (Dy, M, B)."""
    n_components, n_outputs, width = maps.shape
    product = matmul(maps.swapaxes(0, 1).reshape(-1, width), rows)
    return product.reshape(n_outputs, n_components, rows.shape[-1])
