"""What a caller asks of a model, checked against what the model can deliver exactly."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import PipelineError
from pipeline.models.files import export_again
from pipeline.spec import Spec, Thresholds


@dataclass(frozen=True)
class Request:
    thresholds: Thresholds
    wanted: np.ndarray  # bool per class
    bit_depth: int | None = None


def thresholds_for(spec: Spec, model: Path, baked: bool, **asked: Any) -> Thresholds:
    """The model's thresholds, overridden by those in `asked` that are not None."""
    own = spec.thresholds
    chosen = replace(own, **{name: value for name, value in asked.items() if value is not None})
    changes_nms = (chosen.iou, chosen.agnostic) != (own.iou, own.agnostic)
    if spec.end_to_end and changes_nms:
        raise PipelineError(f"{model.name} needs no NMS, so --iou and --agnostic cannot act on it. Leave them out.")
    if baked and (changes_nms or chosen.conf < own.conf or chosen.max_det > own.max_det):
        export = export_again(model, "--nms", "runtime")
        raise PipelineError(
            f"{model.name} has its thresholds baked in (conf {own.conf}, iou {own.iou}, max-det {own.max_det}, "
            f"{'agnostic' if own.agnostic else 'per class'}): conf can only be raised and max-det only lowered. "
            f"For thresholds that change per run: {export}" + (", then build again" if model.suffix != ".onnx" else "")
        )
    return chosen


def wanted_classes(names: tuple[str, ...], classes: Iterable[str | int] | str | int | None) -> np.ndarray:
    """Names or numbers as a bool per class. A name wins over a number that is spelled the same."""
    wanted = np.full(len(names), classes is None)
    for entry in [classes] if isinstance(classes, str | int) else () if classes is None else classes:
        text = str(entry).strip()
        if isinstance(entry, str) and text in names:
            wanted |= np.array(names) == text
        elif text.isdecimal() and int(text) < len(names):
            wanted[int(text)] = True
        else:
            near = ", ".join(get_close_matches(text.lower(), names) or names[:8])
            raise PipelineError(f"the model has no class {text!r}. It has {len(names)}, such as {near}.")
    return wanted
