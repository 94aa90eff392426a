"""The Gaussian mixtures of one block of rows, after conditioning and marginalising."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cemjax._backend.linalg import invert_lower, log_determinant, matmul, triangularize
from cemjax._backend.trees import is_traced
from cemjax.model.experts import LOG_SQRT_2PI, log_normal
from cemjax.model.model import Predictor
from cemjax.model.whitening import Scaling


class Outputs(NamedTuple):
    """Which of a model's outputs a mixture is over, and which it has been given."""

    kept: tuple[int, ...]
    known: tuple[int, ...] = ()


def transform(matrices: Array, vectors: Array) -> Array:
    """Apply each component's (M, I, J) matrix to its (J, M, B) vectors: (I, M, B)."""
    if len(vectors) == 1:
        return matrices[..., 0].T[..., None] * vectors
    return matmul(matrices, vectors.swapaxes(0, 1)).swapaxes(0, 1)


def normalize(logits: Array) -> tuple[Array, Array]:
    """(M, ...) logits to log probabilities, and the (...) log of their normaliser."""
    top = lax.stop_gradient(logits.max(0))
    # Far out the top is huge, and would absorb the remainder if they were added first.
    logits -= top[None]
    remainder = jnp.log(jnp.exp(logits).sum(0))
    return logits - remainder[None], top + remainder


def normal_cdf(z: Array) -> Array:
    """Accurate relative to its value throughout the lower tail."""
    return 0.5 * lax.erfc(-math.sqrt(0.5) * z)


def normal_pdf(z: Array) -> Array:
    return jnp.exp(-0.5 * jnp.square(z) - LOG_SQRT_2PI)


class Block(NamedTuple):
    """B mixtures over standard y.

    Attributes:
        log_weights: (M, B).
        means: (Dy, M, B).
        factor: (M, Dy, Dy), lower-triangular U with U'U = Omega^-1.
        root: (M, Dy, Dy), its inverse L, with L L' = Omega.
        scaling: from centred to standard y, for kernels that take the user's y.
    """

    log_weights: Array
    means: Array
    factor: Array
    root: Array
    scaling: Any = None

    @property
    def weights(self) -> Array:
        return jnp.exp(self.log_weights)

    @property
    def deviations(self) -> Array:
        """(Dy, M, 1) standard deviations of each output in each component."""
        return jnp.linalg.norm(self.root, axis=-1).T[..., None]

    def average(self, values: Array) -> Array:
        """(Dy, M, B) values of the components to their (Dy, B) weighted mean."""
        # XLA's CPU back end runs this product up to three times as fast as the sum it stands for.
        ones = jnp.ones((len(values), 1, len(self.log_weights)), values.dtype)
        return matmul(ones, self.weights[None] * values)[:, 0]

    def residuals(self, y: Array) -> Array:
        """(Dy, B) standard y to (Dy, M, B) values of U (y - mean)."""
        return transform(self.factor, y[:, None] - self.means)

    def log_joint(self, y: Array) -> Array:
        """(Dy, B) standard y to (M, B) values of log p(m, y | x)."""
        return self.log_joint_at(self.residuals(y))

    def log_joint_at(self, residuals: Array) -> Array:
        return self.log_weights + log_normal(log_determinant(self.factor)[:, None], residuals)

    def cdf(self, y: Array) -> Array:
        """(Dy, B) standard y to the (Dy, B) marginal distribution functions."""
        below = self.average(normal_cdf((y[:, None] - self.means) / self.deviations))
        return jnp.minimum(below / self.weights.sum(0, keepdims=True), 1)  # their sum is rounded


def scaling_of(model: Predictor, outputs: tuple[int, ...]) -> Scaling:
    """The scaling of some outputs; on the host unless it is traced."""
    scaling = model.whitening.y
    if outputs == tuple(range(len(scaling.scale))):
        return scaling
    return Scaling(*(_host_if_known(field)[np.array(outputs)] for field in scaling))


def _host_if_known(array: Array) -> Array:
    return array if is_traced(array) else np.asarray(array)  # type: ignore[return-value]


def factors(model: Predictor, outputs: Outputs) -> tuple[Array, Array]:
    """U and L over the known outputs and then the kept ones.

    In this order the trailing corner of each belongs to the kept outputs given the known.
    """
    order = outputs.known + outputs.kept
    factor = model.factor
    root = invert_lower(factor)
    if order == tuple(range(len(order))):
        return factor[:, : len(order), : len(order)], root[:, : len(order), : len(order)]
    root = triangularize(root[:, np.array(order)])
    return invert_lower(root), root


def block_builder(
    model: Predictor, outputs: Outputs
) -> Callable[[Array, tuple[Array, ...]], Block]:
    """A function from (Dx, B) inputs and a (1, B) value of each known output, all centred."""
    factor, root = factors(model, outputs)
    n_known = len(outputs.known)
    known, kept = slice(n_known), slice(n_known, None)

    def build(x: Array, given: tuple[Array, ...]) -> Block:
        log_weights, means = model.mixture_at(x)
        if outputs.known + outputs.kept != tuple(range(len(means))):
            means = means[np.array(outputs.known + outputs.kept)]
        if given:
            y = scaling_of(model, outputs.known).standardize(jnp.concatenate(given))
            seen = Block(log_weights, means[known], factor[:, known, known], root[:, known, known])
            residuals = seen.residuals(y)
            log_weights, _ = normalize(seen.log_joint_at(residuals))
            means = means[kept] + transform(root[:, kept, known], residuals)
        scaling = scaling_of(model, outputs.kept)
        return Block(log_weights, means, factor[:, kept, kept], root[:, kept, kept], scaling)

    return build
