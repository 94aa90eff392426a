"""Fitting members: the ordinary loop, on inputs that each member stretches in its own way."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cemjax._backend.keys import Key
from cemjax._backend.linalg import matmul
from cemjax._backend.programs import program
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.ensemble.model import Member
from cemjax.fitting import loop
from cemjax.fitting.batching import map_fits
from cemjax.fitting.options import StaticOptions
from cemjax.model.components import ResolvedPrior, close_gates
from cemjax.model.whitening import Inputs
from cemjax.preparation.starts import Starter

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
    gate_limit: Any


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


@program(maps=1300, n_static=3)
def fit_members(
    static: StaticOptions, n_scored: int, width: int, shared: SharedRows, specs: MemberSpec
) -> MemberFit:
    """Fit each of the stacked `specs`, and score it on the first `n_scored` rows."""
    return map_fits(static, width, partial(_fit_member, static, n_scored, shared), specs)


def _fit_member(
    static: StaticOptions, n_scored: int, shared: SharedRows, spec: MemberSpec
) -> MemberFit:
    rows = shared.rows.replace(
        x=Inputs(matmul(spec.projection, shared.rows.x)).limited(shared.gate_limit),
        weights=jnp.where(shared.fold_of[None] == spec.fold, 0, shared.rows.weights),
    )
    sample, one = rows.map(lambda leaf: leaf[:, :n_scored]), jnp.ones((), rows.y.dtype)
    variances = Inputs(sample.mean(jnp.square(sample.x.experts)))
    starter = Starter.of(static.architecture, sample, variances, spec.prior.active)
    state = loop.start(static, starter.clustered(spec.key, np.int32(0), one), spec.prior, 1)
    n_rows = None if static.hardware.vectorized else shared.n_rows
    state = loop.iterate(static, rows, spec.prior, TOL * one, state, n_rows, static.max_iter)
    components = state.current.retired(spec.prior.active)

    def log_likelihood(x: Array) -> Array:
        return components.evaluate(
            sample.replace(x=Inputs(x).limited(shared.gate_limit))
        ).log_likelihood

    scores, pull_back = jax.vjp(log_likelihood, sample.x.experts)
    information = starter.bulk.products(*pull_back(jnp.ones_like(scores)))
    closed = close_gates(components.far_counts(sample))
    log_gates, means = components.mixture_at(sample.x, closed)
    squared_error = jnp.square(sample.errors((jnp.exp(log_gates)[None] * means).sum(1))).sum(0)
    return MemberFit(
        Member(components, spec.projection, closed), scores, squared_error, information
    )
