"""Fitting members: the ordinary loop, on each one's view of the inputs."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from cemjax._backend.programs import program
from cemjax._backend.threads import checkpoint
from cemjax._backend.trees import readable
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.ensemble.model import Member
from cemjax.ensemble.views import through
from cemjax.fitting import loop
from cemjax.fitting.batching import map_fits
from cemjax.fitting.loop import State
from cemjax.fitting.options import StaticOptions
from cemjax.fitting.status import RUNNING
from cemjax.model.components import ResolvedPrior, close_gates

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
    """What to fit, and how far that has got."""

    state: State
    prior: ResolvedPrior
    view: Any
    fold: Any  # whose rows to leave out
    used: Any  # the numbers of the rows to fit, padded like the shared rows
    n_used: Any


class MemberFit(NamedTuple):
    """A fitted member.

    Attributes:
        counts: (M,) the rows that each component explains or its gate claims, whichever is more.
        log_likelihood, errors: (N,) and (N, Dy), of the leading rows, among them those held out.
    """

    member: Member
    counts: Array
    log_likelihood: Array
    errors: Array


def fit_members(
    static: StaticOptions, n_scored: int, shared: SharedRows, specs: MemberSpec
) -> MemberFit:
    """Fit each of the stacked `specs`, and score it on the first `n_scored` rows."""
    stretch = int(static.passes_per_call(len(specs.view) * int(specs.n_used.max())))
    for until in range(0, static.max_iter, stretch):
        checkpoint()
        limit = np.int32(min(until + stretch, static.max_iter))
        states, fits = _advance(static, n_scored, shared, specs, limit)
        if (np.asarray(states.status) != RUNNING).all():
            break
        specs = specs._replace(state=readable(states))
    return readable(fits)


@program(maps=800, n_static=2)
def _advance(
    static: StaticOptions, n_scored: int, shared: SharedRows, specs: MemberSpec, until: Any
) -> tuple[State, MemberFit]:
    fit = partial(_advance_one, static, n_scored, shared, until)
    return map_fits(static, len(specs.view), fit, specs)


def _advance_one(
    static: StaticOptions, n_scored: int, shared: SharedRows, until: Any, spec: MemberSpec
) -> tuple[State, MemberFit]:
    rows = through(shared.projections[spec.view], shared.rows, shared.gate_limit)
    sample, one = rows.map(lambda leaf: leaf[:, :n_scored]), jnp.ones((), rows.y.dtype)
    sample = sample.only(shared.fold_of[:n_scored] != spec.fold)
    # With the gaps closed, a pass skips whole blocks.
    rows = rows.map(lambda leaf: leaf[:, spec.used])
    rows = rows.only(jnp.arange(len(spec.used), dtype=np.int32) < spec.n_used)
    state = loop.iterate(static, rows, spec.prior, TOL * one, spec.state, spec.n_used, until)
    components = state.current.retired(spec.prior.active)
    terms = components.evaluate(sample)
    closed = close_gates(terms.far_counts)
    log_gates, means = components.mixture_at(sample.x, closed)
    errors = sample.errors((jnp.exp(log_gates)[None] * means).sum(1)).T
    member = Member(components, spec.view, closed)
    return state, MemberFit(member, state.current.counts.max(0), terms.log_likelihood, errors)
