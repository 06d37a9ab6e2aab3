"""One detection job, from sources to written results: what the `detect` command does.

summary = run_job(JobOptions(["images/"], model=Path("best.onnx"), out=Path("results.jsonl")))
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipeline.job.options import JobOptions

if TYPE_CHECKING:
    from pipeline.job.run import run_job
    from pipeline.job.summary import JobObserver, JobSummary

__all__ = ["JobObserver", "JobOptions", "JobSummary", "run_job"]


def __getattr__(name: str) -> Any:
    """Import the rest on first use, so that the command line can read the options without waiting for NumPy."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "run" if name == "run_job" else "summary"
    return getattr(import_module(f"pipeline.job.{module}"), name)
