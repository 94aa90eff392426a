"""Answering for rows that several devices hold, without moving any between them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from cemjax._backend.placement import laid_out, split_of
from cemjax._backend.programs import program
from cemjax._backend.trees import is_traced, readable

Answer = Callable[[Any, Any, Any], Array]
"""From a static query, what all rows share, and `QueryRows`, to an answer for each."""


def on_each_device(answer: Answer, query: Any, known: Any, rows: Any) -> Array:
    """`answer`, split as the `rows` are."""
    if split := next(filter(None, map(split_of, jax.tree.leaves(rows))), None):
        spec = (None,) * (len(rows.shape) + 1 - len(split.spec)) + tuple(split.spec)[:-1]
        return _over_mesh(answer, query, split.mesh, spec, readable(known), rows)
    mesh = jax.typeof(rows.x).sharding.mesh
    n_devices = math.prod(mesh.shape[name] for name in mesh.auto_axes)
    if is_traced(rows) and n_devices > 1 and rows.x.ndim > 1 and len(rows.x) % n_devices == 0:
        return _in_shares(partial(answer, query, known), rows, n_devices)
    return answer(query, known, rows)


@program(maps=200, n_static=4)
def _over_mesh(answer: Answer, query: Any, mesh: Any, spec: Any, known: Any, rows: Any) -> Array:
    """`spec` has the mesh's axes for each axis of the rows."""

    def spec_of(leaf: Array) -> PartitionSpec:
        own = spec[len(spec) + 1 - leaf.ndim :]
        return PartitionSpec(*(axes if size > 1 else None for axes, size in zip(own, leaf.shape)))

    specs = jax.tree.map(spec_of, rows)
    return jax.shard_map(
        partial(answer, query),
        mesh=mesh,
        in_specs=(PartitionSpec(), specs),
        out_specs=PartitionSpec(*spec),
        check_vma=False,
    )(known, jax.tree.map(lambda leaf, own: laid_out(leaf, mesh, *own), rows, specs))


def _in_shares(answer: Callable[[Any], Array], rows: Any, count: int) -> Array:
    """Under `jit`, Auto axes do not say whether x is split. If it is, cutting it into blocks would
    gather it, so its leading axis is first cut into a share for each device.
    """
    whole, axis = rows.shape, len(rows.shape) + 1 - rows.x.ndim
    shape = (*whole[:axis], count, whole[axis] // count, *whole[axis + 1 :])

    def shared_out(leaf: Array) -> Array:
        return jnp.broadcast_to(leaf, whole + leaf.shape[-1:]).reshape(shape + leaf.shape[-1:])

    return lax.collapse(
        jax.vmap(answer, axis, axis)(jax.tree.map(shared_out, rows)), axis, axis + 2
    )
