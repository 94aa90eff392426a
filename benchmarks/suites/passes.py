"""The time for each pass of a whole `fit`, against one EM iteration of the peers."""

import statistics
from collections.abc import Iterator

import numpy as np

import cemjax
from benchmarks import machine, peers
from benchmarks.records import Row, ratio
from benchmarks.settings import Settings
from benchmarks.synthetic import SMALL, SMALL_ITERATIONS, Shape
from benchmarks.timing import interleave, raw

SHAPES = [
    Shape(200_000, 2, 1, 8),
    Shape(200_000, 8, 1, 16),
    Shape(50_000, 21, 7, 16),
    Shape(1_000_000, 2, 1, 4),
    Shape(40_000, 4, 2, 4),
    Shape(40_000, 8, 1, 64),
    Shape(40_000, 32, 8, 8),
]
SPEED_UP = "Speed-up over gmmx"


def operations(shape: Shape) -> int:
    """Those in the matrix products of every pass: logits, the gates' sums, and the experts'."""
    n_rows, inputs, outputs, size = shape
    features = (inputs + 1) * (inputs + 2) // 2
    return n_rows * size * (4 * features + 4 * outputs * (1 + inputs + outputs))


def compare(shape: Shape, settings: Settings, rate: float | None = None) -> Row:
    """`rate` is the machine's, if its share is wanted."""
    (x, y), size = shape.draw(), shape.n_components
    rows, max_iter = np.hstack([x, y]), settings.choose(80, SMALL_ITERATIONS)
    runs = {
        "cemjax": lambda: cemjax.fit(0, x, y, size, max_iter=max_iter, tol=0, progress=False),
        "gmmx": peers.gmmx_iterations(rows, size),
        "scikit-learn": peers.sklearn_iterations(rows, size),
    }
    timings = interleave(runs, settings.repeats)
    n_passes = int(timings["cemjax"].output.n_passes)
    counts = n_passes, peers.GMMX_ITERATIONS, peers.SKLEARN_ITERATIONS
    times = {name: timings[name].median(count / 1e3) for name, count in zip(runs, counts)}
    cells: dict[str, object] = {f"{name} (ms)": each for name, each in times.items()}
    cells[SPEED_UP] = ratio(times["gmmx"], times["cemjax"])
    if rate is not None:
        least_time = operations(shape) / (rate / 1e3)
        cells["Share of matmul rate (%)"] = ratio(100 * least_time, times["cemjax"])
    cells["First fit (s)"] = timings["cemjax"].first
    return Row("One pass", str(shape), cells, raw(timings) | {"n_passes": n_passes})


def run(settings: Settings) -> Iterator[Row]:
    rate, rows = machine.matmul_rate(settings.choose(2048, 128)), []
    for shape in settings.choose(SHAPES, [SMALL]):
        rows.append(compare(shape, settings, rate))
        yield rows[-1]
    ratios = [row.cells[SPEED_UP] for row in rows if row.cells[SPEED_UP]]
    mean = statistics.geometric_mean(ratios) if ratios else None
    yield Row("One pass", "Geometric mean", {SPEED_UP: mean})
    yield Row("Machine", "Float32 matmul", {"GFLOP/s": rate / 1e9})
