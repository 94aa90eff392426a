"""The map from the user's units to the units that parameters and priors are held in."""

from typing import NamedTuple, Self

import numpy as np

from cemjax._backend import xp
from cemjax._backend.linalg import (
    add_diagonal,
    diagonal,
    gram,
    identity_like,
    invert_definite,
    jitter,
    matmul,
)
from cemjax._backend.xp import Array

FAR = 100.0
"""A whitened input beyond this is far out."""


def reach_of(dtype: np.dtype) -> float:
    """How far out squares times a precision stay finite: 4e9 deviations in float32."""
    return float(np.finfo(dtype).max) ** 0.25


def within_reach(values: Array) -> Array:
    return xp.clip(values, -reach_of(values.dtype), reach_of(values.dtype))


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
        return within_reach((centred - self.offset[:, None]) / self.scale[:, None])

    @property
    def log_jacobian(self) -> Array:
        """What a log density in standard units gains in the user's."""
        return -xp.log(self.scale).sum(-1)


def split_shift(shift: Array, scale: Array) -> Scaling:
    """A scaling that survives a cast to float32: the offset takes what the origin cannot hold."""
    origin = 0 * shift if xp.on_device(shift) else shift.astype(np.float32).astype(shift.dtype)
    return Scaling(origin, shift - origin, scale)


class Inputs(NamedTuple):
    """(D, B) whitened inputs: the experts', and the gates' if they read others."""

    experts: Array
    gates: Array | None = None

    @property
    def for_gates(self) -> Array:
        return self.experts if self.gates is None else self.gates

    @property
    def far(self) -> Array:
        """(D, B) ones where the experts' inputs are far out."""
        return (abs(self.experts) > FAR).astype(self.experts.dtype)

    def limited(self, limit: Array | None) -> Self:
        return (
            self if limit is None else self._replace(gates=xp.clip(self.for_gates, -limit, limit))
        )


class Whitening(NamedTuple):
    """Scalings for x and y, and the maps from standard x to what each part reads.

    Attributes:
        decorrelation: (D, Dx), to the experts' D inputs.
        gate_map: likewise for the gates, if they read others.
        gate_limit: what the gates' inputs are clipped to, on either side. It is finite only if
            training rows lay so far out that their squares would have swamped all others.
    """

    x: Scaling
    y: Scaling
    decorrelation: Array
    gate_map: Array | None = None
    gate_limit: Array | None = None

    @property
    def for_gates(self) -> Array:
        return self.decorrelation if self.gate_map is None else self.gate_map

    def inputs(self, centred: Array) -> Inputs:
        """From (Dx, B) centred inputs."""
        standard = self.x.standardize(centred)
        maps = [each for each in (self.decorrelation, self.gate_map) if each is not None]
        return Inputs(*(within_reach(matmul(each, standard)) for each in maps)).limited(
            self.gate_limit
        )

    def completed(self) -> Self:
        """With a `gate_limit` even if none is needed, so that all models have one structure."""
        if self.gate_limit is not None:
            return self
        return self._replace(gate_limit=xp.full_like(self.y.scale[..., 0], np.inf))

    @property
    def unread_by_gates(self) -> Array:
        """The (Dx, Dx) projection on the directions of standard x that the gates ignore."""
        seen = gram(self.for_gates)
        ridge = jitter(seen.dtype) ** 1.25 * (1 + diagonal(seen))
        return identity_like(seen) - matmul(invert_definite(add_diagonal(seen, ridge)), seen)
