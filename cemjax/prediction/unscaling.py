"""The output edge of a query: from standard y to the user's units.

With one output, the Dy axes may be absent.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cemjax._backend import xp
from cemjax._backend.placement import put_home
from cemjax._backend.trees import cast, is_traced, readable
from cemjax.model.support import Link
from cemjax.model.whitening import Scaling

_LARGEST_SHIFT = 2**10
"""In units of y's scale. Beyond it float32 resolves less than 1e-4 of that scale."""

_LARGEST_UNIT = 1e28
"""Leaves ten orders of magnitude on either side before float32 under- or overflows."""


def unitless(values: Any) -> Any:
    return values if isinstance(values, jax.Array) else put_home(values)


def locations(values: Any, scaling: Scaling) -> Any:
    """(..., Dy) points."""
    origin, offset, scale = _beside(values, scaling)
    return _rescale(values, scale, offset, origin)


@np.errstate(all="ignore")
def seen(values: Any, scaling: Scaling, link: Link | None) -> Any:
    """(..., Dy) points of standard latent y, as the user's y."""
    if link is None:
        return locations(values, scaling)
    origin, offset, scale = _beside(values, scaling)
    dtype, fits = values.dtype, True
    if _can_fetch(values):
        at = link.beside(centre := origin + offset)
        fits = _fits(at.smooth(centre), scale * np.exp(at.log_stretch(centre)))
        values = values if fits else readable(values)
    if xp.on_device(values):
        origin, offset, scale = cast((origin, offset, scale), dtype)
    is_finite = xp.isfinite(values)
    latent = xp.where(is_finite, values, 0) * scale + offset + origin
    at = link.beside(latent)
    y = at.seen(latent).astype(dtype if fits else np.float64)
    # Rounding must not put a value on a bound that has no mass.
    bounds = link.support.arrays(len(scaling.scale))[:2]
    low, high = (np.asarray(bound, y.dtype).reshape(at.step.shape) for bound in bounds)
    tiny = np.finfo(y.dtype).tiny
    y = xp.where(at.lower.heaped, y, xp.maximum(y, np.nextafter(low, high) + tiny))
    y = xp.where(at.upper.heaped, y, xp.minimum(y, np.nextafter(high, low) - tiny))
    beyond = xp.where(values < 0, low, xp.where(values > 0, high, np.nan))
    y = xp.where(is_finite, y, beyond)
    return unitless(y) if y.dtype == values.dtype else y


def lengths(values: Any, scaling: Scaling) -> Any:
    """(..., Dy) distances."""
    return _rescale(values, _beside(values, scaling).scale)


def areas(values: Any, scaling: Scaling) -> Any:
    """(..., Dy, Dy) covariances."""
    scale = _beside(values, scaling).scale
    return _rescale(values, scale * (scale if scale.size == 1 else scale.swapaxes(-1, -2)))


def _beside(values: Any, scaling: Scaling) -> Scaling:
    """`scaling` in the rank of `values`, and in float64 unless something is traced."""
    shape = (1,) * (values.ndim - 1) + (-1,) * (values.ndim > 0)
    if is_traced(values, scaling):
        return Scaling(*(jnp.reshape(field, shape) for field in scaling))
    return Scaling(*(field.astype(np.float64).reshape(shape) for field in readable(scaling)))


@np.errstate(over="ignore")
def _rescale(values: Any, unit: Any, offset: Any = 0.0, origin: Any = 0.0) -> Any:
    """`values * unit + offset + origin`: a JAX array, or NumPy float64 where float32 cannot do."""
    if is_traced(values, unit):
        # Padding and infinite ends would otherwise turn the gradient of `unit` into NaN.
        is_finite = jnp.isfinite(values)
        rescaled = jnp.where(is_finite, values, 0) * unit + offset + origin
        return jnp.where(is_finite, rescaled, values)
    shift = origin + offset
    if values.dtype == np.float32 and not _fits(shift, unit) and _can_fetch(values):
        return readable(values) * unit + shift
    return unitless(values * unit.astype(values.dtype) + np.asarray(shift, values.dtype))


def _can_fetch(values: Any) -> bool:
    return not is_traced(values) and getattr(values, "is_fully_addressable", True)


def _fits(shift: np.ndarray, unit: np.ndarray) -> bool:
    """Whether float32 can hold values of about `shift`, and resolve `unit` in them."""
    is_resolved = abs(shift) <= _LARGEST_SHIFT * unit
    return bool((is_resolved & (np.maximum(unit, 1 / unit) <= _LARGEST_UNIT)).all())
