"""The equations that hold where a fit ends, and their linearisation.

The gradient g of the objective is zero there, along every direction that is free and changes the
density. Derivatives of a fit and standard errors both come from H, which is minus g's Jacobian.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from cemjax._backend.linalg import about_mean
from cemjax.data.rows import Rows
from cemjax.fitting.options import StaticOptions
from cemjax.fitting.statistics import block_statistics, sum_blocks
from cemjax.model.components import Components, ResolvedPrior, Statistics


class Given(NamedTuple):
    """All that an optimum depends on."""

    rows: Rows  # whitened
    prior: ResolvedPrior
    init: Components | None  # if a part of it is frozen


class Point(NamedTuple):
    """Parameters, and what a pass finds there."""

    components: Components
    statistics: Statistics
    log_prior: Array
    gradient: Components


class Optimum(NamedTuple):
    """The end of a fit, with its P parameters as one vector.

    Attributes:
        pressure: the gradient in each log deviation that lies against a limit; 0 in the others.
        precondition: the CEM step, which is a rough inverse of H.
    """

    static: StaticOptions
    given: Given
    vector: Array
    unravel: Callable[[Array], Components]
    pressure: Array
    precondition: Callable[[Components], Components]

    @classmethod
    def at(cls, static: StaticOptions, components: Components, given: Given) -> Self:
        fixed, known = lax.stop_gradient((components, given))
        _, statistics, _, gradient = _measure(static, fixed, known, moments=True)
        pinned = fixed.experts.pinned(gradient.experts, known.prior.experts)
        curvatures = fixed.curvatures(statistics, known.prior)
        step = fixed.stepper(gradient, curvatures, statistics, known.prior)
        pressure = jnp.where(pinned, jnp.sign(gradient.experts.log_diagonal), 0)
        return cls(static, given, *ravel_pytree(components), pressure, step)

    def point(self, vector: Array, given: Given) -> Point:
        """Near the optimum. What is frozen, or against a limit, follows `given` alone."""
        components = self.unravel(vector)
        pressed = components.experts.log_diagonal + self.pressure
        components = components._replace(experts=components.experts.with_log_diagonal(pressed))
        components = components.floored(given.prior).with_part(self.static.frozen, given.init)
        return _measure(self.static, components, given, moments=False)

    def gradient(self, vector: Array, given: Given) -> Array:
        """(P,): g."""
        return self.free(self.point(vector, given).gradient)

    def hessian(self) -> Callable[[Array], Array]:
        """The product of H with a (P,) vector."""
        _, product = jax.linearize(lambda vector: self.gradient(vector, self.given), self.vector)
        return lambda change: -product(self.project(change))

    def step(self, gradient: Array) -> Array:
        """`precondition`, for a (P,) vector that has been projected."""
        return self.free(self.precondition(self.unravel(gradient)))

    def project(self, change: Array) -> Array:
        return self.free(self.unravel(change))

    def free(self, change: Components) -> Array:
        """(P,): `change`, less what is held, and less any shift of all the logits of a softmax."""
        experts, gates = change.masked(self.static.frozen, self.pressure != 0)
        if experts.tails is not None:
            tails = experts.tails - experts.tails.mean(-1, keepdims=True)
            experts = dataclasses.replace(experts, tails=tails)
        spread, _ = about_mean(gates.coefficients, self.given.prior.active)
        return ravel_pytree(Components(experts, gates.replace(spread)))[0]


def _measure(static: StaticOptions, components: Components, given: Given, moments: bool) -> Point:
    def of_block(block: Rows) -> Statistics:
        terms = components.evaluate(block)
        return block_statistics(components, terms, block.weights, moments, exact=False)

    if len(given.rows.counts) > static.block_rows:  # a derivative would keep N x M values
        of_block = jax.checkpoint(of_block, prevent_cse=False)
    statistics = sum_blocks(of_block, given.rows, static.block_rows)
    return Point(components, statistics, *components.score(statistics, given.prior))
