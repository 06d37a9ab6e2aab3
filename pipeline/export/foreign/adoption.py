"""From a foreign ONNX file to a `Network`: recognise it, cut it, and give it our input."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pipeline.classes import as_names, fitting, numbered
from pipeline.errors import PipelineError
from pipeline.export.check import Reference, probe_pictures
from pipeline.export.foreign import batch, opset
from pipeline.export.foreign.anatomy import Anatomy
from pipeline.export.foreign.coco import COCO
from pipeline.export.foreign.options import Options
from pipeline.export.foreign.recognition import Recognised, recognise
from pipeline.export.foreign.source import Source
from pipeline.export.foreign.stem import merge_focus, take_images
from pipeline.export.heads.base import Network
from pipeline.export.simplify import simplify
from pipeline.graph.inference import open_session
from pipeline.graph.ops import OPSET, QUANTIZING, Graph, Ops, gs, replace, to_graph, to_model
from pipeline.spec import MAX_CANDIDATES

log = logging.getLogger("pipeline")


@dataclass
class Adopted(Network):
    thresholds: dict[str, Any] = field(default_factory=dict)  # those of the file's own NMS, as fields of `Thresholds`


def adopt(path: Path, options: Options) -> tuple[Adopted, Reference]:
    source = Source(path, options)
    anatomy = Anatomy(source)
    found = recognise(anatomy, options)
    log.info("%s is %s; %s", path.name, found.title, _preparation(found.options))
    names = _names(source, found, options.names)

    fixed = _prepared(anatomy, found, source.batch)
    model = batch.freed(fixed)
    free = batch.agrees(model, fixed, source.batch, source.size)
    if not free and source.dynamic:
        model = _prepared(anatomy, found, "batch")
        free = batch.agrees(model, fixed, source.batch, source.size)
    if not free:
        log.info("%s gives its results only for batches of %d, so the export keeps that size", path.name, source.batch)
    graph = to_graph(model if free else fixed)
    network = Adopted(graph, found.head, found.title, names, found.canvas, None if free else source.batch)
    network.thresholds = found.thresholds
    return network, lambda images: _reference(source, found, images)


def _prepared(anatomy: Anatomy, found: Recognised, size: int | str) -> onnx.ModelProto:
    """The graph from `images`, in batches of this size, to the predictions."""
    graph = anatomy.source.cut(found.head.tensors)
    for output in graph.outputs:
        output.shape = [None] * len(anatomy.shape(output))
    if isinstance(size, int):
        _freeze(anatomy, graph)
    graph.inputs[0].shape[0] = size
    model = opset.raised(to_model(graph))
    graph = to_graph(opset.lowered(simplify(model)))
    merge_focus(graph)
    take_images(graph, found.levels, anatomy.source.nhwc)
    return to_model(graph)


def _freeze(anatomy: Anatomy, graph: Graph) -> None:
    """Make constants of what does not depend on the pixels: shapes, and the grids and anchors computed from them."""
    source, ops = anatomy.source, Ops(graph)
    readers = [node for node in graph.nodes if node.outputs[0].name in anatomy.live]
    computed = {
        tensor.name: tensor
        for node in readers
        for tensor in node.inputs
        if tensor.inputs and tensor.name not in anatomy.live and tensor.inputs[0].op not in QUANTIZING
    }
    values = source.run(graph, probe_pictures(source.batch, *source.size), list(computed))[len(graph.outputs) :]
    for tensor, value in zip(computed.values(), values, strict=True):
        if isinstance(value, np.ndarray):
            replace(tensor, ops.constant(value))


def _reference(source: Source, found: Recognised, images: np.ndarray) -> list[np.ndarray]:
    """The file's own graph, at its own batch size and opset, on images prepared in NumPy."""
    runner, count = open_session(to_model(source.cut(found.head.tensors))), len(images)
    planes = found.levels.apply(images[np.arange(count + -count % source.batch) % count])
    runs = [runner.run(None, source.feed(part)) for part in np.split(planes, len(planes) // source.batch)]
    raw = dict(zip(found.head.tensors, map(np.concatenate, zip(*runs, strict=True)), strict=True))

    inputs = [gs.Variable(name, np.float32) for name in raw]
    graph = gs.Graph(inputs=inputs, outputs=inputs, opset=OPSET)
    ops = Ops(graph)
    graph.outputs = [ops("Identity", tensor) for tensor in found.head.everything(ops)]
    for output in graph.outputs:
        output.dtype = np.float32
    arrays = [array[:count] for array in open_session(to_model(graph)).run(None, raw)]
    return _as_pairs(arrays) if found.head.end_to_end else arrays


def _as_pairs(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """A row for each of the best pairs of box and class, which is what an end-to-end head predicts."""
    scores = arrays[1]
    flat, images = scores.reshape(len(scores), -1), np.arange(len(scores))[:, None]
    last = np.sort(flat, axis=1)[:, -MAX_CANDIDATES:][:, :1]
    best = np.argsort(-flat, axis=1)[:, : (flat >= 0.99 * last).sum(axis=1).max()]  # and all that tie with the last
    rows, classes = np.divmod(best, scores.shape[2])
    picked = [array[images, rows] for array in arrays[:3]]
    picked[1] *= classes[..., None] == np.arange(scores.shape[2])
    return picked + arrays[3:]


def _names(source: Source, found: Recognised, given: tuple[str, ...] | None) -> tuple[str, ...]:
    count, background = found.head.scores.columns, found.head.background
    objects = count - (background >= 0)
    if given:
        given = COCO.get(objects, COCO[80]) if given == ("coco",) and objects > 1 else given
        if background >= 0 and len(given) == objects:
            return (*given[:background], "background", *given[background:])
        return fitting(given, count)
    if (noted := source.note("names")) is not None:
        names = as_names(noted, f"the metadata of {source.path}")
        if len(names) != count:
            raise PipelineError(
                f"{source.path} names {len(names)} classes but scores {count}. Check --head, or give --names."
            )
        return names
    coco = ", or --names coco" if objects in COCO else ""
    log.info("it names no classes, so they are numbered: give --names cat,dog or --names FILE%s", coco)
    return numbered(count)


def _preparation(options: Options) -> str:
    words = [str(options.channels).upper(), f"0-{options.input_range}"]
    for name, values in (("mean", options.mean), ("std", options.std)):
        words += [f"{name} {','.join(f'{value:g}' for value in values)}"] if values else []
    return f"its input is {', '.join(words)}, resized {options.resize}"
