"""Running a detection job. Whatever can be refused is refused before any file changes."""

import logging
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

from pipeline.backends import describe
from pipeline.detector import Detector
from pipeline.errors import PipelineError
from pipeline.files import is_regular
from pipeline.job.options import JobOptions
from pipeline.job.plan import JobPlan
from pipeline.job.summary import JobObserver, JobSummary, truncation_fix
from pipeline.outputs.folders import drawing_names
from pipeline.outputs.formats import FORMATS, FormatContext
from pipeline.outputs.owned import DrawingFolder
from pipeline.outputs.results_file import ResultsFile, ResultsStream
from pipeline.outputs.resume import Progress
from pipeline.results import Failure, Result
from pipeline.spec import Spec, sidecar_path
from pipeline.text import counted, printable

log = logging.getLogger("pipeline")
_BATCHES_WORTH_A_WARM_UP = 8


def run_job(options: JobOptions, *, stream: BinaryIO | None = None, observer: JobObserver | None = None) -> JobSummary:
    """Detect in all sources, and write the results and drawings that `options` asks for.

    An input that cannot be used gets an error record and costs no other. See `JobSummary.is_complete`.

    Args:
        options: what to do.
        stream: takes the results if `options.out` is None. Without either, none are written.
        observer: is told of each result.

    Raises:
        PipelineError: the job cannot be done, or would destroy a file. Earlier results are as they were.
        OSError: an output cannot be written.
    """
    if stream and options.out:
        raise PipelineError("results go to a file or to a stream, not to both. Leave one out.")
    plan = JobPlan(options)
    with ExitStack() as resources:
        job = _Job(plan, resources)
        job.open_outputs(stream)
        job.run(observer or JobObserver())
    return job.summary


