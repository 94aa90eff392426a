"""The kernel that draws samples."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from cemjax._backend.keys import Key
from cemjax.prediction.blocks import Block


def sample(block: Block, numbers: Array, key: Key) -> Array:
    """A (Dy, B) draw from each row.

    Each draw has its own key, made from its (1, B) number, so none depends on the blocking.
    """
    n_outputs, dtype = len(block.means), block.means.dtype

    def noise(number: Array) -> tuple[Array, Array]:
        first, second = jax.random.split(key.fold_in(number).typed)
        return jax.random.uniform(first, (), dtype), jax.random.normal(second, (n_outputs,), dtype)

    uniform, normal = jax.vmap(noise)(numbers[0])
    chosen = _choose(lax.stop_gradient(block.weights), uniform)
    centre = jnp.take_along_axis(block.means, chosen[None, None], axis=1)[:, 0]
    return centre + (block.root[chosen] * normal[:, None]).sum(-1).T


def _choose(weights: Array, uniform: Array) -> Array:
    """The last component with any weight whose share of [0, 1) begins at or before `uniform`."""
    begins = jnp.cumsum(weights, 0) - weights
    numbers = jnp.arange(len(weights))[:, None]
    return jnp.where((begins <= uniform[None]) & (weights > 0), numbers, 0).max(0)
