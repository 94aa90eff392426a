"""Short runs that come before a fit proper: a search among starts, or annealing.

The loop stops after `n_iterations` of each, and begins afresh from what `advance` returns.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from cemjax._backend import xp
from cemjax._backend.trees import blend, take
from cemjax._backend.xp import Array
from cemjax.model.architecture import Architecture
from cemjax.model.components import Components

N_TEMPERATURES, ITERATIONS_PER_TEMPERATURE = 8, 2

MOST_STARTS, ITERATIONS_PER_START = 12, 7

SEARCH_WORK, PASS_OVERHEAD = 2e8, 5e5
"""Operations that a search may spend, about those of setting up a fit; and what any pass costs."""


class Search(NamedTuple):
    """A few iterations from each of several starts. The fit proper begins at the most promising."""

    starts: Components  # stacked
    n_starts: Array  # how many of them to try; 0 to go straight on from the first
    stage: Array
    best: Array
    best_objective: Array

    @property
    def beta(self) -> float:
        return 1.0

    @classmethod
    def among(cls, starts: Components, n_starts: Array) -> Self:
        lowest = np.full((), -np.inf, starts.gates.coefficients.dtype)
        return cls(starts, n_starts, np.int32(0), np.int32(0), lowest)

    @property
    def pending(self) -> Array:
        return self.stage < self.n_starts

    @property
    def n_iterations(self) -> int:
        return ITERATIONS_PER_START

    def advance(self, reached: Components, objective: Array) -> tuple[Components, Self]:
        is_better = objective > self.best_objective
        following = self._replace(
            stage=self.stage + 1,
            best=jnp.where(is_better, self.stage, self.best),
            best_objective=jnp.where(is_better, objective, self.best_objective),
        )
        return take(
            self.starts, jnp.where(following.pending, following.stage, following.best)
        ), following


def affordable_starts(
    architecture: Architecture, max_iter: int, n_active: Array, n_rows: Array
) -> Array:
    """How many starts a search can try: none on a large problem, or if few iterations are asked."""
    work = PASS_OVERHEAD + n_rows * n_active * (
        architecture.work_per_row / architecture.n_components
    )
    count = xp.minimum(SEARCH_WORK / work, max_iter / 4) // ITERATIONS_PER_START
    return xp.where((count < 4) | (n_active < 2), 0, xp.minimum(count, MOST_STARTS)).astype(
        np.int32
    )


class Annealing(NamedTuple):
    """A few iterations at each of several temperatures."""

    origin: Components
    first_beta: Array
    stage: Array

    @property
    def beta(self) -> Array:
        """Rises geometrically, to exactly 1 in the fit proper."""
        return self.first_beta ** (1 - self.stage.astype(self.first_beta.dtype) / N_TEMPERATURES)

    @property
    def pending(self) -> Array:
        return self.stage < N_TEMPERATURES

    @property
    def n_iterations(self) -> int:
        return ITERATIONS_PER_TEMPERATURE

    def advance(self, reached: Components, objective: Array) -> tuple[Components, Self]:
        # Heat makes components identical; a trace of the origin lets them part again.
        return blend(reached, self.origin, 0.1), self._replace(stage=self.stage + 1)


Stages = Search | Annealing
