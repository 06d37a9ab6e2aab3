"""One run of `detect`: whatever can be refused is refused before any file changes."""

import argparse
import hashlib
import logging
import os
import sys
import warnings
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline import sources
from pipeline.backends import describe
from pipeline.backends.request import thresholds_for, wanted_classes
from pipeline.detector import Detector
from pipeline.errors import PipelineError
from pipeline.files import sha256
from pipeline.job.report import Report
from pipeline.models.discover import model_for
from pipeline.models.files import CHECKPOINT_SUFFIXES, ENGINE_SUFFIXES, export_again
from pipeline.outputs import folders, formats
from pipeline.results import Failure, Result
from pipeline.spec import MAX_CANDIDATES, Spec, sidecar_path
from pipeline.text import counted
from pipeline.video import is_live, is_video, public_name

log = logging.getLogger("pipeline")
_THRESHOLDS = ("conf", "iou", "max_det", "agnostic")
_DETECTOR_OPTIONS = (*_THRESHOLDS, "classes", "batch", "bit_depth", "decoder")
_NEVER_RESULTS = (*sources.IMAGE_SUFFIXES, *CHECKPOINT_SUFFIXES, *ENGINE_SUFFIXES, ".onnx")


class Job:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.out: Path | None = None if args.out in (None, Path("-")) else args.out
        self.format: str = args.format or ("csv" if self.out and self.out.suffix.lower() == ".csv" else "jsonl")
        self.spread = args.ray is not None or args.device == "all" or isinstance(args.device, list)
        self.listing = sources.find(args.sources)
        self.paths = [entry for entry in self.listing.inputs if isinstance(entry, str)]
        self.videos = list(filter(is_video, self.paths))
        self.live = any(map(is_live, self.videos))
        self.remote = [source for source in args.sources if _is_remote(source)]
        self._check_inputs()
        self.model = model_for("detect", args.model, args.device)
        self._check_output()

    def _check_inputs(self) -> None:
        args = self.args
        if self.remote and not self.spread:
            name = self.remote[0].partition("://")[0]
            raise PipelineError(f"{name}:// sources are read through Ray. Add --device all or --ray ADDRESS.")
        if self.remote and (args.draw or args.resume or self.format == "yolo"):
            raise PipelineError("--draw, --resume and --format yolo need local files. Mount the store, or omit them.")
        if self.spread and self.videos and args.draw:
            raise PipelineError("video is drawn on one device only. Leave out --draw, or --ray and further devices.")
        if self.live and args.resume:
            raise PipelineError("a stream or webcam cannot be resumed. Leave out --resume and name a new --out.")
        if not any(os.path.lexists(path) or sources.is_url(path) for path in self.paths):
            named = ", ".join(args.sources[:3]) + ", ..." * (len(args.sources) > 3)
            causes = [entry.error for entry in self.listing.inputs if isinstance(entry, Failure)]
            cause = causes[0] if causes else "no such file or folder" if self.paths else "Name another folder"
            raise PipelineError(f"found no image or video in {named}: {cause}")
        if args.stride > 1 and not (self.videos or self.remote):
            raise PipelineError("--stride skips frames of a video, and the sources hold none. Leave it out.")

    def _check_output(self) -> None:
        out = self.out
        if self.format == "yolo":
            if out is None:
                raise PipelineError("--format yolo writes a file per image. Name a folder for them with --out.")
        elif out and out.is_dir():
            raise PipelineError(f"--out {out} is a folder. Name a file, such as {out / f'results.{self.format}'}.")
        elif out and self.args.draw and self.args.draw.resolve().is_relative_to(out.resolve()):
            raise PipelineError(f"--out takes a file, and --draw needs {out} as a folder. Give them different names.")
        elif out and formats.is_regular(out):
            read = [sidecar_path(self.model), *(Path(path) for path in self.paths if path.endswith(out.name))]
            if out.name.lower().endswith(_NEVER_RESULTS) or is_video(out.name):
                raise PipelineError(f"--out takes results, and {out} is named like an input. For pictures, use --draw.")
            if out.exists() and any(path.exists() and out.samefile(path) for path in read):
                raise PipelineError(f"--out {out} would overwrite an input. Name another file.")

    @cached_property
    def relative(self) -> dict[str, str]:
        return folders.relative_names(self.args.sources, self.paths)

    def run(self) -> int:
        args, options = self.args, {name: getattr(self.args, name) for name in _DETECTOR_OPTIONS}
        warnings.filterwarnings("ignore", module=r"PIL\.")  # about metadata; damaged pixels raise
        show = self.out is None and args.format is None and sys.stdout.isatty()
        with ExitStack() as stack:
            if self.spread:
                spec, backend = describe(self.model), None
            else:
                detector = stack.enter_context(Detector(self.model, device=args.device, **options))
                spec, backend = detector.spec, detector.backend
            path = self.out / formats.ERRORS_FILE if self.out and self.format == "yolo" else self.out
            output = stack.enter_context(formats.Output(path, self._description(spec), args.resume, self.live))
            inputs = output.progress.remaining(self.listing.inputs)
            if args.resume:
                done = len(self.listing.inputs) - len(inputs)
                log.info("Resuming: %s done, %s to go", counted(done, "input"), f"{len(inputs):,}")

            if self.spread:
                results = self._on_cluster(inputs, options)
            else:
                if len(inputs) > 8 * detector.batch or self.videos:
                    detector.warm_up()
                results = detector.stream(inputs, stride=args.stride, keep_frames=bool(args.draw))
            if isinstance(results, Generator):
                stack.enter_context(closing(results))
            if args.draw:
                results = stack.enter_context(closing(self._drawn(results)))
            if not show:
                output.begin(self._writer(spec), shield_stdout=bool(self.videos) or self.spread)

            total = None if self.videos or self.remote else len(inputs)
            recorded = not show and (self.format != "coco" or self._errors is not None)
            bar = show or self.out is not None or not sys.stdout.isatty()  # it would run into records on the terminal
            with Report(total, show, recorded, bar) as report:
                for result in results:
                    if not show:
                        output.write(result)
                    report.add(result)
        report.summarise(backend, self.listing.passed_over)
        return self._conclude(report, spec, len(output.progress.failures), show)

    def _on_cluster(self, inputs: list[str | Failure], options: dict[str, Any]) -> Iterator[Result]:
        from pipeline import cluster

        devices = [self.args.device] if isinstance(self.args.device, int) else self.args.device
        return cluster.stream(inputs, self.model, options, devices, self.args.ray, stride=self.args.stride)

    def _description(self, spec: Spec) -> dict[str, Any]:
        """All that shapes the records, which a resumed job must share. Batch size and device are free to change."""
        args = self.args
        asked = {name: getattr(args, name) for name in _THRESHOLDS}
        limits = asdict(thresholds_for(spec, self.model, spec.tail != "runtime", **asked))
        wanted = wanted_classes(spec.names, args.classes)
        named = b"\0".join(os.fsencode(public_name(source)) for source in args.sources)
        return {
            "model": sha256(self.model) if self.out else None,
            "list of sources": hashlib.sha256(named).hexdigest(),
            "working folder": None if all(map(os.path.isabs, args.sources)) else str(Path.cwd()),
            **{f"--{name.replace('_', '-')}": value for name, value in limits.items()},
            "--classes": "all" if wanted.all() else wanted.nonzero()[0].tolist(),
            "--stride": args.stride,
            "--bit-depth": args.bit_depth,
            "--decoder": args.decoder,
            "--format": self.format,
            "--draw": args.draw and str(args.draw.resolve()),
        }

    def _drawn(self, results: Iterator[Result]) -> Generator[Result, None, None]:
        from pipeline.outputs.drawing.files import Drawings

        args, names = self.args, folders.drawing_names(self.relative)
        folders.claim(args.draw, names.values(), self.paths, "--draw")
        return Drawings(args.draw, names, args.bit_depth, args.stride).draw(results)

    @cached_property
    def _errors(self) -> Path | None:
        """Where error records go."""
        if self.out and self.format == "coco":
            return self.out.with_name(f"{self.out.name}.errors.jsonl") if formats.is_regular(self.out) else None
        return self.out / formats.ERRORS_FILE if self.out and self.format == "yolo" else self.out

    def _writer(self, spec: Spec) -> formats.JsonLines:
        if self.out and self.format == "yolo":
            own = (formats.CLASSES_FILE, formats.ERRORS_FILE)
            names = folders.label_names(self.relative, own)
            folders.claim(self.out, [*own, *names.values()], self.paths, "--out")
            return formats.YoloLabels(spec, self.out, names)
        if self.format == "coco":
            return formats.Coco(spec, {} if self.remote else folders.image_ids(self.relative), self._errors)
        return formats.Csv(spec) if self.format == "csv" else formats.JsonLines()

    def _conclude(self, report: Report, spec: Spec, failed_before: int, show: bool) -> int:
        if places := dict.fromkeys(str(place) for place in (self.out, self.args.draw) if place):
            log.info("Wrote %s", " and ".join(places))
        if report.truncated:
            log.warning(
                'warning: in %s the model\'s list was full, so objects that score low may be missing ("truncated" '
                "in the record). %s",
                counted(report.truncated, "result"),
                self._more_room(spec),
            )
        if failed := report.failed + failed_before:
            where = (
                "above" if show or (self.format == "coco" and not self._errors) else f"in {self._errors or 'stdout'}"
            )
            log.warning("%s failed; the reasons are %s", counted(failed, "input"), where)
        return 1 if failed else 0

    def _more_room(self, spec: Spec) -> str:
        crowded_out = spec.tail != "runtime" and self.args.classes  # other classes may have filled a baked list
        if not crowded_out and spec.candidates >= min(spec.anchors, MAX_CANDIDATES):
            return "Raise --conf, or cut crowded images into tiles."
        words = ["--nms", "runtime", "--max-det", min(MAX_CANDIDATES, 4 * spec.thresholds.max_det)]
        return f"Raise --conf, or make room: {export_again(self.model, *words)}"


def _is_remote(source: str) -> bool:
    return "://" in source and not is_live(source) and not os.path.lexists(source)
