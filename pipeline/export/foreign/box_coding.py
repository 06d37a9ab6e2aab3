"""What the four numbers of a foreign box mean: their order, their units, and the anchors that they may refer to."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.errors import PipelineError, option
from pipeline.export.foreign.families import FAMILIES
from pipeline.export.foreign.file import ForeignFile
from pipeline.export.foreign.nms import NmsSettings
from pipeline.export.foreign.options import BoxOrder, FamilyName, ForeignOptions
from pipeline.export.heads.tables import Coding
from pipeline.export.sizes import Size

_LEAST_PIXELS = 4  # boxes whose typical number is below this are not in pixels
_VARIANCES = {"ssd": (0.1, 0.1, 0.2, 0.2), "efficientdet": (1, 1, 1, 1)}
_EFFICIENTDET_SCALE = 4
_EFFICIENTDET_ASPECTS = ((1.0, 1.0), (0.7, 1.4), (1.4, 0.7))  # height and width
_EFFICIENTDET_STRIDES = (8, 16, 32, 64, 128)


def coding_of(order: BoxOrder) -> Coding:
    """The coding of decoded boxes in pixels, with their numbers in this order."""
    return Coding(centred=order in ("cxcywh", "cycxhw"), y_first=order in ("yxyx", "cycxhw"))


def infer_coding(
    file: ForeignFile,
    sample: np.ndarray,
    rows: int,
    from_convolution: bool,
    family: FamilyName,
    asked: ForeignOptions,
    nms: NmsSettings | None,
) -> Coding:
    """Work out the coding of a table of `rows` boxes from the options, the graph's NMS and a sample [N,4] of them.

    `from_convolution` says that the table is a convolution's output as it is, and so can only hold offsets.
    """
    order = asked.boxes or FAMILIES[family].defaults.boxes
    assert order is not None  # `complete_options` has asked for it
    coding = coding_of(order)
    # No decoded box has a negative size or ends left of the canvas.
    looks_undecoded = from_convolution or (sample[:, 2:] < 0).mean() > 0.1

    if nms is None and not _is_in_pixels(sample) and (looks_undecoded or asked.anchors):
        coding = _with_anchors(coding, file, rows, family, asked)
    else:
        if nms is not None:
            coding = _as_nms_reads(coding, file, asked, nms)
        unused = asked.given("anchors", "anchor_scale", "variances")
        if unused:
            raise PipelineError(f"{', '.join(unused)}: {file.path} applies its own anchors. Leave that out.")

    if coding.anchors is None and not coding.centred and (sample[:, 2:] < sample[:, :2]).mean() > 0.25:
        raise PipelineError(
            f"the boxes of {file.path} are not {order}: many end before they start. Try {option('boxes', 'cxcywh')}."
        )
    return with_units(coding, file, sample if coding.anchors is None else coding.anchors)


def with_units(coding: Coding, file: ForeignFile, boxes: np.ndarray) -> Coding:
    """`coding`, scaled to the canvas if these boxes [N,4] are shares of it."""
    if _is_in_pixels(boxes):
        return coding
    height, width = file.size
    return replace(coding, scale=(width, height))


def _is_in_pixels(boxes: np.ndarray) -> bool:
    """Whether these are pixels, and not offsets or shares of the canvas."""
    return not np.median(abs(boxes)) < _LEAST_PIXELS


def _as_nms_reads(coding: Coding, file: ForeignFile, asked: ForeignOptions, nms: NmsSettings) -> Coding:
    if asked.boxes and coding.centred != nms.centred:
        orders = "cxcywh or cycxhw" if nms.centred else "xyxy or yxyx"
        raise PipelineError(f"{option('boxes', asked.boxes)} contradicts the NMS in {file.path}, which reads {orders}")
    return replace(coding, centred=nms.centred, anchors=nms.anchors)


def _with_anchors(coding: Coding, file: ForeignFile, rows: int, family: FamilyName, asked: ForeignOptions) -> Coding:
    """Read boxes as SSD's offsets: the centre's shift in anchor sizes, and the log of the size's ratio."""
    anchors = _anchors(coding, file, family, asked)
    if len(anchors) != rows:
        raise PipelineError(
            f"{file.path} has {rows} predictions, not {len(anchors)}. Give its own anchors with {option('anchors')}."
        )
    variances = asked.variances or _VARIANCES.get(family)
    if variances is None:
        raise PipelineError(
            f"say what multiplies the offsets: {option('variances', '0.1,0.1,0.2,0.2')} (SSD) "
            f"or {option('variances', 1)}"
        )
    coding = replace(coding, centred=True, anchors=anchors, variances=variances)
    if family == "ssd":  # torchvision clips its boxes before NMS
        height, width = file.size
        coding = replace(coding, limit=(width, height))
    return coding


def _anchors(coding: Coding, file: ForeignFile, family: FamilyName, asked: ForeignOptions) -> np.ndarray:
    """The user's or the family's anchors [A,4] as centres and sizes, with x and y in the order of `coding`."""
    if asked.anchor_scale and (asked.anchors or family != "efficientdet"):
        raise PipelineError(
            f"{option('anchor_scale')} shapes the anchors of {option('head', 'efficientdet')}, "
            f"without {option('anchors')}. Leave it out."
        )
    if asked.anchors:
        return _load_anchors(asked.anchors, coding.centred)
    if family != "efficientdet":
        raise PipelineError(
            f"{file.path} yields offsets from anchors that it does not hold. Give them with "
            f"{option('anchors', 'FILE.npy')}, or export the model together with its box decoding."
        )
    anchors = _efficientdet_anchors(file.size, asked.anchor_scale or _EFFICIENTDET_SCALE)
    return anchors if coding.y_first else anchors[:, [1, 0, 3, 2]]


def _load_anchors(path: Path, centred: bool) -> np.ndarray:
    """Read anchors, which are corners unless `centred`, as centres and sizes."""
    fix = "Save an [A,4] array with numpy.save."
    try:
        anchors = np.asarray(np.load(path), np.float32)
    except (ValueError, EOFError) as error:
        raise PipelineError(f"{path} holds no array of numbers. {fix}") from error
    if anchors.shape[-1:] != (4,) or not np.isfinite(anchors).all():
        raise PipelineError(f"{path} has the shape {list(anchors.shape)}, or numbers that are not finite. {fix}")
    anchors = anchors.reshape(-1, 4)
    if not centred:
        starts, ends = np.split(anchors, 2, axis=1)
        anchors = np.concatenate([(starts + ends) / 2, ends - starts], axis=1)
    if (anchors[:, 2:] <= 0).any():
        raise PipelineError(f"some anchors in {path} have no area. Say what they hold with {option('boxes')}.")
    return anchors


def _efficientdet_anchors(size: Size, scale: float) -> np.ndarray:
    """FP32 [A,4] as y, x, height, width: three sizes of three shapes in each cell of each level."""
    octaves = [2 ** (step / 3) for step in range(3)]
    shapes = np.concatenate([np.multiply(_EFFICIENTDET_ASPECTS, octave) for octave in octaves])
    levels = []
    for stride in _EFFICIENTDET_STRIDES:
        grid = [math.ceil(side / stride) for side in size]
        cell_size = np.divide(size, grid)
        cells = np.indices(grid).reshape(2, -1).T
        anchors = np.empty((len(cells), len(shapes), 4), np.float32)
        anchors[..., :2] = (cells[:, None] + 0.5) * cell_size
        anchors[..., 2:] = shapes * scale * cell_size
        levels.append(anchors.reshape(-1, 4))
    return np.concatenate(levels)
