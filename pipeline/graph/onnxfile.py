"""Reading and writing ONNX files with their description, and taking the tail off."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from pipeline import spec as specs
from pipeline.errors import PipelineError, command
from pipeline.files import refuse_lfs_pointer, write_atomic
from pipeline.spec import Spec

# The one-element initializer that holds K, so that K can be changed in a finished graph.
CANDIDATE_COUNT = "cand_count"


def load(path: Path) -> tuple[onnx.ModelProto, Spec | None]:
    """A model and, if `export` made it, its description."""
    refuse_lfs_pointer(path)
    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise PipelineError(f"{path} is damaged or no ONNX file ({error}). Export or copy it again.") from error
    if not (model.graph.node and model.opset_import):
        raise PipelineError(f"{path} is empty or cut short. Export or copy it again.")
    text = metadata(model).get(specs.METADATA_KEY)
    return model, None if text is None else specs.loads(Spec, text, path, "Export it again.")


def load_detector(path: Path) -> tuple[onnx.ModelProto, Spec]:
    model, spec = load(path)
    if spec is None:
        raise PipelineError(f"{path} was exported by another tool. Adopt it first: {command('export', path)}")
    return model, spec


def is_ours(path: Path) -> bool:
    try:
        return load(path)[1] is not None
    except PipelineError:
        return False


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def save(model: onnx.ModelProto, spec: Spec | None, path: Path) -> None:
    if spec:
        onnx.helper.set_model_props(model, {specs.METADATA_KEY: specs.dumps(spec)})
    write_atomic(path, model.SerializeToString())


def detach_tail(model: onnx.ModelProto, spec: Spec, candidates: int | None = None) -> onnx.ModelProto:
    """A copy of `model` whose outputs are `spec.boundary`, with another K if `candidates` is given."""
    graph, count = model.graph, candidates or spec.candidates
    needed, nodes = set(spec.boundary), []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(_inputs(node))
            nodes.append(node)
    weights = [
        onnx.helper.make_tensor(w.name, onnx.TensorProto.INT64, [1], [count]) if w.name == CANDIDATE_COUNT else w
        for w in graph.initializer
        if w.name in needed
    ]
    batch = spec.fixed_batch or "batch"
    shapes: dict[str, list[int | str | None]] = {
        specs.BOXES: [batch, count, 4],
        specs.EXTRAS: [batch, count, spec.extras],
        specs.PROTOS: [batch, spec.extras, None, None],
    }
    outputs = [
        onnx.helper.make_tensor_value_info(
            name,
            onnx.TensorProto.INT32 if name == specs.CLASSES else onnx.TensorProto.FLOAT,
            shapes.get(name, [batch, count]),
        )
        for name in spec.boundary
    ]
    domains = {"", *(node.domain for node in nodes)}
    return onnx.helper.make_model(
        onnx.helper.make_graph(nodes[::-1], graph.name, list(graph.input), outputs, weights),
        opset_imports=[opset for opset in model.opset_import if opset.domain in domains],
        ir_version=model.ir_version,
    )


def _inputs(node: onnx.NodeProto) -> Iterator[str]:
    """Every tensor that a node reads, also from inside its subgraphs."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _inputs(inner)
