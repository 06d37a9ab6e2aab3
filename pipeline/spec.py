"""The one description of a model: written by `export`, read by everything after it.

It travels as JSON, in the ONNX metadata under `METADATA_KEY` and in the sidecar file beside an engine.
"""

import json
import types
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, is_dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from pipeline.errors import PipelineError, option

FORMAT = 1
METADATA_KEY = "pipeline"
NETWORK_NAME = "yolo-tensorrt-pipeline"  # of a detector that `build` made, so that its plan is known without a sidecar

# The input: FP32 [B,3,H,W], RGB, 0 to 1. Any other normalisation that a network needs is part of its graph.
INPUT = "images"

# The boundary between the candidates and the tail: K rows per image, best score first. See `output_layouts`.
BOXES = "cand_boxes"  # x1, y1, x2, y2 on the canvas; for "obb", before rotation about the centre
SCORES = "cand_scores"
CLASSES = "cand_classes"
EXTRAS = "cand_extras"  # mask coefficients, (x, y, confidence) per keypoint, or the angle in radians
PROTOS = "protos"  # mask prototypes that span the canvas

# What the tails yield.
DETECTIONS = ("num_dets", "det_boxes", "det_scores", "det_classes")
# An engine's last score for an image whose candidates ran out. That row is padding in just this case.
RAN_OUT = -1.0

MAX_CANDIDATES = 3840  # the limit of TensorRT's TopK
BIT_DEPTHS = range(8, 17)  # how many bits of a 16-bit image a user can say are in use

Task = Literal["detect", "segment", "pose", "obb"]
Tail = Literal["efficient", "onnx", "runtime"]
Resize = Literal["center", "top-left", "stretch"]
Precision = Literal["fp32", "fp16", "int8"]


@dataclass(frozen=True)
class Canvas:
    """The network's input and how an image is laid on it."""

    height: int
    width: int
    resize: Resize = "center"
    pad: int = 114  # grey level around the image
    margin: int = 0  # rows and columns, both sides together, that the image may not use (4 for YOLO-NAS)
    smaller: tuple[tuple[int, int], ...] = ()  # more (height, width) that the graph takes, for aspect-ratio canvases

    def __post_init__(self) -> None:
        if min(self.height, self.width) <= self.margin or not 0 <= self.pad <= 255:
            raise ValueError(f"{self.height}x{self.width} with grey level {self.pad} is no canvas")

    @property
    def least(self) -> tuple[int, int]:
        """The least height together with the least width, which is how TensorRT sees the smallest canvas."""
        heights, widths = zip((self.height, self.width), *self.smaller, strict=True)
        return min(heights), min(widths)


@dataclass(frozen=True)
class Thresholds:
    """Keep scores above `conf`; drop a box whose IoU with a better one (of its class, unless agnostic) tops `iou`."""

    conf: float = 0.25
    iou: float = 0.65
    max_det: int = 1000
    agnostic: bool = False

    def __post_init__(self) -> None:
        for name, value in (("conf", self.conf), ("iou", self.iou)):
            if not 0 <= value <= 1:
                raise PipelineError(f"{name} must be between 0 and 1, not {value}")
        if not isinstance(self.max_det, Integral) or not 1 <= self.max_det <= MAX_CANDIDATES:
            limits = f"a whole number between 1 and {MAX_CANDIDATES}"
            raise PipelineError(f"{option('max_det')} must be {limits}, not {self.max_det}")


@dataclass(frozen=True)
class Origin:
    """The file that another was made from."""

    name: str
    sha256: str


