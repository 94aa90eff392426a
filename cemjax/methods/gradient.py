"""Any optax optimiser, fed the exact gradient that the pass yields."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from cemjax._backend.trees import add
from cemjax.methods.base import Evaluation, Method
from cemjax.model.components import Components


@dataclasses.dataclass(frozen=True)
class Gradient(Method):
    """Minimises minus the objective for each row. Its memory is the optimiser's state."""

    optimizer: optax.GradientTransformation

    monotone = False
    has_line_search = True

    def start(self, components: Components) -> tuple[Components, Any]:
        return components, self.optimizer.init(components)

    def needs_moments(self, memory: Any) -> bool:
        return False

    def advance(self, memory: Any, evaluation: Evaluation) -> tuple[Components, Any]:
        trial, statistics, gradient, objective, prior, measure = evaluation
        weight = statistics.weight[0]

        def loss(components: Components) -> Array:
            """For line searches: the value, and a tangent with the right gradient."""
            if measure is None:
                raise ValueError(
                    "method is an optimiser with a line search, which needs the data in memory. "
                    'Use method="accelerated", which is L-BFGS too.'
                )
            fixed = lax.stop_gradient(components)
            there = measure(fixed)
            log_prior, slope = fixed.score(there, prior)
            rise = optax.tree.vdot(slope, optax.tree.sub(components, fixed))
            return -(there.log_likelihood[0] + log_prior + rise) / weight

        descent = optax.tree.scale(-1 / weight, gradient)
        with jax.numpy_dtype_promotion("standard"):  # optax mixes its step count with floats
            updates, after = optax.with_extra_args_support(self.optimizer).update(
                descent, memory, trial, value=-objective, grad=descent, value_fn=loss
            )
        after = jax.tree.map(lambda new, old: jnp.asarray(new, jnp.result_type(old)), after, memory)
        return add(trial, updates), after
