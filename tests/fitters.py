"""Each way to fit, as a function from x, y and weights to a model."""

import contextlib
from unittest import mock

import numpy as np

import cemjax
from cemjax.sklearn import CEMRegressor
from cemjax.trend import model as trend
from cemjax.trend import smooth


@contextlib.contextmanager
def coarse_trend():
    """One that takes a seventh of the time, for tests that are about something else."""
    with (
        mock.patch.multiple(trend, BLOCK_ROWS=192, N_LOCAL_BLOCKS=4),
        mock.patch.object(smooth, "MOST_CENTRES", 256),
    ):
        yield


def fitter_of(way, size, effort=0.15):
    @coarse_trend()
    def fit(x, y, weights=None):
        if way == "fit":
            return cemjax.fit(0, x, y, size, weights=weights).model
        if way == "regressor":
            return CEMRegressor(size, 0).fit(x, y, weights).model_
        if way == "ensemble":
            return cemjax.fit_ensemble(0, x, y, weights=weights, effort=effort).model
        weights = np.ones(len(y)) if weights is None else weights
        if way == "many":
            return cemjax.fit_many(0, [x], [y], size, weights=[weights])[0].model
        parts = [(x[rows], y[rows], weights[rows]) for rows in (np.s_[:700], np.s_[700:])]
        return cemjax.fit_stream(0, lambda: parts, size).model

    return fit


FITTERS = {way: fitter_of(way, 4) for way in ("fit", "many", "stream", "regressor", "ensemble")}
