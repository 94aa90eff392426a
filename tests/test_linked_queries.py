"""Every query of a model with a support, against sums over a fine grid of its latent y."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import special, stats

import cemjax
from cemjax import Interval, Support
from cemjax.data.checks import read
from cemjax.data.targets import choose_link
from cemjax.ensemble.links import BENDS, _cut_open
from cemjax.tables.columns import Flat

WEIGHTS, MEANS, DEVIATIONS = (
    np.array([0.5, 0.3, 0.2]),
    np.array([0.6, 2.2, -0.8]),
    np.array([0.35, 0.5, 0.9]),
)
SLOPES, X = np.array([0.5, -0.3, 1.0]), np.array([[-0.6], [0.0], [1.1]])
Z = np.linspace(-9, 9, 900_001) + 1e-5
KNEE = 12.0

# A support; the training values that make it definite; and y as a function of latent y.
KINDS = {
    "positive": (
        Support(low=0),
        [0.1, KNEE],
        lambda z: np.where(np.exp(z) < KNEE, np.exp(z), KNEE * (1 + z - np.log(KNEE))),
    ),
    "share": (Support(2, 5), [3, 4], lambda z: 2 + 3 * special.expit(z)),
    "straight share": (
        Support(2, 5),
        [3, 4],
        lambda z: 2.5 + 2 * special.expit(z - z.clip(-1, 1)) + z.clip(-1, 1) / 2,
    ),
    "heaped": (Support(0.1, 2.6), [0.1, 2.6], lambda z: np.clip(z, 0.1, 2.6)),
    "count": (Support(low=0, step=1), [0, 3], lambda z: np.maximum(z.round(), 0)),
    "cents": (Support(step=0.01), [0, 3], lambda z: (100 * z).round() / 100),
}


def with_link(model, support, seen):
    link = choose_link([read(np.zeros(len(seen)), np.array(seen, float))], {"support": support})
    return dataclasses.replace(model, link=link)


def latent_model():
    ones = np.ones((3, 1, 1))
    theta = cemjax.Parameters(
        np.log(WEIGHTS),
        0 * ones[:, 0],
        ones,
        MEANS[:, None],
        SLOPES[:, None, None] * ones,
        DEVIATIONS[:, None, None] ** 2,
    )
    return dataclasses.replace(cemjax.Model.from_parameters(theta), flat=Flat(y=True))


@pytest.fixture(scope="module", params=KINDS)
def case(request):
    """The mixtures, the y of each latent point, its (3, P) masses, and a likely y for each row."""
    support, seen, to_y = KINDS[request.param]
    masses = WEIGHTS @ stats.norm.pdf(Z, (MEANS + X * SLOPES)[..., None], DEVIATIONS[:, None])
    model = with_link(latent_model(), support, seen)
    if request.param == "straight share":  # which only an ensemble makes
        knee, link = np.ones(1, np.float32), model.link
        sides = {"lower": link.lower._replace(knee=knee), "upper": link.upper._replace(knee=-knee)}
        model = dataclasses.replace(model, link=dataclasses.replace(link, **sides))
    p = cemjax.predict(model, X)
    return p, to_y(Z), masses / masses.sum(1, keepdims=True), to_y(np.array([-0.5, 0.8, 1.9]))


def test_moments_and_crps(case):
    p, ys, masses, y = case
    mean = masses @ ys
    np.testing.assert_allclose(p.mean(), mean, rtol=3e-4)
    np.testing.assert_allclose(p.std(), np.sqrt(masses @ ys**2 - mean**2), rtol=1e-3)
    for at in (y, y + 0.337, y - 50):
        below = masses.cumsum(1)
        between = (2 * below * (1 - below))[:, :-1] @ np.diff(ys)
        np.testing.assert_allclose(
            p.crps(at), (masses * abs(ys - at[:, None])).sum(1) - between / 2, rtol=2e-3
        )


def test_probabilities(case):
    p, ys, masses, y = case
    for at in (y, y + 0.0037):
        below = (masses * (ys <= at[:, None] + 1e-9)).sum(1)
        np.testing.assert_allclose(p.cdf(at), below, atol=1e-4)
        np.testing.assert_allclose(
            np.exp([p.log_cdf(at), p.log_sf(at)]), [below, 1 - below], atol=1e-4
        )
    inside = (masses * (abs(ys - y[:, None]) <= 0.713)).sum(1)
    np.testing.assert_allclose(
        np.exp(p.log_prob(Interval(y - 0.713, y + 0.713))), inside, atol=1e-4
    )
    low, high = p.quantile([0, 1])[:, 0]
    assert (p.log_prob(np.array([[low - 0.5], [high + 0.5]]) + 0 * y) == -np.inf).all()


def test_the_likelihood_adds_up_to_one(case):
    p, ys, *_ = case
    values, counts = np.unique(ys[::100], return_counts=True)
    widths = np.where(counts > 1, 1, np.gradient(values))  # a value that recurs is a point mass
    np.testing.assert_allclose(
        widths @ np.exp(p.log_prob(values[:, None] + np.zeros(3))), 1, atol=2e-3
    )


def test_quantiles_and_samples(case):
    p, ys, masses, _ = case
    levels = np.array([0.01, 0.3, 0.77, 0.99])
    expected = np.array([ys[row.cumsum().searchsorted(levels)] for row in masses]).T
    np.testing.assert_allclose(p.quantile(levels), expected, rtol=1e-4, atol=1e-4)
    draws = np.asarray(p.sample(0, 3000))
    assert np.isfinite(p.log_prob(draws)).all()
    np.testing.assert_allclose((draws.mean(0) - p.mean()) / p.std(), 0, atol=0.06)


def test_modes_and_regions(case):
    p, ys, masses, _ = case
    values, first, which, counts = np.unique(ys, True, True, True)
    lows, highs = map(np.asarray, p.highest_density_region(0.8))
    is_grid, modes = counts.min() > 1, np.asarray(p.mode())
    spacing = np.maximum(np.diff(ys, prepend=ys[0]), np.diff(ys, append=ys[-1]))[first] + 1e-30
    for row, own in enumerate(np.bincount(which, each) for each in masses):
        heights = own if is_grid else np.where(counts > 1, np.inf, own / spacing)
        assert modes[row] == pytest.approx(
            values[np.where(np.isinf(heights), 0, heights).argmax()], abs=0.011
        )
        order = np.argsort(-heights)
        expected = np.isin(np.arange(len(own)), order[: own[order].cumsum().searchsorted(0.8) + 1])
        found = (
            (values[:, None] >= lows[row] - 1e-6) & (values[:, None] <= highs[row] + 1e-6)
        ).any(1)
        assert own[found != expected].sum() < (0.03 if len(values) > 100 and is_grid else 1e-3)
        assert own[found].sum() > 0.799


@pytest.mark.parametrize(
    ("shift", "low"), [(1.7e9 + 0.3, 1.7e9 + 0.3), (2000.3, 2000.3), (1e5, 0), (1.7e9, 0)]
)
def test_moments_keep_their_digits_wherever_y_and_its_bound_lie(shift, low, rng):
    x = rng.uniform(-1, 1, 2000)
    y = shift + np.exp(0.5 * x + 0.2 * rng.normal(size=2000))
    p = cemjax.predict(cemjax.fit(0, x, y, 1, support=Support(low=low)).model, X[:, 0])
    points = np.asarray(p.quantile((np.arange(4000) + 0.5) / 4000), np.float64) - shift
    np.testing.assert_allclose(p.mean() - shift, points.mean(0), atol=2e-3)
    np.testing.assert_allclose(p.std(), points.std(0), rtol=5e-3)
    expected = abs(points - 1).mean(0) - (2 * np.arange(4000) - 3999) @ points / 4000**2
    np.testing.assert_allclose(p.crps(np.full(3, shift + 1)), expected, rtol=5e-3)


def test_the_tail_that_a_logarithm_packs_against_its_bound_is_no_peak():
    """Beyond the knee y is z + 1. One component is so wide that its own peak is at 1e-160."""
    theta = (
        latent_model()
        .parameters()
        ._replace(
            log_alpha=np.log([0.5, 0.499, 0.001]),
            nu=np.full((3, 1), 29.0),
            Omega=np.array([9, 9, 400.0])[:, None, None],
        )
    )
    model = cemjax.Model.from_parameters(theta, like=latent_model())
    p = cemjax.predict(with_link(model, Support(low=0), [0.1, 1]), 0 * X)
    np.testing.assert_allclose(p.mode(), 30, atol=0.01)
    ends = np.array(p.highest_density_region(0.9))
    np.testing.assert_allclose(ends[:, 0, 0], stats.norm(30, 3).interval(0.9), atol=0.02)
    assert np.isnan(ends[..., 1:]).all()


def test_beyond_a_guessed_bound_lies_a_faint_cauchy_law():
    model = with_link(latent_model(), *KINDS["positive"][:2])
    model = dataclasses.replace(model, link=dataclasses.replace(model.link, inferred=True))
    p, y = cemjax.predict(model, X[:1]), -5 - np.geomspace(1e-4, 1e7, 4000)[:, None]
    mass = -np.trapezoid(np.exp(np.float64(p.log_prob(y))), y, axis=0)
    np.testing.assert_allclose(np.exp(p.log_prob(Interval(-np.inf, [-5.0]))), mass, rtol=1e-3)
    assert 1e-9 < mass < 1e-6


def test_queries_are_differentiable_under_jit():
    model = with_link(latent_model(), *KINDS["positive"][:2])

    @jax.jit
    def answers(x):
        p = cemjax.predict(model, x[None])
        return jax.numpy.stack(
            [p.mean(), p.quantile(0.9), p.log_prob(x + 1), p.crps(x + 1), p.log_sf(2.0)]
        )

    np.testing.assert_allclose(
        jax.jacrev(answers)(1.0), (answers(1.01) - answers(0.99)) / 0.02, rtol=0.01
    )


def test_log_tails_keep_their_digits_far_out():
    p = cemjax.predict(latent_model(), X)
    each, y = stats.norm(MEANS + X * SLOPES, DEVIATIONS), np.array([-40.0, 6.0, 300.0])
    below, above = (special.logsumexp(f(y[:, None]), 1, WEIGHTS) for f in (each.logcdf, each.logsf))
    np.testing.assert_allclose(
        [p.log_cdf(y)[0], *p.log_sf(y)[1:]], [below[0], *above[1:]], rtol=1e-4
    )
    assert p.log_cdf(y)[1] == pytest.approx(-np.exp(above[1]), rel=1e-3)


def test_several_outputs_keep_their_correlation():
    covariance = np.array([[1, 0.3, 0.2], [0.3, 0.5, 0.3], [0.2, 0.3, 0.4]])
    plain = cemjax.Model.from_joint([1], [[0, 0, 1]], [covariance], inputs=[0])
    p = cemjax.predict(with_link(plain, Support(low=[0, None]), [[1e4, 0]]), [0.0])
    (a, c), (_, b) = covariance[1:, 1:] - np.outer(covariance[0, 1:], covariance[0, 1:])
    mean = np.exp(a / 2)
    np.testing.assert_allclose(
        p.covariance(), [[np.expm1(a) * mean**2, c * mean], [c * mean, b]], rtol=1e-3
    )
    np.testing.assert_allclose(p.mode(), [np.exp(-a), 1 - c], rtol=1e-3)
    assert p.given({0: 2.0}).mean().item() == pytest.approx(1 + c / a * np.log(2), rel=1e-4)
    assert p.marginal(0).quantile(0.5) == pytest.approx(1, rel=1e-4)
    with pytest.raises(ValueError, match=r"must lie in Support\(low=0.0\)"):
        p.given({0: -1.0})
    with pytest.raises(ValueError, match='needs a model with covariance="diagonal"'):
        p.log_prob(Interval([1, 1], [2, 2]))


@pytest.mark.parametrize("bent", BENDS)
def test_a_straight_middle_holds_in_float32(bent):
    link = _cut_open(with_link(latent_model(), Support(2, 5), [3, 4]).link, bent)
    y = np.linspace(2.001, 4.999, 50, dtype=np.float32)[:, None]
    z = link.beside(y.astype(float)).latent(y.astype(float)).astype(np.float32)
    at = link.beside(y)
    np.testing.assert_allclose(at.smooth(z), y, atol=1e-5)
    np.testing.assert_allclose(at.latent(y), z, atol=1e-4 / bent)


def test_a_logit_with_a_straight_middle_keeps_the_digits_next_to_a_bound():
    link = _cut_open(with_link(latent_model(), Support(0, 1), [0.3, 0.6]).link, 0.02)
    y = np.array([[1e-30], [1e-20], [0.3], [0.6]])
    z = link.beside(y).latent(y)[:, 0]
    np.testing.assert_allclose(np.diff(z)[[0, 2]], [np.log(1e10), 0.3 * 4 / 0.02], rtol=1e-5)
