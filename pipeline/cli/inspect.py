"""`inspect`: what a model is, or what this machine has, lacks and should install."""

import argparse
import platform
from importlib import util
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pipeline.environment import Package, driver_cuda, gpu_extra, providers
from pipeline.errors import PipelineError, command, install_command
from pipeline.spec import Spec, Verification
from pipeline.text import printable

if TYPE_CHECKING:
    from pipeline.backends.tensorrt.engine import Port

Rows = dict[str, str]  # the text that is printed after each heading


class _Extra(NamedTuple):
    purpose: str
    modules: tuple[str, ...]


_EXTRAS = {
    "export": _Extra("export", ("torch", "onnxsim", "ultralytics")),
    "gpu": _Extra("engines", ("tensorrt", "cuda.bindings", "cuda.core")),
    "video": _Extra("video", ("av",)),
    "serve": _Extra("serve", ("starlette", "uvicorn", "prometheus_client", "python_multipart")),
    "ray": _Extra("several GPUs or machines", ("ray",)),
}
_LIBRARIES = {"cv2": "OpenCV", "onnxruntime": "ONNX Runtime", "ultralytics": "Ultralytics", "tensorrt": "TensorRT"}
_NAMES_SHOWN = 8

EXAMPLES = {
    "what this machine has, lacks and should install": "",
    "a model's classes, input size and thresholds": "weights/best.onnx",
    "how an engine was built, and whether it runs here": "weights/best.engine",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, help="an ONNX file or an engine (default: this machine)")


def run(args: argparse.Namespace) -> int:
    from pipeline.models.files import is_engine

    if args.file is None:
        rows = _machine_rows()
    elif is_engine(args.file):
        rows = _engine_rows(args.file)
    else:
        rows = _onnx_rows(args.file)
    for heading, text in rows.items():
        print(printable(f"{heading:12} {text}"))
    return 0


def _detector_rows(spec: Spec) -> Rows:
    canvas = spec.canvas
    sizes = ", ".join(f"{height}x{width}" for height, width in [(canvas.height, canvas.width), *canvas.smaller])
    names = ", ".join(spec.names[:_NAMES_SHOWN])
    if len(spec.names) > _NAMES_SHOWN:
        names += ", ..."
    rows = {
        "model": f"{spec.family}, {spec.task}",
        "classes": f"{len(spec.names)}: {names}",
        "input size": f"{sizes}, {canvas.resize}, padded with {canvas.pad}",
    }
    if spec.anchors:  # else another tool's, and the rest is unknown
        rows["NMS"] = f"{spec.tail}, on the best {spec.candidates} of {spec.anchors} anchors"
        rows["thresholds"] = _thresholds(spec)
        rows["made from"] = f"{spec.origin.name} (SHA-256 {spec.origin.sha256[:12]})"
    return rows


def _thresholds(spec: Spec) -> str:
    thresholds = spec.thresholds
    nms = f"iou {thresholds.iou}"
    if spec.end_to_end:
        nms = "no NMS needed"
    elif thresholds.agnostic:
        nms += ", agnostic"
    changeable = "can change per run" if spec.tail == "runtime" else "fixed in an engine"
    return f"conf {thresholds.conf}, {nms}, max-det {thresholds.max_det} ({changeable})"


def _onnx_rows(path: Path) -> Rows:
    from onnx.helper import printable_value_info

    from pipeline.build.precision import is_quantized
    from pipeline.graph import onnxfile

    model, spec = onnxfile.load(path)
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), None)
    rows = {"file": f"ONNX, opset {opset}, {len(model.graph.node)} nodes"}
    if is_quantized(model):
        rows["file"] += ", with INT8 Q/DQ nodes"
    for heading, tensors in (("inputs", onnxfile.fed_inputs(model)), ("outputs", model.graph.output)):
        rows[heading] = "  ".join(printable_value_info(tensor).lstrip("%") for tensor in tensors)
    if spec:
        return rows | _detector_rows(spec)
    producer = model.producer_name or "another tool"
    rows["model"] = f"exported by {producer}; to detect with it, run: {command('export', path)}"
    return rows


