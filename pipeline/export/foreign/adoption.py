"""From a foreign ONNX file to a `Network`: identify it, cut it at its predictions, and give it our input."""

import logging
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx

from pipeline.classes import COCO_NAMES, as_names, check_name_count, numbered
from pipeline.errors import PipelineError, option
from pipeline.export.check import Reference
from pipeline.export.foreign.anatomy import Anatomy
from pipeline.export.foreign.batch import free_batch, gives_same_results
from pipeline.export.foreign.conversion import lower_opset, raise_opset
from pipeline.export.foreign.file import ForeignFile
from pipeline.export.foreign.focus import merge_focus
from pipeline.export.foreign.identification import Identity, identify
from pipeline.export.foreign.options import ForeignOptions
from pipeline.export.foreign.preprocessing import describe_input
from pipeline.export.foreign.reference import own_predictions
from pipeline.export.foreign.stem import replace_input
from pipeline.export.grey import take_rgb
from pipeline.export.heads.base import Network
from pipeline.export.heads.tables import TableHead
from pipeline.export.simplify import simplify
from pipeline.graph.ops import Graph, Ops, producer, replace, to_graph, to_model
from pipeline.graph.patterns import QUANTIZING

log = logging.getLogger("pipeline")


@dataclass
class AdoptedNetwork(Network):
    thresholds: dict[str, Any] = field(default_factory=dict)  # those of the file's own NMS, as fields of `Thresholds`


def adopt_file(
    file: ForeignFile, options: ForeignOptions, names: tuple[str, ...] | None
) -> tuple[AdoptedNetwork, Reference]:
    """The work of `adopt`, once the file is open."""
    anatomy = Anatomy(file)
    identity = identify(anatomy, options)
    log.info("%s is %s; %s", file.path.name, identity.title, describe_input(identity.options))
    if file.is_grey:
        log.info("it takes one channel, so the export turns colour pictures grey")
    names = _given_names(identity.head, names) if names else _own_names(file, identity.head)

    model = _cut_at_predictions(anatomy, identity, file.batch)
    free = _with_free_batch(anatomy, identity, model)
    fixed_batch = None
    if free is None:
        log.info(
            "%s gives its results only for batches of %d, so the export keeps that size", file.path.name, file.batch
        )
        fixed_batch = file.batch
    else:
        model = free
    network = AdoptedNetwork(
        graph=to_graph(model),
        head=identity.head,
        family=identity.title,
        names=names,
        canvas=identity.canvas,
        fixed_batch=fixed_batch,
        thresholds=identity.thresholds,
    )
    return network, partial(own_predictions, file, identity)


def _with_free_batch(anatomy: Anatomy, identity: Identity, fixed: onnx.ModelProto) -> onnx.ModelProto | None:
    """A model for any batch size that gives what `fixed` gives, if one can be made."""
    file = anatomy.file
    free = free_batch(fixed)
    if gives_same_results(free, fixed, file.batch, file.size):
        return free
    if file.has_free_batch:  # then its own shape arithmetic can stay, though that is slower
        free = _cut_at_predictions(anatomy, identity, "batch")
        if gives_same_results(free, fixed, file.batch, file.size):
            return free
    return None


def _cut_at_predictions(anatomy: Anatomy, identity: Identity, batch: int | str) -> onnx.ModelProto:
    """The simplified graph from `images` to the predictions. `batch` is a size, or the name of a free one."""
    graph = anatomy.file.extract(identity.head.tensors)
    for output in graph.outputs:
        output.shape = [None] * len(anatomy.shape(output))
    if isinstance(batch, int):
        _fold_constants(anatomy, graph)
    graph.inputs[0].shape[0] = batch
    model = raise_opset(to_model(graph))
    model = lower_opset(simplify(model))
    graph = to_graph(model)
    merge_focus(graph)
    if anatomy.file.is_grey:
        take_rgb(graph, anatomy.file.is_nhwc)
    replace_input(graph, identity.normalisation, anatomy.file.is_nhwc)
    return to_model(graph)


def _fold_constants(anatomy: Anatomy, graph: Graph) -> None:
    """Make constants of what does not depend on the pixels: shapes, and the grids and anchors computed from them."""
    ops = Ops(graph)
    foldable = {}
    for node in graph.nodes:
        if node.outputs[0].name not in anatomy.from_pixels:
            continue
        for tensor in node.inputs:
            maker = producer(tensor)
            if maker is not None and maker.op not in QUANTIZING and tensor.name not in anatomy.from_pixels:
                foldable[tensor.name] = tensor
    results = anatomy.file.run(graph, anatomy.file.probe_batch(), inner_names=list(foldable))
    for tensor, value in zip(foldable.values(), results[len(graph.outputs) :], strict=True):
        if isinstance(value, np.ndarray):  # and not a sequence
            replace(tensor, ops.constant(value))


def _object_classes(head: TableHead) -> int:
    """The number of classes without the background."""
    if head.background >= 0:
        return head.scores.columns - 1
    return head.scores.columns


def _given_names(head: TableHead, names: tuple[str, ...]) -> tuple[str, ...]:
    """The user's names, which may be "coco" and may leave out the background."""
    objects = _object_classes(head)
    if names == ("coco",) and objects > 1:
        names = COCO_NAMES.get(objects, COCO_NAMES[80])
    if head.background >= 0 and len(names) == objects:
        return (*names[: head.background], "background", *names[head.background :])
    return check_name_count(names, head.scores.columns)


def _own_names(file: ForeignFile, head: TableHead) -> tuple[str, ...]:
    """The names in the file's metadata, else numbered ones."""
    count = head.scores.columns
    noted = file.literal("names")
    if noted is None:
        ways = f"{option('names', 'cat,dog')} or {option('names', 'FILE')}"
        if _object_classes(head) in COCO_NAMES:
            ways += f", or {option('names', 'coco')}"
        log.info("it names no classes, so they are numbered: give %s", ways)
        return numbered(count)
    names = as_names(noted, f"the metadata of {file.path}")
    if len(names) != count:
        raise PipelineError(
            f"{file.path} names {len(names)} classes but scores {count}. "
            f"Check {option('head')}, or give {option('names')}."
        )
    return names
