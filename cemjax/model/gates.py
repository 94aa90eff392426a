"""Gates: log(alpha Nhat(x)) of Eq. 7.15 as a polynomial in whitened x.

With xt = [1; x], gate m is xt' A xt, so A holds (alpha, mu, Sigma). A kind of gate says which
entries of A are free. To add one, subclass `Gates` with its `terms` and `features`.
"""

import dataclasses
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from cemjax._backend import xp
from cemjax._backend.linalg import (
    about_mean,
    add_diagonal,
    gram,
    inverse_cholesky,
    matmul,
    sandwich,
    symmetric,
    upper_triangle,
    with_intercept,
)
from cemjax._backend.xp import Array
from cemjax.model.curvature import Dense, cheapest, weighted_sums
from cemjax.model.evidence import gaussian_prior

GateKind = Literal["full", "diagonal", "linear", "constant"]

ABSENT = -1e30
"""The logit of a component that only pads a model to a shape already compiled."""

GATES: dict[str, type["Gates"]] = {}
"""Each kind of gate, by the name that users give it."""


class GatePrior(NamedTuple):
    """Gaussians that pull constant, linear and quadratic terms towards their mean over gates."""

    active: Array  # (M,): false for components that are only padding
    strengths: Array  # (3,) precisions of the three groups; negative where the data choose
    weights: Array  # (3, K): each term's precision, relative to its group's; 0 in other groups
    count: Array  # (3,): k of `evidence`
    information: Array  # (3,): c of `evidence`


