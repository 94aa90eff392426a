"""The four blocks of Jebara's thesis: experts, alpha, mu and Sigma, with a pass before each.

With rho the Mahalanobis distance of a row from a gate, the steps for mu and Sigma maximise
bounds of width w = h / 2 + r alpha f(rho) and w = r alpha k(rho), where

    f = exp(-rho^2 / 2) sup over c of (exp(c rho - c^2 / 2) - c rho - 1) / c^2
    k = exp(-rho^2 / 2) sup over l > 0 of (exp(u) - 1 - u) / (l - 1 - log l)

with u = rho^2 (1 - l) / 2. Here c is a move of mu, and l a factor on the precision, along the row.
"""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np

from cemjax.bells import Bells, proper, to_bells, to_quadratic
from cemjax.components import Components, Gates, symmetric
from cemjax.linalg import identity_like, sandwich
from cemjax.methods.protocol import Method, Outcome
from cemjax.methods.steps import maximize_experts
from cemjax.priors import Penalty
from cemjax.statistics import Probe, Terms
from cemjax.trees import select
from cemjax.xp import Array

EXPERTS, ALPHA, MU, SIGMA = range(4)
CELLS_PER_UNIT, LAST_RHO = 64, 32


@functools.cache
def _log_widths() -> np.ndarray:
    """(2, cells) upper bounds on log f and log k over each cell of rho. Both fall past the end."""
    rho = np.arange(LAST_RHO * CELLS_PER_UNIT + 1)[:, None] / CELLS_PER_UNIT
    bell = np.exp(-(rho**2) / 2)

    # The supremum lies near rho, or, when rho is small, near -2 / rho.
    c = np.hstack([rho + np.linspace(-5, 5, 500), 0 * rho - np.geomspace(1, 1e3, 200)])
    f = (np.exp(-((c - rho) ** 2) / 2) - bell * (1 + c * rho)) / np.maximum(c**2, 1e-5)
    ell = np.exp(np.linspace(-14, 14, 500))
    u = rho**2 * (1 - ell) / 2
    k = (np.exp(-(rho**2) * ell / 2) - bell * (1 + u)) / (ell - 1 - np.log(ell))

    limit = (bell * rho**2 / 2)[:, 0]  # of k, as l grows
    edges = np.stack([f.max(-1), np.maximum(k.max(-1), limit)])
    # The margin covers the grids' gaps, and a peak inside a cell.
    return np.log(np.maximum(edges[:, :-1], edges[:, 1:]) * 1.001 + 1e-5)


def log_width(for_sigma: Array, rho: Array) -> Array:
    """An upper bound on log k(rho) if `for_sigma`, and otherwise on log f(rho)."""
    f, k = _log_widths().astype(rho.dtype)
    cell = jnp.minimum(rho * CELLS_PER_UNIT, len(f) - 1).astype(jnp.int32)
    return jnp.where(for_sigma, k, f)[cell]


@dataclasses.dataclass(frozen=True)
class Thesis(Method):
    """Its memory is the block that the next step moves."""

    penalizes_gates = False

    def start(self, components: Components, penalty: Penalty) -> tuple[Components, Array]:
        return components.with_quadratic(proper(components.quadratic)), np.int32(EXPERTS)

    def probe(self, memory: Array, trial: Components) -> Probe:
        log_alpha = to_bells(trial.quadratic).log_alpha[:, None]

        def width(terms: Terms) -> Array:
            # Linear gates leave their shared quadratic out of the logits, and so out of r.
            logits = Gates.from_quadratic(trial.quadratic).logits(terms.features)
            log_r = -terms.log_normalizer[None] - (logits - terms.logits)[:1]
            rho = jnp.sqrt(2 * jnp.maximum(log_alpha - logits, 0))
            w = jnp.exp(log_r + log_alpha + log_width(memory == SIGMA, rho))
            w = jnp.where(terms.weights[:1] > 0, terms.weights[:1] * w, 0)
            return (w + jnp.where(memory == MU, terms.h / 2, 0)).sum(-1)

        return width

    def completes(self, memory: Array) -> Array:
        return memory == EXPERTS

    def advance(self, memory: Array, outcome: Outcome) -> tuple[Components, Array]:
        trial, statistics, gradient, _, penalty, _ = outcome
        assert statistics.probed is not None
        size = trial.n_inputs + 1
        log_alpha, mu, Sigma = to_bells(trial.quadratic)

        h, surplus = statistics.counts, statistics.gate_gradient
        gain = jnp.log((h + 1e-12) / (jnp.maximum(h - surplus[:, 0], 0) + 1e-12))
        # Sum (h - g) [1; x - mu][1; x - mu]', over twice the width.
        unread = statistics.moments.shape[-1] - surplus.shape[-1]
        surplus = symmetric(jnp.pad(surplus, ((0, 0), (0, unread))), size)
        centring = identity_like(surplus).at[:, 1:, 0].set(-mu)
        pull = sandwich(centring, surplus) / (2 * statistics.probed[:, None, None] + 1e-12)
        bells = Bells(
            log_alpha + jnp.where(memory == ALPHA, gain, 0),
            mu + jnp.where(memory == MU, pull[:, 1:, 0], 0),
            Sigma + jnp.where(memory == SIGMA, pull[:, 1:, 1:], 0),
        )
        experts = maximize_experts(trial.experts, statistics, gradient.experts, penalty)
        trial = select(
            memory == EXPERTS,
            trial._replace(experts=experts),
            trial.with_quadratic(to_quadratic(bells)),
        )
        last = {"constant": ALPHA, "linear": MU, "full": SIGMA}[trial.gate]
        return trial, (memory + 1) % (last + 1)
