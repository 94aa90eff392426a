"""The priors of the MAP fit, in whitened units, and how their defaults follow the data."""

from typing import Any, NamedTuple, Self

import numpy as np
from jax.typing import ArrayLike

from cemjax import xp
from cemjax.components import Components, Experts, Gates
from cemjax.pilot import Line, rounding_variance, support
from cemjax.table import Table
from cemjax.xp import Array


class Prior(NamedTuple):
    """Prior strengths, for whitened x and standard y. A field left `None` follows the data.

    Attributes:
        gate_quadratic: precision of each gate's quadratic part about the mean over gates.
        gate_linear: precision of each gate's linear part about the mean over gates.
        slope: precision of each expert's slopes about zero.
        noise_variance: variance of the pseudo-rows that each expert is given. By default it is
            the geometric mean of the experts' own variances, plus, where rows are few, a share
            of the variance about one straight line.
        noise_count: how many such pseudo-rows.
        slope_spread: precision of each expert's slopes about the mean over experts. By default
            it is in proportion to `slope`.
        noise_floor: the least variance of an expert. By default it is the variance of the
            rounding in y.
    """

    gate_quadratic: ArrayLike | None = None
    gate_linear: ArrayLike | None = None
    slope: ArrayLike | None = None
    noise_variance: ArrayLike | None = None
    noise_count: ArrayLike | None = None
    slope_spread: ArrayLike | None = None
    noise_floor: ArrayLike | None = None

    @classmethod
    def flat(cls) -> Self:
        """Maximum likelihood, up to a numerical floor on the variances."""
        return cls(*[0.0] * len(cls._fields))


class Penalty(NamedTuple):
    """A `Prior` made definite for one data set and one model."""

    active: Array  # (M,): false for components that are only padding
    gate: Array  # (3,): precisions of the constant, linear and quadratic parts
    bearing: Array  # (Dx,): divides the precisions of gate terms and spreads in each input
    slope: Array
    slope_spread: Array
    noise_count: Array
    noise_variance: Array  # (Dy,)
    noise_pooling: Array  # 1 if the pseudo-rows also take the experts' mean variance, else 0
    max_sharpness: Array  # (Dy,)

    @property
    def intercept(self) -> Array:
        """The precision of the experts' intercepts near zero."""
        return xp.minimum(self.slope, 0.01)

    def deviations(self, values: Array) -> tuple[Array, Array]:
        """(M, ...) values less their mean over the active components, and that mean."""
        active = self.active.reshape((-1,) + (1,) * (values.ndim - 1))
        mean = xp.where(active, values, 0).sum(0, keepdims=True) / active.sum(dtype=values.dtype)
        return xp.where(active, values - mean, 0), mean

    def gate_precisions(self, n_inputs: int, n_features: int) -> Array:
        """(1, K), for the packed coefficients: one off the diagonal is two entries of A."""
        i, j = (index[None, :n_features] for index in np.triu_indices(n_inputs + 1))
        constant, linear, quadratic = self.gate
        halved = xp.where(i == j, quadratic, quadratic / 2)
        bearing = xp.pad(self.bearing, (1, 0), constant_values=1)
        plain = xp.where(j == 0, constant, xp.where(i == 0, linear, halved))
        return plain / (bearing[i] * bearing[j])

    def of_gates(self, gates: Gates, n_inputs: int) -> Array:
        spread, _ = self.deviations(gates.coefficients)
        return -0.5 * (self.gate_precisions(n_inputs, spread.shape[-1]) * xp.square(spread)).sum()

    def of_experts(self, experts: Experts) -> Array:
        intercepts, slopes = experts.coefficients[..., 0], experts.coefficients[..., 1:]
        spread, _ = self.deviations(slopes)
        ridge = self.slope * xp.square(slopes) + self.slope_spread / self.bearing[
            None, None
        ] * xp.square(spread)
        # This keeps an emptied expert near the data, but has tails heavy enough for a far mode.
        ridge = ridge.sum(-1) + xp.log1p(self.intercept * xp.square(intercepts))
        # Pseudo-rows score each output given the earlier ones, which suits repeated outputs too.
        relative, _ = self.deviations(experts.sharpness)
        pooled = self.noise_pooling * (1 - xp.exp(2 * relative)) / 2
        fixed = (1 - self.noise_pooling) * experts.sharpness
        fixed -= 0.5 * self.noise_variance[None] * xp.exp(2 * experts.sharpness)
        each = self.noise_count * (pooled + fixed) - 0.5 * ridge
        return xp.where(self.active[:, None], each, 0).sum()

    def log_prior(self, components: Components) -> Array:
        """Up to a constant."""
        experts, gates = components
        return self.of_experts(experts) + self.of_gates(gates, components.n_inputs)

    def floored(self, experts: Experts) -> Experts:
        return experts._replace(sharpness=xp.minimum(experts.sharpness, self.max_sharpness[None]))


def encode(prior: Prior | None) -> Array:
    """`prior` as one (..., 7) array, -inf standing for a default, so that all share one program."""
    fields = [-np.inf if field is None else field for field in prior or Prior()]
    return xp.stack(xp.broadcast_arrays(*map(xp.asarray, fields)), -1)


def settle(encoded: Array, sample: Table, line: Line, active: Array) -> Penalty:
    """Fill in the defaults of an encoded prior from a whitened sample."""
    dtype = sample.values.dtype
    asked = Prior(*encoded.astype(dtype))

    def given(field: Any, default: ArrayLike) -> Array:
        return xp.where(field < 0, default, field).astype(dtype)

    size = sample.n_inputs + 1
    crowding = active.sum(dtype=dtype) * size / sample.sum()  # slopes to fit, for each row
    # With few inputs, each must carry a steep slope or a sharp gate alone; with many, few do.
    linear = given(asked.gate_linear, (0.02 + 2 * crowding) * min(sample.n_inputs / 8, 2))
    # Past 40 times a component's rows, a tighter prior would only slow the steps.
    quadratic = given(
        asked.gate_quadratic, 3 + xp.minimum(60 * size * crowding, 40 * size / crowding)
    )
    slope = given(asked.slope, min(0.008 * sample.n_inputs**2, 1.5))
    unpooled = line.variance * xp.minimum(crowding, 1) ** 2 * xp.minimum(5 * crowding, 1)
    # An output that repeats an earlier one is a difference of large terms, and keeps fewer digits.
    is_first = np.arange(len(sample.y)) == 0
    numerical_floor = (float(np.finfo(dtype).eps) ** np.where(is_first, 1.5, 1.3)).astype(dtype)
    floor = xp.maximum(given(asked.noise_floor, rounding_variance(sample, line)), numerical_floor)
    return Penalty(
        active=active,
        gate=xp.stack([xp.minimum(linear, 0.01), linear, quadratic]),
        # The floor leaves room for inputs that matter only together, which relevance cannot see.
        bearing=xp.maximum(sample.n_inputs * line.relevance, 0.2) * support(sample),
        slope=slope,
        slope_spread=given(asked.slope_spread, slope * (2 + 300 * crowding)),
        noise_count=given(asked.noise_count, 2),
        noise_variance=given(asked.noise_variance, unpooled),
        noise_pooling=(xp.asarray(asked.noise_variance) < 0).astype(dtype),
        max_sharpness=-0.5 * xp.log(floor),
    )
