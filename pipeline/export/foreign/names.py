"""The class names of a foreign file: the user's, those in its metadata, or numbered ones."""

import logging

from pipeline.classes import COCO_NAMES, as_names, check_name_count, numbered
from pipeline.errors import PipelineError, option
from pipeline.export.foreign.file import ForeignFile
from pipeline.export.foreign.rfdetr import read_notes
from pipeline.export.heads.tables import TableHead

log = logging.getLogger("pipeline")

# DETR and RF-DETR use COCO's category ids as they are, and those start at 1.
_COCO_NAMES = {**COCO_NAMES, 91: ("unused0", *COCO_NAMES[90])}


def class_names(file: ForeignFile, head: TableHead, given: tuple[str, ...] | None) -> tuple[str, ...]:
    """A name for each column of the head's scores."""
    notes = read_notes(file)
    if notes is not None:
        if not given:
            return _with_unused(file, notes.names, head)
        if len(given) == len(notes.names) and given != ("coco",):
            return _with_unused(file, dict(zip(sorted(notes.names), given, strict=True)), head)
    if given:
        return _given_names(head, given)
    return _own_names(file, head)


def _with_unused(file: ForeignFile, by_id: dict[int, str], head: TableHead) -> tuple[str, ...]:
    """Names by class id, with the gaps filled."""
    names = [by_id.get(class_id, f"unused{class_id}") for class_id in range(head.scores.columns)]
    return as_names(names, f"the metadata of {file.path}")


def _object_classes(head: TableHead) -> int:
    """The number of classes without the background."""
    if head.background >= 0:
        return head.scores.columns - 1
    return head.scores.columns


def _given_names(head: TableHead, names: tuple[str, ...]) -> tuple[str, ...]:
    """The user's names, which may be "coco" and may leave out the background."""
    objects = _object_classes(head)
    if names == ("coco",) and objects > 1:
        names = _COCO_NAMES.get(objects, _COCO_NAMES[80])
    if head.background >= 0 and len(names) == objects:
        return (*names[: head.background], "background", *names[head.background :])
    return check_name_count(names, head.scores.columns)


def _own_names(file: ForeignFile, head: TableHead) -> tuple[str, ...]:
    """The names in the file's metadata, else numbered ones."""
    count = head.scores.columns
    noted = file.literal("names")
    if noted is None:
        ways = f"{option('names', 'cat,dog')} or {option('names', 'FILE')}"
        if _object_classes(head) in _COCO_NAMES:
            ways += f", or {option('names', 'coco')}"
        log.info("it names no classes, so they are numbered: give %s", ways)
        return numbered(count)
    names = as_names(noted, f"the metadata of {file.path}")
    if len(names) != count:
        raise PipelineError(
            f"{file.path} names {len(names)} classes but scores {count}. "
            f"Check {option('head')}, or give {option('names')}."
        )
    return names
