"""An ensemble as a pytree. Given x it is one Gaussian mixture, so every query works on it."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cemjax._backend import xp
from cemjax._backend.linalg import identity_like, matmul, with_intercept
from cemjax._backend.xp import Array
from cemjax.ensemble.guide import Guide
from cemjax.ensemble.warp import Warp
from cemjax.model.architecture import Architecture
from cemjax.model.components import Components
from cemjax.model.model import Labelled
from cemjax.model.support import Link
from cemjax.model.whitening import Inputs, Whitening
from cemjax.tables.columns import Flat, InputColumns, Names
from cemjax.tables.schema import Schema


class Member(NamedTuple):
    """A CEM fit, and the number of the view of the inputs that it reads."""

    components: Components
    view: Array
    closed: Array  # as in a `Model`


class Shrinkage(NamedTuple):
    """How far, from 0 to 1, components are drawn towards the mean of the whole ensemble.

    Only ensembles from files of version 1 have any.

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


def split_view(viewed: Array, n_outputs: int, gate_limit: Array | None) -> tuple[Array, Inputs]:
    """(..., Dy + T + Dx, B) values of a projection, as the mean to build on and the inputs."""
    return viewed[..., :n_outputs, :], Inputs(viewed[..., n_outputs:, :]).limited(gate_limit)


def pool(
    members: Member,
    log_weights: Array,
    viewed: Array,
    gate_limit: Array | None,
    shrinkage: Shrinkage | None = None,
) -> tuple[Array, ...]:
    """K stacked members, each on its own view of B rows.

    Returns:
        (K M, B) log weights, (Dy, K M, B) means, and the (Dy, B) mean of the whole.
    """
    base, inputs = split_view(viewed, members.components.experts.coefficients.shape[-2], gate_limit)
    each = jax.vmap(Components.mixture_at, out_axes=(0, 1))
    log_gates, means = each(members.components, inputs, members.closed)
    means += base.swapaxes(0, 1)[:, :, None]
    own = (jnp.exp(log_gates)[None] * means).sum(2)
    mean = (jnp.exp(log_weights)[None, :, None] * own).sum(1)
    if shrinkage is not None:
        means += shrinkage.agreement * (mean[:, None] - own)[:, :, None]
        means += shrinkage.contraction * (mean[:, None, None] - means)
    log_gates += log_weights[:, None, None]
    return jax.lax.collapse(log_gates, 0, 2), jax.lax.collapse(means, 1, 3), mean


@partial(
    jax.tree_util.register_dataclass,
    data_fields=[
        "members",
        "projections",
        "log_weights",
        "shrinkage",
        "background",
        "whitening",
        "warp",
        "kept",
        "guide",
        "link",
    ],
    meta_fields=["columns", "flat"],
    drop_fields=["names", "schema"],
)
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Ensemble(Labelled):
    """A weighted average of K conditioned mixtures, and one broad Gaussian about their mean.

    The layout of the leaves is private.

    Attributes:
        members: stacked, each padded to the same number of components.
        projections: V maps from `expand`ed inputs, and what any trend says, to `split_view`.
        log_weights: (K + 1,), the last being the broad Gaussian's.
        kept: the numbers of the members' components that carry any weight.
        background: (Dy, Dy), the precision factor of the broad Gaussian.
    """

    members: Member
    projections: Array
    log_weights: Array
    background: Array
    whitening: Whitening
    warp: Warp
    kept: Array
    guide: Guide | None = None
    shrinkage: Shrinkage | None = None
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
        n_components = self.kept.shape[-1] + 1 + (self.guide is not None)
        return Architecture(
            n_components, self.n_inputs, self.n_outputs, type(gates), type(experts), self.columns
        )

    @property
    def floats_per_row(self) -> int:
        *_, n_members, size, n_terms = self.members.components.gates.coefficients.shape
        of_members = n_members * (n_terms + self.projections.shape[-2] + 2 * size)
        return self.architecture.floats_per_row + of_members

    @property
    def trend_floats_per_row(self) -> int:
        return 0 if self.guide is None else self.guide.trend.floats_per_row

    @property
    def factor(self) -> Array:
        factors = jax.lax.collapse(self.members.components.experts.factor, 0, 2)
        remote = [] if self.guide is None else [identity_like(self.background[None])]
        return jnp.concatenate([factors[self.kept], self.background[None], *remote])

    def with_trend(self, x: Array) -> Array:
        """(Dx, B) centred inputs, followed by the odds of the remote Gaussian and the features."""
        if self.guide is None:
            return x
        standard = self.whitening.x.standardize(x)
        features, novelty = self.guide(standard, self.warp(standard))
        return jnp.concatenate([x, novelty[None], jax.lax.collapse(features, 0, 2)])

    def mixture_at(self, x: Array) -> tuple[Array, Array]:
        x, novelty, features = jnp.split(x, [self.n_inputs, min(len(x), self.n_inputs + 1)])
        rows, shares = expand(self.whitening, self.warp, x), self.log_weights[:-1]
        inputs = matmul(self.projections[..., : len(rows)], rows[None])[self.members.view]
        if self.guide is not None:  # the members take the trend's sets of neighbours in turn
            n_sets = len(self.guide.trend.neighbours.near)
            features = features.reshape(n_sets, len(features) // n_sets, x.shape[-1])
            own = features[np.arange(self.n_members) % len(features)]
            inputs += matmul(self.projections[self.members.view, :, len(rows) :], own)
        total, limit = jax.nn.logsumexp(shares), self.whitening.gate_limit
        log_weights, means, mean = pool(self.members, shares - total, inputs, limit, self.shrinkage)
        log_weights = jax.nn.log_softmax(log_weights[self.kept], axis=0) + total
        broad = jnp.broadcast_to(self.log_weights[-1], (1, x.shape[-1]))
        log_weights = jnp.concatenate([log_weights, broad])
        if self.guide is not None:
            odds = jnp.maximum(novelty, 1e-20)
            log_weights = jnp.concatenate([log_weights, jnp.log(odds)]) - jnp.log1p(odds)
        centres = jnp.repeat(mean[:, None], len(log_weights) - len(self.kept), 1)
        return log_weights, jnp.concatenate([means[:, self.kept], centres], 1)

    def __repr__(self) -> str:
        if not hasattr(self.log_weights, "shape"):  # as in a tree of axes or shardings
            return f"Ensemble({self.members}, ...)"
        return (
            f"Ensemble(n_members={self.n_members}, n_inputs={self.n_inputs}, "
            f"n_outputs={self.n_outputs})"
        )
