"""`fit_many`, `cross_validate` and `bootstrap`."""

import jax
import numpy as np
import pytest
from samples import compilations, score, unconverged, wave

import cemjax
from cemjax import ConvergenceWarning, Prior, Status
from cemjax._backend import hardware

KEY = jax.random.key(3)
XS, YS = map(np.stack, zip(*(wave(500, seed) for seed in range(8))))


def single(i, x, y, **options):
    return cemjax.fit(jax.random.fold_in(KEY, i), x, y, 4, **options)


def assert_same_fit(found, expected):
    """Rounding grows along a fit, so the paths are compared early and the ends loosely."""
    np.testing.assert_allclose(
        found.history.objective[:6], expected.history.objective[:6], atol=1e-4
    )
    assert found.objective == pytest.approx(float(expected.objective), abs=2e-3)


def assert_same_fits(found, expected):
    """Rounding can decide which of a search's two runs ends higher."""
    gaps = [abs(a.history.objective[0] - b.history.objective[0]) for a, b in zip(found, expected)]
    for i in np.argsort(gaps)[:-1]:
        assert_same_fit(found[i], expected[i])
    np.testing.assert_allclose(found.objective, [each.objective for each in expected], atol=0.01)


@pytest.fixture(scope="module")
def batch():
    return cemjax.fit_many(KEY, XS, YS, 4, batch_size=3)


def test_each_fit_equals_a_single_fit(batch):
    assert len(batch) == len(list(batch)) == len(batch.message) == 8
    assert_same_fits(batch, [single(i, XS[i], YS[i]) for i in range(8)])
    assert batch[-1].log_likelihood == pytest.approx(score(batch[7].model, XS[7], YS[7]), abs=1e-5)
    with pytest.raises(IndexError):
        batch[8]


def test_lists_of_unequal_length_with_their_own_weights_and_priors(batch):
    lengths = [500, 140, 300, 200, 450, 256]
    xs, ys = ([a[i, :n] for i, n in enumerate(lengths)] for a in (XS, YS))
    weights = [np.arange(n) % 3 for n in lengths]
    spreads = np.geomspace(1, 30, 6)
    with unconverged():
        found = cemjax.fit_many(
            KEY,
            xs,
            ys,
            4,
            weights=weights,
            prior=Prior(slope_spread=spreads),
            n_init=2,
            batch_size=3,
        )
        for i in (0, 2, 5):
            options = {"weights": weights[i], "prior": Prior(slope_spread=spreads[i]), "n_init": 2}
            assert found[i].objective == pytest.approx(
                float(single(i, xs[i], ys[i], **options).objective), abs=2e-3
            )


def test_each_set_can_have_its_own_start(batch):
    again = cemjax.fit_many(KEY, XS, YS, 4, init=batch.model, batch_size=3)
    np.testing.assert_allclose(again.history.objective[:, 0], batch.objective, atol=1e-4)
    with pytest.raises(ValueError, match="init must be shared, or have a leading axis of 2"):
        cemjax.fit_many(KEY, XS[:2], YS[:2], 4, init=batch.model)


def test_a_broken_set_changes_no_other(batch):
    ys = YS.copy()
    ys[4, 17] = np.nan
    with compilations() as seen, pytest.warns(ConvergenceWarning, match="1 of 8 fits.*Fit 4"):
        found = cemjax.fit_many(KEY, XS, ys, 4, batch_size=3)
    assert seen == []
    assert found.status[4] == Status.INVALID_INPUT
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(batch)):
        np.testing.assert_array_equal(np.delete(a, 4, 0), np.delete(b, 4, 0))


def test_units_and_strays_are_handled_for_each_set(batch):
    xs, ys = XS.copy(), YS.copy()
    xs[1] += 1.7e9
    ys[2] *= 1e20
    xs[3, :, 1] = 7.0
    ys[5, 11] = 1e6
    with pytest.warns(cemjax.StrayRowWarning, match="of set 5.*row 11"):
        found = cemjax.fit_many(KEY, xs, ys, 4, batch_size=3)
    expected = batch.log_likelihood - np.log(1e20) * (np.arange(8) == 2)
    np.testing.assert_allclose(np.delete(found.log_likelihood - expected, 5), 0, atol=0.05)
    assert cemjax.log_prob(found[5].model, xs[5], ys[5])[11] > -20


@pytest.mark.parametrize("fault", [np.nan, 0], ids=["not finite", "no weight"])
def test_a_few_fits_are_made_as_single_fits_are(batch, fault):
    weights = np.ones((8, 500))
    weights[4] = fault
    with pytest.warns(ConvergenceWarning, match="1 of 8 fits.*Fit 4"):
        found = cemjax.fit_many(KEY, XS, YS, 4, weights=weights)
    assert found.status[4] == Status.INVALID_INPUT
    np.testing.assert_array_equal(found.objective[5], single(5, XS[5], YS[5]).objective)
    others = np.delete(np.arange(8), 4)
    assert_same_fits(found[others], batch[others])


