"""The priors of the MAP fit, in whitened units, and how their defaults follow the data."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from cemjax._backend import xp
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.model.architecture import Architecture
from cemjax.model.components import ResolvedPrior
from cemjax.model.evidence import CHOSEN
from cemjax.model.experts import ExpertPrior
from cemjax.model.gates import GatePrior
from cemjax.model.whitening import Inputs
from cemjax.preparation.regression import LinearFit, count_used, fit_line, rounding_variance

DEFAULT = -np.inf
"""What stands for `None` in compiled code, so that all priors share one program."""

GATE_INFORMATION = 0.3
"""The precision that one of its rows puts on a gate's coefficient. At 0.1 crowded fits overfit, and
at 0.8 real tables begin to lose."""


class Prior(NamedTuple):
    """Prior strengths, for whitened x and standard y. A field left `None` follows the data.

    By default `gate_quadratic`, `gate_linear` and `slope_spread` maximise an approximate evidence.

    Attributes:
        gate_quadratic: precision of each gate's quadratic part about the mean over gates.
        gate_linear: precision of each gate's linear part about the mean over gates.
        slope: precision of each expert's slopes about zero. By default their mean over experts
            has a weak prior with heavy tails.
        noise_variance: variance of the pseudo-rows that each expert is given. By default it is
            the geometric mean of the experts' own variances.
        noise_count: how many such pseudo-rows; by default 2.
        slope_spread: precision of each expert's slopes about the mean over experts.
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


def resolve_prior(
    architecture: Architecture,
    asked: Any,
    sample: Rows,
    line: LinearFit,
    variances: Inputs,
    active: Array,
    with_far: Rows,
) -> ResolvedPrior:
    """Fill in what each `DEFAULT` field of the prior `asked` needs from a whitened sample.

    `sample` has weight only on the ordinary rows of `with_far`.
    """
    dtype, n_rows, n_active = sample.y.dtype, sample.sum(), active.sum(dtype=sample.y.dtype)

    def given(field: Any, default: ArrayLike) -> Array:
        return xp.where(field < 0, default, field).astype(dtype)

    def relevance(shares: Array, variances: Array) -> Array:
        """(Dx,) prior variances, in proportion: less for an input that few rows vary in."""
        variation = xp.clip(n_rows * variances / xp.minimum(50, n_rows / 2), 1e-3, 1)
        # The floor leaves room for inputs that matter only together, which the shares cannot see.
        return xp.maximum(count_used(variances) * shares, 0.2) * variation

    def evidence(relevance: Array, variances: Array) -> tuple[Array, Array]:
        """For (..., K) coefficients: their number, and what one row tells of a typical one."""
        count = (variances > 0).sum(-1, dtype=dtype)
        logs = xp.log(xp.where(variances > 0, relevance * variances, 1))
        return count, xp.exp(logs.sum(-1) / xp.maximum(count, 1))

    # The gates' terms fall into three groups: constant, linear and quadratic.
    i, j = architecture.gate_terms
    in_group = np.arange(3)[:, None] == (np.sign(i) + np.sign(j))[None]
    of_inputs = relevance(line.shares.for_gates, variances.for_gates), variances.for_gates
    with_one = (xp.pad(each, (1, 0), value=1) for each in of_inputs)
    term_relevance, term_variances = ((each[i] * each[j])[None] for each in with_one)
    count, information = evidence(term_relevance, xp.where(in_group, term_variances, 0))
    # A gate with as many terms as there are rows can learn them by heart, unseen by the evidence.
    information *= GATE_INFORMATION * (1 + xp.square(count / n_rows))
    constant = xp.minimum(given(asked.gate_linear, 1), 0.01)
    strengths = xp.stack(
        [constant, given(asked.gate_linear, CHOSEN), given(asked.gate_quadratic, CHOSEN)]
    )
    # A product of two inputs stands for two entries of A.
    weights = (in_group * np.where((i > 0) & (i != j), 0.5, 1)[None]).astype(dtype)
    gates = GatePrior(
        active,
        strengths,
        weights=xp.where(strengths[:, None] < 0, weights / term_relevance, weights),
        count=count * (n_active - 1),
        information=information * n_rows / n_active,
    )

    slope_relevance = relevance(line.shares.experts, variances.experts)
    n_slopes, information = evidence(slope_relevance, variances.experts)
    # An output that repeats an earlier one is a difference of large terms, and keeps fewer digits.
    is_first = np.arange(len(sample.y)) == 0
    numerical_floor = (float(np.finfo(dtype).eps) ** np.where(is_first, 1.5, 1.3)).astype(dtype)
    floor = xp.maximum(given(asked.noise_floor, rounding_variance(sample, line)), numerical_floor)
    y_variance = xp.maximum(with_far.mean(xp.square(with_far.y)), 1)
    experts = ExpertPrior(
        active,
        intercept=xp.minimum(given(asked.slope, 1), 0.01) / y_variance,
        # By default, the slopes together may explain all of y.
        mean_slope=xp.where(asked.slope < 0, n_slopes, 0) / y_variance,
        slope=given(asked.slope, 0),
        slope_spread=given(asked.slope_spread, CHOSEN),
        spread_weights=xp.where(asked.slope_spread < 0, 1 / slope_relevance, 1),
        n_slopes=n_slopes,
        n_rows=n_rows,
        count=n_slopes * (1 - 1 / n_active),
        information=information * n_rows / n_active,
        noise_count=given(asked.noise_count, 2),
        noise_variance=given(asked.noise_variance, 0 * line.variance),
        noise_pooling=(xp.asarray(asked.noise_variance) < 0).astype(dtype),
        max_log_diagonal=-0.5 * xp.log(floor),
        min_log_diagonal=-xp.log(4 * xp.maximum(with_far.max(abs(with_far.y)), 2)),
    )
    return ResolvedPrior(experts, gates)


def prior_on_rows(architecture: Architecture, asked: Prior, rows: Rows) -> ResolvedPrior:
    """`resolve_prior` for rows that some other fit's whitening has been applied to."""
    variances = jax.tree.map(lambda x: rows.mean(xp.square(x)), rows.x)
    active = np.ones(architecture.n_components, bool)
    return resolve_prior(
        architecture, asked, rows, fit_line(rows, variances), variances, active, rows
    )
