"""Experts: N(y; nu + Gamma x, Omega) of Eq. 7.15, for whitened x and standard y.

With xt = [1; x], expert m has the mean B xt and the precision U'U, so B holds (nu, Gamma), and the
lower-triangular U holds Omega. Its residuals are e = U (y - B xt). To add a kind of covariance,
subclass `Experts` with its `from_factor`, `pool` and `n_covariance_parameters`.
"""

import dataclasses
import math
from collections.abc import Callable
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
from cemjax.model import noise
from cemjax.model.curvature import Curvature, Dense, cheapest, weighted_sums
from cemjax.model.evidence import gaussian_prior, precision_ahead
from cemjax.model.noise import LADDER, Noise, Observed

CovarianceKind = Literal["full", "diagonal", "tied"]
TailKind = Literal["gaussian", "heavy"]

SLOPE_PRIOR_DEGREES = 3


class ExpertPrior(NamedTuple):
    """Priors on the slopes, and pseudo-rows for the noise."""

    active: Array  # (M,): false for components that are only padding
    intercept: Array  # (Dy,): a precision near zero, with heavy tails
    mean_slope: Array  # (Dy,): likewise, of the mean over experts
    slope: Array  # a Gaussian precision about zero
    slope_spread: Array  # a Gaussian precision about that mean, or `CHOSEN`
    spread_weights: Array  # (Dx,): multiply `slope_spread`
    n_slopes: Array  # how many inputs are not ignored
    n_rows: Array
    count: Array  # k of `evidence`, for the spread of one expert's slopes
    information: Array  # c of `evidence`, for an expert whose noise has variance 1
    noise_count: Array
    noise_variance: Array  # (Dy,)
    noise_pooling: Array  # 1 if the noise follows the data, and 0 if `noise_variance` was stated
    max_log_diagonal: Array  # (Dy,): the floor on the variances
    min_log_diagonal: Array  # (Dy,): their ceiling, which only an emptied expert could reach


