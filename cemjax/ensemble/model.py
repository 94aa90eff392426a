"""An ensemble as a pytree. Given x it is one Gaussian mixture, so every query works on it."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cemjax._backend import xp
from cemjax._backend.linalg import matmul, with_intercept
from cemjax._backend.xp import Array
from cemjax.ensemble.warp import Warp
from cemjax.model.architecture import Architecture
from cemjax.model.components import Components
from cemjax.model.model import Labelled
from cemjax.model.support import Link
from cemjax.model.whitening import Inputs, Whitening
from cemjax.tables.columns import Flat, InputColumns, Names
from cemjax.tables.schema import Schema


class Member(NamedTuple):
    """A CEM fit, and the (Dx, 1 + 2 Dx) map to its inputs from `expand`ed ones."""

    components: Components
    projection: Array
    closed: Array  # as in a `Model`


class Shrinkage(NamedTuple):
    """How far, from 0 to 1, components are drawn towards the mean of the whole ensemble.

    Attributes:
        agreement: moves all of a member's components together, by the error of its own mean.
        contraction: then moves each component on its own.
    """

    agreement: Any
    contraction: Any


def expand(whitening: Whitening, warp: Warp, x: Array) -> Array:
    """(Dx, B) centred inputs to (1 + 2 Dx, B): a one, the whitened inputs, the warped inputs."""
    warped = warp(whitening.x.standardize(x))
    return with_intercept(xp.concatenate([whitening.inputs(x).experts, warped]))


def pool(
    members: Member, log_weights: Array, shrinkage: Shrinkage, rows: Array, gate_limit: Array
) -> tuple[Array, ...]:
    """K stacked members on expanded `rows`.

    Returns:
        (K M, B) log weights, (Dy, K M, B) means, and the (Dy, B) mean of the whole.
    """

    def of_member(member: Member) -> tuple[Array, Array]:
        return member.components.mixture_at(
            Inputs(matmul(member.projection, rows)).limited(gate_limit), member.closed
        )

    log_gates, means = jax.vmap(of_member, out_axes=(0, 1))(members)
    own = (jnp.exp(log_gates)[None] * means).sum(2)
    mean = (jnp.exp(log_weights)[None, :, None] * own).sum(1)
    means += shrinkage.agreement * (mean[:, None] - own)[:, :, None]
    means += shrinkage.contraction * (mean[:, None, None] - means)
    log_gates += log_weights[:, None, None]
    return jax.lax.collapse(log_gates, 0, 2), jax.lax.collapse(means, 1, 3), mean


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["members", "log_weights", "shrinkage", "background", "whitening", "warp", "link"],
    meta_fields=["columns", "flat"],
    drop_fields=["names", "schema"],
)
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Ensemble(Labelled):
    """A weighted average of K conditioned mixtures, and one broad Gaussian about their mean.

    The layout of the leaves is private.

    Attributes:
        members: stacked, each padded to the same number of components.
        log_weights: (K + 1,), the last being the broad Gaussian's.
        background: (Dy, Dy), the precision factor of the broad Gaussian.
    """

    members: Member
    log_weights: Array
    shrinkage: Shrinkage
    background: Array
    whitening: Whitening
    warp: Warp
    columns: InputColumns = InputColumns()
    flat: Flat = Flat()
    names: Names = Names()
    schema: Schema | None = None
    link: Link | None = None

    @property
    def n_members(self) -> int:
        return self.log_weights.shape[-1] - 1

    @property
    def architecture(self) -> Architecture:
        experts, gates = self.members.components
        n_components = self.n_members * gates.coefficients.shape[-2] + 1
        return Architecture(
            n_components, self.n_inputs, self.n_outputs, type(gates), type(experts), self.columns
        )

    @property
    def factor(self) -> Array:
        factors = jax.lax.collapse(self.members.components.experts.factor, 0, 2)
        return jnp.concatenate([factors, self.background[None]])

    def mixture_at(self, x: Array) -> tuple[Array, Array]:
        rows, shares = expand(self.whitening, self.warp, x), self.log_weights[:-1]
        total = jax.nn.logsumexp(shares)
        log_weights, means, mean = pool(
            self.members, shares - total, self.shrinkage, rows, self.whitening.gate_limit
        )
        broad = jnp.broadcast_to(self.log_weights[-1], (1, x.shape[-1]))
        return (
            jnp.concatenate([log_weights + total, broad]),
            jnp.concatenate([means, mean[:, None]], 1),
        )

    def __repr__(self) -> str:
        if not hasattr(self.log_weights, "shape"):  # as in a tree of axes or shardings
            return f"Ensemble({self.members}, ...)"
        return (
            f"Ensemble(n_members={self.n_members}, n_inputs={self.n_inputs}, "
            f"n_outputs={self.n_outputs})"
        )
