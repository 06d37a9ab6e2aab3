"""Measuring speed: `benchmark.run_benchmark` takes a model and `BenchOptions`, and returns a `report.Report`."""
