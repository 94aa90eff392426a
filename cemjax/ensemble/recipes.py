"""How members differ, and how the next round's members are bred from the last round's."""

from typing import Any, NamedTuple

import numpy as np


class Recipe(NamedTuple):
    """The settings of a member; or of many, along a leading axis.

    Attributes:
        size: the number of components.
        warped: whether it reads the warped inputs.
        focus: the power of the earlier members' information by which its inputs are stretched.
        strengths: (6,) logs, to base 10, of the fields of its `Prior`.
    """

    size: Any
    warped: Any
    focus: Any
    strengths: Any


# The leading fields of a `Prior`, in its order. The noise variance is relative to a default.
# fmt: off
#                    quadratic  linear  slope  variance  count  spread
SHARP = np.log10([   0.5,       0.001,  0.05,  0.003,    0.3,   0.1])
MIDDLE = np.log10([  20,        0.01,   0.3,   0.02,     0.7,   2])
SMOOTH = np.log10([  1000,      1,      5,     1,        5,     300])
MARGINAL = np.log10([1000,      1,      1e5,   1,        1,     300])
MUTATION = [         0.7,       0.5,    0.5,   0.5,      0.25,  0.5]  # in decades
# fmt: on

MARGINAL_INDEX = 0
"""Where the `first_round` has the recipe that ignores x."""

PILOTS = np.array([1, 4, 6])
"""Where it has a line, a smooth mixture and a sharp one."""


def largest_size(n_rows: float, n_inputs: int) -> int:
    """A power of two that leaves each expert a few rows for each slope, and is quick to fit."""
    supported = n_rows / (3 * (n_inputs + 1))
    affordable = 3 * n_rows**0.36 * min(1, 9 / (n_inputs + 1))
    return 2 ** round(np.log2(np.clip(min(supported, affordable), 4, 128)))


def first_round(largest: int) -> Recipe:
    """From y's marginal and one straight line, up to many sharp components."""
    small, medium = max(2, largest // 16), max(3, largest // 4)
    rows = [
        (1, False, MARGINAL),
        (1, False, MIDDLE),
        (2, False, SMOOTH),
        (small, True, MIDDLE),
        (medium, True, SMOOTH),
        (medium, False, MIDDLE),
        (largest // 2, False, SHARP),
        (largest // 2, True, MIDDLE),
        (largest, False, MIDDLE),
        (largest, True, SHARP),
    ]
    size, warped, strengths = map(np.array, zip(*rows))
    return Recipe(size, warped, np.zeros(len(rows)), strengths)


def draw(weights: np.ndarray, count: int) -> np.ndarray:
    """`count` indices, each as often as its weight calls for."""
    return np.searchsorted(weights.cumsum(), (np.arange(count) + 0.5) / count * weights.sum())


def mutate(rng: np.random.Generator, parents: Recipe, largest: int) -> Recipe:
    """Nearby recipes, with their inputs stretched towards what mattered to earlier members."""
    count = len(parents.size)
    size = np.round(parents.size * 2 ** rng.choice([-0.5, 0, 0, 0.5], count))
    return Recipe(
        np.clip(size, 1, largest).astype(int),
        parents.warped ^ (rng.random(count) < 0.25),
        rng.permuted(np.resize([0.25, 0.5], count)),
        parents.strengths + rng.normal(scale=MUTATION, size=(count, 6)),
    )
