"""Classical estimates from times that may be censored on the right."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize
from scipy.stats import CensoredData, ecdf, norm

LogLikelihood = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def kaplan_meier(times: np.ndarray, censored: np.ndarray, at: float) -> float:
    """The probability of lasting beyond `at`."""
    return float(ecdf(CensoredData.right_censored(times, censored)).sf.evaluate(at))


def log_normal(x: np.ndarray, times: np.ndarray, censored: np.ndarray) -> LogLikelihood:
    """The accelerated-failure-time model of greatest likelihood, as a function of other rows.

    It gives the log density of an exact time, and the log probability of outlasting a censored one.
    """
    centre, unit = x.mean(0), x.std(0)

    def log_likelihood(
        parameters: np.ndarray, x: np.ndarray, times: np.ndarray, censored: np.ndarray
    ) -> np.ndarray:
        intercept, log_scale, slopes = parameters[0], parameters[1], parameters[2:]
        z = (np.log(times) - intercept - (x - centre) / unit @ slopes) / np.exp(log_scale)
        return np.where(censored, norm.logsf(z), norm.logpdf(z) - log_scale - np.log(times))

    start = np.r_[np.log(times).mean(), np.zeros(1 + x.shape[1])]
    found = minimize(lambda each: -log_likelihood(each, x, times, censored).mean(), start)
    if not found.success:
        raise RuntimeError(f"The log-normal model did not converge: {found.message}")
    return lambda x, times, censored: log_likelihood(found.x, x, times, censored)
