"""CEM in the symbols of Jebara's thesis, for study and for autodiff.

Eq. 7.15 is a mixture of linear experts under gates, Nhat being a Gaussian of height 1:

               sum_m  alpha Nhat(x; mu, Sigma)  N(y; nu + Gamma x, Omega)
    p(y | x) = ----------------------------------------------------------
                            sum_m  alpha Nhat(x; mu, Sigma)

Let z be the log of one term above the line, h that term's share, and r one over the sum below it.
With h and r from the old model, Eq. 7.16 is a lower bound on the rise in log-likelihood:

    Q(new, old) = sum over rows of  sum_m h (z_new - z_old)  -  r sum_m alpha Nhat(x)  +  1

An iteration raises Q in the experts, and then in the gates:

    >>> import numpy as np, cemjax
    >>> rng = np.random.default_rng(0)
    >>> x = rng.uniform(-3, 3, 500)
    >>> y = abs(x) + 0.1 * rng.normal(size=500)
    >>> old = cemjax.initialize(0, x, y, 2)
    >>> new = cemjax.expert_step(old, x, y)
    >>> new = cemjax.gate_step(new, x, y, old=old)
    >>> rise = (cemjax.log_prob(new, x, y) - cemjax.log_prob(old, x, y)).sum()
    >>> bool(0 < cemjax.bound(new, old, x, y) <= rise)
    True

`fit` takes the same steps, which `model.experts` and `model.gates` define, in one compiled loop.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import logsumexp, softmax

from cemjax._backend import hardware, xp
from cemjax._backend.linalg import matmul
from cemjax._backend.programs import program
from cemjax._backend.trees import is_traced, readable
from cemjax.data.checks import read, require_alike, require_valid
from cemjax.data.packing import pack
from cemjax.data.queries import require_single
from cemjax.data.rows import Rows
from cemjax.data.targets import require_independent, with_link
from cemjax.fitting.options import read_prior
from cemjax.fitting.statistics import block_statistics, sum_blocks
from cemjax.methods.base import Evaluation
from cemjax.methods.cem import GateStep
from cemjax.model.components import Components, Terms
from cemjax.model.model import Model
from cemjax.prediction.mixture import by_component, predict
from cemjax.preparation.priors import Prior, prior_on_rows

MAX_HALVINGS = 40


def _log_factors(model: Model, rows: Rows) -> tuple[Array, Array]:
    """(M, B) values of log(alpha Nhat(x; mu, Sigma)) and of log N(y; nu + Gamma x, Omega)."""
    whitening, white = model.whitening, rows.whitened(model.whitening)
    x, observed = white.x, white.observed
    # Gates that are fitted leave out any factor that they all share, since it cancels in Eq. 7.15.
    unread = matmul(whitening.unread_by_gates, whitening.x.standardize(rows.x))
    shared = model.gates.shared_term(x.for_gates) - jnp.square(unread).sum(0, keepdims=True) / 2
    log_N = model.experts.explain(x.experts, white.y, observed).log_density
    log_N += observed.log_jacobian if observed else 0
    return model.gates.logits(x.for_gates) + shared, log_N + whitening.y.log_jacobian


def _expectations(new: Model, old: Model, rows: Rows) -> tuple[Array, Array, Array]:
    """(M, B) values of h, of r alpha Nhat(x) under `new`, and of z_new - z_old."""
    log_alpha_Nhat_old, log_N_old = _log_factors(old, _recentred(rows, new, old))
    log_alpha_Nhat, log_N = _log_factors(new, rows)
    z_old, z_new = log_alpha_Nhat_old + log_N_old, log_alpha_Nhat + log_N
    h, log_r = softmax(z_old, axis=0), -logsumexp(log_alpha_Nhat_old, axis=0, keepdims=True)
    return h, jnp.exp(jnp.where(rows.weights > 0, log_r + log_alpha_Nhat, 0)), z_new - z_old


def bound(new: Model, old: Model, x: Any, y: Any, weights: Any = None) -> Array:
    """Q(new, old) of Eq. 7.16, summed over rows.

    It is at most the rise in log-likelihood. At `new = old` it is zero, and has the same gradient.
    """
    return _bound(new, old, _read(new, old, x, y, weights))


@program(maps=200)
def _bound(new: Model, old: Model, rows: Rows) -> Array:
    def Q(block: Rows) -> Array:
        h, r_alpha_Nhat, rise_in_z = _expectations(new, old, block)
        return block.sum((h * rise_in_z).sum(0) - r_alpha_Nhat.sum(0) + 1)

    return _sum(Q, new, rows)


def responsibilities(model: Model, x: Any, y: Any = None) -> Array:
    """(N, M) values of h = p(m | x, y), or of g = p(m | x) without `y`."""
    mixture = predict(model, x)
    shares = mixture.weights if y is None else mixture.posterior(y)
    return by_component(model, shares)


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

    (nu, Gamma) is least squares weighted by h, and Omega the covariance of its residuals. `old`
    defaults to `model`. The prior is in the whitened units of `model`.
    """
    return _step(_raise_experts, model, old, _read(model, old, x, y, weights), prior)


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
    return _step(_raise_gates, model, old, _read(model, old, x, y, weights), prior)


