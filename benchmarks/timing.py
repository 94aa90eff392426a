"""Timing: first calls apart from warm ones, contenders in turn, and always to completion."""

import dataclasses
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from benchmarks.settings import ROOT, Settings

Run = Callable[[], Any]


@dataclasses.dataclass
class Timing:
    """Seconds for one contender, and what it last returned. Empty if it was skipped."""

    first: float | None = None
    warm: list[float] = dataclasses.field(default_factory=list)
    output: Any = None

    def median(self, per: float = 1) -> float | None:
        """The median warm time, divided by `per`."""
        return statistics.median(self.warm) / per if self.warm else None


def forget_programs(settings: Settings) -> None:
    """Make the next calls cold. Quick mode measures nothing, and keeps what it has compiled."""
    if not settings.quick:
        jax.clear_caches()


def timed(run: Run) -> tuple[float, Any]:
    """The seconds until the output of `run` is ready, and that output."""
    start = time.perf_counter()
    output = jax.block_until_ready(run())
    return time.perf_counter() - start, output


def interleave(
    runs: Mapping[str, Run | None], repeats: int, settle: float = 0
) -> dict[str, Timing]:
    """A first call of each run, then `repeats` rounds of all, so that drift hits them alike.

    With `settle`, each run repeats untimed for that many seconds before it is timed, so that it
    does not pay for BLAS threads that the run before it left spinning.
    """
    timings = {name: Timing() for name in runs}
    present = [(run, timings[name]) for name, run in runs.items() if run is not None]
    for run, timing in present:
        timing.first, timing.output = timed(run)
    for _ in range(repeats):
        for run, timing in present:
            settled = time.perf_counter() + settle
            while settle and time.perf_counter() < settled:
                timed(run)
            seconds, timing.output = timed(run)
            timing.warm.append(seconds)
    return timings


def raw(timings: Mapping[str, Timing]) -> dict[str, Any]:
    return {name: {"first": each.first, "warm": each.warm} for name, each in timings.items()}


def in_new_process(script: str) -> tuple[float, Any]:
    """The seconds that a Python script takes, and the JSON on the last line that it prints."""
    command = [sys.executable, "-W", "ignore", "-c", script]
    seconds, output = timed(lambda: subprocess.check_output(command, cwd=ROOT, text=True))
    return seconds, json.loads(output.splitlines()[-1])
