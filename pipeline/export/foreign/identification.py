"""Which family a graph belongs to and what its outputs mean, or the options that must say so."""

from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from pipeline.errors import PipelineError, option
from pipeline.export.foreign import detr, selection, separate, yolo
from pipeline.export.foreign.anatomy import Anatomy
from pipeline.export.foreign.families import FAMILIES
from pipeline.export.foreign.nms import NmsSettings, read_nms
from pipeline.export.foreign.options import FamilyName, ForeignOptions
from pipeline.export.foreign.pairing import find_boxes_and_scores
from pipeline.export.foreign.preprocessing import Normalisation, canvas_for, complete_options, refuse_own_resizing
from pipeline.export.foreign.thresholds import has_nms, read_thresholds
from pipeline.export.heads.tables import TableHead
from pipeline.graph.ops import Tensor
from pipeline.spec import Canvas, Task


@dataclass(frozen=True)
class Identity:
    """What a foreign graph is."""

    family: FamilyName
    title: str  # its family, for people
    head: TableHead
    options: ForeignOptions  # the user's, with the family's defaults filled in
    normalisation: Normalisation
    canvas: Canvas
    thresholds: dict[str, Any]  # those of its own NMS, as fields of `Thresholds`


class _Reading(NamedTuple):
    """A graph's predictions, read as those of one family."""

    family: FamilyName
    title: str
    head: TableHead
    options: ForeignOptions


def identify(anatomy: Anatomy, asked: ForeignOptions) -> Identity:
    """Work out what a graph is. Where two readings fit, raise an error that names the option that settles it."""
    task = anatomy.file.metadata.get("task", "detect")
    if task == "classify":
        raise anatomy.file.no_detector("is a classifier")
    if task not in get_args(Task):
        raise anatomy.file.no_detector(f"is a model for the task {task}")

    if asked.outputs:
        nms = None
        outputs = [_named_tensor(anatomy, name) for name in asked.outputs]
    else:
        nms = read_nms(anatomy)
        outputs = selection.unselected_outputs(anatomy)
    reading = _read_as_yolo(anatomy, asked, outputs, nms) or _read_as_separate(anatomy, asked, outputs, nms)

    head = reading.head
    if has_nms(anatomy):
        head.end_to_end = False
    elif head.end_to_end and selection.takes_best_class(anatomy):
        head.best_class_only = True
    if head.background >= head.scores.columns:
        raise PipelineError(
            f"{option('background', head.background)}: the classes run from 0 to {head.scores.columns - 1}"
        )
    if head.coding.scale == (1, 1):  # its boxes are in pixels
        refuse_own_resizing(anatomy)
    return Identity(
        family=reading.family,
        title=reading.title,
        head=head,
        options=reading.options,
        normalisation=Normalisation.of(reading.options),
        canvas=canvas_for(anatomy, FAMILIES[reading.family], reading.options),
        thresholds=read_thresholds(anatomy, head.scores.columns),
    )


def _named_tensor(anatomy: Anatomy, name: str) -> Tensor:
    tensor = anatomy.tensors.get(name)
    if tensor is None or not anatomy.shape(tensor):
        outputs = ", ".join(output.name for output in anatomy.graph.outputs)
        raise PipelineError(
            f"{option('outputs')}: {anatomy.file.path} has no tensor {name!r} ahead of any NMS or top-k. "
            f"Its outputs: {outputs}"
        )
    return tensor


def _must_undo_selection(anatomy: Anatomy, asked: ForeignOptions) -> bool:
    """Whether the predictions lie ahead of an NMS or top-k, at tensors that the user has not named."""
    return bool(anatomy.selected) and not asked.outputs


def _read_as_yolo(
    anatomy: Anatomy, asked: ForeignOptions, outputs: list[Tensor], nms: NmsSettings | None
) -> _Reading | None:
    """Read a head with one table of boxes and scores. None if the graph has no such head."""
    if asked.head and not FAMILIES[asked.head].has_one_table:
        return None
    selects = _must_undo_selection(anatomy, asked)
    tensors = outputs[::-1]  # last first: YOLOv9's main branch follows its auxiliary one
    if selects:
        tensors = selection.joined_tables(anatomy) + tensors
    found = _find_yolo_table(anatomy, asked, tensors)
    if found is None:
        return None
    table, possible = found

    has_one_class = anatomy.shape(table)[2] == 6
    if possible == ["yolov5", "yolov7"] and not has_one_class and not asked.head:
        family: FamilyName = "yolov5"  # the two differ only where there is one class
        title = "YOLOv5 or YOLOv7"
    else:
        family = _choose_family(anatomy, possible, asked)
        title = FAMILIES[family].title
    if family == "yolov8" and anatomy.file.is_from_ultralytics:
        title = "Ultralytics YOLO"

    options = complete_options(anatomy, FAMILIES[family], asked)
    head = yolo.read_head(anatomy, table, outputs, family, asked)
    if asked.background is None and nms and nms.background is not None:
        head.background = nms.background
    # YOLOv10 and YOLO26 take their best rows and suppress nothing.
    head.end_to_end = family == "yolov8" and selects and selection.has_top_k(anatomy)
    return _Reading(family, title, head, options)


