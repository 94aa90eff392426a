"""Fitting members: the ordinary loop, on inputs that each member stretches in its own way."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cemjax import lanes, loop, programs
from cemjax.components import with_intercept
from cemjax.ensemble.average import Member
from cemjax.linalg import matmul
from cemjax.loop import Plan
from cemjax.pilot import fit_line
from cemjax.priors import Penalty
from cemjax.starts import from_clusters
from cemjax.statistics import evaluator
from cemjax.table import Table
from cemjax.xp import Array

TOL = 1e-4


class SharedRows(NamedTuple):
    """Tables of `expand`ed inputs and standard y, shared by all members.

    Attributes:
        table: every row, in random order; the first `n_rows` are not padding.
        fold_of: the fold that holds out each row.
    """

    table: Table
    n_rows: Any
    fold_of: Any


class Order(NamedTuple):
    """What to fit."""

    key: Any
    fold: Any  # whose rows to leave out
    penalty: Penalty
    projection: Any  # (Dx, 1 + 2 Dx)


class Report(NamedTuple):
    """A fitted member.

    Attributes:
        log_likelihood, squared_error: of the leading rows, which include those held out.
        information: (Dx, Dx), the mean square of the gradient of log p(y | x) in its inputs.
    """

    member: Member
    log_likelihood: Array
    squared_error: Array
    information: Array


def _leading(table: Table, count: int) -> Table:
    return table.with_rows(table.values[:, :count], table.weights[:, :count])


def _fit_one(plan: Plan, n_scored: int, at_once: int, rows: SharedRows, order: Order) -> Report:
    inputs = matmul(order.projection, rows.table.x)
    weights = jnp.where(rows.fold_of[None] == order.fold, 0, rows.table.weights)
    table = Table(jnp.concatenate([inputs, rows.table.y]), weights, len(inputs))
    sample, one = _leading(table, n_scored), jnp.ones((), inputs.dtype)

    active = order.penalty.active
    start = from_clusters(order.key, np.int32(0), sample, fit_line(sample), active, plan.gate, one)
    state = loop.start(plan, start, order.penalty, 1, one)
    n_rows = None if at_once > 1 else rows.n_rows
    state = programs.iterate(plan, table, order.penalty, TOL * one, state, n_rows, plan.max_iter)
    components = state.current.components

    terms = evaluator(components)(sample)
    gate_slopes = 2 * components.quadratic[:, 1:]
    pulled = matmul(gate_slopes.reshape(-1, gate_slopes.shape[-1]), with_intercept(sample.x))
    gradient = ((terms.h - terms.g)[:, None] * pulled.reshape(*gate_slopes.shape[:2], -1)).sum(0)
    expert_slopes = components.experts.residual_map[..., 1 : 1 + table.n_inputs]
    weighted = (terms.h[None] * terms.residuals).reshape(-1, len(sample.counts))
    gradient -= matmul(expert_slopes.swapaxes(0, 1).reshape(len(weighted), -1).T, weighted)
    information = matmul(gradient / jnp.where(sample.weights > 0, sample.weights, 1), gradient.T)
    log_gates, means = components.mixture_at(sample.x)
    squared_error = jnp.square(sample.y - (jnp.exp(log_gates)[None] * means).sum(1)).sum(0)
    return Report(
        Member(components, order.projection), terms.log_likelihood, squared_error, information
    )


@partial(jax.jit, static_argnums=(0, 1, 2))
def fit_members(plan: Plan, n_scored: int, at_once: int, rows: SharedRows, orders: Order) -> Report:
    """Fit each of the stacked `orders`, and score it on the first `n_scored` rows."""
    return lanes.map_lanes(plan, at_once, partial(_fit_one, plan, n_scored, at_once, rows), orders)
