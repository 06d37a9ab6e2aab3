"""Which family a graph belongs to and what its outputs mean; or the flags that must say so."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.errors import PipelineError
from pipeline.export.check import probe_pictures
from pipeline.export.foreign import cut, rows, separate
from pipeline.export.foreign.anatomy import Anatomy, constant
from pipeline.export.foreign.options import FAMILIES, Options, flag
from pipeline.export.foreign.stem import Levels
from pipeline.export.heads.tables import TableHead
from pipeline.export.sizes import show_size
from pipeline.graph.ops import Node, Tensor
from pipeline.spec import Canvas


@dataclass(frozen=True)
class Recognised:
    title: str
    head: TableHead
    options: Options  # with the family's defaults filled in
    levels: Levels
    canvas: Canvas
    thresholds: dict[str, Any]


def recognise(anatomy: Anatomy, asked: Options) -> Recognised:
    source = anatomy.source
    if (task := source.metadata.get("task", "detect")) not in ("detect", "segment", "pose", "obb"):
        raise source.no_detector("is a classifier" if task == "classify" else f"is a model for the task {task}")
    nms = None if asked.outputs else cut.suppression(anatomy)
    outputs = [_named(anatomy, name) for name in asked.outputs] if asked.outputs else cut.plain_outputs(anatomy)
    selects = bool(anatomy.selected) and not asked.outputs

    if found := _yolo_table(anatomy, asked, [*(cut.funnels(anatomy) if selects else []), *outputs[::-1]]):
        tensor, candidates = found
        if candidates == ["yolov5", "yolov7"] and anatomy.shape(tensor)[2] != 6 and not asked.head:
            family, title = "yolov5", "YOLOv5 or YOLOv7"  # they differ only where there is one class
        else:
            family = _one_of(anatomy, candidates, asked)
            title = FAMILIES[family].title
        options = _complete(anatomy, family, asked)
        protos = [output for output in outputs if _holds_prototypes(anatomy, output, tensor)]
        head = rows.read(anatomy, tensor, protos, family, asked)
        head.background = -1 if asked.background is None else asked.background
    else:
        tensors = cut.chosen_from(anatomy) if selects else outputs
        pair = separate.tables(anatomy, tensors, ordered=bool(nms or asked.outputs))
        if pair is None or (asked.head and FAMILIES[asked.head].columns):
            raise _unreadable(anatomy, outputs, asked)
        family = _one_of(anatomy, separate.families(anatomy, pair[1]), asked, len(tensors) == 1)
        title, options = FAMILIES[family].title, _complete(anatomy, family, asked)
        planes = _levels(options).apply(probe_pictures(source.batch, *source.size))
        head = separate.read(anatomy, pair, family, asked, nms, planes)

    # YOLOv10 and YOLO26 take their best rows and suppress nothing.
    head.end_to_end = family == "rtdetr" or (family == "yolov8" and selects and not nms and _ends_in_top_k(anatomy))
    if head.background >= head.scores.columns:
        raise PipelineError(f"--background {head.background}: the classes run from 0 to {head.scores.columns - 1}")
    if head.coding.scale == (1, 1):
        _refuse_own_resizing(anatomy)
    if source.metadata.get("author") == "Ultralytics" and family == "yolov8":
        title = "Ultralytics YOLO"
    resize, pad = options.resize or "center", 114 if options.pad is None else options.pad
    canvas = Canvas(*source.size, resize, pad, FAMILIES[family].margin if resize == "center" else 0)
    return Recognised(title, head, options, _levels(options), canvas, nms.thresholds if nms else {})


def _named(anatomy: Anatomy, name: str) -> Tensor:
    if name not in anatomy.tensors or not anatomy.shape(anatomy.tensors[name]):
        names = ", ".join(tensor.name for tensor in anatomy.graph.outputs)
        raise PipelineError(
            f"--outputs: {anatomy.source.path} has no tensor {name!r} ahead of any NMS or top-k. Its outputs: {names}"
        )
    return anatomy.tensors[name]


def _refuse_own_resizing(anatomy: Anatomy) -> None:
    """Pixels might then be those of either size."""
    source = anatomy.source
    for node in anatomy.stem:
        shape = anatomy.shape(node.outputs[0])
        if node.op in ("Resize", "Upsample") and source.size not in (shape[2:], shape[1:3]):
            size = show_size(shape[2:] if shape[1] == 3 else shape[1:3])  # type: ignore[arg-type]
            fix = f"Add --imgsz {size}." if source.free_size else "Export it with an input of that size."
            raise PipelineError(f"{source.path} resizes its input to {size} itself. {fix}")


def _ends_in_top_k(anatomy: Anatomy) -> bool:
    return any(node.op == "TopK" and node.outputs[0].name in anatomy.selected for node in anatomy.nodes)


def _holds_prototypes(anatomy: Anatomy, output: Tensor, table: Tensor) -> bool:
    """Prototypes are finer than any level of the head; raw maps that an exporter left beside the table are not."""
    shape = anatomy.shape(output)
    return len(shape) == 4 and shape[2] * 4 >= anatomy.source.size[0] and shape[1] < min(anatomy.shape(table)[1:]) - 4


def _yolo_table(anatomy: Anatomy, asked: Options, tensors: list[Tensor]) -> tuple[Tensor, list[str]] | None:
    """The first of these that a YOLO head fills. Outputs come last first: YOLOv9's main branch follows its aids."""
    if asked.head and not FAMILIES[asked.head].columns:
        return None
    for tensor in tensors:
        if candidates := rows.families(anatomy, tensor):
            if asked.head not in (None, *candidates) and (asked.head, candidates) != ("yolov7", ["yolov5"]):
                raise PipelineError(
                    f"--head {asked.head} does not fit {anatomy.source.path}, which is built like "
                    f"{' or '.join(candidates)}. Leave it out."
                )
            return tensor, candidates
    tables = [tensor for tensor in tensors if len(anatomy.shape(tensor)) == 3]
    return (tables[0], [asked.head]) if asked.head and len(tables) == 1 else None