class _Job:
    """One run. What it opens is closed by `resources`."""

    def __init__(self, plan: JobPlan, resources: ExitStack) -> None:
        self._plan = plan
        self._options = plan.options
        self._resources = resources
        self._detector: Detector | None = None
        self._output: ResultsStream | None = None
        self._drawings: DrawingFolder | None = None
        self._drawing_names: dict[str, str] = {}
        self._progress = Progress(plan.listing.inputs)
        self._replaces_results = False
        self.summary = JobSummary(has_video=plan.has_video, passed_over=plan.listing.passed_over)
        self._spec = self._load_model()

    def _load_model(self) -> Spec:
        device = self._options.device
        if self._options.uses_ray or isinstance(device, list):
            return describe(self._plan.model)
        detector = Detector(self._plan.model, device=device, **self._options.detector_options())
        self._detector = self._resources.enter_context(detector)
        self.summary.backend = detector.backend
        return detector.spec

    def open_outputs(self, stream: BinaryIO | None) -> None:
        """Check every place that the job writes to, and find what is left to do. Changes no file."""
        options = self._options
        if options.out or stream:
            self._open_results(stream)
        if options.draw:
            self._drawing_names = drawing_names(self._plan.names.relative)
            self._drawings = DrawingFolder(options.draw, self._plan.names, options.overwrite)
            files = (entry for entry in self._progress.remaining if isinstance(entry, str))
            self._drawings.check_drawings(self._drawing_names, files)

    def _open_results(self, stream: BinaryIO | None) -> None:
        plan = self._plan
        options = self._options
        context = FormatContext(
            self._spec.names,
            self._spec.task,
            plan.names,
            options.out,
            options.overwrite,
            plan.has_video and bool(options.draw),
        )
        output_format = FORMATS[options.format_name](context)
        self.summary.records_errors = output_format.records_errors
        self.summary.errors_path = output_format.errors_path
        if output_format.path is None or not is_regular(output_format.path):
            name = str(output_format.path or "stdout")
            self._output = self._resources.enter_context(ResultsStream(output_format, stream, name, plan.is_live))
        else:
            file = ResultsFile(output_format, plan.description(self._spec), plan.is_live)
            self._output = self._resources.enter_context(file)
            if options.resume:
                self._resume(file)
            if not self._progress.resumed:
                named: list[str | Path] = [plan.model, sidecar_path(plan.model), *options.sources]
                file.check_replaceable(options.overwrite, named, plan.paths)
                self._replaces_results = file.holds_good_result()
        output_format.prepare(self._progress)

    def _resume(self, file: ResultsFile) -> None:
        progress = file.recover(self._plan.listing.inputs, self._options.sources, self._options.overwrite)
        if not progress.kept:
            self._plan.check_anything_to_read()
            self._plan.check_stride()
        self._progress = progress
        for step in progress.steps():
            self.summary.failed += step.error is not None
            self.summary.truncated += step.truncated
        to_go = f"{len(progress.remaining):,} to go"
        if progress.retried:
            to_go += f", with {counted(progress.retried, 'error')} to retry"
        log.info("Resuming: %s done, %s", counted(len(progress.kept), "input"), to_go)

    def run(self, observer: JobObserver) -> None:
        summary = self.summary
        if not (self._plan.has_video or self._plan.stores):
            summary.inputs = len(self._progress.remaining)
        results = self._detect(self._progress.remaining)
        if self._drawings:
            results = self._draw(self._drawings, results)
        observer.started(summary)
        start = time.perf_counter()
        if self._output:
            results = self._begin_output(self._output, results)

        output = self._output
        max_det = self._plan.thresholds(self._spec).max_det
        reached_max_det = summary.truncated > 0  # of an earlier run, the usual cause is assumed
        for result in results:  # 10,000 times a second
            if output:
                output.write(result)
            if isinstance(result, Failure):
                summary.failed += 1
            else:
                summary.objects += len(result.confidence)
                if result.frame is None:
                    summary.images += 1
                else:
                    summary.frames += 1
                if result.truncated:
                    summary.truncated += 1
                    reached_max_det |= len(result) >= max_det
            observer.add(result)

        summary.seconds = time.perf_counter() - start
        if summary.truncated:
            summary.truncation_fix = truncation_fix(self._plan, self._spec, reached_max_det)

    def _detect(self, inputs: list[str | Failure]) -> Iterator[Result]:
        options = self._options
        results: Iterator[Result]
        if self._detector is None:
            from pipeline import cluster

            devices = [options.device] if isinstance(options.device, int) else options.device
            results = cluster.stream(
                inputs, self._plan.model, options.detector_options(), devices, options.ray, stride=options.stride
            )
        else:
            if len(inputs) > _BATCHES_WORTH_A_WARM_UP * self._detector.batch or self._plan.has_video:
                self._detector.warm_up()
            results = self._detector.stream(inputs, stride=options.stride, keep_frames=bool(options.draw))
        if isinstance(results, Generator):
            self._resources.callback(results.close)
        return results

    def _draw(self, folder: DrawingFolder, results: Iterator[Result]) -> Iterator[Result]:
        from pipeline.outputs.drawing.files import Drawings

        self._resources.callback(folder.close)
        folder.open()
        drawings = Drawings(folder.path, self._drawing_names, self._options.bit_depth, self._options.stride)
        return folder.follow(self._resources.enter_context(closing(drawings.draw(results))))

    def _begin_output(self, output: ResultsStream, results: Iterator[Result]) -> Iterator[Result]:
        """Begin the output, but where that drops earlier results, only once there is something to take their place.

        Returns all the results, those that it had to wait for included.
        """
        first: list[Result] = []
        if self._progress.resumed:
            first += islice(results, 1)
        elif self._replaces_results:
            for result in results:
                first.append(result)
                if not isinstance(result, Failure):
                    break
            else:
                raise self._nothing_worked(first)
        output.begin()
        return chain(first, results)

    def _nothing_worked(self, failures: list[Result]) -> PipelineError:
        message = f"no input gave a result, so {self._options.out} is left as it was"
        if failures:
            message += printable(f". {failures[0].source}: {failures[0].error}")
        if len(failures) > 1:
            message += f" ({len(failures) - 1:,} more failed)"
        return PipelineError(message)
