"""A monotone map of each input that evens out skewed and heavy-tailed columns."""

from typing import NamedTuple, Self

import numpy as np

from cemjax._backend import xp
from cemjax._backend.xp import Array
from cemjax.data.rows import Rows

_SCORES = np.linspace(-2.5, 2.5, 11)


class Warp(NamedTuple):
    """Piecewise linear, from quantiles towards normal scores, and constant beyond its knots.

    Attributes:
        knots: (Dx, K + 1) standard values, in increasing order.
        slopes: (Dx, K) between them.
    """

    knots: Array
    slopes: Array

    @classmethod
    def from_sample(cls, sample: Rows) -> Self:
        """From a sample, on the host, of standard inputs."""
        from scipy.special import ndtr, ndtri  # spares other users its import time

        knots, slopes = [], []
        for column in np.asarray(sample.x):
            values, which = np.unique(column[sample.counts > 0], return_inverse=True)
            mass = np.bincount(which, sample.counts[sample.counts > 0])
            # Mid-ranks spread a tie over its neighbours, where a plain quantile would jump.
            ranks = (mass.cumsum() - mass / 2) / mass.sum()
            places = np.interp([0, *ndtr(_SCORES), 1], ranks, values)
            reached = np.clip(np.interp(places, values, ranks), 1e-3, 1 - 1e-3)
            rises = np.diff(ndtri(reached))
            knots.append(places)
            slopes.append(rises / np.maximum(np.diff(places), 1e-6))
        return cls(*(xp.asarray(each, sample.x.dtype) for each in (knots, slopes)))

    def __call__(self, standard: Array) -> Array:
        """(Dx, B) to (Dx, B)."""
        low, high = self.knots[:, :-1, None], self.knots[:, 1:, None]
        ramps = xp.minimum(xp.maximum(standard[:, None], low), high) - low
        return (self.slopes[..., None] * ramps).sum(1)