def _find_yolo_table(
    anatomy: Anatomy, asked: ForeignOptions, tensors: list[Tensor]
) -> tuple[Tensor, list[FamilyName]] | None:
    """The first of these tensors that a YOLO head fills, and the families that it may be of."""
    for tensor in tensors:
        if not yolo.possible_families(anatomy, tensor):
            continue
        table = yolo.own_table(anatomy, tensor)
        if asked.boxes or asked.outputs:  # those describe the tensor as it is
            if anatomy.size_per_image(table) != anatomy.size_per_image(tensor):
                continue
            table = tensor
        possible = yolo.possible_families(anatomy, table)
        # Only metadata rules out YOLOv7 where the head is YOLOv5's, and the user may know better.
        overrules_metadata = asked.head == "yolov7" and possible == ["yolov5"]
        if asked.head and asked.head not in possible and not overrules_metadata:
            raise _built_otherwise(anatomy, asked.head, possible)
        return table, possible
    tables = [tensor for tensor in tensors if len(anatomy.shape(tensor)) == 3]
    if asked.head and len(tables) == 1:
        return tables[0], [asked.head]
    return None


def _read_as_separate(
    anatomy: Anatomy, asked: ForeignOptions, outputs: list[Tensor], nms: NmsSettings | None
) -> _Reading:
    """Read a head that yields boxes and scores apart."""
    tensors = outputs
    if _must_undo_selection(anatomy, asked):
        tensors = selection.tables_picked_from(anatomy)
    tables = find_boxes_and_scores(anatomy, tensors, boxes_first=bool(nms or asked.outputs))
    if tables is None or (asked.head and FAMILIES[asked.head].has_one_table):
        raise _unreadable(anatomy, outputs, asked)

    possible = separate.possible_families(anatomy, tables)
    if "generic" in possible and len(tensors) == 1 and not detr.has_queries(anatomy, tables.scores):
        # It may as well be a YOLO with unknown arithmetic.
        possible = [name for name, family in FAMILIES.items() if family.has_one_table]
        possible += ["rtdetr", "generic"]
    family = _choose_family(anatomy, possible, asked)
    _refuse_other_detr(anatomy, family, possible)
    options = complete_options(anatomy, FAMILIES[family], asked)
    images = Normalisation.of(options).apply(anatomy.file.probe_batch())
    head = separate.read_head(anatomy, tables, family, asked, nms, images)
    return _Reading(family, FAMILIES[family].title, head, options)


def _refuse_other_detr(anatomy: Anatomy, family: FamilyName, possible: list[FamilyName]) -> None:
    """Raise if the user names one DETR for a file that is clearly another, and the two are read differently."""
    if len(possible) > 1 or not {family, possible[0]} <= set(detr.QUERY_FAMILIES):
        return
    if FAMILIES[family].defaults != FAMILIES[possible[0]].defaults:
        raise _built_otherwise(anatomy, family, possible)


def _built_otherwise(anatomy: Anatomy, asked: FamilyName, possible: list[FamilyName]) -> PipelineError:
    return PipelineError(
        f"{option('head', asked)} does not fit {anatomy.file.path}, which is built like "
        f"{' or '.join(possible)}. Leave it out."
    )


def _choose_family(anatomy: Anatomy, possible: list[FamilyName], asked: ForeignOptions) -> FamilyName:
    if asked.head:
        return asked.head
    if len(possible) == 1:
        return possible[0]
    if "generic" in possible and asked.boxes:
        return "generic"
    choices = " or ".join(option("head", name) for name in possible)
    raise PipelineError(
        f"cannot tell from {anatomy.file.path} how its images are prepared and its outputs read. "
        f"Say what it is: {choices} (see docs/models.md)."
    )


def _unreadable(anatomy: Anatomy, outputs: list[Tensor], asked: ForeignOptions) -> PipelineError:
    """The error for a graph in which no boxes and scores were found, with the likeliest cause."""
    file = anatomy.file
    ranks = {len(anatomy.shape(tensor)) for tensor in outputs}
    if ranks == {5}:
        return PipelineError(
            f"{file.path} holds the raw maps of YOLOv5 or YOLOv7 without their anchors. "
            "Export the .pt file instead, or give YOLOv7's own exporter its --grid."
        )

    last_learned = anatomy.learned[-1].outputs[0]
    after_body = [tensor for tensor in anatomy.tensors.values() if tensor.name not in anatomy.body]
    if all(len(anatomy.squeezed_shape(tensor)) <= 1 for tensor in (last_learned, *after_body)):
        count = anatomy.size_per_image(last_learned)
        return file.no_detector(f"gives {count} numbers for a whole image, as a classifier does")

    naming = option("outputs", "BOXES,SCORES")
    if _must_undo_selection(anatomy, asked):
        return PipelineError(
            f"cannot find all boxes and scores ahead of the top-k or NMS in {file.path}. Export it without "
            f"that step, or name the two tensors with {naming}."
        )

    listed = ", ".join(f"{tensor.name} {list(anatomy.shape(tensor))}" for tensor in outputs)
    if asked.head or asked.outputs or 3 in ranks:
        expected = f"the outputs of {option('head', asked.head)}" if asked.head else "boxes and scores"
        return PipelineError(
            f"{file.path} yields {listed}, which are not {expected}. Name the right tensors with "
            f"{naming}, and the family with {option('head')} (see docs/models.md)."
        )
    return file.no_detector(f"yields {listed}, which are feature maps and not boxes and scores")
