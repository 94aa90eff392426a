"""Tree models of p(y | x) on raw tables. Each uses one thread, and tunes on its training rows."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.raw_data import Split

NEEDS = ("sklearn", "catboost", "lightgbm", "quantile_forest")
LEVELS = (np.arange(200) + 0.5) / 200
N_FOLDS, MOST_TREES, PATIENCE = 5, 3000, 50

Predictor = Callable[[Any], np.ndarray]
Booster = Callable[..., Predictor]
"""From training rows, their targets, stopping rows and theirs, and a seed, to a predictor."""


class Forecast(NamedTuple):
    """Test quantiles of (LEVELS, N), and the CPU seconds of the fit, less those of its tuning."""

    quantiles: np.ndarray
    seconds: float


class Bag(NamedTuple):
    """Predictions for the training rows, out of fold, and for the test rows, by all members."""

    out_of_fold: np.ndarray
    test: np.ndarray
    seconds: float


def crps(quantiles: np.ndarray, y: np.ndarray) -> float:
    """The mean CRPS, as twice the pinball loss of quantiles of (LEVELS, N)."""
    error = y - quantiles
    return float(2 * np.mean(error * (LEVELS[:, None] - (error < 0))))


def with_categories(split: Split) -> Split:
    """Text as categories of the training rows. A gap is a level, and a new level is a gap."""
    frame, frame_test = split.frame.copy(), split.frame_test.copy()
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        levels = ["", *sorted(frame[name].dropna().unique())]
        codes = {level: code for code, level in enumerate(levels)}
        for rows in frame, frame_test:
            coded = rows[name].astype(object).map(codes).fillna(0).astype(int)
            rows[name] = coded.astype("category").cat.set_categories(range(len(levels)))
    return split._replace(frame=frame, frame_test=frame_test)


def lightgbm(
    frame: Any, y: np.ndarray, held: Any, y_held: np.ndarray, seed: int, **options: Any
) -> Predictor:
    from lightgbm import Dataset, early_stopping, train

    common = {
        "learning_rate": 0.03, "feature_fraction": 0.5, "bagging_fraction": 0.8, "bagging_freq": 1,
        "min_data_in_leaf": 10, "min_data_per_group": 20, "lambda_l2": 1, "seed": seed,
        "num_threads": 1, "deterministic": True, "force_col_wise": True, "verbose": -1,
    }  # fmt: skip
    stopping = early_stopping(PATIENCE, verbose=False)
    rows, held_rows = Dataset(frame, y), Dataset(held, y_held)
    model = train(common | options, rows, MOST_TREES, [held_rows], callbacks=[stopping])
    return lambda frame: np.asarray(model.predict(frame, num_threads=1))


def catboost(
    frame: Any, y: np.ndarray, held: Any, y_held: np.ndarray, seed: int, **options: Any
) -> Predictor:
    from catboost import CatBoostRegressor

    # Target statistics of categories cost several times as much as splits on single levels.
    model = CatBoostRegressor(
        iterations=MOST_TREES, learning_rate=0.06, early_stopping_rounds=PATIENCE,
        cat_features=[*frame.select_dtypes("category")], one_hot_max_size=255, border_count=128,
        rsm=min(1, 20 / frame.shape[1]), random_seed=seed, thread_count=1,
        allow_writing_files=False, verbose=False, **options,
    )  # fmt: skip
    model.fit(frame, y, eval_set=(held, y_held))
    return partial(model.predict, thread_count=1)


class Boosting(NamedTuple):
    """A booster, its candidate options for the location, and its options for the scale."""

    booster: Booster
    locations: list[dict[str, Any]]
    scale: dict[str, Any]
    n_repeats: int


BOOSTINGS = {
    "LightGBM": Boosting(
        lightgbm,
        [{"num_leaves": n, "extra_trees": extra} for n in (5, 20) for extra in (False, True)],
        {"num_leaves": 5, "min_data_in_leaf": 30, "objective": "tweedie"},
        n_repeats=2,
    ),
    "CatBoost": Boosting(
        catboost,
        [{"depth": 4}, {"depth": 6}],
        {"depth": 4, "loss_function": "Tweedie:variance_power=1.5"},
        n_repeats=1,
    ),
}


def bag(booster: Booster, split: Split, y: np.ndarray, n_repeats: int) -> Bag:
    """A member for each fold of a repeated cross-validation, stopped on the fold it leaves out."""
    start, out_of_fold, tests = time.process_time(), np.zeros(len(y)), []
    for repeat in range(n_repeats):
        folds = np.random.default_rng(repeat).permutation(len(y)) % N_FOLDS
        for fold in range(N_FOLDS):
            held, seed = folds == fold, repeat * N_FOLDS + fold
            predict = booster(split.frame[~held], y[~held], split.frame[held], y[held], seed)
            out_of_fold[held] += predict(split.frame[held]) / n_repeats
            tests.append(predict(split.frame_test))
    return Bag(out_of_fold, np.mean(tests, 0), time.process_time() - start)


def location_and_scale(boosting: Boosting, split: Split) -> Forecast:
    """Bags for the mean and the absolute residual, and the shape of the residuals so scaled."""
    booster, locations, scale_options, n_repeats = boosting
    centre, unit = split.y.mean(), split.y.std()
    y = (split.y - centre) / unit
    bags = [bag(partial(booster, **options), split, y, n_repeats) for options in locations]
    location = min(bags, key=lambda each: np.mean((y - each.out_of_fold) ** 2))
    residuals = y - location.out_of_fold
    sizes = abs(residuals) / abs(residuals).mean()
    scale = bag(partial(booster, **scale_options), split, sizes, n_repeats)
    # Weights in proportion to the scale make these the quantiles of least pinball loss in y.
    shape = np.quantile(
        residuals / scale.out_of_fold, LEVELS, weights=scale.out_of_fold, method="inverted_cdf"
    )
    quantiles = centre + unit * (location.test + shape[:, None] * scale.test)
    return Forecast(quantiles, location.seconds + scale.seconds)


def on_logs(fit: Callable[[Split], Forecast], split: Split) -> Forecast:
    """`fit` on log y. Where y has zeros, the first decile of its other values is added to it."""
    offset = 0 if split.y.min() > 0 else np.quantile(split.y[split.y > 0], 0.1)
    quantiles, seconds = fit(split._replace(y=np.log(split.y + offset)))
    return Forecast(np.exp(quantiles) - offset, seconds)


def quantile_forest(split: Split) -> Forecast:
    """Meinshausen's forest, with the leaf size and share of columns of least out-of-bag CRPS."""
    from quantile_forest import RandomForestQuantileRegressor

    def numbers(rows: Any) -> np.ndarray:
        """Levels in the order of their mean target, and gaps below every value."""
        rows = rows.copy()
        for name in rows.select_dtypes("category"):
            codes, n_levels = split.frame[name].to_numpy(int), len(rows[name].cat.categories)
            sums = np.bincount(codes, split.y - split.y.mean(), n_levels)
            means = sums / (np.bincount(codes, minlength=n_levels) + 10)
            rows[name] = means[rows[name].to_numpy(int)]
        return np.nan_to_num(rows.to_numpy(float), nan=-1e30)

    def grow(n_trees: int, leaf: int, share: float) -> Any:
        return RandomForestQuantileRegressor(
            n_trees, min_samples_leaf=leaf, max_features=share, max_samples_leaf=None,
            random_state=0,
        ).fit(x, split.y)  # fmt: skip

    def quantiles(forest: Any, rows: np.ndarray, **options: Any) -> np.ndarray:
        return forest.predict(rows, LEVELS.tolist(), weighted_leaves=True, **options).T

    def out_of_bag(options: tuple[int, float]) -> float:
        return crps(quantiles(grow(100, *options), x, oob_score=True), split.y)

    x = numbers(split.frame)
    best = min(
        ((leaf, share) for leaf in (2, 5, 10, 20, 40) for share in (0.33, 0.7)), key=out_of_bag
    )
    start = time.process_time()
    return Forecast(
        quantiles(grow(500, *best), numbers(split.frame_test)), time.process_time() - start
    )


def forecasts(split: Split, bounds: tuple[float, float]) -> Iterator[tuple[str, Forecast]]:
    """Each rival's forecast by name, clipped to `bounds`. Logs need a y that cannot be negative."""
    fits: dict[str, Callable[[Split], Forecast]] = {"Quantile forest": quantile_forest}
    for name, boosting in BOOSTINGS.items():
        fits[name] = partial(location_and_scale, boosting)
        if bounds[0] >= 0:
            fits[f"{name} on log y"] = partial(on_logs, fits[name])
    split = with_categories(split)
    for name, fit in fits.items():
        quantiles, seconds = fit(split)
        yield name, Forecast(np.clip(quantiles, *bounds), seconds)
