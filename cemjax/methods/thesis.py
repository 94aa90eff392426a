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

from cemjax._backend.linalg import identity_like, sandwich, symmetric
from cemjax._backend.trees import select
from cemjax._backend.xp import Array
from cemjax.methods.base import Evaluation, Method
from cemjax.model.components import Components, Terms
from cemjax.model.parameters import GaussianGates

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

    has_free_gates = False

    def start(self, components: Components) -> tuple[Components, Array]:
        return components._replace(gates=components.gates.make_proper()), np.int32(EXPERTS)

    def extra_sums(self, memory: Array, trial: Components, terms: Terms) -> Array:
        """(M,) sums of the width w."""
        log_alpha = GaussianGates.from_quadratic(trial.gates.quadratic).log_alpha[:, None]
        shared = trial.gates.shared_term(terms.x.for_gates)
        log_r = -terms.log_normalizer[None] - shared
        rho = jnp.sqrt(2 * jnp.maximum(log_alpha - terms.logits - shared, 0))
        w = jnp.exp(log_r + log_alpha + log_width(memory == SIGMA, rho))
        w = jnp.where(terms.weights[None] > 0, terms.weights[None] * w, 0)
        return (w + jnp.where(memory == MU, terms.h / 2, 0)).sum(-1)

    def completes(self, memory: Array) -> Array:
        return memory == EXPERTS

    def advance(self, memory: Array, evaluation: Evaluation) -> tuple[Components, Array]:
        gates, statistics = evaluation.trial.gates, evaluation.statistics
        log_alpha, mu, Sigma = GaussianGates.from_quadratic(gates.quadratic)

        h, surplus = statistics.experts.counts, statistics.gates.T
        gain = jnp.log((h + 1e-12) / (jnp.maximum(h - surplus[:, 0], 0) + 1e-12))
        # Sum (h - g) [1; x - mu][1; x - mu]', over twice the width.
        surplus = symmetric(surplus, gates.n_inputs + 1, gates.own_terms)
        centring = identity_like(surplus).at[:, 1:, 0].set(-mu)
        pull = sandwich(centring, surplus) / (2 * statistics.extra[:, None, None] + 1e-12)
        bells = GaussianGates(
            log_alpha + jnp.where(memory == ALPHA, gain, 0),
            mu + jnp.where(memory == MU, pull[:, 1:, 0], 0),
            Sigma + jnp.where(memory == SIGMA, pull[:, 1:, 1:], 0),
        )
        moved = evaluation.trial._replace(gates=gates.from_quadratic(bells.quadratic))
        last = {"constant": ALPHA, "linear": MU, "full": SIGMA}[gates.kind]
        trial = select(memory == EXPERTS, evaluation.maximize_experts(), moved)
        return trial, (memory + 1) % (last + 1)