class ExpertSums(NamedTuple):
    counts: Array  # (M,): sum h
    residual_moments: Array  # (1 + Dx + Dy, Dy, M): sum h u e [1; x; y]
    rungs: Array = None  # (M, S): the counts at each scale of heavy-tailed noise


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Experts:
    """M linear regressions, with U = diag(exp(log_diagonal)) (I + lower).

    A gradient or a step has the type of the experts it belongs to.

    Attributes:
        coefficients: (M, Dy, 1 + Dx), B.
        log_diagonal: (M, Dy), minus the log deviation of each output given those before it.
        lower: (M, Dy, Dy), of which only the strictly lower triangle is read.
        tails: (M, S) logits of the scales by which noise is multiplied; `None` if it is Gaussian.
    """

    coefficients: Array
    log_diagonal: Array
    lower: Array
    tails: Array = None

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
    def n_noise_parameters(self) -> int:
        """Apart from the coefficients."""
        n_tails = 0 if self.tails is None else self.tails.shape[-2] * (len(LADDER) - 1)
        return self.n_covariance_parameters + n_tails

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

    def with_tails(self) -> Self:
        logits = -3 * np.log(LADDER[None]).astype(self.coefficients.dtype)
        return dataclasses.replace(self, tails=xp.zeros_like(self.coefficients[:, 0, :1]) + logits)

    def with_log_diagonal(self, log_diagonal: Array) -> Self:
        return dataclasses.replace(self, log_diagonal=log_diagonal)

    def max_log_diagonal(self, prior: ExpertPrior) -> Array:
        """The floor on the variances. An expert far out has fewer digits to spare for its noise."""
        sizes = abs(self.coefficients[..., 0])
        if len(self.log_diagonal) < len(sizes):
            sizes = sizes.min(0, keepdims=True)
        resolved = -xp.log(float(np.finfo(sizes.dtype).eps) ** 0.75 * xp.maximum(sizes, 1))
        return xp.minimum(prior.max_log_diagonal[None], resolved)

    def floored(self, prior: ExpertPrior) -> Self:
        bounds = prior.min_log_diagonal[None], self.max_log_diagonal(prior)
        return self.with_log_diagonal(xp.clip(self.log_diagonal, *bounds))

    def pinned(self, gradient: Self, prior: ExpertPrior) -> Array:
        """Which variances `gradient` presses against their floor or their ceiling."""
        return jnp.where(
            gradient.log_diagonal > 0,
            self.log_diagonal >= self.max_log_diagonal(prior),
            self.log_diagonal <= prior.min_log_diagonal[None],
        )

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

    def explain(self, x: Array, y: Array, observed: Observed | None) -> Noise:
        """Each expert's log density of the rows, and what its sums need."""
        if self.tails is None:
            return noise.gaussian(self.residuals(x, y), self.log_diagonal, observed)
        return noise.heavy_tailed(self.residuals(x, y), self.log_diagonal, observed, self.tails)

    def sums(self, x: Array, y: Array, seen: Noise, h: Array) -> ExpertSums:
        weighted = (h[None] * seen.pulls).reshape(-1, h.shape[-1])
        moments = weighted_sums(_joined(x, y), weighted).reshape(-1, *seen.pulls.shape[:2])
        if seen.spread is not None:  # what y, being latent, varies with e
            spread = (h[None] * seen.spread).sum(-1) * jnp.exp(-self.log_diagonal).T
            moments = moments.at[-len(y) :].add(
                np.eye(len(y), dtype=y.dtype)[..., None] * spread[None]
            )
        rungs = None if seen.rungs is None else (h[None] * seen.rungs).sum(-1).T
        return ExpertSums(h.sum(-1), moments, rungs)

    def moments(self, x: Array, seen: Noise, h: Array, exact: bool) -> Array:
        """What `curvature` needs: sum h u xt xt', or unless `exact` perhaps a part of it."""
        weights = h if seen.precision is None else h * seen.precision
        return self.curvature_kind(exact).moments(with_intercept(x), weights)

    def as_gaussians(self, log_weights: Array, means: Array) -> tuple[Array, Array]:
        """(M, B) and (Dy, M, B) for the Gaussians that make up the experts, S in a row for each."""
        if self.tails is None:
            return log_weights, means
        log_weights = log_weights[:, None] + jax.nn.log_softmax(self.tails)[..., None]
        return jax.lax.collapse(log_weights, 0, 2), jnp.repeat(means, len(LADDER), 1)

    @property
    def factor_of_gaussians(self) -> Array:
        if self.tails is None:
            return self.factor
        ladder = LADDER.astype(self.tails.dtype)[None, :, None, None]
        return jax.lax.collapse(self.factor[:, None] / ladder, 0, 2)

    # The prior and the step.

    def log_prior(self, prior: ExpertPrior) -> Array:
        of_slopes, _ = self._slope_prior(prior)
        # This keeps an emptied expert near the data, but has tails heavy enough for a far mode.
        of_intercepts = -0.5 * jnp.log1p(
            prior.intercept[None] * jnp.square(self.coefficients[..., 0])
        )
        each = of_slopes + of_intercepts + self._noise_prior(prior)[0]
        of_tails = 0.0 if self.tails is None else self._of_rungs(self._pseudo_rungs(prior))
        return jnp.where(prior.active[:, None], each, 0).sum() + of_tails

    def _pseudo_rungs(self, prior: ExpertPrior) -> Array:
        """(M, S) rows at each scale, so few at the wide ones that they add little variance."""
        count = jnp.where(prior.active[:, None], jnp.minimum(prior.noise_count, 1), 0)
        return count * LADDER.astype(count.dtype)[None] ** -1.5

    def _of_rungs(self, counts: Array) -> Array:
        return (counts * jax.nn.log_softmax(self.tails)).sum()

    def _slope_prior(
        self, prior: ExpertPrior, sums: ExpertSums | None = None
    ) -> tuple[Array, Array]:
        """The (M, Dy) log prior of the slopes, and their (M, Dy, Dx) precisions.

        With `sums`, the precisions are those that a step should expect: see `precision_ahead`.
        """
        slopes, share = self.coefficients[..., 1:], 1 / prior.active.sum(dtype=prior.n_rows.dtype)
        spread, mean = about_mean(slopes, prior.active)
        weights = prior.spread_weights[None, None]
        information = prior.information * jnp.exp(2 * self.log_diagonal)
        evidence = prior.count, information, prior.slope_spread
        of_spread, strength = gaussian_prior((weights * jnp.square(spread)).sum(-1), *evidence)
        if sums is not None:
            pull = matmul(self.factor.mT, sums.residual_moments[1 : 1 + self.n_inputs].T)
            own = spread + about_mean(pull, prior.active)[0] / (information[..., None] * weights)
            strength = precision_ahead(strength, (weights * jnp.square(own)).sum(-1), *evidence)
        # One expert's slopes also move the mean, to which the others are tied.
        strength += share * about_mean(strength, prior.active)[1]
        # The tails of Student's t leave a rare input free to have a large effect.
        near_zero = prior.mean_slope[None, :, None] / SLOPE_PRIOR_DEGREES
        excess, weight = near_zero * jnp.square(mean), share * (SLOPE_PRIOR_DEGREES + 1)
        own = -0.5 * (weight * jnp.log1p(excess) + prior.slope * jnp.square(slopes))
        precisions = strength[..., None] * weights + prior.slope + weight * near_zero / (1 + excess)
        return of_spread + own.sum(-1), precisions

    def _noise_prior(self, prior: ExpertPrior) -> tuple[Array, Array]:
        """The (M, Dy) log prior of the noise, and the squared residuals of its pseudo-rows.

        They score each output given the earlier ones, which suits repeated outputs too.
        """
        precision = jnp.exp(2 * self.log_diagonal)
        # The geometric mean over experts, where none counts as much broader than the bulk of y.
        _, typical = about_mean(jnp.log(precision + 1 / 16), prior.active)
        variance = prior.noise_variance[None] + prior.noise_pooling * jnp.exp(-typical)
        scatter = prior.noise_count * variance * precision
        of_rows = prior.noise_count * (self.log_diagonal + prior.noise_pooling * (1 - typical) / 2)
        # Each coefficient of the common line makes the residuals smaller by one row's worth, and
        # the errors on new rows larger by as much again. The sharpest experts do most to set it.
        size, share = 1 + prior.n_slopes, 1 / prior.active.sum(dtype=precision.dtype)
        information = about_mean(precision, prior.active)[1] * prior.n_rows / size
        spent = share * size * jnp.log1p(information)
        spent *= prior.noise_pooling * jnp.minimum(prior.noise_count, 1)
        return of_rows - scatter / 2 - spent, scatter

    def tangent(self, sums: ExpertSums) -> Array:
        """A function of these experts with the gradient that Q has where `sums` were taken."""
        heights = (sums.counts[:, None] * self.log_diagonal).sum()
        heights += 0.0 if self.tails is None else self._of_rungs(sums.rungs)
        return heights - (sums.residual_moments.T * self._residual_map).sum()

    def pool(self, count: Array, scatter: Array, active: Array) -> tuple[Array, Array]:
        """What each covariance is estimated from, given each expert's (M, Dy) and (M, Dy, Dy)."""
        return count, scatter

    def curvature_kind(self, exact: bool) -> type[Curvature]:
        return Dense if exact else cheapest(self.n_inputs + 1)

    def blank_curvature(self) -> Curvature:
        return self.curvature_kind(exact=False).blank(self.coefficients, self.n_inputs + 1)

    def curvature(
        self, moments: Array, prior: ExpertPrior, exact: bool, sums: ExpertSums | None = None
    ) -> Curvature:
        """For the coefficients. With several outputs, the trace of Omega bounds the ridge."""
        variances = jnp.square(invert_lower(self.factor)).sum(-1, keepdims=True)
        near_zero = prior.intercept[None, :, None]
        intercepts = near_zero / (1 + near_zero * jnp.square(self.coefficients[..., :1]))
        _, slopes = self._slope_prior(prior, sums)
        ridge = (variances * jnp.concatenate([intercepts, slopes], -1)).sum(1)
        return self.curvature_kind(exact).factorize(moments, ridge)

    def maximize(
        self, gradient: Self, sums: ExpertSums, moments: Array, prior: ExpertPrior
    ) -> Self:
        """Least squares weighted by h, then the residuals' covariance: with no prior, Q's top."""
        U = self.factor
        change = self._coefficient_step(gradient, self.curvature(moments, prior, exact=True))
        shift = matmul(U, change)
        cross = matmul(shift, sums.residual_moments.T[..., : self.n_inputs + 1].mT)
        before = self.scatter(sums)
        after = before - cross - cross.mT + sandwich(shift, Dense.matrices(moments))
        count, after = self._with_pseudo_rows(after, gradient, sums, prior)

        # A sliver of the old residuals covers what rounding took from the new ones.
        sliver = jitter(U.dtype)
        _, before = self.pool(sums.counts[:, None], before, prior.active)
        after = add_diagonal(after, sliver * (abs(diagonal(before)) + 1e-3))
        count += sliver * (count + 1e-3)
        factor = matmul(inverse_cholesky(after) * jnp.sqrt(count)[..., None], U)
        factor = jnp.where(jnp.isfinite(factor).all((1, 2), keepdims=True), factor, U)
        best = self.from_factor(self.coefficients + change, factor).floored(prior)
        if self.tails is None:
            return best
        return dataclasses.replace(best, tails=jnp.log(self._rung_counts(sums, prior)))

    def _rung_counts(self, sums: ExpertSums, prior: ExpertPrior) -> Array:
        return sums.rungs + self._pseudo_rungs(prior) + 1e-8

    def stepper(
        self, gradient: Self, curvature: Curvature, sums: ExpertSums, prior: ExpertPrior
    ) -> Callable[[Self], Self]:
        """The linear map that takes `gradient` to the change that `maximize` makes, nearly."""
        count, scatter = self._with_pseudo_rows(self.scatter(sums), gradient, sums, prior)
        U, count, scatter = self.factor[: len(count)], count + 1e-3, abs(diagonal(scatter))
        # With the logarithmic mean as curvature, one step lands on the variance scatter / count.
        log_ratio = jnp.log(jnp.maximum(scatter / count, 1e-3))
        growth = jnp.where(abs(log_ratio) < 1e-3, 1, jnp.expm1(log_ratio) / log_ratio)
        rate = jnp.exp(-2 * self.log_diagonal) / jnp.maximum(count, scatter).max(-1, keepdims=True)
        if self.tails is not None:
            rungs = self._rung_counts(sums, prior)
            rungs = jnp.maximum(rungs, rungs - gradient.tails) + 1e-3

        def step(slope: Self) -> Self:
            lower = matmul(jnp.tril(matmul(slope.lower, U.mT), -1), U)
            return type(self)(
                self._coefficient_step(slope, curvature),
                slope.log_diagonal / (2 * count * growth),
                jnp.tril(lower, -1) * rate[..., None],
                None if self.tails is None else slope.tails / rungs,
            )

        return step

    def _coefficient_step(self, gradient: Self, curvature: Curvature) -> Array:
        # Omega is applied as L (L' G): formed whole, it would lose a nearly repeated output.
        root = invert_lower(self.factor)
        return matmul(root, curvature.solve(matmul(root.mT, gradient.coefficients)))

    def scatter(self, sums: ExpertSums) -> Array:
        """Sum h e e': (M, Dy, Dy)."""
        scatter = matmul(sums.residual_moments.T, self._residual_map.mT)
        return (scatter + scatter.mT) / 2

    def _with_pseudo_rows(
        self, scatter: Array, gradient: Self, sums: ExpertSums, prior: ExpertPrior
    ) -> tuple[Array, Array]:
        """The pooled counts and `scatter`, plus rows that pull on the noise as the prior does."""
        count, before = self.pool(sums.counts[:, None], self.scatter(sums), prior.active)
        least, scatter = self.pool(self._noise_prior(prior)[1], scatter, prior.active)
        pull = gradient.log_diagonal - (count - diagonal(before))
        pseudo_count = jnp.maximum(pull + least, 0)
        return count + pseudo_count, add_diagonal(scatter, pseudo_count - pull)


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
