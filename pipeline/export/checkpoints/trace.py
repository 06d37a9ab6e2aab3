"""From a checkpoint to a `Network`."""

import io
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from pipeline.classes import as_names, numbered
from pipeline.errors import PipelineError, option
from pipeline.export import sizes
from pipeline.export.check import TRACED_BATCH, Reference
from pipeline.export.checkpoints import classic, modern
from pipeline.export.checkpoints.classic.layers import Model
from pipeline.export.checkpoints.load import EXPORT_IT_YOURSELF, load
from pipeline.export.checkpoints.traceable import Traceable
from pipeline.export.grey import take_rgb, to_grey
from pipeline.export.heads.base import Network
from pipeline.export.simplify import simplify
from pipeline.export.sizes import Size
from pipeline.graph.ops import OPSET, to_graph
from pipeline.spec import INPUT, Canvas

log = logging.getLogger("pipeline")


def open_checkpoint(
    path: Path, size: Size | None = None, aspect: bool = False, nms_free: bool = False
) -> tuple[Network, Reference]:
    """Load a checkpoint and trace it up to its head's raw outputs.

    Args:
        path: the checkpoint.
        size: the canvas. None takes the size that the model was trained at.
        aspect: also take smaller canvases.
        nms_free: take the head that needs no NMS, and refuse a model that has none.

    Returns:
        The network, and a function that gives the untouched model's predictions, to check the export against.
    """
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the tracer warns of every constant; the self-check is the judge
            return _open(path, size, aspect, nms_free)
    except (ArithmeticError, AttributeError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise PipelineError(
            f"the layers in {path} do not run as their names promise ({type(error).__name__}: {error!s:.200}), "
            f"so they were made by changed code. {EXPORT_IT_YOURSELF}"
        ) from error


def _open(path: Path, size: Size | None, aspect: bool, nms_free: bool) -> tuple[Network, Reference]:
    checkpoint = load(path)
    channels = _input_channels(path, checkpoint.model)
    model = _traceable(path, checkpoint.model, nms_free)
    canvas = _canvas(model, size or _default_size(checkpoint.trained_size, model.stride), aspect)

    def reference(images: np.ndarray) -> list[np.ndarray]:
        if channels == 1:
            images = to_grey(images)
        with torch.no_grad():
            return [tensor.numpy() for tensor in model.reference(torch.from_numpy(images))]

    graph = to_graph(simplify(_trace(model, canvas, channels)))
    if channels == 1:
        log.info("This model takes one channel, so the export turns colour pictures grey")
        take_rgb(graph)
    head = model.head(list(graph.outputs), canvas)
    names = _names(getattr(checkpoint.model, "names", None), model.classes)
    return Network(graph, head, model.family, names, canvas), reference


def _input_channels(path: Path, loaded: Any) -> int:
    """How many channels the model's images have: 1 or 3."""
    channels = next((layer.in_channels for layer in loaded.modules() if isinstance(layer, torch.nn.Conv2d)), 0)
    if type(loaded.model[0]).__name__ in ("Focus", "ReOrg"):  # these move 2x2 blocks into channels
        channels //= 4
    if channels not in (1, 3):
        raise PipelineError(
            f"{path} takes {channels}-channel images, and pictures are read as RGB. "
            "Only RGB and one-channel models can be exported."
        )
    return channels


def _traceable(path: Path, loaded: Any, nms_free: bool) -> Traceable:
    model = classic.Classic(loaded) if isinstance(loaded, Model) else modern.traceable(loaded, nms_free)
    if nms_free and not model.end_to_end:
        cause = "only YOLOv10, YOLO26 and RT-DETR have one"
        if model.family in ("YOLOv10", "YOLO26"):
            cause = "it was fused or trained without it"
        raise PipelineError(f"{path} has no NMS-free head: {cause}. Leave out {option('nms', 'none')}.")
    return model.eval()


def _canvas(model: Traceable, size: Size, aspect: bool) -> Canvas:
    size = sizes.aligned(size, model.stride)
    if not aspect:
        return Canvas(*size, resize=model.resize)
    smaller = sizes.smaller_canvases(size, model.stride)
    if not (smaller and model.any_size):
        raise PipelineError(
            f"{model.family} at {sizes.show_size(size)} takes no smaller canvas. Leave out {option('aspect')}."
        )
    return Canvas(*size, resize=model.resize, smaller=smaller)


def _default_size(trained: object, stride: int) -> Size:
    sides: list[Any] = list(trained) if isinstance(trained, list | tuple) else [trained]
    if len(sides) in (1, 2) and all(isinstance(side, int) and 0 < side <= sizes.MAX_SIDE for side in sides):
        size = (max(sides), max(sides))  # the trainers take the larger of two sides, and round it up to the stride
        reason = "as the checkpoint was trained"
    else:
        size = sizes.DEFAULT_SIZE
        reason = "since the checkpoint does not note its training size"
    size = sizes.round_up(size, stride)
    log.info("Size %s, %s (%s changes it)", sizes.show_size(size), reason, option("imgsz"))
    return size


def _names(stored: object, count: int) -> tuple[str, ...]:
    try:
        names = as_names(stored, "the checkpoint")
    except PipelineError:
        names = ()
    if len(names) == count:
        return names
    message = "warning: the checkpoint does not name its %d classes, so they are numbered. See %s."
    log.warning(message, count, option("names"))
    return numbered(count)


class _ChunksAsSplits(torch.overrides.TorchFunctionMode):
    """Traces `chunk` of the channels as `split`, which is one node where `chunk` is shape arithmetic and slices."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.chunk and args[2:] == (1,):
            tensor, parts, _ = args
            return tensor.split([int(part.shape[1]) for part in tensor.chunk(parts, 1)], 1)
        return func(*args, **(kwargs or {}))


def _trace(model: Traceable, canvas: Canvas, channels: int) -> onnx.ModelProto:
    axes = {0: "batch", 2: "height", 3: "width"} if canvas.smaller else {0: "batch"}
    file: Any = io.BytesIO()
    example = torch.zeros(TRACED_BATCH, channels, canvas.height, canvas.width)
    if not model.any_size:
        model(example)  # fills its tables for this size, which are then traced as constants
    with _ChunksAsSplits():
        torch.onnx.export(
            model,
            (example,),
            file,
            input_names=[INPUT],
            dynamic_axes={INPUT: axes},
            opset_version=OPSET,
            dynamo=False,  # the newer exporter writes an invalid graph at this opset
        )
    traced = onnx.load_from_string(file.getvalue())
    for output in traced.graph.output:
        for dimension in output.type.tensor_type.shape.dim:
            dimension.ClearField("dim_param")  # the tracer's made-up symbols would hide the true sizes
    return traced
