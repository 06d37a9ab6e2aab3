"""The calibration images: which ones, in which order, and running a graph on them."""

import hashlib
import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import onnx

from pipeline import sources
from pipeline.errors import ImageError, PipelineError
from pipeline.geometry import letterbox
from pipeline.graph.inference import open_session
from pipeline.images import decode
from pipeline.spec import INPUT, Spec

log = logging.getLogger("pipeline")

LEAST = 4  # some to calibrate on, and some to check with
ADVISED = 100


def choose(folder: Path, limit: int) -> dict[str, str]:
    """Up to `limit` distinct, readable images: their paths by content hash, in the order of the hashes.

    So names decide nothing in a folder that is taken whole, and no copy of a calibration image is held out.
    """
    paths = sources.images(folder)
    random.Random(0).shuffle(paths)  # neighbours by name are often frames of one scene
    chosen: dict[str, str] = {}
    faults = []
    for path in paths:
        if len(chosen) == limit:
            log.info("Taking %d of the %d images in %s (--calib-images changes that)", limit, len(paths), folder)
            break
        try:
            data = decode.read(path)
            if (digest := hashlib.sha256(data).hexdigest()) not in chosen:
                decode.decode(data)
                chosen[digest] = path
        except ImageError as error:
            faults.append(f"{path}: {error}")
    if faults:
        log.warning("warning: left out %d unreadable calibration image(s), such as %s", len(faults), faults[0])
    if len(chosen) < LEAST:
        raise PipelineError(
            f"{folder} holds {len(chosen)} distinct, readable image(s), and INT8 needs at least {LEAST}. "
            f"Give --calib a folder of {ADVISED} or more, like those that the model will see."
        )
    if len(chosen) < ADVISED // 5:
        log.warning("warning: %d images give rough ranges and a rough check; %d are advised", len(chosen), ADVISED)
    return dict(sorted(chosen.items()))


def run(
    model: onnx.ModelProto, spec: Spec, paths: Iterable[str], inner: Sequence[str] = ()
) -> Iterator[dict[str, np.ndarray]]:
    """For each image, the graph's outputs and its `inner` tensors by name, without the batch axis."""
    opened = onnx.ModelProto()
    opened.CopyFrom(model)
    opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    names, runner = [output.name for output in opened.graph.output], open_session(opened)
    del opened
    for _, alike in groupby((_input(path, spec) for path in paths), key=np.shape):
        while batch := list(islice(alike, spec.fixed_batch or 1)):
            filler = batch[-1:] * ((spec.fixed_batch or 1) - len(batch))
            # Some versions hand the input back as a view that does not keep it alive.
            feed = {INPUT: np.stack(batch + filler)}
            outputs = [feed.get(name, output) for name, output in zip(names, runner.run(names, feed), strict=True)]
            for row in range(len(batch)):
                yield {name: output[row] for name, output in zip(names, outputs, strict=True)}


def _input(path: str, spec: Spec) -> np.ndarray:
    try:
        return letterbox(decode.decode(decode.read(path)), spec.canvas)[0]
    except ImageError as error:
        raise PipelineError(f"{path} changed during calibration: {error}") from error
