"""The back ends, and the one place that chooses between them. Each is imported only when it is chosen."""

from pathlib import Path

from pipeline.backends.base import Backend, BackendOptions
from pipeline.errors import PipelineError, command
from pipeline.gpu.device import wake
from pipeline.gpu.opening import open_gpu
from pipeline.models.devices import parse_device
from pipeline.models.files import EngineFile, is_engine, read_sidecar
from pipeline.spec import Spec, sidecar_path


def open_backend(model: Path, options: BackendOptions) -> Backend:
    """Load an engine on TensorRT, or an ONNX file on ONNX Runtime."""
    ordinal = choose_gpu(model, options.device)
    if ordinal is None:
        from pipeline.backends.onnxruntime.backend import OnnxBackend

        return OnnxBackend(model, options)

    wake(ordinal)
    file = EngineFile.read(model)
    gpu = open_gpu(ordinal)  # says what is missing, before the import below needs it
    from pipeline.backends.tensorrt.backend import TensorRTBackend

    return TensorRTBackend(file, gpu, options)


def choose_gpu(model: Path, device: str | int) -> int | None:
    """The GPU on which an engine is to run, or None for an ONNX file. Refuses a device that the model cannot use."""
    device = parse_device(device)
    if is_engine(model):
        if device == "cpu":
            raise PipelineError(f"{model} is an engine, which needs a GPU. On the CPU, use its ONNX file.")
        return 0 if device == "auto" else int(device)
    if isinstance(device, int):
        open_gpu(device)  # a missing GPU or TensorRT is the first thing to mend
        raise PipelineError(f"an ONNX file runs on the CPU. For a GPU, first run: {command('build', model)}")
    return None


def describe(model: Path) -> Spec:
    """The description of an ONNX file or an engine. Only another tool's engine has to be loaded for it."""
    if not is_engine(model):
        from pipeline.graph import onnxfile

        return onnxfile.load_detector(model)[1]
    if sidecar_path(model).exists():
        spec = read_sidecar(model).spec
        if spec is not None:
            return spec
    from pipeline.backends.tensorrt.engine import open_engine
    from pipeline.backends.tensorrt.foreign import describe_engine

    return describe_engine(open_engine(model, 0))