def test_fits_in_step_match_fits_in_turn(batch):
    """The schedule for accelerators, run on whatever device there is."""
    with hardware.forced(hardware.ACCELERATOR):
        found = cemjax.fit_many(KEY, XS, YS, 4, batch_size=5)
    assert_same_fits(found, batch)


def test_many_wide_fits_do_not_hang():
    """Batched LAPACK calls of this size deadlock jaxlib 0.10.2."""
    x = np.random.default_rng(0).normal(size=(256, 60, 16)).astype(np.float32)
    with unconverged(), hardware.forced(hardware.ACCELERATOR):
        found = jax.jit(lambda x: cemjax.fit_many(0, x, abs(x[..., 0]), 2, max_iter=3))(x)
    assert (found.history.objective[:, -1] > found.history.objective[:, 0]).all()


X, Y = XS[0], YS[0]


def test_cross_validation_is_fitting_without_the_fold():
    labels = np.array(list("abcd"))[np.arange(500) % 4]
    found = cemjax.cross_validate(KEY, X, Y, [1, 4], folds=labels)
    unpenalised = cemjax.cross_validate(KEY, X, Y, [1, 4], labels, prior=Prior.flat())
    assert (found.best, found.scores.shape) == (4, (2, 4))
    for k, label in enumerate("abcd"):
        held = labels == label
        expected = score(single(k, X[~held], Y[~held]).model, X[held], Y[held])
        assert found.scores[1, k] == pytest.approx(expected, abs=0.02)
        design = np.column_stack([np.ones(500), X])
        residuals = Y - design @ np.linalg.lstsq(design[~held], Y[~held])[0]
        variance = np.mean(residuals[~held] ** 2)
        expected = -np.mean(np.log(2 * np.pi * variance) + residuals[held] ** 2 / variance) / 2
        assert unpenalised.scores[0, k] == pytest.approx(expected, abs=1e-3)


def test_held_out_rows_never_reach_the_fit():
    """A fold's score is linear in its rows' log densities only if its model ignores them."""
    labels, scores = np.arange(500) % 4, []
    for moved in ([], [0], [4], [0, 4]):
        y = Y.copy()
        y[moved] += 2
        scores.append(cemjax.cross_validate(KEY, X, y, 4, labels).scores[0, 0])
    assert scores[1] < scores[0] - 0.05
    assert scores[3] - scores[2] == pytest.approx(scores[1] - scores[0], abs=1e-5)


def test_random_folds_keep_groups_together():
    groups = np.arange(500) // 20
    folds = cemjax.cross_validate(KEY, X, Y, 4, groups=groups).folds
    assert (folds.reshape(25, 20) == folds[::20, None]).all()
    np.testing.assert_array_equal(np.bincount(folds), 100)


def test_bootstrap_errors_agree_with_least_squares():
    y = X @ [1.0, -2.0] + np.random.default_rng(5).normal(size=500)
    design = np.column_stack([np.ones(500), X])
    variance = np.linalg.lstsq(design, y)[1] / 497
    expected = np.sqrt(variance * np.diag(np.linalg.inv(design.T @ design)))
    model = cemjax.fit(0, X, y, 1).model

    def errors(x, y, **options):
        theta = cemjax.bootstrap(KEY, model, x, y, 400, **options).model.parameters()
        return np.column_stack([theta.nu[:, 0], theta.Gamma[:, 0, 0]]).std(0)

    np.testing.assert_allclose(errors(X, y), expected, rtol=0.15)
    normalised = cemjax.bootstrap(KEY, model, X, y, 400, weights=np.full(500, 1 / 500))
    np.testing.assert_allclose(normalised.n_rows, 500, rtol=1e-4)
    # Four copies of a quarter of the rows carry a quarter of the information.
    copies = np.arange(500) % 125
    np.testing.assert_allclose(errors(X[copies], y[copies], groups=copies), 2 * expected, rtol=0.25)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cemjax.fit_many(0, list(XS), list(YS[:3]), 4), "same number of sets"),
        (lambda: cemjax.fit_many(0, [], [], 4), "no data sets"),
        (lambda: cemjax.fit_many(0, [X, X[:, :1]], [Y, Y], 4), "set 1 must have 2 input"),
        (lambda: cemjax.fit_many(0, [X, X], [Y, Y[1:]], 4), "In set 1: x and y"),
        (lambda: cemjax.cross_validate(0, X, Y, [2], folds=1), "folds must be an integer"),
        (lambda: cemjax.cross_validate(0, X, Y, [2], folds=[0, 1]), "a label for each"),
        (lambda: cemjax.cross_validate(0, X, Y, [2], groups=Y > 0), "only 2 rows or groups"),
        (lambda: cemjax.cross_validate(0, X, Y, [1, 4], init=1), "only one candidate"),
        (lambda: cemjax.bootstrap(0, None, X, Y, 5), "model must be a Model"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
