"""The back ends."""

from pathlib import Path

from pipeline.models.files import is_engine, read_sidecar
from pipeline.spec import Spec, sidecar_path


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
