"""Keys and seeds, in a form that the host can hold and stack without compiling anything."""

import dataclasses
import numbers
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from cemjax._backend.programs import program
from cemjax._backend.trees import readable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Key:
    """The words of a JAX key, and the name of its generator."""

    words: Any
    impl: str = dataclasses.field(default="threefry2x32", metadata={"static": True})

    @property
    def typed(self) -> jax.Array:
        return jax.random.wrap_key_data(self.words, impl=self.impl)

    def fold_in(self, index: Any) -> Self:
        return dataclasses.replace(self, words=readable(_folded(self, index)))

    def generator(self, *path: int) -> np.random.Generator:
        """Random numbers for the host."""
        return np.random.default_rng([*self.words.tolist(), *path])


@program(maps=10)
def _folded(key: Key, index: Any) -> Any:
    return jax.random.key_data(jax.random.fold_in(key.typed, index))


def read_key(key: Any) -> Key:
    """From a key of any kind, or a seed."""
    if isinstance(key, numbers.Integral):
        high = int(key) >> 32 if int(key) >= 0 else 0
        return Key(np.array([high % 2**32, int(key) % 2**32], np.uint32))  # as jax.random.key
    if isinstance(key, jax.Array | np.ndarray):
        if key.dtype == np.uint32 and key.ndim == 1:
            key = jax.random.wrap_key_data(
                jnp.asarray(key), impl="threefry2x32" if len(key) == 2 else None
            )
        elif jnp.issubdtype(key.dtype, jnp.integer) and key.ndim == 0:
            key = jax.random.key(key, impl="threefry2x32")
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0:
            return Key(readable(jax.random.key_data(key)), str(jax.random.key_impl(key)))
    raise ValueError(f"key must be one JAX key or an integer seed; got {type(key).__name__}.")


def uniform(key: Key, stream: Any, shape: tuple[int, ...]) -> Any:
    """Float32 numbers in (0, 1]. Each depends on its index, and not on `shape`.

    A hash of every word of the key, which NumPy can run as well as XLA. `jax.random` would add a
    third of a second of compiling to each first fit.
    """
    bits = np.zeros((1,) * len(shape), np.uint32)
    for word in (*key.words, stream.astype(np.uint32), *np.indices(shape, np.uint32, sparse=True)):
        bits = bits + word
        for multiplier in (0x85EBCA6B, 0xC2B2AE35):
            bits = (bits ^ (bits >> 16)) * np.uint32(multiplier)
    return ((bits >> 8) + 1).astype(np.float32) / 2**24
