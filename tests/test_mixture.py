"""Every query against SciPy, quadrature, Monte Carlo or gmr."""

import gmr
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mixtures import Oracle, fixed_mixture, random_joint
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, optimize, stats

from cemjax import Model, Parameters, log_prob, predict
from cemjax.prediction.normal import normal_cdf

rng = np.random.default_rng(0)
JOINT = random_joint(rng, n_components=4, width=5)
X, Y = rng.normal(size=(7, 2)), rng.normal(size=(7, 3))
ORACLE = Oracle.conditioned(*JOINT, [0, 1], X)

# Four components each, so that all share compiled code.
SCALAR = {
    "overlapping": ([0.4, 0.3, 0.2, 0.1], [0, 1.5, -2, 4], [0.5, 1, 0.7, 2]),
    "separated": ([0.3, 0.45, 0.2, 0.05], [-30, 0, 25, 26], [0.1, 2, 0.1, 0.1]),
    "spike on a slab": ([0.9, 0.1 - 1e-4, 1e-4, 0], [0, 1, 0, 3], [2, 0.01, 50, 1]),
    "peak between means": ([0.3, 0.3, 0.39, 0.01], [-0.7, 0.7, 8, 8], [1, 1, 1, 1]),
}
scalar_cases = pytest.mark.parametrize("case", SCALAR)


@pytest.fixture(scope="module")
def model():
    return Model.from_joint(*JOINT, inputs=[0, 1])


@pytest.fixture(scope="module")
def p(model):
    return predict(model, X)


def scalar(case):
    """The case as a flat mixture with one row, its density and distribution, and a fine grid."""
    weights, means, deviations = map(np.array, SCALAR[case])
    p = predict(fixed_mixture(weights, means[:, None], deviations[:, None, None] ** 2), 0.0)
    parts = stats.norm(means, deviations)
    return (
        p.marginal(0),
        lambda y: parts.pdf(np.asarray(y, float)[..., None]) @ weights,
        lambda y: parts.cdf(np.asarray(y, float)[..., None]) @ weights,
        np.linspace(-40, 40, 400_001),
    )


def test_components(p):
    assert_allclose(p.weights, ORACLE.weights, atol=1e-5)
    assert_allclose(p.means, ORACLE.means, atol=1e-5)
    assert_allclose(p.covariances, ORACLE.covariances, atol=1e-5)


def test_log_prob(model):
    assert_allclose(log_prob(model, X, Y), ORACLE.log_prob(Y), rtol=1e-5)


def test_mean_agrees_with_gmr(p):
    assert_allclose(p.mean(), gmr.GMM(4, *JOINT).predict([0, 1], X), atol=1e-5)


def test_covariance_and_std(p):
    assert_allclose(p.covariance(), ORACLE.covariance(), atol=2e-5)
    assert_allclose(p.std(), np.sqrt(np.linalg.diagonal(ORACLE.covariance())), rtol=1e-5)


def test_cdf(p):
    assert_allclose(p.cdf(Y), ORACLE.cdf(Y), atol=1e-5)
    assert_array_equal(p.cdf(np.full(3, np.inf)), 1)
    assert_array_equal(p.cdf(np.full(3, -np.inf)), 0)


def test_crps_agrees_with_quadrature(p):
    steps = np.linspace(0, 25, 2001)[:, None, None]
    squares = ORACLE.cdf(Y - steps) ** 2 + (1 - ORACLE.cdf(Y + steps)) ** 2
    assert_allclose(p.crps(Y), integrate.simpson(squares, dx=25 / 2000, axis=0), rtol=1e-4)


def test_quantiles_of_each_output(p):
    q = np.array([[0.01, 0.3], [0.5, 0.999]])
    assert_allclose(ORACLE.cdf(p.quantile(q)), np.tile(q[..., None, None], (7, 3)), atol=1e-5)
    assert_array_equal(p.quantile(0), -np.inf)
    assert_array_equal(p.quantile(1), np.inf)
    assert_allclose(ORACLE.cdf(np.array(p.interval(0.8)))[:, 0, 0], [0.1, 0.9], atol=1e-5)


