"""What the fitting loop asks of a way to step."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp

from cemjax._backend.trees import blend
from cemjax._backend.xp import Array
from cemjax.model.components import Components, ResolvedPrior, Statistics, Terms


class Evaluation(NamedTuple):
    """A trial, and what the pass found there."""

    trial: Components
    statistics: Statistics
    gradient: Components  # of the log-likelihood plus the log prior, summed over rows
    objective: Array  # for each row
    prior: ResolvedPrior
    measure: Callable[[Components], Statistics] | None  # another pass, if the source can run one

    def maximize_experts(self) -> Components:
        """The trial after the experts' step of CEM and EM alike."""
        sums, moments = self.statistics.experts, self.statistics.expert_moments
        best = self.trial.experts.maximize(self.gradient.experts, sums, moments, self.prior.experts)
        return self.trial._replace(experts=best)


@dataclasses.dataclass(frozen=True)
class Method:
    """Proposes trials; the loop evaluates each in one pass, and accepts or rejects it.

    A method is static and never sees the data. Whatever it must remember is a pytree, `memory`.
    """

    monotone: ClassVar[bool] = True
    """Whether the loop should reject a trial that lowers the objective."""

    has_free_gates: ClassVar[bool] = True
    """Whether gates are any logits under a prior, and need not be Gaussians of x."""

    models_inputs: ClassVar[bool] = False
    """Whether the objective includes the density of x, the `log_density` of its `extra_sums`."""

    has_line_search: ClassVar[bool] = False
    """Whether `advance` may ask for passes of its own, through `Evaluation.measure`."""

    exact: ClassVar[bool] = True
    """Whether the experts' moments must be whole, however many the inputs."""

    def start(self, components: Components) -> tuple[Components, Any]:
        """The first trial, with the density of `components`, and the first memory.

        This is set-up, so it may be given NumPy arrays.
        """
        return components, None

    def needs_moments(self, memory: Any) -> Array | bool:
        """Whether the next pass should take the sums that give curvatures."""
        return True

    def extra_sums(self, memory: Any, trial: Components, terms: Terms) -> Any:
        """Any further sums over a block."""
        return None

    def completes(self, memory: Any) -> Array:
        """Whether accepting the present trial ends an iteration."""
        return jnp.asarray(True)

    def advance(self, memory: Any, evaluation: Evaluation) -> tuple[Components, Any]:
        """The next trial, after one that was accepted."""
        raise NotImplementedError

    def retreat(
        self, memory: Any, evaluation: Evaluation, current: Components, shortfall: Array
    ) -> tuple[Components, Any]:
        """The next trial, after one whose summed objective fell `shortfall` below `current`'s."""
        # Short of a half, so that rounding cannot hold a trial one digit away from `current`.
        return blend(current, evaluation.trial, 0.4), memory
