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
from cemjax.model.curvature import Curvature, Dense, cheapest, weighted_sums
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
        n_indicators: how many of the inputs, the last, enter no product.
    """

    coefficients: Array
    n_inputs: int = dataclasses.field(metadata={"static": True})
    n_indicators: int = dataclasses.field(default=0, metadata={"static": True})

    kind: ClassVar[GateKind]
    decorrelated: ClassVar[bool] = True
    """Whether the inputs may be mixed. If so, a linear map of x gives gates of the same kind."""

    def __init_subclass__(cls, kind: GateKind) -> None:
        cls.kind, GATES[kind] = kind, jax.tree_util.register_dataclass(cls)

    @staticmethod
    def terms(n_inputs: int, n_indicators: int) -> tuple[np.ndarray, ...]:
        """The K entries (i, j) of A that are free, with i <= j. Those of its first row lead."""
        raise NotImplementedError

    @property
    def own_terms(self) -> tuple[np.ndarray, ...]:
        return self.terms(self.n_inputs, self.n_indicators)

    def features(self, x: Array) -> Array:
        """(Dx, B) to (K, B): xt[i] xt[j] for each of the `terms`."""
        xt, (i, j) = with_intercept(x), self.own_terms
        return xt[i] * xt[j]

    # Set-up and export, on the host or on a device.

    @classmethod
    def from_quadratic(cls, quadratic: Array, n_indicators: int = 0) -> Self:
        """The entries of symmetric (M, 1 + Dx, 1 + Dx) matrices A that this kind keeps."""
        n_inputs = quadratic.shape[-1] - 1
        i, j = cls.terms(n_inputs, n_indicators)
        kept = quadratic[..., i, j]
        return cls(
            xp.where(np.broadcast_to(i == j, kept.shape), kept, 2 * kept), n_inputs, n_indicators
        )

    @classmethod
    def from_linear(cls, coefficients: Array, n_indicators: int) -> Self:
        """Gates with Sigma = I, and what this kind keeps of (M, 1 + Dx) linear `coefficients`."""
        i, j = cls.terms(coefficients.shape[-1] - 1, n_indicators)
        squares = np.where(i == j, -0.5, 0).astype(coefficients.dtype)
        leading = (1,) * (coefficients.ndim - 1) + (-1,)
        kept = xp.where(i.reshape(leading) == 0, coefficients[..., j], squares.reshape(leading))
        return cls(kept, coefficients.shape[-1] - 1, n_indicators)

    @property
    def shares_sigma(self) -> np.ndarray:
        """(Dx,) where Sigma is fixed at 1. That cancels in Eq. 7.15, so `logits` leaves it out."""
        return np.bincount(self.own_terms[0], minlength=self.n_inputs + 1)[1:] == 0

    @property
    def quadratic(self) -> Array:
        """A, as (M, 1 + Dx, 1 + Dx)."""
        size = self.n_inputs + 1
        doubled = symmetric(self.coefficients, size, self.own_terms)
        identity = np.broadcast_to(np.eye(size, dtype=doubled.dtype), doubled.shape)
        shared = np.broadcast_to(np.append(False, self.shares_sigma), doubled.shape[:-1])
        return add_diagonal(doubled / (2 - identity), shared.astype(doubled.dtype) / -2)

    def replace(self, coefficients: Array) -> Self:
        return type(self)(coefficients, self.n_inputs, self.n_indicators)

    def narrowed(self) -> Self:
        """With one quadratic added to all, which makes each a bell and changes no density."""
        i, j = (np.broadcast_to(a, self.coefficients.shape) for a in self.own_terms)
        squares = xp.where(i > 0, xp.square(self.coefficients), 0)
        norms = xp.where(i == j, squares, squares / 2).sum(-1, keepdims=True)
        steepest = xp.sqrt(norms.max(-2, keepdims=True) + 1e-30)  # with a derivative, even at 0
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
        return -0.5 * jnp.square(x[self.shares_sigma]).sum(0, keepdims=True)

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
        damping = np.where(self.own_terms[1] > 0, 0.5, 0).astype(sums.dtype)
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
    def terms(n_inputs: int, n_indicators: int) -> tuple[np.ndarray, ...]:
        return np.zeros(1, int), np.zeros(1, int)

    def features(self, x: Array) -> Array:
        return with_intercept(x[:0])


class LinearGates(Gates, kind="linear"):
    """Bells of one shape, so that log-odds are linear."""

    @staticmethod
    def terms(n_inputs: int, n_indicators: int) -> tuple[np.ndarray, ...]:
        return np.zeros(n_inputs + 1, int), np.arange(n_inputs + 1)

    def features(self, x: Array) -> Array:
        return with_intercept(x)


class DiagonalGates(Gates, kind="diagonal"):
    """Bells along the user's own axes."""

    decorrelated = False

    @staticmethod
    def terms(n_inputs: int, n_indicators: int) -> tuple[np.ndarray, ...]:
        linear, squared = np.arange(n_inputs + 1), np.arange(1, n_inputs - n_indicators + 1)
        return np.r_[0 * linear, squared], np.r_[linear, squared]

    def features(self, x: Array) -> Array:
        squares = jnp.square(x[: len(x) - self.n_indicators])
        return jnp.concatenate(jax.lax.optimization_barrier([with_intercept(x), squares]))


