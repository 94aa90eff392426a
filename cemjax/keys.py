"""Keys and seeds, in the one form that both the host and a device can use."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cemjax.trees import is_traced


def key_data(key: Any) -> Any:
    """The two words of a threefry key, from a key of any kind or a seed."""
    if isinstance(key, numbers.Integral):
        high = int(key) >> 32 if int(key) >= 0 else 0
        return np.array([high % 2**32, int(key) % 2**32], np.uint32)  # as jax.random.key gives
    if isinstance(key, jax.Array | np.ndarray):
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0:
            key = jax.random.key_data(key)
        if key.dtype == np.uint32 and key.ndim == 1:
            key = key if is_traced(key) else np.asarray(key)
            return key if len(key) == 2 else key[:2] ^ key[-2:]
        if jnp.issubdtype(key.dtype, jnp.integer) and key.ndim == 0:
            return jax.random.key_data(jax.random.key(key, impl="threefry2x32"))
    raise ValueError(f"key must be one JAX key or an integer seed; got {type(key).__name__}.")


def generator(key: Any, *path: int) -> np.random.Generator:
    """Random numbers for the host."""
    return np.random.default_rng([*key_data(key).tolist(), *path])
