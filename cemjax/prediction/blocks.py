"""The Gaussian mixtures of one block of rows, after conditioning and marginalising."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cemjax._backend import hardware
from cemjax._backend.linalg import diagonal, invert_lower, matmul, triangularize
from cemjax._backend.trees import readable
from cemjax.model.model import Predictor
from cemjax.model.noise import Observed, gaussian
from cemjax.model.support import Link
from cemjax.model.whitening import Scaling
from cemjax.prediction.frame import Frame
from cemjax.prediction.normal import normal_cdf

T = TypeVar("T")


class Outputs(NamedTuple):
    """Which of a model's outputs a mixture is over, and which it has been given."""

    kept: tuple[int, ...]
    known: tuple[int, ...] = ()


def transform(matrices: Array, vectors: Array) -> Array:
    """Apply each component's (M, I, J) matrix to its (J, M, B) vectors: (I, M, B)."""
    if len(vectors) == 1:
        return matrices[..., 0].T[..., None] * vectors
    return matmul(matrices, vectors.swapaxes(0, 1)).swapaxes(0, 1)


def each_component(function: Callable[[Any], T], values: Any) -> T:
    """`lax.map`, for work that holds M values for each of M components. An accelerator does it all
    at once, and its blocks are shorter to make room.
    """
    is_at_once = hardware.current().is_accelerator
    return jax.vmap(function)(values) if is_at_once else lax.map(function, values)


def summed(values: Array, axis: int = 0) -> Array:
    """`values.sum(axis)` as a product, which XLA's CPU back end runs up to three times as fast."""
    before, (size, *after) = values.shape[:axis], values.shape[axis:]
    ones = jnp.ones((*before, 1, size), values.dtype)
    return matmul(ones, values.reshape(*before, size, math.prod(after))).reshape(*before, *after)


def normalize(logits: Array) -> tuple[Array, Array]:
    """(M, ...) logits to log probabilities, and the (...) log of their normaliser."""
    top = lax.stop_gradient(logits.max(0))
    # Far out the top is huge, and would absorb the remainder if they were added first.
    logits -= top[None]
    remainder = jnp.log(jnp.exp(logits).sum(0))
    return logits - remainder[None], top + remainder


class Block(NamedTuple):
    """B mixtures over standard y.

    Attributes:
        log_weights: (M, B).
        means: (Dy, M, B).
        factor: (M, Dy, Dy), lower-triangular U with U'U = Omega^-1.
        root: (M, Dy, Dy), its inverse L, with L L' = Omega.
        scaling: from centred to standard y, for kernels that take the user's y.
        frame: from latent y to the user's, for kernels that need it.
    """

    log_weights: Array
    means: Array
    factor: Array
    root: Array
    scaling: Any = None
    frame: Any = None

    @property
    def weights(self) -> Array:
        return jnp.exp(self.log_weights)

    @property
    def deviations(self) -> Array:
        """(Dy, M, 1) standard deviations of each output in each component."""
        return jnp.linalg.norm(self.root, axis=-1).T[..., None]

    def average(self, values: Array) -> Array:
        """(Dy, M, B) values of the components to their (Dy, B) weighted mean."""
        return summed(self.weights[None] * values, 1)

    def residuals(self, y: Array) -> Array:
        """(Dy, B) standard y to (Dy, M, B) values of U (y - mean)."""
        return transform(self.factor, y[:, None] - self.means)

    def log_joint(self, y: Array, observed: Observed | None = None) -> Array:
        """(Dy, B) standard y to (M, B) values of log p(m, y | x), without `observed`'s Jacobian."""
        return self.log_joint_at(self.residuals(y), observed)

    def log_joint_at(self, residuals: Array, observed: Observed | None = None) -> Array:
        log_diagonal = jnp.log(diagonal(self.factor))
        return self.log_weights + gaussian(residuals, log_diagonal, observed).log_density

    def foremost(self, count: int) -> Array:
        """(count, B): the tallest components and the heaviest, which shape the highest peaks."""
        tallest = self.log_joint_at(jnp.zeros_like(self.means))
        ranked = (lax.top_k(by.T, count // 2)[1].T for by in (tallest, self.log_weights))
        return jnp.concatenate(list(ranked))

    def cdf(self, y: Array) -> Array:
        """(Dy, B) standard y to the (Dy, B) marginal distribution functions."""
        below = self.average(normal_cdf((y[:, None] - self.means) / self.deviations))
        return jnp.minimum(below / self.weights.sum(0, keepdims=True), 1)  # their sum is rounded


def scaling_of(model: Predictor, outputs: tuple[int, ...]) -> Scaling:
    """The scaling of some outputs; on the host unless it is traced."""
    scaling = model.whitening.y
    if outputs == tuple(range(len(scaling.scale))):
        return scaling
    return Scaling(*(readable(field)[np.array(outputs)] for field in scaling))


def link_of(model: Predictor, outputs: tuple[int, ...]) -> Link | None:
    return None if model.link is None else model.link.select(outputs)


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
    model: Predictor, outputs: Outputs, frame: Frame | None
) -> Callable[[Array, tuple[Any, ...]], Block]:
    """A function from (Dx, B) inputs and a (1, B) latent value of each known output, all centred.

    Each value comes paired with how it was observed.
    """
    factor, root = factors(model, outputs)
    n_known = len(outputs.known)
    known, kept = slice(n_known), slice(n_known, None)

    def build(x: Array, given: tuple[Any, ...]) -> Block:
        log_weights, means = model.mixture_at(x)
        if outputs.known + outputs.kept != tuple(range(len(means))):
            means = means[np.array(outputs.known + outputs.kept)]
        if given:
            y, observed = jax.tree.map(lambda *each: jnp.concatenate(each), *given)
            scaling = scaling_of(model, outputs.known)
            y, observed = scaling.standardize(y), observed and observed.standardized(scaling.scale)
            seen = Block(log_weights, means[known], factor[:, known, known], root[:, known, known])
            residuals = seen.residuals(y)
            log_weights, _ = normalize(seen.log_joint_at(residuals, observed))
            means = means[kept] + transform(root[:, kept, known], residuals)
        units = scaling_of(model, outputs.kept), frame
        return Block(log_weights, means, factor[:, kept, kept], root[:, kept, kept], *units)

    return build
