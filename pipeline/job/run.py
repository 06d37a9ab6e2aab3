"""Running a detection job. Whatever can be refused is refused before any file changes."""

import logging
import math
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from pipeline.detector import Detector
from pipeline.errors import PipelineError, option
from pipeline.files import is_regular
from pipeline.job.model import RunningModel, describe_for_ray, ray_devices
from pipeline.job.options import JobOptions
from pipeline.job.plan import JobPlan
from pipeline.job.sequences import expected_results
from pipeline.job.summary import MOST_SHRINKING, JobObserver, JobSummary, truncation_fix
from pipeline.outputs.crops import Crops
from pipeline.outputs.drawing.folder import DrawingFolder
from pipeline.outputs.folders import drawing_names, source_of
from pipeline.outputs.formats import FORMATS, Format, FormatContext
from pipeline.outputs.pictures import PictureFolder, save_pictures
from pipeline.outputs.results_file import ResultsFile, ResultsStream
from pipeline.outputs.resume import Progress
from pipeline.results import Failure, Result
from pipeline.text import counted, printable
from pipeline.video import CameraLost

if TYPE_CHECKING:
    from pipeline.job.counting import Counting

log = logging.getLogger("pipeline")
_BATCHES_WORTH_A_WARM_UP = 8
_PICTURES_WORTH_THE_GPU = 256  # fewer are drawn on the CPU, which has no encoder to start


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


