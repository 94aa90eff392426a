"""Run benchmark suites, and render the published results into the docs."""

import argparse
import os
import sys
from pathlib import Path

from benchmarks.settings import PUBLISHED, ROOT, Settings
from benchmarks.suites import SUITES


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"{', '.join(SUITES)}; by default all")
    add("--quick", action="store_true", help="tiny sizes, to check that the suites work")
    add("--data", type=Path, metavar="DIR", help="a folder of real data sets")
    add("--sets", nargs="+", default=[], metavar="NAME", help="only these; keeps the others' rows")
    add("--splits", type=int, metavar="K", help="only the first K splits of each data set")
    add("--peer-limit", type=float, metavar="SECONDS", help="cut NGBoost short in ensemble_speed")
    add("--out", type=Path, metavar="DIR", default=ROOT / "build" / "benchmarks",
        help="where the JSON goes; by default build/benchmarks")  # fmt: skip
    add("--render", action="store_true", help="rewrite the docs from benchmarks/results")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"no suite is named {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if options.quick and options.out.resolve() == PUBLISHED:
        parser.error("--quick measures nothing, so it cannot write the published results")
    if options.data and not any(options.data.glob("*.csv")):
        parser.error(f"--data: {options.data} holds no .csv file")
    if options.splits is not None and options.splits < 1:
        parser.error("--splits must be at least 1")
    return options


def prepare_environment(quick: bool) -> None:
    """These are read when NumPy and JAX are imported, here and in child processes."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they can hold peers to slow kernels
        os.environ.pop(name, None)
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    if quick:
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"


def main() -> int:
    options = parse()
    prepare_environment(options.quick)
    from benchmarks import render, runner

    settings = Settings(
        options.quick, options.data, tuple(options.sets), options.splits, options.peer_limit
    )
    names = options.suites or ([] if options.render else SUITES)
    failed = [name for name in names if not runner.run(name, settings, options.out)]
    if options.render:
        render.publish(PUBLISHED, ROOT / "docs")
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return len(failed)


if __name__ == "__main__":
    sys.exit(main())
