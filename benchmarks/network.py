"""A mixture density network, tuned and stopped on a tenth of its training rows."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

N_COMPONENTS, N_LAYERS, BATCH = 10, 3, 128
RATES, DECAYS = (2e-3, 8e-3), (0.01, 1.0)
N_EPOCHS, FEWEST_STEPS, MOST_STEPS, N_CHECKS = 200, 3000, 20_000, 100


class Network(NamedTuple):
    """Layers for standard x and y, and the means and deviations that make them so."""

    layers: list[tuple[Any, Any]]
    x_units: tuple[Any, Any]
    y_units: tuple[Any, Any]

    def features(self, x: np.ndarray) -> np.ndarray:
        """What the last hidden layer but one gives; useful if that is a bottleneck."""
        return np.asarray(_through(self.layers[:-2], _standard(x, self.x_units)))

    def log_prob(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        standard = _standard(x, self.x_units), _standard(y, self.y_units)
        return np.asarray(_log_prob(self.layers, *standard)) - np.log(self.y_units[1]).sum()

    def sample(self, rng: np.random.Generator, row: np.ndarray, count: int) -> np.ndarray:
        """(count, Dy), given one `row` of x."""
        mixture = _mixture(self.layers, _standard(row[None], self.x_units), len(self.y_units[0]))
        log_weights, means, factors = (np.asarray(each[0], float) for each in mixture)
        chosen = (log_weights + rng.gumbel(size=(count, N_COMPONENTS))).argmax(-1)
        noise = np.linalg.inv(factors)[chosen] @ rng.normal(size=(count, means.shape[1], 1))
        return self.y_units[0] + self.y_units[1] * (means[chosen] + noise[..., 0])


def _standard(values: np.ndarray, units: tuple[Any, Any]) -> np.ndarray:
    return ((values - units[0]) / units[1]).astype(np.float32)


def _through(layers: Any, x: Any) -> Any:
    for weights, bias in layers[:-1]:
        x = jax.nn.silu(x @ weights + bias[None])
    return x @ layers[-1][0] + layers[-1][1][None]


def _mixture(layers: Any, x: Any, width: int) -> tuple[Any, Any, Any]:
    """(N, M) log weights, (N, M, Dy) means, and (N, M, Dy, Dy) factors of the precisions."""
    outputs = _through(layers, x).reshape(len(x), N_COMPONENTS, -1)
    logits, means, entries = jnp.split(outputs, [1, 1 + width], -1)
    entries = entries.reshape(*means.shape, width)
    factors = jnp.where(np.eye(width, dtype=bool)[None, None], jnp.exp(entries), jnp.tril(entries))
    return jax.nn.log_softmax(logits[..., 0]), means, factors


@jax.jit
def _log_prob(layers: Any, x: Any, y: Any) -> Any:
    log_weights, means, factors = _mixture(layers, x, y.shape[1])
    residuals = (factors * (y[:, None] - means)[..., None, :]).sum(-1)
    heights = jnp.log(jnp.linalg.diagonal(factors)) + jax.scipy.stats.norm.logpdf(residuals)
    return jax.nn.logsumexp(log_weights + heights.sum(-1), -1)


@jax.jit
def _train(layers: Any, rows: Any, held: Any, batches: Any, rate: Any, decay: Any) -> Any:
    """The best held-out score among the checks, and the layers that gave it."""
    schedule = optax.cosine_decay_schedule(rate, batches.shape[0] * batches.shape[1])
    optimizer = optax.chain(optax.clip_by_global_norm(5), optax.adamw(schedule, weight_decay=decay))

    def step(carry: Any, batch: Any) -> Any:
        layers, state = carry
        slope = jax.grad(lambda at: -_log_prob(at, rows[0][batch], rows[1][batch]).mean())(layers)
        updates, state = optimizer.update(slope, state, layers)
        return (optax.apply_updates(layers, updates), state), None

    def check(carry: Any, some: Any) -> Any:
        going, best = jax.lax.scan(step, carry[0], some)[0], carry[1]
        now = _log_prob(going[0], *held).mean(), going[0]
        return (going, jax.tree.map(partial(jnp.where, now[0] > best[0]), now, best)), None

    with jax.numpy_dtype_promotion("standard"):  # optax mixes its step count with floats
        first = (layers, optimizer.init(layers)), (jnp.float32(-np.inf), layers)
        return jax.lax.scan(check, first, batches)[0][1]


def fit_network(x: np.ndarray, y: np.ndarray, n_features: int | None = None) -> Network:
    """The best of four learning rates and decays. With `n_features`, it has such a bottleneck."""
    rng, width = np.random.default_rng(0), 64 if len(x) < 5000 else 128
    units = [(each.mean(0), each.std(0) + (each.std(0) == 0)) for each in (x, y)]
    order, n_held = rng.permutation(len(x)), len(x) // 10
    standard = [_standard(each[order], own) for each, own in zip((x, y), units)]
    held, rows = zip(*(np.split(each, [n_held]) for each in standard))
    n_steps = np.clip(N_EPOCHS * len(x) // BATCH, FEWEST_STEPS, MOST_STEPS)
    batches = rng.integers(len(rows[0]), size=(N_CHECKS, n_steps // N_CHECKS, BATCH))

    sizes = [x.shape[1], *[width] * N_LAYERS, *([n_features, width] if n_features else [])]
    sizes.append(N_COMPONENTS * (1 + y.shape[1] + y.shape[1] ** 2))
    layers: list[Any] = [
        (np.float32(rng.normal(size=(a, b)) / a**0.5), np.zeros(b, np.float32))
        for a, b in itertools.pairwise(sizes)
    ]
    layers[-1] = 0.1 * layers[-1][0], np.float32(0.3 * rng.normal(size=sizes[-1]))
    runs = [_train(layers, rows, held, batches, *pair) for pair in itertools.product(RATES, DECAYS)]
    return Network(max(runs, key=lambda run: float(run[0]))[1], *units)
