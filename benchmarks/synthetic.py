"""Generated data: curved, with two branches, and with noise that depends on x."""

from typing import NamedTuple

import numpy as np

BLOCK = 100_000


class Shape(NamedTuple):
    n_rows: int
    n_inputs: int
    n_outputs: int
    n_components: int

    def __str__(self) -> str:
        return "N={:,} Dx={} Dy={} M={}".format(*self)

    def draw(self, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Float32 x of (N, Dx) and y of (N, Dy), made in blocks so as to need no more memory."""
        rng = np.random.default_rng(seed)
        directions = rng.normal(size=(2, self.n_inputs, self.n_outputs)) / np.sqrt(self.n_inputs)
        x = rng.standard_normal((self.n_rows, self.n_inputs), np.float32)
        y = np.empty((self.n_rows, self.n_outputs), np.float32)
        for start in range(0, self.n_rows, BLOCK):
            rows = x[start : start + BLOCK]
            u, v = rows @ directions
            upper = rng.logistic(size=(len(rows), 1)) < 2 * rows[:, :1]
            noise = (0.1 + 0.1 * np.abs(v)) * rng.normal(size=u.shape)
            y[start : start + BLOCK] = np.where(upper, 1 + np.sin(2 * u), np.abs(v) - 1) + noise
        return x, y

    def draw_many(self, n_sets: int) -> tuple[np.ndarray, np.ndarray]:
        """Stacked sets, each with a function of its own."""
        xs, ys = zip(*map(self.draw, range(n_sets)))
        return np.stack(xs), np.stack(ys)


SMALL = Shape(500, 2, 1, 4)
SMALL_ITERATIONS = 40
"""Quick mode keeps to these wherever it can, so that suites share compiled programs."""
