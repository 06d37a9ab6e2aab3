"""The back ends."""

from pathlib import Path

from pipeline.errors import PipelineError, command
from pipeline.models.files import is_engine, read_sidecar
from pipeline.spec import Spec, sidecar_path


def choose_gpu(model: Path, device: str | int) -> int | None:
    """The GPU on which an engine is to run, or None for an ONNX file. Refuses a device that the model cannot use."""
    numbered = str(device).isdecimal()
    if not numbered and device not in ("auto", "cpu"):
        raise PipelineError(f"the device must be auto, cpu or a GPU's number, not {device!r}")
    if is_engine(model):
        if device == "cpu":
            raise PipelineError(f"{model} is an engine, which needs a GPU. On the CPU, use its ONNX file.")
        return int(device) if numbered else 0
    if numbered:
        from pipeline.backends.tensorrt.engine import open_gpu

        open_gpu(int(device))  # a missing GPU or TensorRT is the first thing to mend
        raise PipelineError(f"an ONNX file runs on the CPU. For a GPU, first run: {command('build', model)}")
    return None


def describe(path: Path) -> Spec:
    """The description of an ONNX file or an engine. Only another tool's engine has to be loaded for it."""
    if not is_engine(path):
        from pipeline.graph import onnxfile

        return onnxfile.load_detector(path)[1]
    if sidecar_path(path).exists() and (spec := read_sidecar(path).spec):
        return spec
    from pipeline.backends.tensorrt.engine import open_engine
    from pipeline.backends.tensorrt.foreign import recognise

    return recognise(open_engine(path, 0))