def _refusing_none(results: Iterator[Result], list_name: str) -> Iterator[Result]:
    """The results of a list that was not read beforehand, and may turn out to be empty."""
    first = next(results, None)
    if first is None:
        raise PipelineError(f"found no image or video in {list_name}: the list is empty")
    yield first
    yield from results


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
        self._pictures: list[PictureFolder] = []
        self._counting: Counting | None = None
        self._progress = Progress(plan.listing.inputs)
        self._replaces_results = False
        self._keeps_frames = False
        self.summary = JobSummary(passed_over=plan.listing.passed_over, is_live=plan.is_live)
        self.summary.has_video = plan.has_video or plan.file_list is not None
        self._model = describe_for_ray(plan) if plan.options.uses_ray else self._load_model()

    def _load_model(self) -> RunningModel:
        options = self._options
        assert not isinstance(options.device, list)
        detector = Detector(self._plan.model, device=options.device, **options.detector_options())
        self._detector = self._resources.enter_context(detector)
        self.summary.backend = detector.backend
        return RunningModel(detector.model, detector.spec, detector.thresholds)

    def open_outputs(self, stream: BinaryIO | None) -> None:
        """Check every place that the job writes to, and find what is left to do. Changes no file."""
        options = self._options
        plan = self._plan
        results = self._open_results(stream) if options.out or stream else None
        if options.has_regions:
            from pipeline.job.counting import Counting

            self._counting = Counting(plan, results, self._progress)
            self.summary.counts = self._counting.counts
        if options.crops:
            self._pictures.append(Crops(options.crops, self._model.spec.names, plan.names, options.overwrite))
        if not (self._pictures or options.draw):
            return
        self._keeps_frames = True
        files = [entry for entry in self._progress.remaining if isinstance(entry, str)]
        for pictures in self._pictures:
            pictures.check(list(map(source_of, files)))
        if options.draw:
            self._drawing_names = drawing_names(plan.names.relative)
            self._drawings = DrawingFolder(options.draw, plan.names, options.overwrite)
            self._drawings.check_drawings(self._drawing_names, files)

    def _format(self) -> Format:
        plan = self._plan
        options = self._options
        spec = self._model.spec
        context = FormatContext(
            class_names=spec.names,
            task=spec.task,
            inputs=plan.names,
            out=options.out,
            overwrite=options.overwrite,
            keeps_frames=plan.has_video and bool(options.draw or options.crops),
            has_video=plan.has_video,
            tracks=options.tracks,
            labels_only=plan.labels_only,
            keypoints=spec.extras // 3 if spec.task == "pose" else 0,
            draw=options.draw,
            bit_depth=options.bit_depth,
        )
        return FORMATS[options.format_name](context)

    def _open_results(self, stream: BinaryIO | None) -> Path | None:
        """Returns the file from which the job can be resumed, if there is one."""
        plan = self._plan
        options = self._options
        output_format = self._format()
        self.summary.records_errors = output_format.records_errors
        self.summary.errors_path = output_format.errors_path
        path = output_format.path
        if path is None or not is_regular(path):
            name = str(path or "stdout")
            self._output = self._resources.enter_context(ResultsStream(output_format, stream, name, plan.is_live))
            path = None
        else:
            description = plan.description(self._model.spec, self._model.thresholds, self._model.path)
            file = ResultsFile(output_format, description, plan.is_live)
            self._output = self._resources.enter_context(file)
            if options.resume:
                self._resume(file)
            if not self._progress.resumed:
                file.check_replaceable(options.overwrite, plan.named, plan.paths)
                self._replaces_results = file.holds_good_result()
        output_format.prepare(self._progress)
        if output_format.pictures:
            self._pictures.append(output_format.pictures)
        return path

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
        plan = self._plan
        summary = self.summary
        remaining = self._progress.remaining
        if not (plan.stores or plan.file_list):
            if not plan.has_video:
                summary.inputs = len(remaining)
            elif observer.shows_progress:
                summary.inputs = expected_results(remaining, self._options.stride)
        results = self._detect(remaining)
        if self._pictures:
            results = self._save_pictures(results)  # before drawing, which paints on a video's frames
        if self._drawings:
            results = self._draw(self._drawings, results)
        observer.started(summary)
        start = time.perf_counter()
        if self._output:
            results = self._begin_output(self._output, results)
        if self._counting:
            results = self._count(self._counting, results)
        try:
            self._write(results, observer)
        except KeyboardInterrupt:
            if self._counting and (plan.is_live or plan.file_list):  # which may have no other end
                self._counting.finish()
            raise
        summary.seconds = time.perf_counter() - start
        if plan.file_list and self._options.stride > 1 and not summary.frames:
            log.warning("warning: %s skips frames of a video, and the list held none", option("stride"))
        if self._counting:
            self._counting.finish()

    def _write(self, results: Iterator[Result], observer: JobObserver) -> None:
        summary = self.summary
        output = self._output
        file_list = self._plan.file_list
        spec = self._model.spec
        max_det = self._model.thresholds.max_det
        shrinking = math.inf if self._options.tile else MOST_SHRINKING
        widest = shrinking * spec.canvas.width
        tallest = shrinking * spec.canvas.height
        reached_max_det = summary.truncated > 0  # of an earlier run, the usual cause is assumed
        for result in results:  # 10,000 times a second
            if output:
                output.write(result)
                if file_list and (result.source == file_list.latest or getattr(result, "time", None) is not None):
                    output.flush()  # the next may be long in coming
            if not isinstance(result, Failure):
                summary.objects += len(result.confidence)
                if result.frame is None:
                    summary.images += 1
                else:
                    summary.frames += 1
                if result.width > widest or result.height > tallest:
                    summary.shrunk += 1
                if result.truncated:
                    summary.truncated += 1
                    reached_max_det |= len(result) >= max_det
            elif isinstance(result, CameraLost):
                summary.outages += 1
                if output:
                    output.flush()
            else:
                summary.failed += 1
            observer.add(result)
        if summary.truncated:
            summary.truncation_fix = truncation_fix(self._options, self._plan.model, spec, max_det, reached_max_det)

    def _detect(self, inputs: list[str | Failure]) -> Iterator[Result]:
        options = self._options
        file_list = self._plan.file_list
        keywords = {"stride": options.stride, **options.tracking_options()}
        results: Iterator[Result]
        if self._detector is None:
            from pipeline import cluster

            devices = ray_devices(options)
            results = cluster.stream(
                inputs, self._model.path, options.detector_options(), devices, options.ray, **keywords
            )
        elif (processes := self._camera_processes()) > 1:
            from pipeline.job import cameras

            self._detector.close()  # it has checked the options, and each process opens its own
            results = cameras.watch(self._plan.paths, processes, self._model, options)
        else:
            if len(inputs) > _BATCHES_WORTH_A_WARM_UP * self._detector.batch or self.summary.has_video:
                self._detector.warm_up()
            all_inputs = chain(inputs, file_list) if file_list else inputs
            keep_frames = self._keeps_frames and self._plan.has_video
            results = self._detector.stream(all_inputs, keep_frames=keep_frames, fps=options.fps, **keywords)
        if isinstance(results, Generator):
            self._resources.callback(results.close)
        if file_list and not inputs:
            return _refusing_none(results, file_list.name)
        return results

    def _camera_processes(self) -> int:
        if not self._plan.is_live or self._plan.need_for_one_process:
            return 1
        from pipeline.job import cameras

        return cameras.process_count(len(set(self._plan.paths)), self._model, self._options)

    def _save_pictures(self, results: Iterator[Result]) -> Iterator[Result]:
        for pictures in self._pictures:
            self._resources.callback(pictures.folder.close)
            pictures.folder.open()
        saving = save_pictures(results, self._pictures, self._options.bit_depth, self._plan.is_live)
        return self._resources.enter_context(closing(saving))

    def _count(self, counting: "Counting", results: Iterator[Result]) -> Iterator[Result]:
        counting.begin()
        for result in results:
            counting.add(result)
            yield result

    def _draw(self, folder: DrawingFolder, results: Iterator[Result]) -> Iterator[Result]:
        from pipeline.outputs.drawing.files import GPU_THREADS, Drawings

        self._resources.callback(folder.close)
        folder.open()
        options = self._options
        gpu_drawer = None
        is_large = len(self._progress.remaining) >= _PICTURES_WORTH_THE_GPU
        if self._detector and is_large and self._model.spec.task == "detect" and not options.tracks:
            gpu_drawer = self._detector.gpu_drawer(GPU_THREADS)
        names = self._drawing_names
        drawings = Drawings(folder.path, names, options.bit_depth, options.stride, folder.note_picture, gpu_drawer)
        return self._resources.enter_context(closing(drawings.draw(results)))

    def _begin_output(self, output: ResultsStream, results: Iterator[Result]) -> Iterator[Result]:
        """Begin the output, but where that drops earlier results, only once there is something to take their place.

        Returns all the results, those that it had to wait for included.
        """
        first: list[Result] = []
        if self._replaces_results:
            for result in results:
                first.append(result)
                if not isinstance(result, Failure):
                    break
            else:
                raise self._nothing_worked(first)
        elif self._progress.resumed or self._plan.file_list:
            first += islice(results, 1)
        output.begin()
        return chain(first, results)

    def _nothing_worked(self, failures: list[Result]) -> PipelineError:
        message = f"no input gave a result, so {self._options.out} is left as it was"
        if failures:
            message += printable(f". {failures[0].source}: {failures[0].error}")
        if len(failures) > 1:
            message += f" ({len(failures) - 1:,} more failed)"
        return PipelineError(message)
