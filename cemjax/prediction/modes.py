"""The kernel that finds the highest point of each density."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from cemjax._backend.linalg import (
    add_diagonal,
    diagonal,
    gram,
    invert_definite,
    invert_lower,
    jitter,
    matmul,
    matvec,
    triangularize,
)
from cemjax.prediction.blocks import Block, each_component, normalize, transform
from cemjax.prediction.grids import grid_mode
from cemjax.prediction.linked import for_peaks

MOST_STARTS = 64
_MAX_STEPS = 200
_MOST_GROWTH = 3
"""Of a step over the one before, so that an ascent seldom leaps a valley."""

_TOLERANCE = 1e-6
"""An ascent ends when a step promises less than this many nats; Newton's method finishes it."""


def mode(block: Block) -> Array:
    """(Dy, B): the best ascent from a component's mean; or a bound with half the mass."""
    if block.frame is None:
        return _highest(block)
    if block.frame.has_grid and len(block.means) == 1:
        return grid_mode(block)
    frame = for_peaks(block)
    sharp = block = block._replace(frame=frame)
    if frame.has_grid:
        # A value's probability is nearly the density of a mixture that is wider by the rounding.
        widths = jnp.hypot(block.deviations[..., 0].T, frame.map.step.T / 12**0.5)
        root = widths[..., None] * jnp.eye(len(block.means), dtype=widths.dtype)[None]
        block = block._replace(root=root, factor=invert_lower(root))
    low, high = frame.walls
    y = jnp.where(sharp.cdf(low) >= 0.5, low - 1, _highest(block))
    return jnp.where(sharp.cdf(high) < 0.5, high + 1, y)


def _highest(block: Block) -> Array:
    fixed = lax.stop_gradient(block)
    peaks = fixed.log_joint_at(jnp.zeros_like(fixed.means))
    # A component whose own peak is lost in the rounding of another's shapes no mode that matters.
    matters = peaks > peaks.max(0, keepdims=True) + jnp.log(jnp.finfo(peaks.dtype).eps)
    if block.frame is not None:  # then a low peak may be the highest in y, or within its bounds
        matters = fixed.log_weights > jnp.log(jnp.finfo(peaks.dtype).eps)
    basis = _basis(fixed.factor)

    starts = fixed.means
    if len(peaks) > MOST_STARTS:
        chosen = fixed.foremost(MOST_STARTS // 2)
        starts = jnp.take_along_axis(starts, chosen[None], 1)
        matters = jnp.take_along_axis(matters, chosen, 0)

    def from_start(start: tuple[Array, Array]) -> tuple[Array, Array]:
        y = _ascend(fixed, basis, _inside(fixed, start[0]), start[1])
        return y, jnp.fmax(_log_density(fixed, y), -jnp.inf)

    ends, heights = each_component(from_start, (starts.swapaxes(0, 1), matters))
    y, height = jnp.take_along_axis(ends, heights.argmax(0)[None, None], 0)[0], heights.max(0)

    # At a maximum, the derivative of a Newton step is the derivative of the maximum.
    step, *_ = _step(block, basis, y, exact=True)
    step = _inside(fixed, y + step) - y if block.frame else step
    polished = lax.stop_gradient(y + step)
    is_better = _log_density(fixed, polished) >= height - 1e-4 * (1 + abs(height))
    return jnp.where(is_better[None], polished, y) + (step - lax.stop_gradient(step))


def _log_density(block: Block, y: Array) -> Array:
    height = normalize(block.log_joint(y))[1]
    return height if block.frame is None else height + block.frame.tilt(y).sum(0)


def _inside(block: Block, y: Array) -> Array:
    return (
        y if block.frame is None else jnp.clip(jnp.clip(y, *block.frame.bulk), *block.frame.walls)
    )


def _basis(factor: Array) -> Array:
    """(Dy, Dy) directions in which the precisions sum to I, even if outputs nearly repeat."""
    return invert_lower(triangularize(factor.reshape(-1, factor.shape[-1]).T)).T


class _Ascent(NamedTuple):
    """The highest point so far, and the step from it, of which the next trial takes `stretch`."""

    y: Array
    height: Array
    step: Array
    stretch: Array
    active: Array
    n_steps: Array


def _ascend(block: Block, basis: Array, start: Array, active: Array) -> Array:
    """Where components overlap, the bound's steps fall far short, so a secant stretches them."""

    def climb(last: _Ascent) -> _Ascent:
        y = _inside(block, last.y + last.stretch[None] * last.step)
        step, gain, height = _step(block, basis, y, exact=False)
        is_kept = last.active & ((height >= last.height) | (last.stretch == 1))
        left = (step * last.step).sum(0) / jnp.square(last.step).sum(0)
        stretch = jnp.fmax(last.stretch / jnp.maximum(1 - left, 1 / _MOST_GROWTH), 1)
        goes_on = (gain > _TOLERANCE) & ((y != last.y).any(0) | (last.n_steps == 0))
        return _Ascent(
            jnp.where(is_kept[None], y, last.y),
            jnp.where(is_kept, height, last.height),
            jnp.where(is_kept[None], step, last.step),
            jnp.where(is_kept, stretch, jnp.maximum(last.stretch / _MOST_GROWTH, 1)),
            jnp.where(is_kept, goes_on, last.active),
            last.n_steps + 1,
        )

    def unfinished(ascent: _Ascent) -> Array:
        return ascent.active.any() & (ascent.n_steps < _MAX_STEPS)

    ones = jnp.ones_like(start[0])
    first = _Ascent(start, ones, jnp.zeros_like(start), ones, active, jnp.zeros((), int))
    return lax.while_loop(unfinished, climb, first).y


def _step(block: Block, basis: Array, y: Array, exact: bool) -> tuple[Array, Array, Array]:
    """A (Dy, B) step from `y`, the (B,) gain that it promises, and the log density at `y`.

    The step maximises Jensen's bound, the responsibility-weighted sum of the components' log
    densities, so it never descends. With `exact` it is Newton's, wherever the density is concave.
    """
    residuals = block.residuals(y)
    log_shares, height = normalize(block.log_joint_at(residuals))
    shares = jnp.exp(log_shares)
    factor = matmul(block.factor, basis[None])
    pulls = -transform(factor.mT, residuals)
    gradient = latent_gradient = (shares[None] * pulls).sum(1)
    if block.frame is not None:  # the tilt is convex, so its tangent keeps the bound a bound
        tilt, slope, bend = block.frame.tilts(y)
        height += tilt.sum(0)
        gradient += matmul(basis.T, slope)

    precisions = gram(factor).reshape(len(factor), -1)
    curvature = matmul(precisions.T, shares).T.reshape(-1, len(y), len(y))
    inverse = invert_definite(add_diagonal(curvature, jitter(y.dtype) * diagonal(curvature)))
    if exact:
        disagreement = (pulls - latent_gradient[:, None]) * jnp.exp(log_shares / 2)[None]
        if block.frame is not None:
            curvature -= matmul(basis.T[None] * bend.T[:, None], basis[None])
        newton = invert_definite(curvature - gram(disagreement.T))
        inverse = jnp.where(jnp.isfinite(newton).all((1, 2), keepdims=True), newton, inverse)
    step = matvec(lax.stop_gradient(inverse), gradient.T).T
    return matmul(basis, step), (step * gradient).sum(0) / 2, height
