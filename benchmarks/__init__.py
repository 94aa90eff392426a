"""The benchmark harness: `python -m benchmarks --help`, and docs/benchmarks.md."""
