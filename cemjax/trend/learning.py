"""Choosing a kernel by the marginal likelihood of a few blocks of rows, on the host in float64."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from cemjax._backend.linalg import diagonal, inverse_cholesky, log_determinant
from cemjax._backend.threads import checkpoint
from cemjax.trend.kernel import MATERN, Kernel, decayed, distances

N_STEPS = 16

MOST_SIGNAL = 1e5
"""The largest variance of a trend over that of the noise, which float32 can still resolve."""

ABSENT = 1e12
"""The noise of a row that is padding, or is left out."""

SCALE_DEGREES, TURN_PRECISION = 16, 3
"""The priors: Student's t on each log scale about their mean, and a Gaussian on a turn."""


class Sample(NamedTuple):
    """Rows as a trend sees them, along the last axis.

    Attributes:
        inputs: (2 D, N): each of D inputs, and then each warped.
        y: (Dy, N), standard.
        weights, groups: (N,) counts, and the number of each row's group.
    """

    inputs: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    groups: np.ndarray

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(*(field[..., rows] for field in self))

    def blocks(self, rows: np.ndarray) -> Self:
        """With a leading axis, for (K, B) `rows` of which any that are -1 have no weight."""
        inputs, y, weights, groups = self.take(rows)
        return type(self)(inputs.swapaxes(0, 1), y.swapaxes(0, 1), weights * (rows >= 0), groups)


class Settings(NamedTuple):
    """A kernel as the free numbers that are learnt.

    Attributes:
        log_variances: (5,) of each order of Matern, the slopes, and the effect of a group.
        log_scales: (2, D) how much of each input, and of its warp, goes into its own axis.
        turn: (D, D) how much goes into the other axes, relative to the typical scale; or (0, 0).
    """

    log_variances: np.ndarray
    log_scales: np.ndarray
    turn: np.ndarray

    @classmethod
    def initial(cls, width: int) -> Self:
        scales = np.full((2, width), -np.log(2 * width**0.5))
        return cls(np.log([0.5, 3, 3, 3, 0.3]), scales, np.zeros((0, 0)))

    def with_turn(self) -> Self:
        return self._replace(turn=np.zeros(self.log_scales.shape[1:] * 2))

    @property
    def kernel(self) -> Kernel:
        variances, scales = np.exp(self.log_variances), np.exp(self.log_scales)
        turn = self.turn * np.sqrt(np.square(scales).mean())
        return Kernel(scales, turn, variances[:3] @ MATERN, variances[3])

    def noise(self, sample: Sample) -> np.ndarray:
        """(N,) variances of independent rows that would tell as much as these, in their groups."""
        sizes = np.bincount(sample.groups)[sample.groups]
        return 1 / sample.weights + (sizes.max() > 1) * np.exp(self.log_variances[4]) * sizes


class Evidence(NamedTuple):
    """A kernel on K blocks of B rows, each centred and with its own best noise."""

    settings: Settings
    inputs: np.ndarray
    is_present: np.ndarray  # (K, 1, B)
    same_group: Any  # an index of pairs
    places: np.ndarray
    r: np.ndarray  # (K, B, B), as are the next three
    decay: np.ndarray
    spare: np.ndarray  # fresh memory costs more than a sum
    whitener: np.ndarray
    residuals: np.ndarray  # (K, Dy, B): y, whitened

    @classmethod
    def of(cls, settings: Settings, blocks: Sample) -> Self:
        kernel, is_present = settings.kernel, (blocks.weights > 0)[:, None]
        shares = (is_present / is_present.sum(-1, keepdims=True)).mT
        inputs, y = (is_present * (each - each @ shares) for each in blocks[:2])
        places = kernel.places(inputs)
        r = distances(places, places)
        covariance = kernel.matern(r, decay := decayed(r))
        covariance += (spare := places.mT @ (kernel.line * places))
        diagonal(covariance)[...] += 1 / np.maximum(blocks.weights, 1 / ABSENT)
        same_group = _in_one_group(blocks)
        covariance[same_group] += np.exp(settings.log_variances[4])
        whitener = inverse_cholesky(covariance)
        matrices = r, decay, spare, whitener
        return cls(settings, inputs, is_present, same_group, places, *matrices, y @ whitener.mT)

    @property
    def noise(self) -> np.ndarray:
        """(K, Dy, 1) variances."""
        sizes = self.is_present.sum(-1, keepdims=True)
        return np.square(self.residuals).sum(-1, keepdims=True) / sizes + 1e-8

    @property
    def loss(self) -> float:
        """Minus the log marginal likelihood of an output, up to a constant."""
        of_noise = (self.is_present * np.log(self.noise).mean(1, keepdims=True)).sum() / 2
        return of_noise - log_determinant(self.whitener).sum()

    def gradient_in_place(self) -> Settings:
        """The gradient of the `loss`, which is worked out in the memory of the matrices."""
        settings, inputs, is_present, same_group, places, r, decay, slope, whitener, residuals = (
            self
        )
        kernel, pulls = (
            settings.kernel,
            residuals @ whitener / np.sqrt(self.noise * len(residuals[0])),
        )

        # Twice the gradient in the covariance; and from it, in each pair's half squared distance.
        np.matmul(whitener.mT, whitener, out=slope)
        pulls = np.concatenate([pulls, np.zeros_like(pulls[:, :1])], 1)  # BLAS needs two
        slope -= np.matmul(pulls.mT, pulls.copy(), out=whitener)
        along, of_groups = places @ slope, slope[same_group].sum()
        slope *= decay
        first, lifted = np.multiply(slope, r, out=decay), np.concatenate([is_present, places], 1)
        plain, weighted = lifted @ slope, lifted @ first
        moments = plain[:, 0].sum(), weighted[:, 0].sum(), np.vdot(first, r)
        constant, linear, square = kernel.polynomial
        sums = (constant - linear) * lifted @ np.divide(slope, r, out=r)
        sums += (linear - 2 * square) * plain + square * weighted
        of_places = sums[:, 1:] - places * sums[:, :1] + kernel.line * along
        of_variances = np.array([*MATERN @ moments, np.vdot(along, places), of_groups]) / 2
        of_variances *= np.exp(settings.log_variances)
        return Settings(of_variances, *_pulled_back(settings, inputs, of_places))


