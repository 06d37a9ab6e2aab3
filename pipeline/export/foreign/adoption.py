"""From a foreign ONNX file to a `Network`: identify it, cut it at its predictions, and give it our input."""

import logging
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx

from pipeline.errors import option
from pipeline.export.check import Reference, probe_pictures
from pipeline.export.foreign.anatomy import Anatomy
from pipeline.export.foreign.batch import free_batch, gives_same_results
from pipeline.export.foreign.batch_axis import follow_batch
from pipeline.export.foreign.conversion import lower_opset, raise_opset
from pipeline.export.foreign.detr import QUERY_FAMILIES
from pipeline.export.foreign.families import FAMILIES
from pipeline.export.foreign.file import ForeignFile
from pipeline.export.foreign.focus import merge_focus
from pipeline.export.foreign.identification import Identity, identify
from pipeline.export.foreign.names import class_names
from pipeline.export.foreign.options import ForeignOptions
from pipeline.export.foreign.padding import mask_padding, needs_mask, padded_probes
from pipeline.export.foreign.preprocessing import describe_input
from pipeline.export.foreign.raw_maps import cut_at_raw_maps
from pipeline.export.foreign.reference import own_predictions
from pipeline.export.foreign.stem import replace_input
from pipeline.export.grey import take_rgb
from pipeline.export.heads.base import Network
from pipeline.export.simplify import simplify
from pipeline.export.sizes import DEFAULT_SIZE, show_size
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
    if file.has_default_size:
        family = FAMILIES[identity.family]
        usual_size = family.size
        if family.padded_size and needs_mask(file, identity):
            usual_size = family.padded_size
        if usual_size != DEFAULT_SIZE:
            file.prefer_size(usual_size)
            anatomy = Anatomy(file)
            identity = identify(anatomy, options)
        size = show_size(file.size)
        log.info("%s takes any size: using %s (change it with %s)", file.path.name, size, option("imgsz"))
    log.info("%s is %s; %s", file.path.name, identity.title, describe_input(identity.options))
    if file.is_grey:
        log.info("it takes one channel, so the export turns colour pictures grey")
    names = class_names(file, identity.head, names)
    if needs_mask(file, identity):
        mask_padding(file, identity)
        anatomy = Anatomy(file)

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
    reference = partial(own_predictions, file, identity)
    cut_at_raw_maps(network, identity.head, reference)
    return network, reference


def _with_free_batch(anatomy: Anatomy, identity: Identity, fixed: onnx.ModelProto) -> onnx.ModelProto | None:
    """A model for any batch size that gives what `fixed` gives, if one can be made."""
    file = anatomy.file
    # Ultralytics' RT-DETR is left to `free_batch`: timing caches and calibrations are keyed by the graph that it gives.
    is_transformer = identity.family in QUERY_FAMILIES and not file.is_from_ultralytics
    count = max(file.batch, 2)
    images = padded_probes(count, identity.canvas) if needs_mask(file, identity) else probe_pictures(count, *file.size)
    free = follow_batch(fixed) if is_transformer else free_batch(fixed)
    if free is not None and gives_same_results(free, fixed, file.batch, images, any_row_order=is_transformer):
        return free
    if file.has_free_batch:  # then its own shape arithmetic can stay, though that is slower
        free = _cut_at_predictions(anatomy, identity, "batch")
        if gives_same_results(free, fixed, file.batch, images, any_row_order=is_transformer):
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
