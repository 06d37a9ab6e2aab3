"""A model repository for NVIDIA's Triton Inference Server."""

import hashlib
import json
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from pipeline import ownership
from pipeline import spec as specs
from pipeline.errors import PipelineError, option
from pipeline.files import sha256, write_atomic
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.graph.tails import attach_tail
from pipeline.models.files import EngineFile, is_engine, read_sidecar
from pipeline.spec import Spec, TensorLayout

log = logging.getLogger("pipeline")

ONNX_BATCH = 32
CONFIG = "config.pbtxt"
LABELS = "labels.txt"
MODEL_FILES = {"tensorrt_plan": "1/model.plan", "onnxruntime_onnx": "1/model.onnx"}  # by Triton's platform
_TYPES = {"float32": "TYPE_FP32", "int32": "TYPE_INT32"}
_DESCRIPTION = re.compile(rf'key: "{specs.METADATA_KEY}" value {{ string_value: (".*") }}')


@dataclass(frozen=True)
class _Served:
    """A model as Triton is to load it."""

    platform: str
    content: bytes
    spec: Spec | None
    batch: int
    outputs: dict[str, TensorLayout]  # empty where Triton is to read them from the plan


def write_repository(model_path: Path, directory: Path, overwrite: bool = False) -> Path:
    """Add an engine or an exported ONNX file to the repository `directory`, as version 1 under its file's name.

    Returns the model's folder. Raises a `PipelineError` where `check_repository` does.
    """
    served = _from_engine(model_path) if is_engine(model_path) else _from_onnx(model_path)
    check_repository(model_path, served.spec, directory, overwrite=overwrite)
    folder = _folder(model_path, directory)
    contents = {CONFIG: _config(folder.name, served).encode(), MODEL_FILES[served.platform]: served.content}
    if served.spec:
        contents[LABELS] = _labels(served.spec)
        if served.spec.tail == "runtime":
            log.warning("warning: %s has no NMS, so clients must apply the thresholds and NMS", model_path)

    folder.mkdir(parents=True, exist_ok=True)
    with ownership.ManifestWriter(folder) as manifest:
        for name, content in contents.items():
            write_atomic(folder / name, content)
            manifest.add([ownership.Entry(name, len(content), sha256(folder / name), (_place(model_path),))])
    for name in {LABELS, *MODEL_FILES.values()} - contents.keys():
        (folder / name).unlink(missing_ok=True)
    log.info("Wrote the Triton model %s", folder)
    return folder


def check_repository(model_path: Path, spec: Spec | None, directory: Path, *, overwrite: bool) -> None:
    """Refuse to replace anything in `directory` but an unedited earlier copy of the same model, unless `overwrite`.

    The same model comes from the same checkpoint, or, retrained, from the same place and with the same classes.
    `model_path` need not exist yet.
    """
    folder = _folder(model_path, directory)
    ownership.check_replaceable(folder / CONFIG, overwrite=True)  # only whether it can be written at all
    if overwrite or not folder.is_dir() or all(file.name.startswith(".") for file in folder.iterdir()):
        return
    way_out = f"Give your model or the repository another name, or replace it with {option('overwrite', True)}."
    config = (folder / CONFIG).read_text("utf-8", "replace") if (folder / CONFIG).is_file() else ""
    first_line, _, body = config.partition("\n")
    if first_line != _stamp(body):
        raise PipelineError(f"{folder} holds another tool's model or an edited config. {way_out}")

    earlier = _described_in(body, folder / CONFIG)
    entries = ownership.read_manifest(folder)
    same_place = CONFIG in entries and _place(model_path) in entries[CONFIG].origins
    if spec and earlier:
        same = spec.origin.sha256 == earlier.origin.sha256 or (same_place and spec.names == earlier.names)
    else:
        same = same_place and spec == earlier
    if not same:
        raise PipelineError(f"{folder} holds another model called {folder.name}. {way_out}")

    for name in (LABELS, *MODEL_FILES.values()):
        if (folder / name).exists() and _is_edited(folder / name, entries.get(name), earlier):
            raise PipelineError(f"{folder / name} has been changed since this program wrote it. {way_out}")


def _is_edited(file: Path, entry: ownership.Entry | None, earlier: Spec | None) -> bool:
    """Where a folder has no manifest, the config vouches for the model file and says what the labels were."""
    if entry:
        return not entry.matches(file)
    return file.name == LABELS and (earlier is None or file.read_bytes() != _labels(earlier))


