"""Gates: log(alpha Nhat(x)) of Eq. 7.15 as a polynomial in whitened x.

With xt = [1; x], gate m is xt' A xt, so A holds (alpha, mu, Sigma). A kind of gate says which
entries of A are free. To add one, subclass `Gates` with its `terms` and `features`.
"""

import dataclasses
from typing import ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from cemjax._backend import xp
from cemjax._backend.linalg import (
    about_mean,
    add_diagonal,
    diagonal,
    inverse_cholesky,
    matmul,
    sandwich,
    symmetric,
    upper_triangle,
    with_intercept,
)
from cemjax._backend.xp import Array
from cemjax.model.curvature import Curvature, Dense, cheapest, weighted_sums

GateKind = Literal["full", "diagonal", "linear", "constant"]

ABSENT = -1e30
"""The logit of a component that only pads a model to a shape already compiled."""

GATES: dict[str, type["Gates"]] = {}
"""Each kind of gate, by the name that users give it."""


class GatePrior(NamedTuple):
    """Gaussian precisions that pull each gate towards the mean over gates."""

    active: Array  # (M,): false for components that are only padding
    linear: Array
    quadratic: Array
    input_relevance: Array  # (Dx,): divides the precision of each term in that input

    @property
    def constant(self) -> Array:
        return jnp.minimum(self.linear, 0.01)

    def precisions(self, gates: "Gates") -> Array:
        """(1, K), of the coefficients. One off the diagonal stands for two entries of A."""
        i, j = (index[None] for index in gates.terms(gates.n_inputs))
        quadratic = jnp.where(i == j, self.quadratic, self.quadratic / 2)
        plain = jnp.where(j == 0, self.constant, jnp.where(i == 0, self.linear, quadratic))
        relevance = jnp.pad(self.input_relevance, (1, 0), constant_values=1)
        return plain / (relevance[i] * relevance[j])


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
        kept = xp.where(i[None] == 0, coefficients[:, j], squares[None])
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

    def sums(self, x: Array, g: Array, h: Array) -> Array:
        """(K, M) sums of (h - g) features: the gradient of the log-likelihood, and of Q."""
        return weighted_sums(self.features(x), h - g)

    def moments(self, x: Array, g: Array) -> Array:
        """What `curvature` needs. Minus the Hessian of Q is sum g features features'."""
        return cheapest(self.coefficients.shape[-1]).moments(self.features(x), g)

    # The prior and the step.

    def log_prior(self, prior: GatePrior) -> Array:
        spread, _ = about_mean(self.coefficients, prior.active)
        return -0.5 * (prior.precisions(self) * jnp.square(spread)).sum()

    def tangent(self, sums: Array) -> Array:
        """A function of these gates with the gradient that Q has where `sums` were taken."""
        return (sums.T * self.coefficients).sum()

    def blank_curvature(self) -> Curvature:
        size = self.coefficients.shape[-1]
        return cheapest(size).blank(self.coefficients, size)

    def curvature(self, sums: Array, moments: Array, prior: GatePrior) -> Curvature:
        # Q is exponential in a logit, so Newton's step would overshoot where h exceeds g.
        shortfall = jnp.maximum(sums[:1].T, 0)
        damping = np.where(self.terms(self.n_inputs)[1] > 0, 0.5, 0).astype(moments.dtype)
        ridge = prior.precisions(self) + shortfall + damping[None]
        return cheapest(ridge.shape[-1]).factorize(moments, ridge)

    def step(self, gradient: Self, curvature: Curvature) -> Self:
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

    def moments(self, x: Array, g: Array) -> Array:
        return Dense.moments(with_intercept(x), g)

    def blank_curvature(self) -> Curvature:
        return Dense.blank(self.coefficients, self.n_inputs + 1)

    def curvature(self, sums: Array, moments: Array, prior: GatePrior) -> Curvature:
        # The quadratic terms' curvature is the square of these moments, over their count. The
        # added 1 keeps a step short where a gate's rows are far from Gaussian, even with no prior.
        quadratic = prior.quadratic + 1
        extra = jnp.sqrt(quadratic * (moments[:1].T + quadratic) / 2)
        linear = (prior.linear + extra) / prior.input_relevance[None]
        return Dense.factorize(moments, jnp.concatenate([prior.constant + 0.1 * extra, linear], -1))

    def step(self, gradient: Self, curvature: Curvature) -> Self:
        # The whitener takes xt to [1; z] / sqrt(count), with z standard under the gate.
        assert isinstance(curvature, Dense)
        whitener, size = curvature.whitener, self.n_inputs + 1
        V = sandwich(whitener, symmetric(gradient.coefficients, size, self.terms(self.n_inputs)))
        v0, trace = V[:, :1, 0], diagonal(V)[:, 1:].sum(-1, keepdims=True)
        # The step adds z'Bz + v'z + v0 - tr B to the logit, where B = (Vzz - v0 I) / 2.
        step = add_diagonal(V, jnp.where(np.arange(size)[None] == 0, size * v0 - trace, -v0)) / 2
        return self.from_quadratic(sandwich(whitener.mT, step) / jnp.square(whitener[:, :1, :1]))
