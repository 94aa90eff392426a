"""The kinds of member that an ensemble tries."""

from typing import NamedTuple

import numpy as np

from cemjax.ensemble.views import Reads
from cemjax.preparation.priors import Prior

USUAL_SIZE = 16
"""Under a trend, larger members gain nothing."""

# A lone fit does best under the prior that the data choose. An average also gains from members
# that are each too sharp.
CHOSEN = Prior()
LOOSE = Prior(gate_quadratic=20, gate_linear=0.01, noise_count=0.7, slope_spread=2)
SHARP = Prior(gate_quadratic=0.5, gate_linear=0.001, noise_count=0.3, slope_spread=0.15)
SHEER = SHARP._replace(gate_quadratic=0.01, gate_linear=1e-4)
NO_SLOPES = Prior(slope=1e5)


class Recipe(NamedTuple):
    size: int
    reads: Reads
    prior: Prior


MARGINAL = Recipe(1, Reads.PLAIN, NO_SLOPES)
LINE = Recipe(1, Reads.PLAIN, CHOSEN)


def largest_size(n_rows: float, n_inputs: int) -> int:
    """A power of two that leaves each expert a few rows for each slope, and is quick to fit."""
    supported = n_rows / (3 * (n_inputs + 1))
    affordable = 3 * n_rows**0.36 * min(1, 9 / (n_inputs + 1))
    return 2 ** round(np.log2(np.clip(min(supported, affordable), 4, 128)))


def pilots(largest: int, n_outputs: int) -> list[Recipe]:
    """A few without a trend, which also serve to compare links.

    Small ones favour whichever link makes y most like a few Gaussians. The trend corrects that for
    one output, and for several a larger pilot must.
    """
    usual = min(largest, USUAL_SIZE)
    size, larger = max(2, usual // 2), [Recipe(usual, Reads.WARPED, CHOSEN)] * (n_outputs > 1)
    return [LINE, Recipe(size, Reads.PLAIN, CHOSEN), Recipe(size, Reads.WARPED, LOOSE), *larger]


def others(largest: int, has_trend: bool) -> list[Recipe]:
    """Those tried beside the `pilots`, y's marginal first."""
    half, quarter = largest // 2, max(3, largest // 4)
    rows = [(largest, Reads.PLAIN, SHARP)]
    if has_trend:
        rows += [
            (half, Reads.WARPED, CHOSEN),
            (3, Reads.TREND, CHOSEN),
            (half, Reads.TREND, LOOSE),
            (largest, Reads.TREND, CHOSEN),
            (largest, Reads.TREND, LOOSE),
            (3, Reads.BOTH, CHOSEN),
            (half, Reads.BOTH, CHOSEN),
            (largest, Reads.BOTH, SHARP),
        ]
    else:
        rows += [
            (2, Reads.PLAIN, CHOSEN),
            (min(half, USUAL_SIZE), Reads.PLAIN, SHARP),
            (quarter, Reads.WARPED, CHOSEN),
            (half, Reads.PLAIN, SHEER),
            (half, Reads.WARPED, CHOSEN),
            (half, Reads.WARPED, LOOSE),
            (largest, Reads.PLAIN, LOOSE),
            (largest, Reads.WARPED, SHARP),
        ]
    return [MARGINAL, *map(Recipe._make, rows)]


def draw(weights: np.ndarray, count: int) -> np.ndarray:
    """`count` indices, each as often as its weight calls for."""
    return np.searchsorted(weights.cumsum(), (np.arange(count) + 0.5) / count * weights.sum())
