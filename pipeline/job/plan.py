"""A job's inputs and model, and all that can be refused before the model is loaded."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from pipeline import sources, video
from pipeline.backends.request import wanted_classes
from pipeline.classes import parse_conf
from pipeline.errors import PipelineError, option
from pipeline.files import is_regular, sha256
from pipeline.job.file_list import STDIN, FileList
from pipeline.job.options import JobOptions
from pipeline.job.sequences import in_frame_order, sequence_name
from pipeline.models.discover import model_for
from pipeline.models.files import CHECKPOINT_SUFFIXES, ENGINE_SUFFIXES
from pipeline.outputs.folders import InputNames
from pipeline.results import Failure
from pipeline.spec import Spec, Thresholds, sidecar_path
from pipeline.tiling.grid import Tiling, check_options

log = logging.getLogger("pipeline")

_SUFFIXES = {"jsonl": ".jsonl", "csv": ".csv", "coco": ".json", "coco-dataset": ".json", "mot": ".txt"}
_DATASETS = ("yolo", "coco-dataset")
_INPUT_SUFFIXES = (*sources.IMAGE_SUFFIXES, *video.SUFFIXES, *CHECKPOINT_SUFFIXES, *ENGINE_SUFFIXES, ".onnx")


class JobPlan:
    """Lists the inputs and chooses the model. Raises `PipelineError` for options that do not go together.

    Attributes:
        listing: the inputs that are known before the job starts.
        file_list: further inputs, which are read while it runs.
        named: the files and folders that the user named, which no output may replace.
    """

    def __init__(self, options: JobOptions) -> None:
        self.options = options
        self._check_values()
        self.listing = sources.find(options.sources)
        if options.tracks:
            self.listing.inputs = in_frame_order(self.listing.inputs)
        self.file_list = FileList(options.files_from) if options.files_from else None
        self._source_names = [video.public_name(source) for source in options.sources]
        if self.file_list:
            self._source_names.append(self.file_list.name)
            self._read_list_if_needed(self.file_list)
        self.paths = [entry for entry in self.listing.inputs if isinstance(entry, str)]
        self._videos = list(filter(video.is_video, self.paths))
        self.has_video = bool(self._videos)
        self.is_live = any(map(video.is_live, self._videos))
        self.stores = list(filter(_is_in_object_store, self.paths if options.files_from else options.sources))
        # The objects in a store are listed only on the cluster, and keep their URIs as names.
        self.names = InputNames(options.sources, [] if self.stores else self.paths)
        self._check_inputs()
        self._check_tracking()
        self._check_jobs()
        self.model = model_for("detect", options.model, options.device, inputs=options.sources or self._source_names)
        self.named: list[str | Path] = [self.model, sidecar_path(self.model), *options.sources]
        if options.files_from and options.files_from != STDIN:
            self.named.append(options.files_from)
        self._check_out()
        self._check_places_differ()

    def _read_list_if_needed(self, file_list: FileList) -> None:
        """Read the whole list now if outputs are named after all inputs together, or if the work is shared out."""
        options = self.options
        names_files = options.draw or options.crops or options.format_name not in ("jsonl", "csv")
        if not (names_files or options.resume or options.uses_ray):
            return
        if options.files_from == STDIN:
            log.info("Reading stdin to its end first, since these options need the whole list")
        self.listing.inputs += file_list
        self.file_list = None

    @property
    def labels_only(self) -> bool:
        """Whether a dataset is written without images. Labels with a track's number cannot be trained on."""
        options = self.options
        return options.labels_only or (options.tracks and options.format_name == "yolo") or self.frames_stay_on_ray

    @property
    def frames_stay_on_ray(self) -> bool:
        return self.options.uses_ray and self.has_video

    @property
    def need_for_one_process(self) -> str | None:
        """Why the sources cannot be shared out among processes, or None if they are cameras that can."""
        options = self.options
        if self.file_list or len(self.paths) < len(self.listing.inputs) or not all(map(video.is_live, self.paths)):
            return "not every source is known to be a camera"
        saves_frames = options.format_name in _DATASETS and not self.labels_only
        if options.draw or options.crops or saves_frames:
            return "drawings, crops and datasets need all frames in one process"
        if options.uses_ray:
            return "on Ray, each device has one process"
        if os.name != "posix":
            return "on Windows, a job has one process"
        return None

    def check_anything_to_read(self) -> None:
        """Refuse a job none of whose sources exists."""
        if self.file_list or any(os.path.lexists(path) or sources.is_url(path) for path in self.paths):
            return
        named = ", ".join(self._source_names[:3])
        if len(self._source_names) > 3:
            named += ", ..."
        failures = [entry for entry in self.listing.inputs if isinstance(entry, Failure)]
        if failures:
            cause = failures[0].error
        elif self.paths:
            cause = "no such file or folder"
        else:
            cause = "the list is empty" if self.options.files_from else "Name another folder"
        raise PipelineError(f"found no image or video in {named}: {cause}")

    def description(self, spec: Spec, thresholds: Thresholds, runnable: Path) -> dict[str, Any]:
        """All that shapes the records, which a resumed job must share. Batch size and device are free to change.

        `runnable` is the ONNX file or engine that runs the model.
        """
        options = self.options
        wanted = wanted_classes(spec.names, options.classes)
        named = b"\0".join(map(os.fsencode, self._source_names))
        all_absolute = all(map(os.path.isabs, options.sources)) and not options.files_from
        described = {
            "model": sha256(self.model if self.model.is_file() else runnable),
            "list of sources": hashlib.sha256(named).hexdigest(),
            "working folder": None if all_absolute else str(Path.cwd()),
            **asdict(thresholds),
            "classes": "all" if wanted.all() else wanted.nonzero()[0].tolist(),
            "stride": options.stride,
            "bit_depth": options.bit_depth,
            "decoder": options.decoder,
            "format": options.format_name,
            "draw": options.draw and str(options.draw.resolve()),
        }
        conf = parse_conf(options.conf)
        if conf.by_class or (options.tracks and str(conf)):  # a tracker reports weaker boxes unless conf is given
            described["conf"] = str(conf)
        # These are left out where they are not used, as in jobs from before there were such options.
        tiling = Tiling.from_options(spec.canvas, options.tile, options.tile_overlap)
        if tiling:
            described |= {"tile": tiling.size, "tile_overlap": tiling.overlap}
        further = {
            "crops": options.crops and str(options.crops.resolve()),
            "labels_only": options.labels_only,
            "track": options.tracks,
            "line": _as_text(options.line),
            "zone": _as_text(options.zone),
            "fps": options.fps,
        }
        return described | {name: value for name, value in further.items() if value}

    def _check_values(self) -> None:
        options = self.options
        parse_conf(options.conf)
        check_options(options.tile, options.tile_overlap)
        if options.tracks:
            from pipeline.tracking import Counts

            Counts(options.line, options.zone, options.fps)

    def _check_tracking(self) -> None:
        options = self.options
        if not options.tracks or self.file_list:
            return
        has_stills = len(self._videos) < len(self.paths)
        if options.uses_ray and has_stills:
            fix = f"Leave out {option('ray')} and further devices"
            raise PipelineError(f"on Ray, only video files that every machine has can be tracked. {fix}.")
        if options.fps is not None and self._videos and not has_stills:
            cause = f"{option('fps')} is the rate of a folder of frames, and videos have their own"
            raise PipelineError(f"{cause}. Leave it out.")
        if options.format_name == "mot" and (len(set(map(sequence_name, self.paths))) > 1 or len(self._videos) > 1):
            cause = "a MOTChallenge file holds one video or one folder of frames, and the sources hold more"
            raise PipelineError(f"{cause}. Run a job for each, or use {option('format', 'csv')}.")

    def _check_jobs(self) -> None:
        need = self.need_for_one_process if (self.options.jobs or 1) > 1 else None
        if need:
            raise PipelineError(f"{option('jobs')} shares cameras out among processes, but {need}. Leave it out.")

    def _check_places_differ(self) -> None:
        options = self.options
        for first, second in (
            ("crops", "out"),
            ("crops", "draw"),
            ("counts", "out"),
            ("counts", "draw"),
            ("counts", "crops"),
        ):
            one = getattr(options, first)
            other = getattr(options, second)
            if one and other and one.resolve() == other.resolve() and (one.is_dir() or is_regular(one)):
                raise PipelineError(f"{option(first)} and {option(second)} both name {one}. Give them different names.")

    def _check_inputs(self) -> None:
        options = self.options
        draw = option("draw")
        resume = option("resume", True)
        is_dataset = options.format_name in _DATASETS
        if self.stores and not options.uses_ray:
            scheme = self.stores[0].partition("://")[0]
            fix = f"Add {option('device', 'all')} or {option('ray', 'ADDRESS')}"
            raise PipelineError(f"{scheme}:// is no stream's scheme, and stores are read through Ray. {fix}.")
        if self.stores and (options.draw or options.crops or options.resume or is_dataset):
            local_only = f"{draw}, {option('crops')}, {resume} and the dataset formats"
            raise PipelineError(f"{local_only} need local files. Mount the store, or omit them.")
        if options.uses_ray and self.has_video and options.draw:
            fix = f"Leave out {draw}, or {option('ray')} and further devices"
            raise PipelineError(f"video is drawn on one device only. {fix}.")
        if self.frames_stay_on_ray and options.crops:
            fix = f"Leave out {option('crops')}, or {option('ray')} and further devices"
            raise PipelineError(f"video is cropped on one device only. {fix}.")
        if self.frames_stay_on_ray and is_dataset and not options.labels_only:
            log.warning("warning: on Ray, labels come without their images. To train on video, run on one device.")
        if self.is_live and options.resume:
            fix = f"Leave out {resume} and name a new {option('out')}"
            raise PipelineError(f"a stream or webcam cannot be resumed. {fix}.")
        if options.resume:
            return  # inputs that are done may have been moved since
        self.check_anything_to_read()
        self.check_stride()

    def check_stride(self) -> None:
        """Refuse a stride that has nothing to act on."""
        if self.options.stride > 1 and not (self.has_video or self.stores or self.file_list):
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
            raise PipelineError(
                f"{out} is a folder. Name a file, such as {out / f'results{_SUFFIXES[options.format_name]}'}."
            )
        for other, folder in (("draw", options.draw), ("crops", options.crops)):
            if folder and folder.resolve().is_relative_to(out.resolve()):
                clash = f"{name} takes a file, and {option(other)} needs {out} as a folder"
                raise PipelineError(f"{clash}. Give them different names.")
        if self.file_list and sources.starts_as_image(str(out)):
            raise PipelineError(f"{out} is an image, which the list may name as an input. Name another file.")
        if is_regular(out) and out.name.lower().endswith(_INPUT_SUFFIXES):
            fix = f"For pictures, use {option('draw')}"
            raise PipelineError(f"{name} takes results, and {out} is named like an input. {fix}.")


def _as_text(regions: Sequence[Any]) -> str:
    return " ".join(",".join(f"{number:.10g}" for number in np.ravel(region).astype(float)) for region in regions)


def _is_in_object_store(source: str) -> bool:
    scheme, separator, _ = source.partition("://")
    return bool(separator) and scheme.isalnum() and not video.is_live(source) and not os.path.lexists(source)