class FullGates(Gates, kind="full"):
    """Bells of any shape.

    Their Hessian has O(Dx^4) entries. The step takes x to be Gaussian under each gate, and then
    needs only the moments of xt.
    """

    @staticmethod
    def terms(n_inputs: int, n_indicators: int) -> tuple[np.ndarray, ...]:
        i, j = upper_triangle(n_inputs - n_indicators + 1)
        if not n_indicators:
            return i, j
        linear = np.arange(n_inputs + 1, dtype=i.dtype)
        return np.r_[0 * linear, i[i > 0]], np.r_[linear, j[i > 0]]

    @property
    def _of_bell(self) -> tuple[int, np.ndarray]:
        """The length of xt without its indicators, and the places of its terms."""
        size = 1 + self.n_inputs - self.n_indicators
        return size, np.flatnonzero(self.own_terms[1] < size)

    def moments(self, features: Array, g: Array) -> Any:
        sums = weighted_sums(features, g)
        if not self.n_indicators:
            return sums
        linear = features[: 1 + self.n_inputs]
        return sums[self._of_bell[1]], cheapest(len(linear)).moments(linear, g)

    def blank_curvature(self) -> "GaussianCurvature":
        kind = cheapest(1 + self.n_inputs) if self.n_indicators else Dense
        blank = Dense.blank(self.coefficients, self._of_bell[0]).whitener
        linear = kind.blank(self.coefficients, 1 + self.n_inputs)
        return GaussianCurvature(linear, blank, blank[:, *upper_triangle(self._of_bell[0])])

    def curvature(self, sums: Array, moments: Any, prior: GatePrior) -> "GaussianCurvature":
        i, j = self.own_terms
        moments, of_linear = moments if self.n_indicators else (moments, moments)
        count, ridge = abs(moments[:1].T) + 1, self._ridge(sums, prior)[:, i == 0]
        # The quadratic terms' curvature is twice the square of the moments, over their count. The
        # added 1 keeps a step short where a gate's rows are far from Gaussian, even with no prior.
        strength = self._prior(prior)[1][2] + 1
        of_squares = jnp.sqrt(strength * prior.weights[2:, i == j] * count / 2).at[:, 0].set(1)
        if self.n_indicators:
            linear = cheapest(1 + self.n_inputs).factorize(of_linear, ridge)
            quadratic = Dense.factorize(moments, of_squares).whitener
        else:  # both in one elimination, which compiles and runs in half the time
            both = Dense.factorize(jnp.tile(moments, (1, 2)), jnp.concatenate([ridge, of_squares]))
            linear, quadratic = Dense(both.whitener[: len(ridge)]), both.whitener[len(ridge) :]
        precision = gram(quadratic[:, 1:]) * jnp.sqrt(count / 2)[..., None]
        return GaussianCurvature(linear, precision, moments.T / count)

    def step(self, gradient: Self, curvature: "GaussianCurvature") -> Self:
        # About a Gaussian's mean, linear terms and squares less their means are uncorrelated.
        (linear, precision, mean_squares), (size, places) = curvature, self._of_bell
        of_bell = gradient.coefficients[:, places] if self.n_indicators else gradient.coefficients
        G = symmetric(of_bell - of_bell[:, :1] * mean_squares, size, upper_triangle(size))
        step = self.from_quadratic(sandwich(precision, G)).coefficients
        first_row = linear.solve(gradient.coefficients[:, None, : 1 + self.n_inputs])[:, 0]
        first_row = first_row.at[:, 0].subtract((step * mean_squares).sum(-1))
        first_row = first_row.at[:, :size].add(step[:, :size])
        return self.replace(jnp.concatenate([first_row, step[:, size:]], -1))


class GaussianCurvature(NamedTuple):
    """Of full gates. The last two, one for each, are over xt without its indicators."""

    linear: Curvature
    precision: Array  # of x about the gate's mean, damped by the prior and scaled by its count
    mean_squares: Array  # the upper triangle of those of xt xt'
