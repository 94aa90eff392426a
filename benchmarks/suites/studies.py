"""What a script that fits many things waits for: compiling, and an answer to Ctrl-C."""

import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

import cemjax
from benchmarks.records import Row
from benchmarks.settings import ROOT, Settings, Skipped
from benchmarks.synthetic import SMALL
from benchmarks.timing import in_new_process, interleave, raw, timed

PREAMBLE = """
import json, jax, cemjax
from benchmarks.synthetic import SMALL, Shape
from benchmarks.timing import timed
x, y = SMALL.draw()
"""
WIDTHS = """
def study(x, y):
    return cemjax.predict(cemjax.fit(0, x, y, 4).model, x).mean()
tables = [Shape(700, width, 1, 4).draw(width) for width in range(2, 26)]
print(json.dumps([timed(lambda: study(*table))[0] for table in tables]))
"""
FIRST_CALLS = {
    "fit": "cemjax.fit(0, x, y, 4)",
    "cross_validate, 5 folds": "cemjax.cross_validate(0, x, y, 4)",
    "bootstrap, 10 resamples": "cemjax.bootstrap(0, model, x, y, 10)",
    "bootstrap, 200 resamples": "cemjax.bootstrap(0, model, x, y, 200)",
}
INTERRUPTED = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
xs, ys = Shape(60_000, 24, 1, 16).draw_many(2)
print(flush=True)
while True:
    {call}
"""
LONG_CALLS = {
    "fit_many": "cemjax.fit_many(0, xs, ys, 16, tol=0)",
    "fit_ensemble": "cemjax.fit_ensemble(0, xs[0], ys[0])",
}


def first_calls(repeats: int) -> Iterator[Row]:
    script = (
        PREAMBLE + "model = cemjax.initialize(0, x, y, 4, n_init=1)\nprint(timed(lambda: {})[0])"
    )
    rounds = [
        [in_new_process(script.format(call))[1] for call in FIRST_CALLS.values()]
        for _ in range(repeats)
    ]
    medians = [statistics.median(times) for times in zip(*rounds)]
    for label, seconds in zip(FIRST_CALLS, medians):
        yield Row(
            "In a new process", label, {"Seconds": seconds, "In first fits": seconds / medians[0]}
        )


def compile_seconds(n_rows: int) -> float:
    x, y = (jax.ShapeDtypeStruct((n_rows, width), "float32") for width in (4, 1))
    jax.clear_caches()
    return timed(lambda: jax.jit(partial(cemjax.fit, 0, n_components=8)).lower(x, y).compile())[0]


def seconds_to_exit(call: str, delay: float) -> float:
    command = [sys.executable, "-W", "ignore", "-c", PREAMBLE + INTERRUPTED.format(call=call)]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as child:
        assert child.stdout is not None
        child.stdout.readline()
        time.sleep(delay)
        child.send_signal(signal.SIGINT)
        return timed(child.wait)[0]


def run(settings: Settings) -> Iterator[Row]:
    if settings.quick:
        raise Skipped("all of it, since it measures compiling and has no quick mode")
    yield from first_calls(settings.repeats)
    _, times = in_new_process(PREAMBLE + WIDTHS)
    cells = {"Seconds": sum(times), "In first fits": sum(times) / times[0]}
    yield Row("In a new process", "A fit and a query on each of 24 widths", cells, {"each": times})

    for n_rows in (10**3, 10**6):
        yield Row("Compiling jit(fit)", f"{n_rows:,} rows", {"Seconds": compile_seconds(n_rows)})

    x, y = SMALL.draw()
    for label, n_init in ("One start", 1), ("Default", None):

        def fit(x: jax.Array, y: jax.Array, n_init: int | None = n_init) -> cemjax.FitResult:
            return cemjax.fit(0, x, y, SMALL.n_components, n_init=n_init)

        calls: dict[str, Any] = {"Eager": fit, "Under jit": jax.jit(fit)}
        timings = interleave({name: partial(call, x, y) for name, call in calls.items()}, 31)
        cells = {f"{name} (ms)": each.median(1e-3) for name, each in timings.items()}
        yield Row(f"A warm fit, {SMALL}", label, cells, raw(timings))

    for label, call in LONG_CALLS.items():
        waits = [seconds_to_exit(call, delay) for delay in (6, 12, 18)]
        cells = {"Longest of three (s)": max(waits)}
        yield Row("From Ctrl-C to exit", label, cells, {"waits": waits})
