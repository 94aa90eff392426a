"""The baseline that a JAX user would write: Eq. 7.15, `jax.grad` and optax in a compiled loop."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import cemjax

MAX_STEPS = 160


class Free(NamedTuple):
    """Eq. 7.15 without constraints. A root is a precision's lower factor, its diagonal in logs."""

    log_alpha: Array
    mu: Array
    gate_root: Array
    nu: Array
    Gamma: Array
    expert_root: Array


class Trace(NamedTuple):
    """For the start and each step: the mean log-likelihood, and the passes made so far."""

    log_likelihood: Array
    n_passes: Array

    def best(self, n_passes: float = np.inf, n_steps: int = MAX_STEPS) -> float:
        scores, passes = (np.asarray(each)[: n_steps + 1] for each in self)
        return float(np.nanmax(scores[passes <= n_passes]))


def whiten(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Uncorrelated standard x, and standard y."""
    x, y = ((each - each.mean(0)) / each.std(0) for each in (x, y))
    variances, axes = np.linalg.eigh(x.T @ x / len(x))
    return (x @ (axes / np.sqrt(variances)) @ axes.T).astype(np.float32), y.astype(np.float32)


def free(model: cemjax.Model) -> Free:
    def root(covariances: Any) -> np.ndarray:
        factor = np.linalg.inv(np.linalg.cholesky(covariances))
        diagonal = np.arange(factor.shape[-1])
        factor[:, diagonal, diagonal] = np.log(factor[:, diagonal, diagonal])
        return factor

    log_alpha, mu, Sigma, nu, Gamma, Omega = model.parameters()
    leaves = log_alpha, mu, root(Sigma), nu, Gamma, root(Omega)
    return Free(*(jnp.asarray(leaf, jnp.float32) for leaf in leaves))


def loss(theta: Free, x: Array, y: Array) -> Array:
    """Minus the mean of log p(y | x). Rows are on the last axis, which suits XLA."""

    def factor(root: Array) -> Array:
        return jnp.tril(root, -1) + jnp.diag(jnp.exp(jnp.diag(root)))

    def component(one: Free) -> tuple[Array, Array]:
        root = factor(one.gate_root)
        z = root @ x - (root @ one.mu)[:, None]
        e = factor(one.expert_root) @ (y - one.nu[:, None] - one.Gamma @ x)
        expert = jnp.trace(one.expert_root) - 0.5 * ((e**2).sum(0) + len(y) * np.log(2 * np.pi))
        return one.log_alpha - 0.5 * (z**2).sum(0), expert

    gates, experts = jax.vmap(component)(theta)
    return (jax.nn.logsumexp(gates, 0) - jax.nn.logsumexp(gates + experts, 0)).mean()


@jax.jit
def lbfgs(theta: Free, x: Array, y: Array, n_steps: int, n_passes: int) -> Trace:
    """optax's L-BFGS and line search, until it has made both `n_steps` and `n_passes`."""
    x, y, optimizer = x.T, y.T, optax.lbfgs()

    def objective(theta: Free) -> Array:
        return loss(theta, x, y)

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        index, theta, state, (scores, passes) = carry
        value, grad = optax.value_and_grad_from_state(objective)(theta, state=state)
        updates, state = optimizer.update(
            grad, state, theta, value=value, grad=grad, value_fn=objective
        )
        scores = scores.at[index].set(-value).at[index + 1].set(-optax.tree.get(state, "value"))
        searched = optax.tree.get(state, "num_linesearch_steps")
        passes = passes.at[index + 1].set(passes[index] + searched)
        return index + 1, optax.apply_updates(theta, updates), state, Trace(scores, passes)

    def unfinished(carry: tuple[Any, ...]) -> Array:
        index, *_, trace = carry
        return (index < n_steps) | (trace.n_passes[index] < n_passes)

    empty = Trace(jnp.full(MAX_STEPS + 1, jnp.nan), jnp.ones(MAX_STEPS + 1, int))
    return lax.while_loop(unfinished, step, (0, theta, optimizer.init(theta), empty))[-1]


@jax.jit
def adam(theta: Free, x: Array, y: Array, learning_rate: float) -> Trace:
    """`MAX_STEPS` passes of full-batch Adam."""
    x, y, optimizer = x.T, y.T, optax.adam(learning_rate)

    def step(carry: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], Array]:
        theta, state = carry
        value, grad = jax.value_and_grad(loss)(theta, x, y)
        updates, state = optimizer.update(grad, state)
        return (optax.apply_updates(theta, updates), state), -value

    _, scores = lax.scan(step, (theta, optimizer.init(theta)), length=MAX_STEPS)
    return Trace(scores, jnp.arange(1, MAX_STEPS + 1))
