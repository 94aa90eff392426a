"""Running one suite, and saving its rows as they come."""

import importlib
import time
import traceback
import warnings
from pathlib import Path

from benchmarks import machine, render
from benchmarks.records import Record
from benchmarks.settings import Settings, Skipped
from benchmarks.timing import forget_programs


def run(name: str, settings: Settings, folder: Path) -> bool:
    """Write `name`.json in `folder`, print its tables, and say whether it ran without error."""
    path, start, succeeded = folder / f"{name}.json", time.perf_counter(), True
    record = Record(machine.describe() | {"quick": settings.quick})
    if settings.sets and path.exists():
        earlier = Record.load(path)
        if earlier.environment | {"date": None} == record.environment | {"date": None}:
            record.rows = earlier.rows
    forget_programs(settings)  # so that a first call does not depend on the suites before it
    try:
        with warnings.catch_warnings():
            # Many fits here stop at max_iter on purpose. Where a status matters, it is shown.
            warnings.simplefilter("ignore")
            for row in importlib.import_module(f"benchmarks.suites.{name}").run(settings):
                record.add(row)
                record.save(path)
                print(f"[{name}, {time.perf_counter() - start:.0f} s] {row.label}", flush=True)
    except Skipped as reason:
        record.ending = f"Skipped: {reason}."
    except Exception as error:
        traceback.print_exc()
        record.ending, succeeded = f"Failed with {type(error).__name__}.", False
    if record.rows or not path.exists():  # a run that measured nothing erases nothing
        record.save(path)
    print(f"\n## {name}\n\n{render.markdown(record)}\n", flush=True)
    return succeeded
