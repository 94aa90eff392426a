"""How a fit ended, and what to do about it."""

import enum

import numpy as np
from jax.typing import ArrayLike

from cemjax._backend.trees import readable
from cemjax._backend.warnings import ConvergenceWarning, warn


class Status(enum.IntEnum):
    """Compare with `result.status`, an int32."""

    CONVERGED = 0
    STOPPED_EARLY = 1
    MAX_ITER = 2
    EMPTY_COMPONENT = 3
    NUMERICAL_FAILURE = 4
    INVALID_INPUT = 5

    @property
    def message(self) -> str:
        return _MESSAGES[self]


RUNNING, STAGE_OVER = -1, -2
"""What a status is inside the loop, before the fit has ended."""

_MESSAGES = {
    Status.CONVERGED: "Converged: the last ten iterations gained less than tol each, on average.",
    Status.STOPPED_EARLY: (
        "Stopped because the validation rows no longer gained; the model is their best."
    ),
    Status.MAX_ITER: (
        "Reached max_iter before converging. Raise max_iter or tol, or continue with "
        "init=result.model."
    ),
    Status.EMPTY_COMPONENT: (
        "A component explains almost no rows. The density is usable, but fewer components, or "
        "more starts (n_init), would serve better."
    ),
    Status.NUMERICAL_FAILURE: (
        "No step gave a finite, usable objective; the model is the last good one. Use a stronger "
        "prior, fewer components, a smaller learning rate, or float64."
    ),
    Status.INVALID_INPUT: (
        "The data hold NaN or infinity, a weight is negative, there are no rows, y is outside the "
        'support or, without covariance="diagonal", on one of several outputs\' bounds, or an '
        "option is out of range. To learn which, call fit on this one data set, outside jit."
    ),
}


def warn_unless_converged(status: ArrayLike) -> None:
    """Warn once about a fit, or a batch of fits."""
    codes = np.asarray(readable(status))
    if len(failed := np.flatnonzero(codes > Status.STOPPED_EARLY)):
        which = f"{len(failed)} of {codes.size} fits did not converge. Fit {failed[0]}: "
        warn(which * (codes.ndim > 0) + Status(codes.flat[failed[0]]).message, ConvergenceWarning)