def _engine_rows(path: Path) -> Rows:
    from pipeline.backends.tensorrt.engine import Engine
    from pipeline.backends.tensorrt.foreign import describe_engine
    from pipeline.gpu.opening import open_gpu
    from pipeline.models.files import EngineFile

    file = EngineFile.read(path)
    sidecar = file.sidecar
    if sidecar:
        precision = sidecar.precision.upper()
        rows = {
            "file": f"an {precision} engine for batches of up to {sidecar.batch}, from {sidecar.origin.name}",
            "built with": f"TensorRT {sidecar.tensorrt} at level {sidecar.opt_level} on {sidecar.gpu}",
        }
        if sidecar.portable:
            rows["built with"] += ", for all GPUs from Ampere on"
        if sidecar.spec:
            rows["verified"] = _verification(sidecar.verification)
            rows |= _detector_rows(sidecar.spec)
    elif file.header:
        rows = {"file": "an engine built by Ultralytics"}
    else:
        rows = {"file": "an engine without a JSON file, such as trtexec builds"}

    try:
        engine = Engine(file, open_gpu(0))
        rows["inputs"] = _ports(engine.inputs)
        rows["outputs"] = _ports(engine.outputs)
        rows |= _detector_rows(describe_engine(engine))
        rows["detect"] = "runs it here"
    except PipelineError as error:
        if not (sidecar or file.header or "inputs" in rows):
            raise  # nothing shows that it is an engine at all
        rows["detect"] = f"cannot run it here: {error}"
    return rows


def _verification(verification: Verification | None) -> str:
    if verification is None:
        return "no. Build it again to have it compared with its ONNX graph"
    agreement = f"{verification.matched:,} of {verification.objects:,} objects match the ONNX graph's"
    if not verification.objects:
        agreement = "agrees with the ONNX graph, but the model found no objects"
    text = f"{agreement} in {verification.images} images; {verification.images_per_second:,.0f} images/s"
    if verification.form != "default":
        text += f"; built in a safer form: {verification.form}"
    return text


def _ports(ports: "dict[str, Port]") -> str:
    return "  ".join(f"{name}[{port.dtype}, {'x'.join(map(str, port.shape))}]" for name, port in ports.items())


def _machine_rows() -> Rows:
    from pipeline.concurrency import cores
    from pipeline.gpu.device import gpu_count

    rows = {
        "system": f"{platform.system()} {platform.machine()}, {cores()} cores, Python {platform.python_version()}",
    }
    if driver_cuda():
        rows["driver"] = f"for CUDA {driver_cuda()}; the extra that fits is {gpu_extra()}"
    for ordinal in range(gpu_count()):
        rows[f"GPU {ordinal}"] = _describe_gpu(ordinal)
    if not gpu_count():
        rows["GPU"] = "none, or no NVIDIA driver. ONNX files run on the CPU"
    for module, heading in _LIBRARIES.items():
        packages = providers(module)
        if packages is not None:
            rows[heading] = _describe_packages(module, packages)
    for name, extra in _EXTRAS.items():
        if name == "gpu" and not gpu_count():
            continue
        missing = ", ".join(module for module in extra.modules if not _installed(module))
        rows[name] = f"lacks {missing}. For {extra.purpose}: {install_command(name)}" if missing else "installed"
    return rows


def _describe_packages(module: str, packages: list[Package]) -> str:
    """Where a module came from and, if twins have overwritten each other, how to be left with one."""
    if not packages:
        return "this system's own build"
    listed = " and ".join(f"{package.name} {package.version}" for package in packages)
    if len(packages) == 1:
        return listed
    names = [package.name for package in packages]
    fullest = packages[-1]
    install = f"pip install --no-deps {fullest.name}=={fullest.version}"
    if module == "tensorrt":
        names += [f"{name}-{part}" for name in names for part in ("libs", "bindings")]
        install = install_command("gpu")
    return f"CLASH: {listed} overwrite each other's files. Run: pip uninstall {' '.join(names)}, then {install}"


def _describe_gpu(ordinal: int) -> str:
    from pipeline.gpu import trt
    from pipeline.gpu.opening import open_gpu

    try:
        gpu = open_gpu(ordinal)
        from pipeline.gpu.nvjpeg import HARDWARE, Codec  # needs the CUDA packages, which `open_gpu` has vouched for

        _, total_bytes = gpu.memory()
        decoder = "with" if Codec(gpu, HARDWARE).available else "no"
        plugin = "with" if trt.has_plugin("EfficientNMS_TRT") else "without"
    except PipelineError as error:
        return f"present, but not usable: {error}"
    return (
        f"{gpu.name}, compute capability {gpu.compute_capability}, {total_bytes / 2**30:.0f} GiB, "
        f"{decoder} hardware JPEG decoder; TensorRT {trt.api().__version__} {plugin} EfficientNMS_TRT"
    )


def _installed(module: str) -> bool:
    try:
        return util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent is missing
        return False
