"""Programs compiled for an H100 and counted, never run."""

from collections.abc import Iterator

from benchmarks import peers
from benchmarks.records import Row
from benchmarks.settings import Settings
from benchmarks.timing import in_new_process


def run(settings: Settings) -> Iterator[Row]:
    peers.require("jax_cuda12_plugin")
    _, report = in_new_process("from benchmarks.h100 import main; main()")
    for label, (waits, kernels, moved, scratch) in report.items():
        cells = {
            "Host waits": waits,
            "Kernels": kernels,
            "Moved (GB)": moved / 1e9,
            "Scratch (GB)": scratch / 1e9,
        }
        yield Row("Compiled, not timed", label, cells)