SumTerms = Callable[[Callable[[Terms], Any]], Any]


def _raise_experts(evaluation: Evaluation, _: SumTerms) -> Components:
    return evaluation.maximize_experts()


def _raise_gates(evaluation: Evaluation, sum_terms: SumTerms) -> Components:
    def falls(step: GateStep) -> Array:
        overshoot = sum_terms(lambda terms: step.overshoot(terms.x.for_gates, terms.g))
        return step.falls(overshoot, evaluation.trial.gates.precisions(evaluation.prior.gates))

    def halve(carry: tuple[GateStep, Array, int]) -> tuple[GateStep, Array, int]:
        step, fell, n_halvings = carry
        return step.scaled(fell), falls(step.scaled(fell)), n_halvings + 1

    newton = GateStep.newton(evaluation)
    step, fell, _ = lax.while_loop(
        lambda carry: carry[1].any() & (carry[2] < MAX_HALVINGS), halve, (newton, falls(newton), 0)
    )
    return step.scaled(fell, 0).apply(evaluation.trial)


def _step(raise_part: Any, model: Model, old: Model | None, rows: Rows, prior: Prior) -> Model:
    experts, gates = _stepped(raise_part, model, old, rows, read_prior(prior, rows.y.dtype))
    return dataclasses.replace(model, experts=experts, gates=gates)


@program(maps=800, n_static=1)
def _stepped(raise_part: Any, model: Model, old: Any, rows: Rows, asked: Prior) -> Components:
    """A pass of `model` under the expectations of `old`, and then `raise_part`."""
    components = model.components

    def terms_of(block: Rows) -> Terms:
        terms = components.evaluate(block.whitened(model.whitening))
        if old is None:
            return terms
        h, g, _ = _expectations(model, old, block)
        return terms._replace(g=block.weights * g, h=block.weights * h)

    def sum_terms(function: Callable[[Terms], Any]) -> Any:
        return _sum(lambda block: function(terms_of(block)), model, rows)

    statistics = sum_terms(lambda t: block_statistics(components, t, t.weights[None], True, True))
    sample = rows.whitened(model.whitening).masked()
    prior = prior_on_rows(model.architecture, asked, sample)
    _, gradient = components.score(statistics, prior)
    return raise_part(Evaluation(components, statistics, gradient, None, prior, None), sum_terms)


def _read(model: Model, other: Model | None, x: Any, y: Any, weights: Any) -> Rows:
    """The rows, centred for `model`."""
    _require_comparable(model, other := other or model)
    data = read(x, y, weights, model.schema)
    require_alike("the data", data, model)
    require_alike("the data", data, other)
    [data] = with_link([data], model.link)
    require_independent(data, model.architecture)
    if not is_traced(data.arrays):
        require_valid(data)
    origin = xp.concatenate([model.whitening.x.origin, model.whitening.y.origin])
    return pack([data], origin, data.n_rows)


def _require_comparable(model: Model, other: Model) -> None:
    """The rows are read once, so both models must take them for the same numbers."""
    for each in (model, other):
        require_single(each)
        if not isinstance(each, Model):
            raise TypeError(f"The equations need a Model; got {type(each).__name__}.")
    if (other.n_components, other.support) != (model.n_components, model.support):
        raise ValueError("The two models must have the same number of components, and one support.")
    ours, theirs = readable([jax.tree.leaves(each.link) for each in (model, other)])
    same_link = is_traced(ours, theirs) or np.allclose(ours, theirs, rtol=1e-6, atol=0)
    same_levels = not (model.schema and other.schema) or model.schema.labels == other.schema.labels
    if not (same_link and same_levels):
        raise ValueError(
            "The two models code x or y differently, as after fits to different rows. Make one "
            "from the other, with expert_step or gate_step."
        )


def _sum(function: Callable[[Rows], Any], model: Model, rows: Rows) -> Any:
    size = hardware.current().block_rows(model.architecture.floats_per_row)
    return sum_blocks(function, rows, size)


def _recentred(rows: Rows, source: Model, target: Model) -> Rows:
    x_shift = source.whitening.x.origin - target.whitening.x.origin
    y_shift = source.whitening.y.origin - target.whitening.y.origin
    return rows.replace(x=rows.x + x_shift[:, None], y=rows.y + y_shift[:, None])
