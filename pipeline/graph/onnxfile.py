"""Reading and writing ONNX files with their description, and taking the tail off.

This module works on ONNX's own messages, so that using it does not load onnx-graphsurgeon.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from pipeline import spec as specs
from pipeline.errors import PipelineError, command
from pipeline.files import refuse_lfs_pointer, write_atomic
from pipeline.spec import Spec

# The one-element initializer that holds K, so that K can be changed in a finished graph.
CANDIDATE_COUNT = "cand_count"


def load(path: Path) -> tuple[onnx.ModelProto, Spec | None]:
    """Read a model and, if `export` made it, its description. Raises a `PipelineError` if the file is damaged."""
    refuse_lfs_pointer(path)
    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise PipelineError(f"{path} is damaged or no ONNX file ({error}). Export or copy it again.") from error
    if not (model.graph.node and model.opset_import):
        raise PipelineError(f"{path} is empty or cut short. Export or copy it again.")
    description = metadata(model).get(specs.METADATA_KEY)
    if description is None:
        return model, None
    return model, specs.loads(Spec, description, path, "Export it again.")


def load_detector(path: Path) -> tuple[onnx.ModelProto, Spec]:
    """Read a model that `export` made, and its description. Raises a `PipelineError` for any other file."""
    model, spec = load(path)
    if spec is None:
        raise PipelineError(f"{path} was made by another tool. Convert it first: {command('export', path)}")
    return model, spec


def is_ours(path: Path) -> bool:
    """Whether a file is a whole model that `export` made."""
    try:
        load_detector(path)
    except PipelineError:
        return False
    return True


def save(model: onnx.ModelProto, spec: Spec | None, path: Path) -> None:
    """Write a model. A `spec` replaces the metadata, in `model` too."""
    if spec:
        onnx.helper.set_model_props(model, {specs.METADATA_KEY: specs.dumps(spec)})
    write_atomic(path, model.SerializeToString())


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    """The metadata of a model, by key."""
    return {entry.key: entry.value for entry in model.metadata_props}


def fed_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller must give. Older exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def declared_shape(value: onnx.ValueInfoProto) -> list[int | None]:
    """The shape of an input or output, with None for each dynamic dimension."""
    return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]


def nested_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph, and the subgraphs of its nodes at any depth."""
    yield graph
    for node in graph.node:
        yield from _subgraphs(node)


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from nested_graphs(attribute.g)


def detach_tail(model: onnx.ModelProto, spec: Spec, candidates: int | None = None) -> onnx.ModelProto:
    """A copy of `model` whose outputs are `spec.boundary`. Its K is `candidates`, or else that of `spec`."""
    if candidates:
        spec = replace(spec, candidates=candidates)
    needed = set(spec.boundary)
    nodes = []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            needed.update(_names_read(node))
            nodes.append(node)
    nodes.reverse()

    weights = []
    for weight in model.graph.initializer:
        if weight.name not in needed:
            continue
        if weight.name == CANDIDATE_COUNT:
            weights.append(onnx.helper.make_tensor(CANDIDATE_COUNT, onnx.TensorProto.INT64, [1], [spec.candidates]))
        else:
            weights.append(weight)

    graph = onnx.helper.make_graph(nodes, model.graph.name, list(model.graph.input), _boundary_outputs(spec), weights)
    domains = {"", *(node.domain for node in nodes)}
    opsets = [opset for opset in model.opset_import if opset.domain in domains]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version)


def _boundary_outputs(spec: Spec) -> list[onnx.ValueInfoProto]:
    batch = spec.fixed_batch or "batch"
    outputs = []
    for name, layout in specs.output_layouts(spec, spec.boundary).items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(layout.dtype))
        outputs.append(onnx.helper.make_tensor_value_info(name, element_type, [batch, *layout.shape]))
    return outputs


def _names_read(node: onnx.NodeProto) -> set[str]:
    """The names of all tensors that a node reads, also from inside its subgraphs."""
    nested = [inner for graph in _subgraphs(node) for inner in graph.node]
    return {name for part in (node, *nested) for name in part.input if name}