@dataclasses.dataclass(frozen=True)
class Gates:
    """A softmax over M polynomials. A gradient or a step has the type of the gates it belongs to.

    Attributes:
        coefficients: (M, K) weights of the `features`.
    """

    coefficients: Array
    n_inputs: int = dataclasses.field(metadata={"static": True})

    kind: ClassVar[GateKind]
    decorrelated: ClassVar[bool] = True
    """Whether the inputs may be mixed. If so, a linear map of x gives gates of the same kind."""

    def __init_subclass__(cls, kind: GateKind) -> None:
        cls.kind, GATES[kind] = kind, jax.tree_util.register_dataclass(cls)

    @staticmethod
    def terms(n_inputs: int) -> tuple[np.ndarray, ...]:
        """The K entries (i, j) of A that are free, with i <= j. Those of its first row lead."""
        raise NotImplementedError

    def features(self, x: Array) -> Array:
        """(Dx, B) to (K, B): xt[i] xt[j] for each of the `terms`."""
        xt, (i, j) = with_intercept(x), self.terms(self.n_inputs)
        return xt[i] * xt[j]

    # Set-up and export, on the host or on a device.

    @classmethod
    def from_quadratic(cls, quadratic: Array) -> Self:
        """The entries of symmetric (M, 1 + Dx, 1 + Dx) matrices A that this kind keeps."""
        n_inputs = quadratic.shape[-1] - 1
        i, j = cls.terms(n_inputs)
        kept = quadratic[..., i, j]
        return cls(xp.where(np.broadcast_to(i == j, kept.shape), kept, 2 * kept), n_inputs)

    @classmethod
    def from_linear(cls, coefficients: Array) -> Self:
        """Gates with Sigma = I, and what this kind keeps of (M, 1 + Dx) linear `coefficients`."""
        i, j = cls.terms(coefficients.shape[-1] - 1)
        squares = np.where(i == j, -0.5, 0).astype(coefficients.dtype)
        leading = (1,) * (coefficients.ndim - 1) + (-1,)
        kept = xp.where(i.reshape(leading) == 0, coefficients[..., j], squares.reshape(leading))
        return cls(kept, coefficients.shape[-1] - 1)

    @property
    def shares_sigma(self) -> bool:
        """Whether Sigma is fixed at I. Its term cancels in Eq. 7.15, so `logits` leaves it out."""
        return not self.terms(self.n_inputs)[0].any()

    @property
    def quadratic(self) -> Array:
        """A, as (M, 1 + Dx, 1 + Dx)."""
        size = self.n_inputs + 1
        doubled = symmetric(self.coefficients, size, self.terms(self.n_inputs))
        identity = np.broadcast_to(np.eye(size, dtype=doubled.dtype), doubled.shape)
        shared = np.broadcast_to(np.arange(size) > 0, doubled.shape[:-1]) & self.shares_sigma
        return add_diagonal(doubled / (2 - identity), shared.astype(doubled.dtype) / -2)

    def replace(self, coefficients: Array) -> Self:
        return type(self)(coefficients, self.n_inputs)

    def narrowed(self) -> Self:
        """With one quadratic added to all, which makes each a bell and changes no density."""
        i, j = (np.broadcast_to(a, self.coefficients.shape) for a in self.terms(self.n_inputs))
        squares = xp.where(i > 0, xp.square(self.coefficients), 0)
        norms = xp.where(i == j, squares, squares / 2).sum(-1, keepdims=True)
        steepest = xp.sqrt(norms.max(-2, keepdims=True))
        return self.replace(self.coefficients - xp.where((i == j) & (i > 0), 0.5 + steepest, 0))

    def make_proper(self) -> Self:
        """These gates if each is a bell already, and otherwise `narrowed`."""
        factors = inverse_cholesky(-self.quadratic[..., 1:, 1:])
        proper = xp.isfinite(factors).all((-2, -1)).all(-1, keepdims=True)[..., None]
        return self.replace(xp.where(proper, self.coefficients, self.narrowed().coefficients))

    # The pass.

    def logits(self, x: Array) -> Array:
        """(Dx, B) to (M, B) values of log(alpha Nhat), less any term that all share."""
        return matmul(self.coefficients, self.features(x))

    def shared_term(self, x: Array) -> Array:
        """(1, B): what `logits` leaves out."""
        return -0.5 * self.shares_sigma * jnp.square(x).sum(0, keepdims=True)

    def sums(self, features: Array, g: Array, h: Array) -> Array:
        """(K, M) sums of (h - g) features: the gradient of the log-likelihood, and of Q."""
        return weighted_sums(features, h - g)

    def moments(self, features: Array, g: Array) -> Array:
        """What `curvature` needs. Minus the Hessian of Q is sum g features features'."""
        return cheapest(len(features)).moments(features, g)

    # The prior and the step.

    def _prior(self, prior: GatePrior) -> tuple[Array, Array]:
        """The (3,) log priors and precisions of the groups."""
        spread, _ = about_mean(self.coefficients, prior.active)
        squares = (prior.weights * jnp.square(spread).sum(0, keepdims=True)).sum(-1)
        return gaussian_prior(squares, prior.count, prior.information, prior.strengths)

    def log_prior(self, prior: GatePrior) -> Array:
        return self._prior(prior)[0].sum()

    def precisions(self, prior: GatePrior) -> Array:
        """(1, K), of the coefficients."""
        return (self._prior(prior)[1][:, None] * prior.weights).sum(0, keepdims=True)

    def tangent(self, sums: Array) -> Array:
        """A function of these gates with the gradient that Q has where `sums` were taken."""
        return (sums.T * self.coefficients).sum()

    def blank_curvature(self) -> Any:
        """Zeros in the shape of a `curvature`."""
        size = self.coefficients.shape[-1]
        return cheapest(size).blank(self.coefficients, size)

    def _ridge(self, sums: Array, prior: GatePrior) -> Array:
        # Q is exponential in a logit, so Newton's step would overshoot where h exceeds g.
        shortfall = jnp.maximum(sums[:1].T, 0)
        damping = np.where(self.terms(self.n_inputs)[1] > 0, 0.5, 0).astype(sums.dtype)
        return self.precisions(prior) + shortfall + damping[None]

    def curvature(self, sums: Array, moments: Array, prior: GatePrior) -> Any:
        """Of Q plus the log prior, in the form that `step` takes."""
        return cheapest(len(sums)).factorize(moments, self._ridge(sums, prior))

    def step(self, gradient: Self, curvature: Any) -> Self:
        """A Newton step on Q plus the log prior. It is linear in the `gradient`."""
        return self.replace(curvature.solve(gradient.coefficients[:, None])[:, 0])


