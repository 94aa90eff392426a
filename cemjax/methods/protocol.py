"""What the fitting loop asks of a way to step."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp

from cemjax.components import Components
from cemjax.priors import Penalty
from cemjax.statistics import Probe, Statistics
from cemjax.trees import blend
from cemjax.xp import Array


class Outcome(NamedTuple):
    """A trial, and what the pass found there."""

    trial: Components
    statistics: Statistics
    gradient: Components  # of the log-likelihood plus the log prior, summed over rows
    objective: Array  # for each row
    penalty: Penalty
    measure: Callable[[Components], Statistics] | None  # another pass, if the driver can run one


@dataclasses.dataclass(frozen=True)
class Method:
    """Proposes trials; the loop evaluates each in one pass, and accepts or rejects it.

    A method is static and never sees the data. Whatever it must remember is a pytree, `memory`.
    """

    monotone: ClassVar[bool] = True
    """Whether the loop should reject a trial that lowers the objective."""

    penalizes_gates: ClassVar[bool] = True

    models_inputs: ClassVar[bool] = False
    """Whether the objective includes the density of x, which `probe` must then sum."""

    searches: ClassVar[bool] = False
    """Whether `advance` may ask for passes of its own, through `Outcome.measure`."""

    def start(self, components: Components, penalty: Penalty) -> tuple[Components, Any]:
        """The first trial, with the density of `components`, and the first memory."""
        return components, None

    def probe(self, memory: Any, trial: Components) -> Probe | None:
        """Any further sums that the pass over `trial` should yield."""
        return None

    def completes(self, memory: Any) -> Array:
        """Whether accepting the present trial ends an iteration."""
        return jnp.asarray(True)

    def advance(self, memory: Any, outcome: Outcome) -> tuple[Components, Any]:
        """The next trial, after one that was accepted."""
        raise NotImplementedError

    def retreat(
        self, memory: Any, outcome: Outcome, current: Components, shortfall: Array
    ) -> tuple[Components, Any]:
        """The next trial, after one whose summed objective fell `shortfall` below `current`'s."""
        # Short of a half, so that rounding cannot hold a trial one digit away from `current`.
        return blend(current, outcome.trial, 0.4), memory
