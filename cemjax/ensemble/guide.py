"""A trend as an ensemble uses it: a mean and more inputs for its members, and a sign of doubt."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from cemjax._backend import hardware, xp
from cemjax._backend.trees import cast, take
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows
from cemjax.trend.learning import Sample
from cemjax.trend.model import Trend, fit_trend
from cemjax.trend.smooth import leave_one_out

LIMIT = 10.0
"""A trend reads standard x and y as no further out than this. Experts read them as they are."""

BLUR = 8
"""A mean without one row differs from the mean with it by a share of that row's error. A member
that could follow the second would read the error off the first, and so seem to know y. Training
rows are therefore shown means with noise, of this many times the share that it could follow."""

SHOWN_UP_TO = 0.99, 1, 0.99
"""The quantiles at which the three logs are cut off. A few rows far from all others would otherwise
get a component of their own, and new rows near them its guesses."""


def count_features(n_outputs: int) -> int:
    """T, how many inputs a trend gives to members."""
    return 3 * n_outputs + 3


class Guide(NamedTuple):
    """A trend, with its units.

    It says Dy + T things of a row. First comes the mean, on which members build. They may read the
    rest: that mean again; the local mean less the smooth one; the nearest row's y less the mean;
    and the trend's three logs.

    Attributes:
        shift, scale: (2 Dx,), from standard and warped inputs to the trend's; 0 for those ignored.
        blend: (2, Dy), the weights of the smooth mean and of the local one.
        low, high: (3,) the range of the logs that members are shown.
        edge, noise: where the neighbours are further off than `edge`, as the trend measures it, its
            mean gains `noise` times the excess in variance. A remote Gaussian, as wide as y, stands
            for that.
    """

    trend: Trend
    shift: Array
    scale: Array
    blend: Array
    low: Array
    high: Array
    edge: Array
    noise: Array

    @classmethod
    def fit(
        cls, rows: Rows, is_used: np.ndarray, group_of: np.ndarray, rng: np.random.Generator
    ) -> tuple[Self, np.ndarray]:
        """For `rows` of standard inputs and then warped ones. Also what it says of each, unseen."""
        from scipy.optimize import nnls  # spares other users its import time

        shift, scale = _units(rows, is_used)
        fields = _read(shift, scale, rows.x), np.clip(rows.y, -LIMIT, LIMIT), rows.counts
        inputs, y, counts = cast(fields, np.float64)
        with hardware.forced(hardware.CPU):  # NumPy does the work, whatever the device
            trend, found = fit_trend(Sample(inputs, y, counts, group_of), rng)
        means, logs, root = found[: 2 * len(y)].reshape(2, *y.shape), found[-3:], np.sqrt(counts)
        rooted = zip(root * (means - rows.mean(means)[..., None]).swapaxes(0, 1), root * y)
        blend = np.transpose([nnls(both.T, own)[0] for both, own in rooted])
        high, noise = np.quantile(logs, SHOWN_UP_TO, 1).diagonal(), np.exp(2 * logs[1]).mean()
        guide = cls(trend, shift, scale, blend, logs.min(1), high, np.exp(2 * high[0]), noise)

        features, width = guide._features(found), len(y)
        share = BLUR * (is_used.sum() + 16) / (group_of.max() + 1)
        errors = np.tile(share * (y - features[:width]).std(1, keepdims=True), (2, 1))
        features[width : 3 * width] += errors * rng.normal(size=(2 * width, len(counts)))
        features[-2] += min(share, 0.2) * rng.normal(size=len(counts))
        return guide, features

    def __call__(self, standard: Array, warped: Array) -> tuple[Array, Array]:
        """(K, Dy + T, B) values for members, and the (B,) odds of the remote Gaussian."""
        inputs = _read(self.shift, self.scale, jnp.concatenate([standard, warped]))
        # A row far nearer than any neighbour ever was in training is this very row.
        found = self.trend(inputs, jnp.exp(self.low[-1]) / 2 - 1e-5)
        excess = jnp.maximum(jnp.exp(2 * found[:, -3]).mean(0) - self.edge, 0)
        return jax.vmap(self._features)(found), self.noise * excess

    def no_noisier_than(self, errors: np.ndarray) -> Self:
        """For members with these (Dy,) typical errors. What only the trend misses is no noise."""
        return self._replace(noise=np.minimum(self.noise, np.square(errors).mean()))

    def smoother(self, rows: Rows) -> np.ndarray:
        """The (N, N) map from y to each row's mean given the others, for rows as in `fit`."""
        kernel = take(self.trend.smooth.kernel, 0)
        return leave_one_out(kernel, _read(self.shift, self.scale, rows.x), rows.counts)

    def _features(self, found: Array) -> Array:
        smooth, local, nearest = xp.split(found[:-3], 3)
        mean = self.blend[0, :, None] * smooth + self.blend[1, :, None] * local
        logs = xp.clip(found[-3:], self.low[:, None], self.high[:, None])
        return xp.concatenate([mean, mean, local - smooth, nearest - mean, logs])


def _units(rows: Rows, is_used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those that centre each warped input, and give it the spread of its standard one."""
    shift = rows.mean(rows.x) * (np.arange(len(rows.x)) >= len(is_used))
    plain, warped = np.split(rows.mean(np.square(_read(shift, np.ones(1), rows.x))), 2)
    return shift, np.r_[is_used, is_used * np.sqrt(plain / (warped + 1e-12))]


def _read(shift: Array, scale: Array, inputs: Array) -> Array:
    return xp.clip((inputs - shift[:, None]) * scale[:, None], -LIMIT, LIMIT)
