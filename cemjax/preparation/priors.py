"""The priors of the MAP fit, in whitened units, and how their defaults follow the data."""

from typing import Any, NamedTuple, Self

import numpy as np
from jax.typing import ArrayLike

from cemjax._backend import xp
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.model.components import ResolvedPrior
from cemjax.model.experts import ExpertPrior
from cemjax.model.gates import GatePrior
from cemjax.preparation.regression import LinearFit, rounding_variance, variation

DEFAULT = -np.inf
"""What stands for `None` in compiled code, so that all priors share one program."""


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


def resolve_prior(asked: Prior, sample: Rows, line: LinearFit, active: Array) -> ResolvedPrior:
    """Fill in each field that is `DEFAULT`, from a whitened sample."""
    dtype, n_inputs, n_gate_inputs = sample.y.dtype, len(sample.x.experts), len(sample.x.for_gates)

    def given(field: Any, default: ArrayLike) -> Array:
        return xp.where(field < 0, default, field).astype(dtype)

    def relevance(x: Array, shares: Array) -> Array:
        # The floor leaves room for inputs that matter only together, which the shares cannot see.
        return xp.maximum(len(x) * shares, 0.2) * variation(sample, x)

    size, rows_each = n_gate_inputs + 1, sample.sum() / active.sum(dtype=dtype)
    crowding = size / rows_each  # coefficients to fit, for each row
    gates = GatePrior(
        active,
        # With few inputs, each must carry a steep slope or a sharp gate alone; with many, few do.
        linear=given(asked.gate_linear, (0.02 + 2 * crowding) * min(n_gate_inputs / 8, 2)),
        # Past 40 times a component's rows, a tighter prior would only slow the steps.
        quadratic=given(asked.gate_quadratic, 3 + xp.minimum(60 * size * crowding, 40 * rows_each)),
        input_relevance=relevance(sample.x.for_gates, line.gate_shares),
    )

    crowding = (n_inputs + 1) / rows_each
    slope = given(asked.slope, min(0.008 * n_inputs**2, 1.5))
    unpooled = line.variance * xp.minimum(crowding, 1) ** 2 * xp.minimum(5 * crowding, 1)
    # An output that repeats an earlier one is a difference of large terms, and keeps fewer digits.
    is_first = np.arange(len(sample.y)) == 0
    numerical_floor = (float(np.finfo(dtype).eps) ** np.where(is_first, 1.5, 1.3)).astype(dtype)
    floor = xp.maximum(given(asked.noise_floor, rounding_variance(sample, line)), numerical_floor)
    experts = ExpertPrior(
        active,
        slope=slope,
        slope_spread=given(asked.slope_spread, slope * (2 + 300 * crowding)),
        input_relevance=relevance(sample.x.experts, line.expert_shares),
        noise_count=given(asked.noise_count, 2),
        noise_variance=given(asked.noise_variance, unpooled),
        noise_pooling=(xp.asarray(asked.noise_variance) < 0).astype(dtype),
        max_log_diagonal=-0.5 * xp.log(floor),
    )
    return ResolvedPrior(experts, gates)