def loss(settings: Settings, blocks: Sample) -> tuple[float, Settings]:
    evidence = Evidence.of(settings, blocks)
    return evidence.loss, evidence.gradient_in_place()


def _in_one_group(blocks: Sample) -> Any:
    """An index of the pairs of rows that share a group; of none, if no two rows do."""
    is_present = blocks.weights > 0
    if np.bincount(blocks.groups[is_present]).max() == 1:
        return np.s_[:0]
    return blocks.groups[:, None] == blocks.groups[..., None]


def _pulled_back(settings: Settings, inputs: np.ndarray, of_places: np.ndarray) -> tuple[Any, Any]:
    """The gradients in the log scales and in the turn."""
    scales, halves = np.exp(settings.log_scales), np.split(inputs, 2, -2)
    of_scales = scales * [(of_places * half).sum((0, 2)) for half in halves]
    if not settings.turn.size:
        return of_scales, settings.turn
    squares = np.square(scales)
    of_turn = (of_places @ (halves[0] + halves[1]).mT).sum(0) * squares.mean() ** 0.5
    return of_scales + np.vdot(of_turn, settings.turn) * squares / squares.sum(), of_turn


def _penalty(settings: Settings) -> tuple[float, Settings]:
    spread, turn = settings.log_scales - settings.log_scales.mean(), settings.turn
    pull, precision = spread / (1 / 2 + spread**2 / SCALE_DEGREES), TURN_PRECISION * len(turn)
    value = SCALE_DEGREES * np.log1p(2 * spread**2 / SCALE_DEGREES).sum() / 2
    value += precision * np.square(turn).sum() / 2
    return value, Settings(0 * settings.log_variances, pull - pull.mean(), precision * turn)


def learn(start: Settings, blocks: Sample, n_steps: int = N_STEPS) -> Settings:
    """The settings after L-BFGS has evaluated the blocks about `n_steps` times."""
    from scipy.optimize import Bounds, minimize  # spares other users its import time

    def flat(fields: Sequence[float | np.ndarray]) -> np.ndarray:
        return np.concatenate([np.full(b.shape, a) for a, b in zip(fields, start)], None)

    # In these units the loss curves about as much in each direction.
    units, cuts = flat([3, 1.5, 0.3]), np.cumsum([field.size for field in start[:2]])
    share = 10 / np.count_nonzero(blocks.weights)

    def settings_at(point: np.ndarray) -> Settings:
        parts = np.split(point * units, cuts)
        return Settings._make(part.reshape(like.shape) for part, like in zip(parts, start))

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        checkpoint()
        settings = settings_at(point)
        (value, gradient), (cost, pull) = loss(settings, blocks), _penalty(settings)
        return share * (value + cost), share * units * (flat(gradient) + flat(pull))

    bounds = Bounds(flat([-9, -9, -9]) / units, flat([np.log(MOST_SIGNAL), 6, 9]) / units)
    options = {"maxfun": n_steps, "ftol": 1e-5}
    first = flat(start) / units
    return settings_at(minimize(objective, first, jac=True, bounds=bounds, options=options).x)
