"""Data and oracles that the tests of fitting share. Reusing shapes saves compile time."""

import contextlib
import warnings

import jax
import numpy as np
from scipy import special, stats

import cemjax
from cemjax import Prior
from cemjax.data.rows import Rows
from cemjax.fitting.options import read_prior
from cemjax.fitting.statistics import block_statistics
from cemjax.preparation.priors import prior_on_rows


def wave(n_rows=2000, seed=0):
    """y = sin(1.5 x1) plus noise that grows with x1; x2 is irrelevant."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-3, 3, (n_rows, 2))
    return x, np.sin(1.5 * x[:, 0]) + (0.05 + 0.06 * (x[:, 0] + 3)) * rng.normal(size=n_rows)


def random_parameters(rng, n_components=3, n_inputs=2, n_outputs=2):
    def covariances(size):
        roots = 0.5 * rng.normal(size=(n_components, size, size))
        return roots @ roots.mT + 0.5 * np.eye(size)

    return cemjax.Parameters(
        log_alpha=0.5 * rng.normal(size=n_components),
        mu=rng.normal(size=(n_components, n_inputs)),
        Sigma=covariances(n_inputs),
        nu=rng.normal(size=(n_components, n_outputs)),
        Gamma=rng.normal(size=(n_components, n_outputs, n_inputs)),
        Omega=covariances(n_outputs),
    )


def log_terms(theta, x, y):
    """(N, M) values of log(alpha Nhat) and of the experts' log densities, by SciPy."""
    gates, experts = [], []
    for log_alpha, mu, Sigma, nu, Gamma, Omega in zip(*map(np.asarray, theta)):
        gates.append(log_alpha - np.sum((x - mu) * np.linalg.solve(Sigma, (x - mu).T).T, 1) / 2)
        residuals = y.reshape(len(x), -1) - nu - x @ Gamma.T
        experts.append(stats.multivariate_normal(cov=Omega).logpdf(residuals))
    return np.transpose(gates), np.transpose(experts)


def scipy_log_prob(theta, x, y):
    gates, experts = log_terms(theta, x, y)
    return special.logsumexp(gates + experts, 1) - special.logsumexp(gates, 1)


def score(model, x, y):
    return float(np.mean(np.asarray(cemjax.log_prob(model, x, y), np.float64)))


@contextlib.contextmanager
def unconverged():
    """For fits whose convergence is beside the point."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cemjax.ConvergenceWarning)
        yield


@contextlib.contextmanager
def compilations():
    """Collects an entry for each program that is lowered for compiling."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def crossing_lines():
    """Two regressions through one point. The best total log-likelihood is -1392.79."""
    rng = np.random.default_rng(0)
    x = 50 * rng.normal(size=250)
    rising, falling = 3 * x + 10 + 30 * rng.normal(size=250), 25 - 3 * x + 50 * rng.normal(size=250)
    return x, np.where(np.arange(250) < 125, rising, falling)


def gradient_of_the_pass(model, x, y, weights):
    """The gradient in the gates and experts that a fit would step along."""
    units, components = model.whitening, model.components
    x, y = (a.T - side.origin[:, None] for a, side in ((x, units.x), (y, units.y)))
    rows = Rows(units.inputs(x), units.y.standardize(y), jax.numpy.asarray(weights)[None])
    terms = components.evaluate(rows)
    statistics = block_statistics(components, terms, rows.weights, False, False)
    flat = prior_on_rows(model.architecture, read_prior(Prior.flat(), y.dtype), rows)
    return components.score(statistics, flat)[1]
