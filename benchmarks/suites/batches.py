"""`fit_many` against a loop over scikit-learn, and its growth with the number of sets."""

import math
from collections.abc import Iterator

import numpy as np
from threadpoolctl import threadpool_limits

import cemjax
from benchmarks import peers
from benchmarks.records import Row, ratio
from benchmarks.settings import Settings
from benchmarks.synthetic import SMALL, SMALL_ITERATIONS
from benchmarks.timing import Run, interleave, raw
from cemjax._backend import hardware

QUICK_SETS = 8


def fit_many(xs: np.ndarray, ys: np.ndarray) -> Run:
    size, max_iter = SMALL.n_components, SMALL_ITERATIONS
    return lambda: cemjax.fit_many(
        0, xs, ys, size, n_init=1, max_iter=max_iter, tol=0, progress=False
    )


def _fit_each(sets: np.ndarray) -> None:
    mixture = peers.gaussian_mixture(SMALL.n_components, max_iter=SMALL_ITERATIONS, tol=0)
    with threadpool_limits(1):  # threads only slow fits this small
        for rows in sets:
            mixture.fit(rows)


def sklearn_loop(xs: np.ndarray, ys: np.ndarray, n_jobs: int) -> Run | None:
    """A process for each core, with an equal share of the sets. They outlive the first call."""
    if not peers.installed("sklearn"):
        return None
    from sklearn.utils.parallel import Parallel, delayed

    sets = np.concatenate([xs, ys], -1).astype(float)  # at this size, as fast as float32 and safer
    shares = np.array_split(sets, n_jobs)
    return lambda: Parallel(n_jobs, max_nbytes=None)(delayed(_fit_each)(each) for each in shares)


def run(settings: Settings) -> Iterator[Row]:
    n_sets = settings.choose(300, QUICK_SETS)
    xs, ys = SMALL.draw_many(n_sets)
    theirs = sklearn_loop(xs, ys, settings.choose(hardware.CPU.n_threads, 1))
    timings = interleave({"ours": fit_many(xs, ys), "loop": theirs}, settings.repeats)
    cold, warm, loop = timings["ours"].first, timings["ours"].median(), timings["loop"].median()
    break_even = None
    if cold and warm and loop:
        break_even = math.ceil(n_sets * (cold - warm) / (loop - warm)) if loop > warm else math.inf
    cells = {
        "Loop (s)": loop,
        "Warm (s)": warm,
        "Speed-up": ratio(loop, warm),
        "Cold (s)": cold,
        "Sets to break even, cold": break_even,
    }
    yield Row("Against scikit-learn", f"{n_sets} sets, {SMALL}", cells, raw(timings))

    counts = settings.choose([100, 1000, 10_000], [QUICK_SETS])
    runs = {f"{count:,} sets": fit_many(*SMALL.draw_many(count)) for count in counts}
    for count, (label, timing) in zip(counts, interleave(runs, settings.repeats).items()):
        cells = {"Warm (s)": timing.median(), "For each set (ms)": timing.median(count / 1e3)}
        yield Row("Growth", label, cells, raw({"ours": timing}))
