"""The map from the user's units to the units that parameters and priors are held in.

Inside the library rows lie along the last axis: a block of B inputs is (Dx, B).
"""

from typing import NamedTuple

import numpy as np

from cemjax import xp
from cemjax.linalg import matmul
from cemjax.xp import Array


def _within_reach(values: Array) -> Array:
    """Clip to where squares times a precision stay finite: 4e9 deviations in float32."""
    reach = float(np.finfo(values.dtype).max) ** 0.25
    return xp.clip(values, -reach, reach)


class Scaling(NamedTuple):
    """`(value - origin - offset) / scale` for each of C columns; every field is (C,).

    The shift has two parts so that float32 can hold a time stamp's. `origin` is subtracted at
    the input edge, in the data's own precision; such values are called *centred*.
    """

    origin: Array
    offset: Array
    scale: Array

    def standardize(self, centred: Array) -> Array:
        """(C, B) centred values to (C, B) standard ones."""
        return _within_reach((centred - self.offset[:, None]) / self.scale[:, None])

    @property
    def log_jacobian(self) -> Array:
        """What a log density in standard units gains in the user's."""
        return -xp.log(self.scale).sum(-1)


def split_shift(shift: Array, scale: Array) -> Scaling:
    """A scaling that survives a cast to float32: the offset takes what the origin cannot hold."""
    origin = 0 * shift if xp.on_device(shift) else shift.astype(np.float32).astype(shift.dtype)
    return Scaling(origin, shift - origin, scale)


class Whitening(NamedTuple):
    """Scalings for x and y, and a (Dx, Dx) map that decorrelates standard x."""

    x: Scaling
    y: Scaling
    rotation: Array

    def inputs(self, centred: Array) -> Array:
        """(Dx, B) centred inputs to (Dx, B) whitened ones."""
        return _within_reach(matmul(self.rotation, self.x.standardize(centred)))

    def rows(self, centred: Array) -> Array:
        """(Dx + Dy, B) centred rows [x; y] to whitened ones."""
        x, y = xp.split(centred, [len(self.rotation)])
        return xp.concatenate([self.inputs(x), self.y.standardize(y)])
