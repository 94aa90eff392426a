"""Fitting members: the ordinary loop, on inputs that each member stretches in its own way."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cemjax._backend.keys import Key
from cemjax._backend.linalg import matmul
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.ensemble.model import Member
from cemjax.fitting import loop
from cemjax.fitting.batching import map_fits
from cemjax.fitting.options import StaticOptions
from cemjax.model.components import ResolvedPrior
from cemjax.model.whitening import Inputs
from cemjax.preparation.regression import fit_line
from cemjax.preparation.starts import draw_uniforms, from_clusters

TOL = 1e-4


class SharedRows(NamedTuple):
    """`expand`ed inputs and standard y, shared by all members.

    Attributes:
        rows: all of them, in random order; the first `n_rows` are not padding.
        fold_of: the fold that holds out each row.
    """

    rows: Rows
    n_rows: Any
    fold_of: Any


class MemberSpec(NamedTuple):
    """What to fit."""

    key: Key
    fold: Any  # whose rows to leave out
    prior: ResolvedPrior
    projection: Any  # (Dx, 1 + 2 Dx)


class MemberFit(NamedTuple):
    """A fitted member.

    Attributes:
        log_likelihood, squared_error: of the leading rows, which include those held out.
        information: (Dx, Dx), the mean square of the gradient of log p(y | x) in its inputs.
    """

    member: Member
    log_likelihood: Array
    squared_error: Array
    information: Array


@partial(jax.jit, static_argnums=(0, 1, 2))
def fit_members(
    static: StaticOptions, n_scored: int, width: int, shared: SharedRows, specs: MemberSpec
) -> MemberFit:
    """Fit each of the stacked `specs`, and score it on the first `n_scored` rows."""
    return map_fits(static, width, partial(_fit_member, static, n_scored, shared), specs)


def _fit_member(
    static: StaticOptions, n_scored: int, shared: SharedRows, spec: MemberSpec
) -> MemberFit:
    rows = shared.rows.replace(
        x=Inputs(matmul(spec.projection, shared.rows.x)),
        weights=jnp.where(shared.fold_of[None] == spec.fold, 0, shared.rows.weights),
    )
    sample, one = rows.map(lambda leaf: leaf[:, :n_scored]), jnp.ones((), rows.y.dtype)
    architecture, active = static.architecture, spec.prior.active
    uniforms = draw_uniforms(spec.key, np.int32(0), architecture.n_components)
    start = from_clusters(architecture, uniforms, sample, fit_line(sample), active, one)
    state = loop.start(static, start, spec.prior, 1, one)
    n_rows = None if static.hardware.vectorized else shared.n_rows
    state = loop.iterate(static, rows, spec.prior, TOL * one, state, n_rows, static.max_iter)
    components = state.current.components

    def log_likelihood(x: Inputs) -> Array:
        return components.evaluate(x, sample.y, sample.counts).log_likelihood

    scores, pull_back = jax.vjp(log_likelihood, sample.x)
    information = sample.products(pull_back(jnp.ones_like(scores))[0].experts)
    log_gates, means = components.mixture_at(sample.x)
    squared_error = jnp.square(sample.y - (jnp.exp(log_gates)[None] * means).sum(1)).sum(0)
    return MemberFit(Member(components, spec.projection), scores, squared_error, information)
