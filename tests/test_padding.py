"""Small problems share programs, and get the results that they would have got alone."""

import numpy as np
import pandas as pd
import pytest
from samples import compilations, unconverged

import cemjax
from cemjax.model import padding


def table(width, n_rows=400):
    rng = np.random.default_rng(width)
    x = rng.normal(size=(n_rows, width))
    return x, abs(x[:, 0]) + x[:, -1] + 0.2 * rng.normal(size=n_rows)


def test_other_widths_and_sizes_compile_nothing():
    def study(width, size):
        x, y = table(width)
        with unconverged():
            model = cemjax.fit(0, x, y, size).model
        assert (model.n_inputs, model.n_components) == (width, size)
        return cemjax.predict(model, x).mean()

    study(5, 2)
    with compilations() as seen:
        study(7, 2), study(8, 2)
        with unconverged():
            cemjax.fit(0, *table(6), 3)
    assert {each["fun_name"] for each in seen} <= {"jit(to_device)"}


@pytest.mark.parametrize(
    "options",
    [{}, {"gate": "diagonal", "covariance": "tied", "method": "cem", "anneal": 0.5}],
    ids=["default", "unusual"],
)
def test_padding_changes_no_result(options, monkeypatch):
    x, y = table(4)
    frame = pd.DataFrame(x, columns=list("abcd")).assign(b=np.where(x[:, 1] > 0, "p", "q"))

    def outcome():
        with unconverged():
            result = cemjax.fit(0, frame, y, 3, n_init=1, **options)
        return result, cemjax.log_prob(result.model, frame, y)

    found, log_prob = outcome()
    monkeypatch.setattr(padding, "MOST_ROWS", 0)
    with compilations() as seen:
        expected, _ = outcome()
    assert seen
    np.testing.assert_allclose(
        found.history.objective[:8], expected.history.objective[:8], atol=1e-4
    )
    np.testing.assert_allclose(found.objective, expected.objective, atol=2e-3)
    np.testing.assert_allclose(log_prob, cemjax.log_prob(found.model, frame, y), atol=1e-4)
    assert found.model.n_parameters == expected.model.n_parameters
