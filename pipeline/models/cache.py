"""From any model that a user names to a file that runs, by exporting and building once into the cache."""

import hashlib
import logging
import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from pipeline.errors import InternalError, OutOfMemoryError, PipelineError, command, option
from pipeline.files import lock, sha256
from pipeline.gpu import trt
from pipeline.gpu.device import gpu_count, wake
from pipeline.gpu.opening import open_gpu
from pipeline.models import store
from pipeline.models.devices import Device, parse_device
from pipeline.models.files import WEIGHTS, is_checkpoint, is_engine
from pipeline.models.subcommand import announce, run_subcommand
from pipeline.spec import Spec
from pipeline.video import holds_url, public_name

if TYPE_CHECKING:
    from pipeline.gpu.cuda import Gpu

log = logging.getLogger("pipeline")

_EXPORT_FLAGS = ("--nms", "runtime")  # leaves all thresholds free
_USUAL_BATCH = 32  # what an engine takes unless it is built for more


class ExportError(PipelineError):
    """A model cannot be exported as it is."""


def runnable_model(model: str | os.PathLike[str], device: object = "auto", *, batch: int | None = None) -> Path:
    """The engine or ONNX file that runs `model` on `device`. Whatever has to be made for that is made only once.

    An engine runs as it is. So does an ONNX file that `export` wrote, on the CPU, unless a GPU is named. A checkpoint
    or another tool's ONNX file is exported, and built if there is a GPU to run on. Any thresholds work with those.

    Args:
        model: one of those files, or a published name such as "yolo11n.pt", which is downloaded into ./weights.
        device: as for `Detector`.
        batch: the largest batch that the caller will run, if it has chosen one.

    Raises:
        PipelineError: the model cannot be exported or built, or the GPU that is named cannot be used.
    """
    device = parse_device(device)
    named = os.fspath(model)
    if holds_url(named):
        raise PipelineError(f"{public_name(named)} is a URL. Download the model, and name its file.")
    path = Path(model)
    if not is_checkpoint(path) and is_engine(path):
        return path
    if not path.is_file():
        from pipeline.models.download import locate

        path = locate(path, WEIGHTS)

    spec = _description(path)
    if spec and not isinstance(device, int):
        return path
    gpu = _gpu_to_build_for(device)
    source = _GivenModel(path, spec, _digest(path))
    if gpu is None:
        return _exported(source)
    return _built(source, gpu, batch)


class _GivenModel(NamedTuple):
    """A checkpoint or an ONNX file."""

    path: Path
    spec: Spec | None  # only of an ONNX file that `export` wrote
    digest: str


def _description(path: Path) -> Spec | None:
    if is_checkpoint(path):
        return None
    from pipeline.graph import onnxfile  # slow to import

    return onnxfile.load(path)[1]


def _digest(path: Path) -> str:
    """A hash of a model's content. An ONNX file may keep its weights in other files, which loading it reads too."""
    if is_checkpoint(path):
        return sha256(path)
    from pipeline.graph import onnxfile

    graph, _ = onnxfile.load(path)
    return hashlib.sha256(graph.SerializeToString()).hexdigest()


def _gpu_to_build_for(device: Device) -> "Gpu | None":
    """A GPU on which TensorRT works, or None for the CPU."""
    if device == "cpu":
        return None
    if isinstance(device, int):
        wake(device)
        return open_gpu(device)
    if not gpu_count():
        return None
    wake(0)
    try:
        return open_gpu(0)
    except OutOfMemoryError:
        raise
    except PipelineError as error:
        log.warning("warning: running on the CPU, since the GPU cannot be used: %s", error)
        return None


def _exported(source: _GivenModel) -> Path:
    if source.spec and source.spec.tail == "runtime":
        return source.path

    def export(target: Path, held: BinaryIO) -> None:
        announce(f"Exporting {source.path} to ONNX. This is done once.")
        try:
            run_subcommand("export", source.path, target, *_EXPORT_FLAGS, held=held)
        except InternalError:
            raise
        except PipelineError as error:
            message = f"cannot export {source.path}: {error}"
            if " --" in str(error):
                message += f"\nAdd that to this command, and use the file it writes: {command('export', source.path)}"
            raise ExportError(message) from error

    return _make_once(source, ".onnx", _EXPORT_FLAGS, export)


def _built(source: _GivenModel, gpu: "Gpu", batch: int | None) -> Path:
    flags = ("--batch", batch) if batch and batch > _USUAL_BATCH else ()

    def build(target: Path, held: BinaryIO) -> None:
        graph = _exported(source)
        announce(
            f"Building a TensorRT engine of {source.path} for {gpu.name}. This is done once, and takes minutes. "
            f"With {option('device', 'cpu')} it runs without one."
        )
        run_subcommand("build", graph, target, "--device", gpu.ordinal, *flags, held=held)

    recipe = (*_EXPORT_FLAGS, *flags, gpu.name, gpu.compute_capability, trt.api().__version__)
    return _make_once(source, ".engine", recipe, build)


def _make_once(source: _GivenModel, suffix: str, recipe: tuple, make: Callable[[Path, BinaryIO], None]) -> Path:
    """The file that `make` writes. Of several processes that want it, one makes it and the others wait."""
    version = import_module("pipeline").__version__
    entry = store.CacheEntry(source.digest, version, suffix, recipe)
    model = entry.find()
    if model:
        log.info("Using %s, made earlier from %s", model, source.path)
        return model

    with entry.open_lock() as lock_file:
        if not lock(lock_file, wait=False):
            announce(f"Waiting for another process that is preparing {source.path}")
            lock(lock_file)
        model = entry.find()
        if model:
            return model
        with entry.filling(source.path.stem + suffix) as target:
            make(target, lock_file)
            if _digest(source.path) != source.digest:
                raise PipelineError(f"{source.path} changed while it was read. If it is in training, use a copy.")
    size = store.trim()
    announce(f"Kept as {target}. The cache holds {size / 1e6:,.0f} MB, and is safe to delete.")
    return target