@dataclass(frozen=True)
class Spec:
    family: str  # for people: "YOLOv7", "YOLOX"
    names: tuple[str, ...]
    canvas: Canvas
    candidates: int  # K
    anchors: int  # how many predictions the candidates are chosen from; 0 if the graph has no candidates
    origin: Origin
    task: Task = "detect"
    tail: Tail = "efficient"
    thresholds: Thresholds = Thresholds()  # baked into the graph, unless the tail is "runtime": then only defaults
    end_to_end: bool = False  # the head leaves no duplicates, so the tail suppresses nothing
    extras: int = 0  # E
    fixed_batch: int | None = None  # only for graphs whose batch size cannot be made dynamic
    quantized_from: Origin | None = None  # the float ONNX file, in a graph that `build --int8` calibrated
    max_det_chosen: bool | None = None  # whether the user set `max_det`; None in files that do not say

    @property
    def boundary(self) -> tuple[str, ...]:
        """The tensors at which the tail is attached."""
        extra = {"detect": (), "segment": (EXTRAS, PROTOS)}.get(self.task, (EXTRAS,))
        return (BOXES, SCORES, CLASSES, *extra)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The outputs of the whole graph."""
        return self.boundary if self.tail == "runtime" else DETECTIONS

    @property
    def max_det_is_users(self) -> bool:
        """Whether the user set `max_det` at export. In a file that does not say, the default was 100."""
        if self.max_det_chosen is None:
            return self.thresholds.max_det != 100
        return self.max_det_chosen


class TensorLayout(NamedTuple):
    """A tensor's type, and its shape for one image."""

    dtype: Literal["float32", "int32"]
    shape: tuple[int | None, ...]  # None where only the graph knows the size


def output_layouts(spec: Spec, names: Iterable[str]) -> dict[str, TensorLayout]:
    """The layouts of the named tensors of the boundary or the tail. In a graph, the batch comes before each shape."""
    kept = spec.thresholds.max_det
    count, boxes, scores, classes = DETECTIONS
    table = {
        BOXES: TensorLayout("float32", (spec.candidates, 4)),
        SCORES: TensorLayout("float32", (spec.candidates,)),
        CLASSES: TensorLayout("int32", (spec.candidates,)),
        EXTRAS: TensorLayout("float32", (spec.candidates, spec.extras)),
        PROTOS: TensorLayout("float32", (spec.extras, None, None)),
        count: TensorLayout("int32", (1,)),
        boxes: TensorLayout("float32", (kept, 4)),
        scores: TensorLayout("float32", (kept,)),
        classes: TensorLayout("int32", (kept,)),
    }
    return {name: table[name] for name in names}


@dataclass(frozen=True)
class Verification:
    """How an engine compared with its ONNX graph when it was built, and how fast it was."""

    form: str  # "default", or the safer form that was built
    images: int
    objects: int  # compared, over all runs; 0 if the model found nothing in the images
    matched: int
    images_per_second: float  # the engine alone, at the full batch


@dataclass(frozen=True)
class Sidecar:
    """What is known about an engine."""

    spec: Spec | None  # None for a graph that is no detector
    origin: Origin  # the ONNX file
    precision: Precision
    batch: int
    opt_level: int
    tensorrt: str
    gpu: str
    compute_capability: str
    size: int
    sha256: str
    verification: Verification | None = None  # None for a graph that is no detector, and in older files
    portable: bool = False  # built for all GPUs from Ampere on


def sidecar_path(engine: Path) -> Path:
    return engine.with_name(engine.name + ".json")


Record = TypeVar("Record")


def dumps(record: Any) -> str:
    """A dataclass as JSON, with the format version."""
    return json.dumps({"format": FORMAT, **asdict(record)}, indent=1)


def loads(kind: type[Record], text: str | bytes, where: object, fix: str) -> Record:
    """The inverse of `dumps`. `where` and `fix` make the message if the text is damaged."""
    try:
        stored = json.loads(text)
        version = stored["format"]
        if version > FORMAT:
            raise ValueError(f"it has format {version}, and this version reads up to {FORMAT}: upgrade the package")
        return _typed(kind, stored, "the description")
    except (ValueError, TypeError, KeyError, RecursionError, PipelineError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise PipelineError(f"cannot read the description in {where} ({cause}). {fix}") from error


def _typed(kind: Any, value: Any, name: str) -> Any:
    """Parsed JSON as the annotated type. Absent fields take their defaults, so fields can be added freely."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return None if value is None else _typed(arguments[0], value, name)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        hints = get_type_hints(kind)
        return kind(**{f.name: _typed(hints[f.name], value[f.name], f.name) for f in fields(kind) if f.name in value})
    if origin is tuple and isinstance(value, list) and (arguments[-1] is ... or len(value) == len(arguments)):
        return tuple(_typed(arguments[0], item, name) for item in value)
    if (origin is Literal and value in arguments) or type(value) is kind or (kind is float and type(value) is int):
        return value
    raise ValueError(f"{name} cannot be {value!r:.40}")
