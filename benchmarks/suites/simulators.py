"""Posteriors of three simulators, by the protocol of the sbibm benchmark."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import cemjax
from benchmarks import peers
from benchmarks.network import fit_network
from benchmarks.records import Row
from benchmarks.settings import Settings, Skipped
from benchmarks.timing import timed

SIZES, N_DRAWS = (1000, 10_000), 10_000

Sampler = Callable[[np.ndarray], np.ndarray]
"""From one observation to `N_DRAWS` parameters."""


def two_moons(rng: np.random.Generator, t: np.ndarray) -> np.ndarray:
    angle, radius = rng.uniform(-np.pi / 2, np.pi / 2, len(t)), rng.normal(0.1, 0.01, len(t))
    shift = np.c_[0.25 - abs(t.sum(1)) / 2**0.5, (t[:, 1] - t[:, 0]) / 2**0.5]
    return shift + radius[:, None] * np.c_[np.cos(angle), np.sin(angle)]


def gaussian_mixture(rng: np.random.Generator, t: np.ndarray) -> np.ndarray:
    return t + rng.choice([1, 0.1], (len(t), 1)) * rng.normal(size=t.shape)


def slcp(rng: np.random.Generator, t: np.ndarray) -> np.ndarray:
    (u, v), rho = rng.normal(size=(2, len(t), 4)), np.tanh(t[:, 4:])
    noise = np.stack([u, rho * u + np.sqrt(1 - rho**2) * v], -1)
    return (t[:, None, :2] + np.square(t[:, None, 2:4]) * noise).reshape(len(t), 8)


class Task(NamedTuple):
    """The prior is uniform on a box of this `reach`. Figures are for each of the `SIZES`."""

    simulate: Callable[[np.random.Generator, np.ndarray], np.ndarray]
    n_parameters: int
    reach: float
    published: tuple[float, float]  # an ensemble of neural estimators: arXiv:2504.17660

    def draw(self, n_rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(seed)
        t = rng.uniform(-self.reach, self.reach, (n_rows, self.n_parameters))
        return self.simulate(rng, t), t


TASKS = {
    "two_moons": Task(two_moons, 2, 1, (0.675, 0.543)),
    "gaussian_mixture": Task(gaussian_mixture, 2, 10, (0.642, 0.529)),
    "slcp": Task(slcp, 5, 3, (0.965, 0.851)),
}


def ensemble(task: Task, x: np.ndarray, t: np.ndarray) -> Sampler:
    box = cemjax.Support(-task.reach, task.reach)
    model = cemjax.fit_ensemble(0, x, t, support=box, progress=False).model
    return lambda row: np.asarray(cemjax.predict(model, row).sample(0, N_DRAWS))


def on_learnt_features(task: Task, x: np.ndarray, t: np.ndarray) -> Sampler:
    network = fit_network(x, t, n_features=2 * task.n_parameters)
    sample = ensemble(task, network.features(x), t)
    return lambda row: sample(network.features(row[None])[0])


def density_network(task: Task, x: np.ndarray, t: np.ndarray) -> Sampler:
    network, rng = fit_network(x, t), np.random.default_rng(0)

    def sample(row: np.ndarray) -> np.ndarray:
        """Draws outside the box are rejected, as neural estimators' are."""
        draws = network.sample(rng, row, 20 * N_DRAWS)
        return draws[(abs(draws) <= task.reach).all(1)][:N_DRAWS]

    return sample


def c2st(reference: np.ndarray, draws: np.ndarray) -> float:
    """How often a classifier tells the two apart, over five folds."""
    from sklearn.model_selection import KFold, cross_val_score
    from sklearn.neural_network import MLPClassifier

    both = (np.concatenate([reference, draws]) - reference.mean(0)) / reference.std(0)
    classifier = MLPClassifier((10 * both.shape[1],) * 2, max_iter=10_000, random_state=1)
    is_ours, folds = np.arange(len(both)) >= len(reference), KFold(5, shuffle=True, random_state=1)
    return cross_val_score(classifier, both.astype(np.float32), is_ours, cv=folds).mean()


def compare(name: str, size: int, label: str, fit: Any, settings: Settings) -> Row:
    from sklearn.utils.parallel import Parallel, delayed

    task, index = TASKS[name], SIZES.index(size)
    with np.load(f"{settings.data}/sbibm_{name}.npz") as archive:
        observations, references = (
            archive[k][: settings.splits] for k in ("observations", "reference")
        )
    seconds, sample = timed(partial(fit, task, *task.draw(size)))
    draws = [sample(row) for row in observations]
    scores = Parallel(-1)(delayed(c2st)(*pair) for pair in zip(references, draws))
    cells = {
        "Observations": len(scores),
        "C2ST": np.mean(scores),
        "Published": task.published[index],
        "Outside the prior (%)": 100 * (abs(np.concatenate(draws)) > task.reach).any(1).mean(),
        "Fit (s)": seconds,
    }
    return Row(f"{name}, {size:,} simulations", label, cells, {"c2st": scores})


def run(settings: Settings) -> Iterator[Row]:
    if settings.quick or settings.data is None:
        raise Skipped("every task, since each needs --data and has no quick mode")
    peers.require("sklearn")
    for name in filter(settings.wants, TASKS):
        if not (settings.data / f"sbibm_{name}.npz").exists():
            raise Skipped(f"{name}, for want of a file in the data folder")
        fits = {"cemjax": ensemble, "Mixture density network": density_network}
        fits |= {"cemjax on learnt features": on_learnt_features} if name == "slcp" else {}
        for size in SIZES:
            yield from (compare(name, size, *each, settings) for each in fits.items())
