"""Real data sets, and their splits into training and test rows."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.settings import Settings, Skipped
from benchmarks.synthetic import SMALL

N_TARGETS = {"energy_2targets": 2, "sarcos_4449": 7}
"""How many of the last columns are targets, where it is not one."""

SPLITS_OF = {"energy_2targets": "energy"}
FIRST_ROWS_TRAIN = {"abalone": 3133}
QUICK_ROWS = 300


class Split(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


@dataclasses.dataclass(frozen=True)
class Dataset:
    """x of (N, Dx), y of (N, Dy), and the test rows of each split."""

    name: str
    x: np.ndarray
    y: np.ndarray
    tests: list[np.ndarray]

    def splits(self, settings: Settings) -> Iterator[Split]:
        x = settings.choose(self.x, self.x[:, -SMALL.n_inputs :])
        for test in self.tests[: settings.choose(settings.splits, 1)]:
            train = np.setdiff1d(np.arange(len(x)), test)[: settings.choose(None, QUICK_ROWS)]
            yield Split(x[train], self.y[train], x[test], self.y[test])


def folds(n_rows: int, n_folds: int) -> list[np.ndarray]:
    return np.array_split(np.random.default_rng(0).permutation(n_rows), n_folds)


def encode(columns: Iterable[Any]) -> np.ndarray:
    """Columns as a matrix. One of text becomes a dummy for each level but the first."""
    encoded = []
    for column in map(np.asarray, columns):
        try:
            encoded.append(column.astype(float))
        except ValueError:
            encoded += [column == level for level in np.unique(column)[1:]]
    return np.column_stack(encoded).astype(float)


def load(folder: Path, name: str) -> Dataset:
    """`name`.csv, with the splits in `name`.splits.npz or else five random folds."""
    cells = np.loadtxt(folder / f"{name}.csv", str, delimiter=",", skiprows=1, quotechar='"')
    inputs, targets = np.split(cells.T, [-N_TARGETS.get(name, 1)])
    splits = folder / f"{SPLITS_OF.get(name, name)}.splits.npz"
    if splits.exists():
        with np.load(splits) as archive:
            tests = list(archive["test"])
    elif name in FIRST_ROWS_TRAIN:
        tests = [np.arange(FIRST_ROWS_TRAIN[name], len(cells))]
    else:
        tests = folds(len(cells), 5)
    return Dataset(name, encode(inputs), targets.T.astype(float), tests)


def real(settings: Settings, names: Iterable[str] | None = None) -> Iterator[Dataset]:
    """Those of `names` (by default, all sets) that are in the folder and were asked for."""
    if settings.data is None:
        raise Skipped("real data, which needs --data")
    present = sorted(path.stem for path in settings.data.glob("*.csv"))
    wanted = [name for name in (present if names is None else names) if settings.wants(name)]
    for name in [name for name in wanted if name in present][: settings.choose(None, 1)]:
        yield load(settings.data, name)
    if missing := [name for name in wanted if name not in present]:
        raise Skipped(f"{', '.join(missing)}, for want of a file in the data folder")


def real_or_generated(settings: Settings, names: Iterable[str] | None = None) -> Iterator[Dataset]:
    """As `real`, but without a folder a generated set comes first, so that the suite still runs."""
    if settings.data is None:
        x, y = SMALL._replace(n_rows=SMALL.n_rows * 5 // 4).draw()
        yield Dataset("generated", x, y, folds(len(x), 5))
    yield from real(settings, names)


def with_standard_splits(settings: Settings) -> list[str]:
    """The names of the sets that come with a file of splits, the smallest first."""
    files = settings.data.glob("*.csv") if settings.data else []
    chosen = [path for path in files if path.with_suffix(".splits.npz").exists()]
    return [path.stem for path in sorted(chosen, key=lambda path: path.stat().st_size)]
