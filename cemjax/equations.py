"""The bound of Eq. 7.16 and the two steps that raise it, for study and for autodiff."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cemjax.components import Gates, apply_each, features, with_intercept
from cemjax.data import read, require_alike, require_valid
from cemjax.methods.cem import GateStep
from cemjax.methods.steps import maximize_experts, score
from cemjax.model import Model
from cemjax.options import read_prior
from cemjax.packing import pack, pack_on_device
from cemjax.pilot import fit_line
from cemjax.prediction import predict
from cemjax.priors import Penalty, Prior, settle
from cemjax.statistics import Statistics, Terms, evaluator, gather, sum_blocks
from cemjax.table import Table
from cemjax.trees import is_traced

MAX_HALVINGS = 40


def bound(new: Model, old: Model, x: Any, y: Any, weights: Any = None) -> Array:
    """Q(new, old) of Eq. 7.16, summed over rows: a lower bound on the rise in log-likelihood.

        Q = sum over rows of  sum_m h [log alpha Nhat(x) + log N(y; nu + Gamma x, Omega) - z]
                              - r sum_m alpha Nhat(x) + 1

    Under `old`, h is p(m | x, y), z is the sum of the two logs, and 1 / r is the sum of the gates.
    Q is zero at `new = old`, where its gradient is that of the log-likelihood.
    """
    return _bound(new, old, _table(old, x, y, weights, new))


def responsibilities(model: Model, x: Any, y: Any = None) -> Array:
    """(N, M) values of h = p(m | x, y), or of g = p(m | x) without `y`."""
    mixture = predict(model, x)
    return mixture.weights if y is None else mixture.posterior(y)


def expert_step(
    model: Model,
    x: Any,
    y: Any,
    *,
    old: Model | None = None,
    weights: Any = None,
    prior: Prior = Prior.flat(),
) -> Model:
    """`model` with the experts that maximise Q(., old); under a prior, with one step up their sum.

    `old` defaults to `model`. The prior is in the whitened units of `model`.
    """
    return _step(_expert_step, model, old, x, y, weights, prior)


def gate_step(
    model: Model,
    x: Any,
    y: Any,
    *,
    old: Model | None = None,
    weights: Any = None,
    prior: Prior = Prior.flat(),
) -> Model:
    """`model` after a Newton step on each gate, halved until Q(., old) plus the log prior rises.

    `old` defaults to `model`. The prior is in the whitened units of `model`.
    """
    return _step(_gate_step, model, old, x, y, weights, prior)


def _log_terms(model: Model, table: Table) -> tuple[Array, Array]:
    """(M, N) values of log(alpha Nhat(x)) and of log N(y; nu + Gamma x, Omega)."""
    rows = with_intercept(model.whitening.rows(table.values))
    bells = Gates.from_quadratic(model.components.quadratic)
    residuals = apply_each(model.experts.residual_map, rows)
    log_peak = model.experts.log_peak + model.whitening.y.log_jacobian
    return (
        bells.logits(features(rows[: 1 + model.n_inputs])),
        log_peak[:, None] - 0.5 * jnp.square(residuals).sum(0),
    )


@jax.jit
def _bound(new: Model, old: Model, table: Table) -> Array:
    def of_block(block: Table) -> Array:
        log_gate, log_expert = _log_terms(new, _recentred(block, old, new))
        old_gate, old_expert = _log_terms(old, block)
        z = old_gate + old_expert
        h = jax.nn.softmax(z, axis=0)
        log_r = -jax.nn.logsumexp(old_gate, axis=0, keepdims=True)
        Q = (h * (log_gate + log_expert - z)).sum(0) - jnp.exp(log_r + log_gate).sum(0) + 1
        return block.sum(jnp.where(block.counts > 0, Q, 0))

    return sum_blocks(of_block, _masked(table), new.n_components)


def _origin(model: Model) -> Array:
    return jnp.concatenate([model.whitening.x.origin, model.whitening.y.origin])


def _table(model: Model, x: Any, y: Any, weights: Any, other: Model | None = None) -> Table:
    """The rows, centred for `model`."""
    data = read(x, y, weights)
    for each in filter(None, (model, other)):
        require_alike("the data", data, each.n_inputs, each.n_outputs, each.names)
        if each.n_components != model.n_components:
            raise ValueError("The two models must have the same number of components.")
    x_origin, y_origin = model.whitening.x.origin, model.whitening.y.origin
    if not data.on_device:
        require_valid(data)
        if not is_traced(x_origin):
            return pack([data], np.concatenate([x_origin, y_origin]), data.n_rows, 1)
    table, origin = pack_on_device([data]), _origin(model)[:, None]
    return table.with_rows(
        table.values.astype(origin.dtype) - origin, table.weights.astype(origin.dtype)
    )


def _masked(table: Table) -> Table:
    return table.with_rows(jnp.where(table.weights > 0, table.values, 0), table.weights)


def _recentred(table: Table, source: Model, target: Model) -> Table:
    shift = _origin(source) - _origin(target)
    return table.with_rows(table.values + shift[:, None], table.weights)


def _whitened(table: Table, model: Model) -> Table:
    return _masked(table.with_rows(model.whitening.rows(table.values), table.weights))


def _step(
    step: Any, model: Model, old: Model | None, x: Any, y: Any, weights: Any, prior: Prior
) -> Model:
    table = _table(model, x, y, weights, old)
    stepped = step(model, old, table, read_prior(prior, table.values.dtype))
    return dataclasses.replace(stepped, names=model.names)


def _terms(model: Model, old: Model | None, block: Table) -> Terms:
    """`model` on a centred block, with h and r, and so g = r alpha Nhat, taken from `old`."""
    terms = evaluator(model.components)(_whitened(block, model))
    if old is None:
        return terms
    old_gate, old_expert = _log_terms(old, _recentred(block, model, old))
    log_gate, _ = _log_terms(model, block)
    g = jnp.exp(log_gate - jax.nn.logsumexp(old_gate, axis=0, keepdims=True))
    h = jax.nn.softmax(old_gate + old_expert, axis=0)
    return terms._replace(g=jnp.where(block.weights > 0, block.weights * g, 0), h=block.weights * h)


def _pass(
    model: Model, old: Model | None, table: Table, prior: Array
) -> tuple[Statistics, Penalty]:
    rows = _whitened(table, model)
    penalty = settle(prior, rows, fit_line(rows), jnp.ones(model.n_components, bool))
    return gather(partial(_terms, model, old), model.components, _masked(table)), penalty


@jax.jit
def _expert_step(model: Model, old: Model | None, table: Table, prior: Array) -> Model:
    statistics, penalty = _pass(model, old, table, prior)
    _, gradient = score(model.components, statistics, penalty)
    experts = maximize_experts(model.experts, statistics, gradient.experts, penalty)
    return dataclasses.replace(model, experts=experts)


@jax.jit
def _gate_step(model: Model, old: Model | None, table: Table, prior: Array) -> Model:
    statistics, penalty = _pass(model, old, table, prior)
    _, gradient = score(model.components, statistics, penalty)

    def try_step(carry: tuple[GateStep, Array, Array]) -> tuple[GateStep, Array, Array]:
        step, falls, n_tries = carry
        step = step.halved(falls & (n_tries > 0))

        def overshoot(block: Table) -> Array:
            terms = _terms(model, old, block)
            return step.overshoot(terms.g, terms.features)

        total = sum_blocks(overshoot, _masked(table), model.n_components)
        return step, ~(step.gains(total, penalty, model.n_inputs) >= 0), n_tries + 1

    step, falls, _ = lax.while_loop(
        lambda carry: carry[1].any() & (carry[2] < MAX_HALVINGS),
        try_step,
        (
            GateStep.newton(model.components, statistics, gradient.gates, penalty),
            penalty.active,
            jnp.int32(0),
        ),
    )
    moved = step.apply(model.components).gates.coefficients
    gates = Gates(jnp.where(falls[:, None], model.gates.coefficients, moved))
    return dataclasses.replace(model, gates=gates)
