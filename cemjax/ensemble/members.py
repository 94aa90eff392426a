"""Fitting members: the ordinary loop, on each one's view of the inputs."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from cemjax._backend.programs import program
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.ensemble.model import Member
from cemjax.ensemble.views import through
from cemjax.fitting import loop
from cemjax.fitting.batching import map_fits
from cemjax.fitting.options import StaticOptions
from cemjax.model.components import Components, ResolvedPrior, close_gates

TOL = 1e-4


class SharedRows(NamedTuple):
    """Expanded inputs and standard y, shared by all members.

    Attributes:
        rows: all of them, in random order, and padded.
        fold_of: the fold that holds out each row.
        projections: those of the views, stacked.
    """

    rows: Rows
    fold_of: Any
    projections: Any
    gate_limit: Any


class MemberSpec(NamedTuple):
    """What to fit."""

    start: Components
    prior: ResolvedPrior
    view: Any
    fold: Any  # whose rows to leave out
    n_rows: Any  # how many of the leading rows to use


class MemberFit(NamedTuple):
    """A fitted member.

    Attributes:
        counts: (M,) the rows that each component explains.
        log_likelihood, errors: (N,) and (N, Dy), of the leading rows, among them those held out.
    """

    member: Member
    counts: Array
    log_likelihood: Array
    errors: Array


@program(maps=800, n_static=3)
def fit_members(
    static: StaticOptions, n_scored: int, width: int, shared: SharedRows, specs: MemberSpec
) -> MemberFit:
    """Fit each of the stacked `specs`, and score it on the first `n_scored` rows."""
    return map_fits(static, width, partial(_fit_member, static, n_scored, shared), specs)


def _fit_member(
    static: StaticOptions, n_scored: int, shared: SharedRows, spec: MemberSpec
) -> MemberFit:
    is_leading = jnp.arange(len(shared.fold_of), dtype=np.int32) < spec.n_rows
    is_used = is_leading & (shared.fold_of != spec.fold)
    rows = through(shared.projections[spec.view], shared.rows, shared.gate_limit)
    rows = rows.replace(weights=jnp.where(is_used[None], rows.weights, 0))
    sample, one = rows.map(lambda leaf: leaf[:, :n_scored]), jnp.ones((), rows.y.dtype)
    state = loop.start(static, spec.start, spec.prior, 1)
    n_rows = None if static.hardware.vectorized else spec.n_rows
    state = loop.iterate(static, rows, spec.prior, TOL * one, state, n_rows, static.max_iter)
    components = state.current.retired(spec.prior.active)
    terms = components.evaluate(sample)
    closed = close_gates(terms.far_counts)
    log_gates, means = components.mixture_at(sample.x, closed)
    errors = sample.errors((jnp.exp(log_gates)[None] * means).sum(1)).T
    member = Member(components, spec.view, closed)
    return MemberFit(member, state.current.counts.max(0), terms.log_likelihood, errors)
