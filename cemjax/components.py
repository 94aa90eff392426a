"""Gates and experts in whitened units: the parameters that a fit moves.

With xt = [1; x], gate m is log(alpha Nhat(x)) = xt' A xt, and expert m is N(y; B xt, Omega).
So A holds (alpha, mu, Sigma) of Eq. 7.15, B holds (nu, Gamma), and U, with U'U = Omega^-1, Omega.
"""

from typing import Literal, NamedTuple, Self

import jax
import numpy as np

from cemjax import xp
from cemjax.linalg import diagonal, identity_like, matmul
from cemjax.xp import Array

GateKind = Literal["full", "linear", "constant"]

LOG_SQRT_2PI = 0.5 * float(np.log(2 * np.pi))

ABSENT = -1e30
"""The logit of a component that only pads a model to a shape already compiled."""


def with_intercept(x: Array) -> Array:
    """(D, B) to (1 + D, B): xt."""
    return xp.pad(x, ((1, 0), (0, 0)), constant_values=1)


def n_features(n_inputs: int, gate: GateKind = "full") -> int:
    """How many leading `features` a gate of this kind reads."""
    size = n_inputs + 1
    return {"full": size * (size + 1) // 2, "linear": size, "constant": 1}[gate]


def features(xt: Array) -> Array:
    """(1 + Dx, B) to (F, B): the upper triangle of xt xt', which begins with xt itself."""
    i, j = np.triu_indices(len(xt))
    return xt[i] * xt[j]


def symmetric(packed: Array, size: int) -> Array:
    """(..., F) sums of `features` to the (..., size, size) sums of xt xt'."""
    i, j = np.triu_indices(size)
    position = np.empty((size, size), np.int32)
    position[i, j] = position[j, i] = np.arange(len(i))
    return packed[..., position]


class Gates(NamedTuple):
    """A softmax over quadratics in x.

    Attributes:
        coefficients: (M, K) weights of the first K `features`. K sets the kind of gate.
    """

    coefficients: Array

    @classmethod
    def from_quadratic(cls, quadratic: Array, gate: GateKind = "full") -> Self:
        """The entries of symmetric (M, 1 + Dx, 1 + Dx) matrices A that `gate` keeps."""
        size = quadratic.shape[-1]
        i, j = np.triu_indices(size)
        kept = n_features(size - 1, gate)
        return cls((quadratic * (2 - identity_like(quadratic)))[..., i[:kept], j[:kept]])

    def kind(self, n_inputs: int) -> GateKind:
        if self.coefficients.shape[-1] == 1:
            return "constant"
        return "linear" if self.coefficients.shape[-1] == n_inputs + 1 else "full"

    def quadratic(self, n_inputs: int) -> Array:
        """A, as (M, 1 + Dx, 1 + Dx). Linear and constant gates share Sigma = I."""
        i, j = np.triu_indices(n_inputs + 1)
        kept = self.coefficients.shape[-1]
        shared = np.where(i == j, -0.5, 0)[kept:].astype(self.coefficients.dtype)
        shared = np.broadcast_to(shared, (*self.coefficients.shape[:-1], len(shared)))
        doubled = symmetric(xp.concatenate([self.coefficients, shared], -1), n_inputs + 1)
        return doubled / (2 - identity_like(doubled))

    def logits(self, features: Array) -> Array:
        """(F, B) features to (M, B) values of log(alpha Nhat), less any term that all share."""
        return matmul(self.coefficients, features[: self.coefficients.shape[-1]])


class Experts(NamedTuple):
    """Linear regressions with Omega^-1 = U'U and U = diag(exp(sharpness)) (I + coupling).

    Attributes:
        coefficients: (M, Dy, 1 + Dx), B = [nu, Gamma].
        sharpness: (M, Dy), minus the log deviation of each output given those before it.
        coupling: (M, Dy, Dy), of which only the strictly lower triangle is read.
    """

    coefficients: Array
    sharpness: Array
    coupling: Array

    @classmethod
    def from_factor(cls, coefficients: Array, factor: Array) -> Self:
        scale = diagonal(factor)
        return cls(coefficients, xp.log(scale), xp.tril(factor / scale[..., None], -1))

    @property
    def factor(self) -> Array:
        """U, lower triangular: (M, Dy, Dy)."""
        unit = identity_like(self.coupling) + xp.tril(self.coupling, -1)
        return xp.exp(self.sharpness)[..., None] * unit

    @property
    def residual_map(self) -> Array:
        """(M, Dy, 1 + Dx + Dy): takes a row [1; x; y] to its residual U (y - B xt)."""
        return xp.concatenate([-matmul(self.factor, self.coefficients), self.factor], -1)

    @property
    def log_peak(self) -> Array:
        """(M,) log densities at the mean."""
        return (self.sharpness - LOG_SQRT_2PI).sum(-1)


def apply_each(maps: Array, rows: Array) -> Array:
    """(M, Dy, C) linear maps on (C, B) rows, as one product: (Dy, M, B)."""
    n_components, n_outputs, width = maps.shape
    product = matmul(maps.swapaxes(0, 1).reshape(-1, width), rows)
    return product.reshape(n_outputs, n_components, rows.shape[-1])


class Components(NamedTuple):
    """All M experts and gates."""

    experts: Experts
    gates: Gates

    @property
    def n_inputs(self) -> int:
        return self.experts.coefficients.shape[-1] - 1

    @property
    def gate(self) -> GateKind:
        return self.gates.kind(self.n_inputs)

    @property
    def quadratic(self) -> Array:
        return self.gates.quadratic(self.n_inputs)

    def with_quadratic(self, quadratic: Array) -> Self:
        """The same experts and kind of gate, with new matrices A."""
        return self._replace(gates=Gates.from_quadratic(quadratic, self.gate))

    def mixture_at(self, x: Array) -> tuple[Array, Array]:
        """(Dx, B) whitened inputs to (M, B) log weights and (Dy, M, B) means."""
        xt = with_intercept(x)
        logits = self.gates.logits(features(xt) if self.gate == "full" else xt)
        return jax.nn.log_softmax(logits, axis=0), apply_each(self.experts.coefficients, xt)
