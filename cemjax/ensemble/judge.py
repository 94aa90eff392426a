"""Comparing links as Box and Cox compare powers: by one regression in each latent y."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np

from cemjax.data.checks import Data
from cemjax.data.targets import usual_span
from cemjax.model.noise import truncated
from cemjax.model.support import Link, plain_link

MOST_ROWS = 2000
N_EM_STEPS = 15


class Judge(NamedTuple):
    """Rows with the user's y, and a linear map from values at those rows to their `fitted` ones."""

    data: Data
    fitted: Callable[[np.ndarray], np.ndarray]

    @classmethod
    def by_ridge(cls, data: Data) -> Self:
        data = data.map(lambda array: array[:: 1 + data.n_rows // MOST_ROWS])
        shares = data.weights / data.weights.sum()
        x = data.x / np.maximum(abs(data.x).max(0), 1e-300, dtype=np.float64)
        x -= shares @ x
        x /= np.sqrt(shares @ np.square(x)) + 1e-12
        ridge = (x.shape[1] / len(x)) ** 2 * np.eye(x.shape[1])
        solver = np.linalg.solve((x.T * shares) @ x + ridge, x.T * shares)
        return cls(data, lambda y: shares @ y + x @ (solver @ y))

    def score(self, k: int, link: Link | None) -> float:
        """The mean log-likelihood of output k under its `link`, by EM where it is censored."""
        data, link = self.data, link or plain_link(1, np.float64)
        low, high = (end[:, [k]].astype(np.float64) for end in data.ends)
        span = None if data.y_high is None else usual_span(data._replace(y=low, y_high=high), link)
        y, observed = jax.tree.map(np.ravel, link.observe(low, high, span))
        shares = data.weights / data.weights.sum()
        y = y - shares @ y
        unit = abs(y).max() or 1
        y, below, above = (np.minimum(each / unit, 1e9) for each in (y, *observed[1:]))
        is_exact, filled, variance = below + above == 0, y, 0.0
        for _ in range(1 if is_exact.all() else N_EM_STEPS):
            mean = self.fitted(filled)
            sd = np.sqrt(shares @ (np.square(filled - mean) + variance) + 1e-12)
            log_mass, e, square = truncated((y - mean) / sd, below / sd, above / sd)
            filled, variance = mean + sd * e, sd**2 * np.maximum(square - e**2, 0)
        return shares @ (log_mass - is_exact * np.log(sd * unit) + observed.log_jacobian)
