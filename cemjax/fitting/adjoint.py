"""Derivatives of a fit, by the implicit function theorem. No iteration is differentiated.

If the data or the prior change the gradient g at the optimum by dg, the optimum moves by H^-1 dg.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cemjax._backend.linalg import matmul
from cemjax.fitting.loop import Iterate, State
from cemjax.fitting.optimum import Given, Optimum
from cemjax.fitting.options import MAX_ITER, StaticOptions
from cemjax.fitting.status import Status

Linear = Callable[[Array], Array]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def differentiable(static: StaticOptions, state: State, given: Given, tol: Array) -> State:
    """The last `state` of a fit as it is, but with the derivative that it has in `given`."""
    return state


@differentiable.defjvp
def _differentiate(static: StaticOptions, primals: Any, tangents: Any) -> tuple[State, State]:
    if static.method.models_inputs or static.stops_early:
        raise ValueError(
            'A fit with method="em", or with validation, does not end at an optimum of the '
            "conditional likelihood, and has no derivative. Leave that option out; or, to hold the "
            "model fixed, pass the fit's arguments through jax.lax.stop_gradient."
        )
    # Through the rule again, so that second derivatives are right too.
    state, (_, given, tol) = differentiable(static, *primals), primals
    (d_state, d_given, _), last = tangents, state.current
    optimum = Optimum.at(static, last.components, given)

    def solve(hessian: Linear, pull: Array) -> Array:
        # A derivative cannot be more precise than the optimum at which it is taken.
        precision = jnp.clip(tol, 10 * np.finfo(pull.dtype).eps ** 0.9, 1e-4)
        most = max(static.max_iter, MAX_ITER)
        return conjugate_gradients(hessian, optimum.step, optimum.project(pull), precision, most)

    def reached(vector: Array, given: Given) -> Iterate:
        components, statistics, log_prior, _ = optimum.point(vector, given)
        return Iterate.of(components, statistics, log_prior, last.n_iter)

    _, pull = jax.jvp(partial(optimum.gradient, optimum.vector), (given,), (d_given,))
    move = lax.custom_linear_solve(optimum.hessian(), pull, solve, symmetric=True)
    move = _defined_if(
        (state.status == Status.CONVERGED) & ~last.has_emptied(given.prior.active), move
    )
    _, d_last = jax.jvp(reached, (optimum.vector, given), (move, d_given))
    d_history = _defined_if(False, jnp.broadcast_to(d_last.objective, state.history.shape))
    return state, d_state._replace(current=d_last, history=d_history)


def _defined_if(exists: Any, tangent: Array) -> Array:
    """`tangent`, or NaN wherever it is used. So a failed fit spoils no other's gradient."""

    def checked(_: Linear, values: Array) -> Array:
        return jnp.where(exists | (values == 0), values, np.nan)

    # No product could leave a zero cotangent at zero, but a solve may branch.
    return lax.custom_linear_solve(lambda values: values, tangent, checked, symmetric=True)


class _Search(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    size: Array  # of the residual, squared, as the preconditioner measures it
    n_steps: Array


def conjugate_gradients(
    matrix: Linear, precondition: Linear, target: Array, precision: Array, most_steps: int
) -> Array:
    """x with `matrix(x) = target`; or NaN, unless the squared residual falls by `precision`."""
    scale = jnp.where((target != 0).any(), abs(target).max(), 1)  # keeps its square in range
    first = precondition(target := target / scale)
    goal = precision * (size := matmul(target, first))

    def advance(search: _Search) -> _Search:
        image = matrix(search.direction)
        length = search.size / matmul(search.direction, image)
        residual = search.residual - length * image
        size = matmul(residual, step := precondition(residual))
        solution = search.solution + length * search.direction
        direction = step + size / search.size * search.direction
        return _Search(solution, residual, direction, size, search.n_steps + 1)

    search = lax.while_loop(
        lambda search: (search.size > goal) & (search.n_steps < most_steps),
        advance,
        _Search(jnp.zeros_like(target), target, first, size, jnp.int32(0)),
    )
    return jnp.where(search.size <= goal, scale * search.solution, np.nan)