class ConstantGates(Gates, kind="constant"):
    """Fixed weights: a mixture of regressions."""

    @staticmethod
    def terms(n_inputs: int) -> tuple[np.ndarray, ...]:
        return np.zeros(1, int), np.zeros(1, int)

    def features(self, x: Array) -> Array:
        return with_intercept(x[:0])


class LinearGates(Gates, kind="linear"):
    """Bells of one shape, so that log-odds are linear."""

    @staticmethod
    def terms(n_inputs: int) -> tuple[np.ndarray, ...]:
        return np.zeros(n_inputs + 1, int), np.arange(n_inputs + 1)

    def features(self, x: Array) -> Array:
        return with_intercept(x)


class DiagonalGates(Gates, kind="diagonal"):
    """Bells along the user's own axes."""

    decorrelated = False

    @staticmethod
    def terms(n_inputs: int) -> tuple[np.ndarray, ...]:
        inputs = np.arange(1, n_inputs + 1)
        return np.r_[0, 0 * inputs, inputs], np.r_[0, inputs, inputs]

    def features(self, x: Array) -> Array:
        return jnp.concatenate(jax.lax.optimization_barrier([with_intercept(x), jnp.square(x)]))


class FullGates(Gates, kind="full"):
    """Bells of any shape.

    Their Hessian has O(Dx^4) entries. The step takes x to be Gaussian under each gate, and then
    needs only the moments of xt.
    """

    @staticmethod
    def terms(n_inputs: int) -> tuple[np.ndarray, ...]:
        return upper_triangle(n_inputs + 1)

    def moments(self, features: Array, g: Array) -> Array:
        return weighted_sums(features, g)

    def blank_curvature(self) -> "GaussianCurvature":
        blank = Dense.blank(self.coefficients, self.n_inputs + 1)
        return GaussianCurvature(blank, blank.whitener, blank.whitener)

    def curvature(self, sums: Array, moments: Array, prior: GatePrior) -> "GaussianCurvature":
        i, j = self.terms(self.n_inputs)
        count = abs(moments[:1].T) + 1
        # The quadratic terms' curvature is twice the square of the moments, over their count. The
        # added 1 keeps a step short where a gate's rows are far from Gaussian, even with no prior.
        strength = self._prior(prior)[1][2] + 1
        of_squares = jnp.sqrt(strength * prior.weights[2:, i == j] * count / 2).at[:, 0].set(1)
        ridges = jnp.concatenate([self._ridge(sums, prior)[:, i == 0], of_squares])
        linear, quadratic = jnp.split(
            Dense.factorize(jnp.tile(moments, (1, 2)), ridges).whitener, 2
        )
        count = count[..., None]
        precision = gram(quadratic[:, 1:]) * jnp.sqrt(count / 2)
        return GaussianCurvature(Dense(linear), precision, Dense.matrices(moments) / count)

    def step(self, gradient: Self, curvature: "GaussianCurvature") -> Self:
        # About a Gaussian's mean, linear terms and squares less their means are uncorrelated.
        linear, precision, mean_squares = curvature
        G = symmetric(gradient.coefficients, self.n_inputs + 1, self.terms(self.n_inputs))
        A = sandwich(precision, G - G[:, :1, :1] * mean_squares)
        first_row = linear.solve(G[:, :1])[:, 0].at[:, 0].subtract((A * mean_squares).sum((1, 2)))
        step = self.from_quadratic(A).coefficients
        return self.replace(step.at[:, : self.n_inputs + 1].add(first_row))


class GaussianCurvature(NamedTuple):
    """Of full gates. Each field holds (M, 1 + Dx, 1 + Dx) matrices."""

    linear: Dense
    precision: Array  # of x about the gate's mean, damped by the prior and scaled by its count
    mean_squares: Array  # of xt xt'
