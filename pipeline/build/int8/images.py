"""The calibration images: which ones, in which order, and running a graph on them."""

import hashlib
import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import numpy as np
import onnx

from pipeline.build.int8.options import ADVISED_IMAGES, LEAST_IMAGES, Progress
from pipeline.build.pictures import list_media, spread_frames
from pipeline.errors import ImageError, PipelineError, option
from pipeline.geometry import letterbox
from pipeline.graph.inference import open_session
from pipeline.images import decode
from pipeline.spec import INPUT, Canvas, Spec
from pipeline.text import counted

log = logging.getLogger("pipeline")

_FEW_IMAGES = 20  # fewer get a warning

Step = TypeVar("Step")


@contextmanager
def image_files(source: Path, limit: int, canvas: Canvas) -> Iterator[list[str]]:
    """The paths of a source's images, or else of up to `limit` frames of its videos, which last as long as the block.

    Beside enough images, videos are passed over: hundreds of frames of one scene would outweigh the rest.
    """
    media = list_media(source)
    if not media.videos or len(media.images) >= ADVISED_IMAGES:
        if media.videos:
            log.info("%s has enough images, so its videos are left out", source)
        yield media.images
        return
    log.info("Reading %s for frames to calibrate on", counted(len(media.videos), "video"))
    with TemporaryDirectory(prefix="pipeline-frames-") as folder:
        room = max(1, limit - len(media.images))
        yield media.images + spread_frames(media.videos, room, canvas, Path(folder))


def choose(files: Sequence[str], folder: Path, limit: int) -> dict[str, str]:
    """Up to `limit` distinct, readable images among the `files` of a source: their paths by content hash.

    They are in the order of the hashes. So names decide nothing in a folder that is taken whole, and no copy of a
    calibration image is held out.
    """
    paths = list(files)
    random.Random(0).shuffle(paths)  # neighbours by name are often frames of one scene
    chosen: dict[str, str] = {}
    faults = []
    for path in paths:
        if len(chosen) == limit:
            log.info(
                "Taking %d of the %d images in %s (%s changes that)", limit, len(paths), folder, option("calib_images")
            )
            break
        try:
            data = decode.read(path)
            digest = hashlib.sha256(data).hexdigest()
            if digest not in chosen:
                decode.decode(data)
                chosen[digest] = path
        except ImageError as error:
            faults.append(f"{path}: {error}")

    if faults:
        log.warning("warning: left out %d unreadable calibration image(s), such as %s", len(faults), faults[0])
    if len(chosen) < LEAST_IMAGES:
        raise PipelineError(
            f"{folder} holds {len(chosen)} distinct, readable image(s), and INT8 needs at least {LEAST_IMAGES}. "
            f"Give {option('calib')} a folder of {ADVISED_IMAGES} or more, like those that the model will see."
        )
    if len(chosen) < _FEW_IMAGES:
        log.warning(
            "warning: %d images give rough ranges and a rough check; %d are advised", len(chosen), ADVISED_IMAGES
        )
    return dict(sorted(chosen.items()))


def reporting(steps: Sequence[Step], stage: str, progress: Progress) -> Iterator[Step]:
    """Yield the steps, and tell `progress` of each when the next is asked for."""
    for done, step in enumerate(steps):
        progress(stage, done, len(steps))
        yield step
    progress(stage, len(steps), len(steps))


def run(
    model: onnx.ModelProto, spec: Spec, paths: Iterable[str], inner: Sequence[str] = ()
) -> Iterator[dict[str, np.ndarray]]:
    """Run a graph. Yields for each image its outputs and its `inner` tensors by name, without the batch axis."""
    session = open_session(_with_outputs(model, inner))
    names = [*(output.name for output in model.graph.output), *inner]
    batch_size = spec.fixed_batch or 1
    for batch in _batches((_network_input(path, spec) for path in paths), batch_size):
        padding = [batch[-1]] * (batch_size - len(batch))
        feed = {INPUT: np.stack(batch + padding)}
        tensors = dict(zip(names, session.run(names, feed), strict=True))
        if INPUT in tensors:  # some versions hand the input back as a view that does not keep it alive
            tensors[INPUT] = feed[INPUT]
        for row in range(len(batch)):
            yield {name: tensor[row] for name, tensor in tensors.items()}


def _with_outputs(model: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return copy


def _batches(inputs: Iterable[np.ndarray], size: int) -> Iterator[list[np.ndarray]]:
    """Runs of up to `size` neighbours that have one shape."""
    for _, alike in groupby(inputs, key=np.shape):
        while batch := list(islice(alike, size)):
            yield batch


def _network_input(path: str, spec: Spec) -> np.ndarray:
    try:
        pixels = decode.decode(decode.read(path))
    except ImageError as error:
        raise PipelineError(f"{path} changed during calibration: {error}") from error
    planes, _ = letterbox(pixels, spec.canvas)
    return planes