def _folder(model_path: Path, directory: Path) -> Path:
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", model_path.stem).lstrip(".")
    return directory / (name or "model")


def _place(model_path: Path) -> str:
    """Where a model comes from. It is the same for an ONNX file and the engine beside it."""
    return str(model_path.resolve().with_suffix(""))


def _from_engine(path: Path) -> _Served:
    sidecar = read_sidecar(path)
    log.info("The engine loads only in a Triton with TensorRT %s, on a GPU like %s", sidecar.tensorrt, sidecar.gpu)
    spec = sidecar.spec
    outputs = {}
    if spec and specs.PROTOS not in spec.outputs:  # only the plan knows the prototypes' size
        outputs = specs.output_layouts(spec, spec.outputs)
    return _Served("tensorrt_plan", EngineFile.read(path).plan, spec, sidecar.batch, outputs)


def _from_onnx(path: Path) -> _Served:
    model, spec = onnxfile.load_detector(path)
    if spec.tail == "efficient":  # ONNX Runtime has no EfficientNMS_TRT; the standard tail has the same outputs
        spec = replace(spec, tail="onnx")
        model = attach_tail(onnxfile.detach_tail(model, spec), spec)
    outputs = specs.output_layouts(spec, spec.outputs)
    if specs.PROTOS in outputs:
        outputs[specs.PROTOS] = outputs[specs.PROTOS]._replace(shape=_declare_prototypes(model))
    return _Served("onnxruntime_onnx", model.SerializeToString(), spec, ONNX_BATCH, outputs)


def _declare_prototypes(model: onnx.ModelProto) -> tuple[int | None, ...]:
    """Write into the graph the shape that ONNX Runtime infers for one image's prototypes, and return it.

    Triton compares the config with that shape exactly: -1 matches only a size that is not known.
    """
    inferred = next(output.shape for output in open_session(model).get_outputs() if output.name == specs.PROTOS)
    shape = tuple(size if isinstance(size, int) else None for size in inferred[1:])
    declared = next(output for output in model.graph.output if output.name == specs.PROTOS)
    for dimension, size in zip(declared.type.tensor_type.shape.dim[1:], shape, strict=True):
        if size is not None:
            dimension.dim_value = size
    return shape


def _config(name: str, served: _Served) -> str:
    lines = [f'name: "{name}"', f'platform: "{served.platform}"']
    if served.spec:  # of any other graph, Triton reads the tensors from the plan
        lines += _interface(served, served.spec)
    body = "\n".join(lines) + "\n"
    return _stamp(body) + "\n" + body


def _interface(served: _Served, spec: Spec) -> list[str]:
    """The lines of the config that describe a detector: batching, tensors, and its description."""
    lines = [f"max_batch_size: {served.batch}", "dynamic_batching {}"]
    if spec.fixed_batch:
        lines = ["max_batch_size: 0"]

    canvas = spec.canvas
    image = (3, None, None) if canvas.smaller else (3, canvas.height, canvas.width)
    lines.append(_tensor("input", specs.INPUT, TensorLayout("float32", image), spec.fixed_batch))
    for name, layout in served.outputs.items():
        lines.append(_tensor("output", name, layout, spec.fixed_batch))

    one_line = json.dumps(json.loads(specs.dumps(spec)))
    quoted = json.dumps(one_line)  # ASCII, with escapes that protobuf shares
    lines.append(f'parameters {{ key: "{specs.METADATA_KEY}" value {{ string_value: {quoted} }} }}')
    return lines


def _tensor(role: str, name: str, layout: TensorLayout, fixed_batch: int | None) -> str:
    """A tensor's line. Triton wants its shape without the batch, unless that is fixed, which rules out batching."""
    dims = [-1 if size is None else size for size in layout.shape]
    if fixed_batch:
        dims.insert(0, fixed_batch)
    return f'{role} {{ name: "{name}" data_type: {_TYPES[layout.dtype]} dims: {dims} }}'


def _described_in(config: str, where: Path) -> Spec | None:
    """The description that `_interface` put into a config."""
    found = _DESCRIPTION.search(config)
    if found is None:
        return None
    return specs.loads(Spec, json.loads(found[1]), where, f"Replace it with {option('overwrite', True)}.")


def _labels(spec: Spec) -> bytes:
    return "".join(" ".join(name.splitlines()) + "\n" for name in spec.names).encode()


def _stamp(body: str) -> str:
    """The config's first line, which shows whether the rest has been edited."""
    return f"# From pipeline, which replaces it only if unedited: {hashlib.sha256(body.encode()).hexdigest():.16}"
