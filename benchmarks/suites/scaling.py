"""How time and peak memory grow with the number of rows."""

import itertools
import json
from collections.abc import Iterator
from functools import partial

import cemjax
from benchmarks import machine
from benchmarks.records import Row
from benchmarks.settings import Settings
from benchmarks.synthetic import BLOCK, SMALL, SMALL_ITERATIONS, Shape
from benchmarks.timing import in_new_process, interleave, raw

SHAPE = Shape(BLOCK, 4, 1, 8)


def print_peak(streams: bool, n_rows: int) -> None:
    """What a child process runs. A stream repeats one block, since only its length matters."""
    if streams:
        block = SHAPE._replace(n_rows=min(n_rows, BLOCK)).draw()
        batches = partial(itertools.repeat, block, -(-n_rows // BLOCK))
        result = cemjax.fit_stream(0, batches, SHAPE.n_components, max_iter=2, progress=False)
    else:
        x, y = SHAPE._replace(n_rows=n_rows).draw()
        result = cemjax.fit(0, x, y, SHAPE.n_components, max_iter=2, progress=False)
    result.log_likelihood.block_until_ready()
    print(json.dumps(machine.peak_megabytes()))


def memory(title: str, streams: bool, counts: list[int]) -> Iterator[Row]:
    measured: list[tuple[float, float]] = []
    for n_rows in counts:
        script = f"from {__name__} import print_peak; print_peak({streams}, {n_rows})"
        _, peak = in_new_process(script)
        data = 4 * n_rows * (SHAPE.n_inputs + SHAPE.n_outputs) / 1e6
        cells = {"Data (MB)": data, "Peak (MB)": peak}
        if measured and peak:
            growth = (peak - measured[-1][1]) / (data - measured[-1][0])
            cells["Added peak / added data"] = growth
        measured.append((data, peak))
        yield Row(title, f"{n_rows:,} rows", cells)


def run(settings: Settings) -> Iterator[Row]:
    counts = [10**5, 10**6, 10**7]
    shapes = settings.choose([SHAPE._replace(n_rows=count) for count in counts], [SMALL])
    fit = partial(cemjax.fit, 0, max_iter=SMALL_ITERATIONS, tol=0, progress=False)
    runs = {str(shape): partial(fit, *shape.draw(), shape.n_components) for shape in shapes}
    for shape, timing in zip(shapes, interleave(runs, settings.repeats).values()):
        n_passes = int(timing.output.n_passes)
        cells = {
            "For each pass (ms)": timing.median(n_passes / 1e3),
            "For each pass and row (ns)": timing.median(n_passes * shape.n_rows / 1e9),
        }
        yield Row("Time of fit", str(shape), cells, raw({"cemjax": timing}))
    yield from memory("Memory of fit", False, settings.choose(counts, [500]))
    streamed = settings.choose([10 * count for count in counts], [500])
    yield from memory("Memory of fit_stream", True, streamed)
