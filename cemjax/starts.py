"""Where a fit begins: k-means on a whitened sample, or a model that the user gives."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from cemjax.components import ABSENT, Components, Experts, GateKind, Gates
from cemjax.linalg import identity_like, matmul, sandwich
from cemjax.model import Model
from cemjax.noise import regress
from cemjax.table import Table
from cemjax.whitening import Whitening

N_CANDIDATES = 6
N_LLOYD_STEPS = 5


def _distances(centres: Array, points: Array) -> Array:
    """Squared distances from (C, K) centres to (C, N) points: (K, N)."""
    lengths = jnp.square(centres).sum(0)[:, None] + jnp.square(points).sum(0)[None]
    return jnp.maximum(lengths - 2 * matmul(centres.T, points), 0)


def _seeds(key: Array, sample: Table, points: Array, n_components: int) -> Array:
    """Greedy k-means++: (C, M) centres. The first few do not depend on M."""
    uniform = jax.random.uniform(key, (n_components, N_CANDIDATES), jnp.float32)

    def add_seed(nearest: Array, uniform: Array) -> tuple[Array, Array]:
        candidates = sample.draw(points, sample.counts * (nearest + 1e-4), 1 - uniform)
        outcomes = jnp.minimum(nearest[None], _distances(candidates, points))
        best = sample.sum(outcomes).argmin()
        return outcomes[best], candidates[:, best]

    far = jnp.full_like(sample.counts, 1e6)
    return lax.scan(add_seed, far, uniform.astype(points.dtype))[1].T


def from_clusters(
    key: Array, sample: Table, active: Array, gate: GateKind, emphasis: Array
) -> Components:
    """The spherical joint mixture that k-means finds, conditioned on x.

    Args:
        active: (M,) false for components that are only padding.
        emphasis: how much all of y counts in a distance, against all of x.
    """
    n_inputs, n_outputs = sample.n_inputs, len(sample.y)
    is_input = (jnp.arange(n_inputs + n_outputs) < n_inputs)[:, None]
    stretch = jnp.sqrt(jnp.where(is_input, 1 / n_inputs, emphasis / n_outputs))
    # Clipping keeps seeds from being spent on single rows in a heavy tail.
    points = jnp.clip(sample.values, -4, 4) * stretch

    def lloyd(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        centres, *_ = carry
        distances = jnp.where(active[:, None], _distances(centres, points), jnp.inf)
        closest = distances.min(0, keepdims=True)
        members = jnp.where(distances == closest, sample.counts[None], 0)
        counts = sample.across(members.sum(-1)) + 1e-3
        sums = sample.across(matmul(points, members.T)) + 1e-3 * centres
        return sums / counts[None], counts, sample.sum(closest[0]) / sample.sum()

    centres = _seeds(key, sample, points, len(active))
    centres, counts, scatter = lax.fori_loop(
        0, N_LLOYD_STEPS, lloyd, (centres, jnp.zeros_like(centres[0]), jnp.zeros((), points.dtype))
    )
    variance = jnp.maximum(scatter, 0.01) / len(stretch) / jnp.square(stretch[:, 0])
    mu, nu = jnp.split((centres / stretch).T, [n_inputs], -1)

    # The gates share one Sigma, so its quadratic cancels and they start out linear.
    pull = mu / jnp.maximum(variance[0], 0.02) * (gate != "constant")
    height = jnp.where(active, jnp.log(counts) - (pull * mu).sum(-1) / 2, ABSENT)
    linear = Gates(jnp.concatenate([height[:, None], pull], -1))
    experts = Experts(
        jnp.pad(nu[..., None], ((0, 0), (0, 0), (0, n_inputs))),
        jnp.full_like(nu, -0.5) * jnp.log(variance[-1]),
        jnp.zeros((*nu.shape, n_outputs), nu.dtype),
    )
    return Components(experts, Gates.from_quadratic(linear.quadratic(n_inputs), gate))


def from_model(
    model: Model, centred: Table, whitened: Table, whitening: Whitening, gate: GateKind
) -> Components:
    """`model` in the units of a new `whitening`, given one sample both `centred` and `whitened`.

    The old inputs are an affine function of the new ones, which regression recovers even where a
    rotation has no inverse.
    """
    old, new = model.whitening, whitening
    old_x = old.inputs(centred.x + (new.x.origin - old.x.origin)[:, None])
    old_x = jnp.where(whitened.counts[None] > 0, old_x, 0)
    affine = regress(whitened, old_x)
    affine += regress(whitened, old_x - affine[:, :1] - matmul(affine[:, 1:], whitened.x))
    lift = jnp.concatenate([identity_like(jnp.diag(affine[0]))[:1], affine])

    ratio = old.y.scale / new.y.scale
    shift = ((old.y.origin - new.y.origin) + (old.y.offset - new.y.offset)) / new.y.scale
    coefficients = matmul(model.experts.coefficients, lift[None]) * ratio[None, :, None]
    experts = Experts.from_factor(
        coefficients.at[..., 0].add(shift[None]), model.factor / ratio[None, None]
    )
    quadratic = sandwich(lift.T[None], model.components.quadratic)
    return Components(experts, Gates.from_quadratic(quadratic, gate))