@scalar_cases
def test_cdf_inverts_quantile(case):
    p, _, cdf, _ = scalar(case)
    q = np.linspace(0.01, 0.99, 99)
    assert_allclose(cdf(p.quantile(q)), q, atol=2e-5)
    tails = np.array([1e-4, 1e-8, 1e-12])
    assert_allclose(cdf(p.quantile(tails)), tails, rtol=2e-3)
    assert_allclose(1 - cdf(p.quantile(1 - tails)), tails, rtol=2e-3)


@scalar_cases
def test_mode_is_the_highest_point(case):
    p, pdf, _, grid = scalar(case)
    assert_allclose(p.mode(), grid[pdf(grid).argmax()], atol=5e-4)


def test_mode_of_several_outputs(p):
    for i, found in enumerate(np.asarray(p.mode())):
        row = Oracle(ORACLE.weights[i], ORACLE.means[i], ORACLE.covariances)
        ascents = [optimize.minimize(lambda y, row=row: -row.log_prob(y), m) for m in row.means]
        assert_allclose(found, min(ascents, key=lambda ascent: ascent.fun).x, atol=1e-3)


@scalar_cases
@pytest.mark.parametrize("level", [0.05, 0.5, 0.9, 0.999])
def test_highest_density_region(case, level):
    p, pdf, cdf, grid = scalar(case)
    low, high = map(np.asarray, p.highest_density_region(level))
    assert_array_equal(np.isnan(low), np.isnan(high))
    ends = np.column_stack([low, high])[: np.isfinite(low).sum()]
    assert (np.diff(ends.ravel()) > 0).all()
    assert_allclose(np.diff(cdf(ends)).sum(), level, atol=2e-4)
    heights = pdf(ends)
    assert_allclose(heights, heights.mean(), rtol=5e-3)
    inside = np.searchsorted(ends.ravel(), grid) % 2 == 1
    assert pdf(grid[inside]).min() > 0.99 * heights.min()
    assert pdf(grid[~inside]).max() < 1.01 * heights.max()


def test_highest_density_region_at_the_ends_of_its_range():
    low, high = scalar("separated")[0].highest_density_region([0, 1])
    assert_array_equal(low, [[np.nan] * 4, [-np.inf] + [np.nan] * 3])
    assert_array_equal(high, -low)


@pytest.mark.parametrize("n_peaks", [2, 20])
def test_highest_density_region_of_many_components(n_peaks):
    centres = 10.0 * (np.arange(20) % n_peaks)
    model = fixed_mixture(np.full(20, 0.05), centres[:, None], np.ones((20, 1, 1)))
    low, high = predict(model, 0.0).highest_density_region(0.9)
    expected = np.where(np.arange(20) < n_peaks, centres, np.nan)
    assert_allclose(low, expected - stats.norm.ppf(0.95), atol=1e-3)
    assert_allclose(high, expected + stats.norm.ppf(0.95), atol=1e-3)


def test_samples_have_the_moments(p):
    draws = np.asarray(p.sample(0, 20_000))
    assert draws.shape == (20_000, 7, 3)
    assert_allclose(draws.mean(0), ORACLE.mean(), atol=0.06)
    assert_allclose([np.cov(draws[:, i].T) for i in range(7)], ORACLE.covariance(), atol=0.15)
    assert stats.kstest(ORACLE.cdf(draws)[..., 1].ravel(), "uniform").pvalue > 1e-3


def test_samples_depend_on_the_key_alone(model):
    p = predict(model, np.zeros((5000, 2)))
    draws = np.asarray(p.sample(3))
    assert_array_equal(draws, p.sample(jax.random.key(3)))
    assert_allclose(draws, jax.jit(lambda p, key: p.sample(key))(p, jax.random.key(3)), atol=1e-5)
    assert len(np.unique(np.concatenate([draws, p.sample(4)]), axis=0)) == 10_000
    assert abs(np.corrcoef(draws[1:, 0], draws[:-1, 0])[0, 1]) < 0.05