def _one_of(anatomy: Anatomy, candidates: list[str], asked: Options, one_table: bool = False) -> str:
    if asked.head or len(candidates) == 1:
        return asked.head or candidates[0]
    if "generic" in candidates:
        if asked.boxes:
            return "generic"
        if one_table:
            candidates = [name for name, family in FAMILIES.items() if family.columns] + ["rtdetr", "generic"]
    raise PipelineError(
        f"cannot tell from {anatomy.source.path} how its images are prepared and its outputs read. "
        f"Say what it is: {' or '.join(f'--head {name}' for name in candidates)} (see docs/models.md)."
    )


def _unreadable(anatomy: Anatomy, outputs: list[Tensor], asked: Options) -> PipelineError:
    source, shapes = anatomy.source, [anatomy.shape(tensor) for tensor in outputs]
    listed = ", ".join(f"{tensor.name} {list(anatomy.shape(tensor))}" for tensor in outputs)
    if shapes and all(len(shape) == 5 for shape in shapes):
        return PipelineError(
            f"{source.path} holds the raw maps of YOLOv5 or YOLOv7 without their anchors. "
            "Give the .pt file to this command, or export it with --grid."
        )
    last = anatomy.learned[-1].outputs[0]
    ends = [last, *(tensor for tensor in anatomy.tensors.values() if tensor.name not in anatomy.body)]
    if all(len(anatomy.sides(tensor)) <= 1 for tensor in ends):
        return source.no_detector(f"gives {anatomy.count(last)} numbers for a whole image, as a classifier does")
    if anatomy.selected and not asked.outputs:
        return PipelineError(
            f"cannot find all boxes and scores ahead of the top-k or NMS in {source.path}. Export it without "
            "that step, or name the two tensors with --outputs BOXES,SCORES."
        )
    if asked.head or asked.outputs or any(len(shape) == 3 for shape in shapes):
        head = f"the outputs of --head {asked.head}" if asked.head else "boxes and scores"
        return PipelineError(
            f"{source.path} yields {listed}, which are not {head}. Name the right tensors with "
            "--outputs BOXES,SCORES, and the family with --head (see docs/models.md)."
        )
    return source.no_detector(f"yields {listed}, which are feature maps and not boxes and scores")


def _complete(anatomy: Anatomy, family: str, asked: Options) -> Options:
    """The user's options over the family's, or a refusal that names all that are missing."""
    source, defaults = anatomy.source, FAMILIES[family].defaults
    # What a graph does to its input itself replaces the family's habit, in a way that only the user knows.
    if any(node.op in ("Add", "Sub", "Mul", "Div") for node in anatomy.stem):
        defaults = replace(defaults, input_range=None, mean=None, std=None)
    if any(map(_reorders_channels, anatomy.stem)):
        defaults = replace(defaults, channels=None)
    if asked.mean or asked.std or asked.input_range:  # these three only make sense together
        unit = _scale_of([*(asked.mean or ()), *(asked.std or ())])
        if unit and asked.input_range not in (None, unit):
            raise PipelineError(f"--mean and --std are on a scale to {unit}, which contradicts --input-range")
        if (unit := unit or asked.input_range or defaults.input_range) != defaults.input_range:
            defaults = replace(defaults, input_range=unit, mean=None, std=None)
    if source.whole:
        if asked.mean or asked.std or asked.input_range == 1:
            raise PipelineError(f"{source.path} takes whole levels from 0 to 255, so it cannot take them normalised")
        defaults = replace(defaults, input_range=255, mean=None, std=None)

    options = asked.over(defaults)
    needed = {"channels": "rgb|bgr", "input_range": "1|255", "resize": "center|top-left|stretch"}
    needed |= {} if FAMILIES[family].columns else {"boxes": "xyxy|yxyx|cxcywh|cycxhw"}
    if missing := [f"{flag(name)} {values}" for name, values in needed.items() if getattr(options, name) is None]:
        levels = " (and --mean and --std, if its input has them)" if options.input_range is None else ""
        raise PipelineError(f"{source.path} does not tell everything. Add {' '.join(missing)}{levels}.")
    if asked.pad is not None and options.resize == "stretch":
        raise PipelineError("--pad: a stretched image has no border. Leave it out, or change --resize.")
    return options


def _scale_of(numbers: list[float]) -> int | None:
    """The value of white that means and deviations are made for. Zeros and ones fit either."""
    return 255 if any(abs(number) > 1 for number in numbers) else 1 if set(numbers) - {0, 1} else None


def _reorders_channels(node: Node) -> bool:
    last = constant(node.inputs[-1])
    if node.op == "Slice":
        return len(node.inputs) == 5 and last is not None and bool((last < 0).any())
    if node.op == "Gather":
        return last is not None and last.size == 3
    return node.op == "Concat" and len(node.inputs) == 3


def _levels(options: Options) -> Levels:
    mean = np.reshape(options.mean or (0, 0, 0), (1, 3, 1, 1))
    std = np.reshape(options.std or (1, 1, 1), (1, 3, 1, 1))
    order = [2, 1, 0] if options.channels == "bgr" else [0, 1, 2]
    return Levels(order, ((options.input_range or 1) / std).astype(np.float32), (-mean / std).astype(np.float32))
