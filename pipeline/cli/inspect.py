"""`inspect`: what a model is, or what this machine has, lacks and should install."""

import argparse
import platform
from importlib import metadata, util
from pathlib import Path

from pipeline.errors import PipelineError, command, install_command
from pipeline.spec import Spec
from pipeline.text import printable

Rows = dict[str, str]

# What each extra is for, and the modules that it brings.
_EXTRAS = {
    "export": ("export", ("torch", "onnxsim", "ultralytics")),
    "gpu": ("engines", ("tensorrt", "cuda.bindings", "cuda.core", "PyNvVideoCodec")),
    "video": ("video", ("av",)),
    "ray": ("several GPUs or machines", ("ray",)),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, help="an ONNX file or an engine (default: this machine)")


def run(args: argparse.Namespace) -> int:
    from pipeline.models.files import is_engine

    rows = _machine() if args.file is None else _engine(args.file) if is_engine(args.file) else _onnx(args.file)
    print("\n".join(printable(f"{name:12} {text}") for name, text in rows.items()))
    return 0


def _detector(spec: Spec) -> Rows:
    canvas, limits = spec.canvas, spec.thresholds
    sizes = ", ".join(f"{height}x{width}" for height, width in [(canvas.height, canvas.width), *canvas.smaller])
    nms = "no NMS needed" if spec.end_to_end else f"iou {limits.iou}" + ", agnostic" * limits.agnostic
    rows = {
        "model": f"{spec.family}, {spec.task}",
        "classes": f"{len(spec.names)}: {', '.join(spec.names[:8])}" + ", ..." * (len(spec.names) > 8),
        "canvas": f"{sizes}, {canvas.resize}, padded with {canvas.pad}",
    }
    if spec.anchors:  # else another tool's, and the rest is unknown
        rows["tail"] = f"{spec.tail}, on the best {spec.candidates} of {spec.anchors} anchors"
        changes = "can change per run" if spec.tail == "runtime" else "baked in"
        rows["thresholds"] = f"conf {limits.conf}, {nms}, max-det {limits.max_det} ({changes})"
        rows["made from"] = f"{spec.origin.name} (SHA-256 {spec.origin.sha256[:12]})"
    return rows


def _onnx(path: Path) -> Rows:
    from onnx.helper import printable_value_info

    from pipeline.graph import onnxfile

    model, spec = onnxfile.load(path)
    graph, weights = model.graph, {tensor.name for tensor in model.graph.initializer}
    quantized = ", with INT8 Q/DQ nodes" * any(node.op_type == "DequantizeLinear" for node in graph.node)
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), None)
    rows = {"file": f"ONNX, opset {opset}, {len(graph.node)} nodes{quantized}"}
    for name, ports in (("inputs", graph.input), ("outputs", graph.output)):
        rows[name] = "  ".join(printable_value_info(port).lstrip("%") for port in ports if port.name not in weights)
    foreign = f"exported by {model.producer_name or 'another tool'}; to detect with it, run: {command('export', path)}"
    return rows | (_detector(spec) if spec else {"model": foreign})


def _engine(path: Path) -> Rows:
    from pipeline.backends.tensorrt.engine import Engine, open_gpu
    from pipeline.backends.tensorrt.foreign import recognise
    from pipeline.models.files import EngineFile

    file = EngineFile.read(path)
    rows = {"file": "an engine built by " + ("Ultralytics" if file.header else "another tool, such as trtexec")}
    if made := file.sidecar:
        rows["file"] = f"an {made.precision.upper()} engine for batches of up to {made.batch}, from {made.origin.name}"
        rows["built with"] = f"TensorRT {made.tensorrt} at level {made.opt_level} on {made.gpu}"
        rows |= _detector(made.spec) if made.spec else {}
    try:
        engine = Engine(file, open_gpu(0))
        for name, ports in (("inputs", engine.inputs), ("outputs", engine.outputs)):
            rows[name] = "  ".join(f"{key}[{p.dtype}, {'x'.join(map(str, p.shape))}]" for key, p in ports.items())
        return rows | _detector(recognise(engine)) | {"detect": "runs it here"}
    except PipelineError as error:
        if not (made or file.header or "inputs" in rows):
            raise  # nothing shows that it is an engine at all
        return rows | {"detect": f"cannot run it here: {error}"}


def _machine() -> Rows:
    from pipeline.concurrency import cores
    from pipeline.gpu.device import gpu_count

    rows = {
        "system": f"{platform.system()} {platform.machine()}, {cores()} cores, Python {platform.python_version()}",
        "CPU": f"ONNX Runtime {metadata.version('onnxruntime')} runs ONNX files",
    }
    rows |= {f"GPU {ordinal}": _gpu(ordinal) for ordinal in range(gpu_count())} or {"GPU": "none, or no NVIDIA driver"}
    for extra, (purpose, modules) in _EXTRAS.items():
        missing = ", ".join(module for module in modules if not _installed(module))
        if extra == "gpu" and not gpu_count():
            continue
        rows[extra] = f"lacks {missing}. For {purpose}: {install_command(extra)}" if missing else "installed"
    return rows


def _gpu(ordinal: int) -> str:
    from pipeline.backends.tensorrt.engine import open_gpu
    from pipeline.gpu import trt

    try:
        gpu = open_gpu(ordinal)
        from pipeline.gpu.nvjpeg import HARDWARE, Codec

        return (
            f"{gpu.name}, compute capability {gpu.compute_capability}, {gpu.memory()[1] / 2**30:.0f} GiB, "
            f"{'with' if Codec(gpu, HARDWARE).available else 'no'} hardware JPEG decoder; TensorRT "
            f"{trt.api().__version__} {'with' if trt.has_plugin('EfficientNMS_TRT') else 'without'} EfficientNMS_TRT"
        )
    except PipelineError as error:
        return f"present, but not usable: {error}"


def _installed(module: str) -> bool:
    try:
        return util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent is missing
        return False