def test_marginal(p):
    kept = [2, 0]
    covariances = ORACLE.covariances[:, kept][..., kept]
    expected = Oracle(ORACLE.weights, ORACLE.means[..., kept], covariances).log_prob(Y[:, kept])
    assert_allclose(p.marginal(kept).log_prob(Y[:, kept]), expected, rtol=1e-5)


def test_given_is_conditioning_the_joint_on_more_columns(p):
    expected = Oracle.conditioned(*JOINT, [0, 1, 3], np.column_stack([X, Y[:, 1]]))
    rest = p.given({1: Y[:, 1]})
    assert_allclose(rest.log_prob(Y[:, [0, 2]]), expected.log_prob(Y[:, [0, 2]]), rtol=1e-4)
    assert_allclose(rest.covariances, expected.covariances, atol=1e-5)

    expected = Oracle.conditioned(*JOINT, [0, 1, 3, 4], np.column_stack([X, Y[:, 1:]]))
    assert_allclose(rest.given({1: Y[:, 2]}).mean(), expected.mean(), atol=1e-4)


def test_repeated_outputs():
    """The second output is the first plus noise of 1e-5, beyond a float32 covariance."""
    root = np.array([[1, 0, 0], [1, 1e-5, 0], [0.5, 0, 1]])
    means = np.array([[-0.7, -0.7, 0], [0.7, 0.7, 0], [9, 9, 0], [9, 9, 0]])
    model = fixed_mixture([0.49, 0.49, 0.01, 0.01], means, np.tile(root @ root.T, (4, 1, 1)), 2)
    p = predict(model, np.zeros(2))
    rest = p.given({1: 0.3})
    assert_allclose(np.sqrt(np.linalg.diagonal(rest.covariances)), [[1e-5, 1]] * 4, rtol=0.02)
    assert_allclose(rest.means[:, 0], 0.3, atol=1e-5)
    assert_allclose(p.mode(), 0, atol=0.02)


def test_rows_do_not_depend_on_blocking(model):
    x = np.tile(X, (10_001, 1))
    expected = np.tile(ORACLE.mean(), (10_001, 1))
    assert_allclose(predict(model, x).mean(), expected, atol=1e-5)
    assert_allclose(jax.jit(lambda x: predict(model, x).mean())(x), expected, atol=1e-5)


def test_memory_does_not_grow_with_rows_times_components(model):
    components = jax.tree.map(lambda leaf: np.repeat(leaf, 125, axis=0), model.components)
    large = Model.all_open(components, model.whitening)
    x = jax.ShapeDtypeStruct((10**6, 2), np.float32)
    gradient = jax.jit(jax.grad(lambda m, x: predict(m, x).crps(np.zeros(3)).sum()))
    assert gradient.lower(large, x).compile().memory_analysis().temp_size_in_bytes < 2**29


@pytest.mark.parametrize("distance", [1e3, 1e8, 1e300])
def test_far_queries(model, distance):
    p = predict(model, distance * X)
    assert_allclose(p.weights.sum(-1), 1, rtol=1e-6)
    for answer in p.log_prob(Y), p.std(), p.quantile(0.1), p.mode(), p.crps(Y), p.sample(0):
        assert np.isfinite(answer).all()


def test_gradients_far_out_are_finite(model):
    gradient = jax.jit(jax.grad(lambda m, x, y: log_prob(m, x, y).sum(), (0, 1, 2)))
    for x, y in (1e8 * X, Y), (X, 1e8 * Y):
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient(model, x, y)))


@pytest.mark.parametrize(("shift", "factor"), [(1.7e9, 1), (0, 1e20), (0, 1e-20)])
def test_units_beyond_float32(model, shift, factor):
    t = model.parameters()
    nu = factor * t.nu + shift - factor * t.Gamma @ np.full(2, shift)
    moved = Parameters(
        t.log_alpha, t.mu + shift, t.Sigma, nu, factor * t.Gamma, factor**2 * t.Omega
    )
    p = predict(Model.from_parameters(moved), X + shift)
    assert_allclose((np.asarray(p.mean()) - shift) / factor, ORACLE.mean(), atol=1e-4)
    assert_allclose(np.asarray(p.covariance(), float) / factor**2, ORACLE.covariance(), atol=1e-4)
    assert_allclose(p.cdf(p.interval(0.9)[1]), 0.95, atol=1e-4)
    expected = ORACLE.log_prob(Y) - 3 * np.log(factor)
    assert_allclose(p.log_prob(factor * Y + shift), expected, rtol=1e-4)


