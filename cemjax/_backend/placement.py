"""Where arrays lie, whether the host should read them, and where results go."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from cemjax._backend import hardware
from cemjax._backend.trees import under_trace

T = TypeVar("T")
P = ParamSpec("P")

MOST_FETCHED = 2**16
"""An accelerator's array of up to so many entries is copied to the host, which compiles nothing."""

_home: contextvars.ContextVar[Any] = contextvars.ContextVar("home", default=None)


def _arrays(trees: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array)]


def _is_opaque(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer) or not array.is_fully_replicated


def is_opaque(*trees: Any) -> bool:
    """Whether the host cannot read these: a leaf is traced, or split over several devices."""
    return any(map(_is_opaque, _arrays(trees)))


def stays_on_device(*trees: Any) -> bool:
    """Whether the host cannot read these rows, or would have to copy many from an accelerator."""
    return any(
        _is_opaque(array) or (array.size > MOST_FETCHED and hardware.current().is_accelerator)
        for array in _arrays(trees)
    )


def split_of(array: Any) -> NamedSharding | None:
    """How `array` is split, with an entry for each axis; `None` if it is not known to be."""
    if not isinstance(array, jax.Array):
        return None
    is_traced = isinstance(array, jax.core.Tracer)
    sharding = jax.typeof(array).sharding if is_traced else array.sharding
    if not isinstance(sharding, NamedSharding) or sharding.mesh.size < 2 or not any(sharding.spec):
        return None
    unnamed = [None] * (array.ndim - len(sharding.spec))
    return NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec, *unnamed))


def laid_out(tree: T, mesh: Any, *spec: Any) -> T:
    """`tree`, split over `mesh` as `spec` says. Under `jit`, Auto axes are left to the compiler."""
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    if not under_trace(tree):
        return jax.device_put(tree, sharding)
    return jax.sharding.reshard(tree, sharding) if mesh.explicit_axes else tree


def gathered(array: T) -> T:
    """All of `array`, on each device that has a part."""
    return array if (split := split_of(array)) is None else laid_out(array, split.mesh)


def placed(function: Callable[P, T]) -> Callable[P, T]:
    """Run on the device that an argument is committed to. Work on a mesh names it, as an argument's
    sharding or an option, so an eager call leaves any that `jax.set_mesh` has set.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        has_mesh = not jax.sharding.get_abstract_mesh().empty
        if not has_mesh and jax.default_backend() == "cpu" and jax.device_count() == 1:
            return function(*args, **kwargs)
        arrays = _among([*args, *kwargs.values()])
        with contextlib.ExitStack() as stack:
            if (device := _committed_to(arrays)) is not None:
                stack.enter_context(jax.default_device(device))
                stack.callback(_home.reset, _home.set(device))
            if has_mesh and not under_trace(arrays):
                stack.enter_context(jax.set_mesh(None))
            return function(*args, **kwargs)

    return call


def _among(arguments: Iterable[Any]) -> list[Any]:
    """The arrays in arguments that are yet to be checked. A list is taken to be like its head."""
    heads = (each[0] if isinstance(each, list | tuple) and each else each for each in arguments)
    return _arrays([a for a in heads if isinstance(a, jax.Array) or dataclasses.is_dataclass(a)])


def _committed_to(arrays: Iterable[Any]) -> Any:
    """The first device, other than the default, that holds one of them."""
    default = jax.default_device.value or jax.local_devices()[0]
    for array in arrays:
        if not isinstance(array, jax.core.Tracer) and array.committed:
            device, *others = array.devices()
            if not others and device != default:
                return device
    return None


def put_home(tree: T) -> T:
    """On the device that `placed` chose."""
    return jax.device_put(tree, _home.get())


def move_home(tree: T) -> T:
    """`put_home`, if that is not the default device."""
    return tree if _home.get() is None else put_home(tree)
