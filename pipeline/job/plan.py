"""A job's inputs and model, and all that can be refused before the model is loaded."""

import hashlib
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline import sources, video
from pipeline.backends.request import thresholds_for, wanted_classes
from pipeline.errors import PipelineError, option
from pipeline.files import is_regular, sha256
from pipeline.job.options import JobOptions
from pipeline.models.discover import model_for
from pipeline.models.files import CHECKPOINT_SUFFIXES, ENGINE_SUFFIXES
from pipeline.outputs.folders import InputNames
from pipeline.results import Failure
from pipeline.spec import Spec, Thresholds

_INPUT_SUFFIXES = (*sources.IMAGE_SUFFIXES, *video.SUFFIXES, *CHECKPOINT_SUFFIXES, *ENGINE_SUFFIXES, ".onnx")


class JobPlan:
    """Lists the inputs and chooses the model. Raises `PipelineError` for options that do not go together."""

    def __init__(self, options: JobOptions) -> None:
        self.options = options
        self.listing = sources.find(options.sources)
        self.paths = [entry for entry in self.listing.inputs if isinstance(entry, str)]
        videos = list(filter(video.is_video, self.paths))
        self.has_video = bool(videos)
        self.is_live = any(map(video.is_live, videos))
        self.stores = list(filter(_is_in_object_store, options.sources))
        # The objects in a store are listed only on the cluster, and keep their URIs as names.
        self.names = InputNames(options.sources, [] if self.stores else self.paths)
        self._check_inputs()
        self.model = model_for("detect", options.model, options.device, inputs=options.sources)
        self._check_out()

    def check_anything_to_read(self) -> None:
        """Refuse a job none of whose sources exists."""
        if any(os.path.lexists(path) or sources.is_url(path) for path in self.paths):
            return
        named = ", ".join(map(video.public_name, self.options.sources[:3]))
        if len(self.options.sources) > 3:
            named += ", ..."
        failures = [entry for entry in self.listing.inputs if isinstance(entry, Failure)]
        if failures:
            cause = failures[0].error
        elif self.paths:
            cause = "no such file or folder"
        else:
            cause = "Name another folder"
        raise PipelineError(f"found no image or video in {named}: {cause}")

    def thresholds(self, spec: Spec) -> Thresholds:
        """The thresholds that the job runs with."""
        return thresholds_for(spec, self.model, spec.tail != "runtime", **self.options.thresholds())

    def description(self, spec: Spec) -> dict[str, Any]:
        """All that shapes the records, which a resumed job must share. Batch size and device are free to change."""
        options = self.options
        wanted = wanted_classes(spec.names, options.classes)
        named = b"\0".join(os.fsencode(video.public_name(source)) for source in options.sources)
        all_absolute = all(map(os.path.isabs, options.sources))
        return {
            "model": sha256(self.model),
            "list of sources": hashlib.sha256(named).hexdigest(),
            "working folder": None if all_absolute else str(Path.cwd()),
            **asdict(self.thresholds(spec)),
            "classes": "all" if wanted.all() else wanted.nonzero()[0].tolist(),
            "stride": options.stride,
            "bit_depth": options.bit_depth,
            "decoder": options.decoder,
            "format": options.format_name,
            "draw": options.draw and str(options.draw.resolve()),
        }

    def _check_inputs(self) -> None:
        options = self.options
        draw = option("draw")
        resume = option("resume", True)
        if self.stores and not options.uses_ray:
            scheme = self.stores[0].partition("://")[0]
            fix = f"Add {option('device', 'all')} or {option('ray', 'ADDRESS')}"
            raise PipelineError(f"{scheme}:// sources are read through Ray. {fix}.")
        if self.stores and (options.draw or options.resume or options.format_name == "yolo"):
            local_only = f"{draw}, {resume} and {option('format', 'yolo')}"
            raise PipelineError(f"{local_only} need local files. Mount the store, or omit them.")
        if options.uses_ray and self.has_video and options.draw:
            fix = f"Leave out {draw}, or {option('ray')} and further devices"
            raise PipelineError(f"video is drawn on one device only. {fix}.")
        if self.is_live and options.resume:
            fix = f"Leave out {resume} and name a new {option('out')}"
            raise PipelineError(f"a stream or webcam cannot be resumed. {fix}.")
        if options.resume:
            return  # inputs that are done may have been moved since
        self.check_anything_to_read()
        self.check_stride()

    def check_stride(self) -> None:
        """Refuse a stride that has nothing to act on."""
        if self.options.stride > 1 and not (self.has_video or self.stores):
            raise PipelineError(f"{option('stride')} skips frames of a video, and the sources hold none. Leave it out.")

    def _check_out(self) -> None:
        options = self.options
        out = options.out
        name = option("out")
        if options.format_name == "yolo":
            if out is None:
                raise PipelineError(f"YOLO labels are a file for each image. Name a folder for them with {name}.")
            return
        if options.resume and not (out and (is_regular(out) or out.is_dir())):
            raise PipelineError(
                f"{option('resume', True)} needs {name} with an ordinary file. Name the one that the job wrote to."
            )
        if out is None:
            return
        if out.is_dir():
            raise PipelineError(f"{out} is a folder. Name a file, such as {out / f'results.{options.format_name}'}.")
        if options.draw and options.draw.resolve().is_relative_to(out.resolve()):
            clash = f"{name} takes a file, and {option('draw')} needs {out} as a folder"
            raise PipelineError(f"{clash}. Give them different names.")
        if is_regular(out) and out.name.lower().endswith(_INPUT_SUFFIXES):
            fix = f"For pictures, use {option('draw')}"
            raise PipelineError(f"{name} takes results, and {out} is named like an input. {fix}.")


def _is_in_object_store(source: str) -> bool:
    return "://" in source and not video.is_live(source) and not os.path.lexists(source)