def test_float64():
    with jax.enable_x64(True):
        quantiles = predict(Model.from_joint(*JOINT, inputs=[0, 1]), X).quantile(0.2)
    assert_allclose(ORACLE.cdf(quantiles), 0.2, atol=1e-11)


@pytest.mark.parametrize(
    "query",
    [
        lambda p: p.quantile(0.3)[..., 1],
        lambda p: p.mode()[..., 1],
        lambda p: p.marginal(0).highest_density_region(0.6)[0][..., 0],
    ],
    ids=["quantile", "mode", "region"],
)
def test_implicit_gradients_match_differences(model, query):
    gradient = jax.jit(jax.grad(lambda x: query(predict(model, x)).sum()))(X)
    nudge = np.array([2e-3, 0])
    difference = (query(predict(model, X + nudge)) - query(predict(model, X - nudge))) / 4e-3
    assert_allclose(gradient[:, 0], difference, rtol=0.02, atol=5e-3)


def test_a_mixture_passes_through_jit_and_vmap(model):
    rows = jax.jit(jax.vmap(lambda x, y: predict(model, x).given({0: y})))(X, Y[:, 0])
    expected = Oracle.conditioned(*JOINT, [0, 1, 2], np.column_stack([X, Y[:, 0]])).mean()
    assert_allclose(jax.vmap(lambda p: p.mean())(rows), expected, atol=1e-4)
    with pytest.raises(ValueError, match="vmap"):
        rows.mean()


def test_known_rows_may_be_queried_inside_a_trace(p):
    answer = jax.jit(lambda y: p.mean() + p.log_prob(y)[:, None] + p.covariances[0, :1, 0][None])
    expected = ORACLE.mean() + ORACLE.log_prob(Y)[:, None] + ORACLE.covariances[0, 0, 0]
    assert_allclose(answer(Y), expected, atol=1e-4)


def test_products_ask_for_full_precision(p):
    def queries(p):
        return p.given({1: jnp.zeros(7)}).mode(), p.covariance(), p.quantile(0.5)

    text = jax.jit(queries).lower(p).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
    assert "lapack" not in text


@pytest.mark.parametrize("log_widths", [(-1, 0), (-3, -2), (-3, 1)])
def test_crps_of_many_components_matches_the_sum_over_pairs(log_widths):
    draws = np.random.default_rng(1)
    weights, widths = draws.dirichlet(np.full(700, 0.02)), 10 ** draws.uniform(*log_widths, 700)
    means = draws.choice([-3, 2], 700) + 0.1 * draws.normal(size=700)

    def distance(gaps, scales):
        return stats.foldnorm.mean(abs(gaps) / scales) * scales

    pairs = distance(means[:, None] - means, np.hypot(widths[:, None], widths))
    expected = weights @ distance(means - 2, widths) - weights @ pairs @ weights / 2
    model = fixed_mixture(weights, means[:, None], widths[:, None, None] ** 2)
    assert_allclose(predict(model, [[0.0]]).crps([[2.0]]), [[expected]], rtol=0.01)


def test_the_normal_cdf_keeps_its_digits_in_float32():
    z = np.r_[-np.inf, np.linspace(-12, 6, 5000), np.inf].astype(np.float32)
    found, expected = np.asarray(normal_cdf(z), float), stats.norm.cdf(z.astype(float))
    # Squaring z in float32 costs the rest.
    assert (abs(found - expected) <= expected * 1e-7 * (6 + np.clip(z, -13, 0) ** 2)).all()
    assert jax.grad(normal_cdf)(np.float32(0)) == pytest.approx(stats.norm.pdf(0))
