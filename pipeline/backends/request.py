"""What a caller asks of a model, checked against what the model can deliver exactly."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.backends.base import BackendOptions
from pipeline.classes import ClassConf, no_such_class
from pipeline.errors import PipelineError, option
from pipeline.models.files import export_again
from pipeline.spec import Spec, Thresholds

Classes = Iterable[str | int] | str | int | None


def thresholds_for(spec: Spec, model: Path, baked: bool, **asked: Any) -> Thresholds:
    """The model's thresholds, overridden by those in `asked` that are not None."""
    own = spec.thresholds
    chosen = replace(own, **{name: value for name, value in asked.items() if value is not None})
    changes_nms = chosen.iou != own.iou or chosen.agnostic != own.agnostic
    if spec.end_to_end and changes_nms:
        raise PipelineError(
            f"{model.name} needs no NMS, so {option('iou')} and {option('agnostic')} cannot act on it. Leave them out."
        )
    if baked and (changes_nms or chosen.conf < own.conf or chosen.max_det > own.max_det):
        fix = export_again(model, "--nms", "runtime")
        if model.suffix != ".onnx":
            fix += ", then build again"
        raise PipelineError(
            f"{model.name} has fixed thresholds (conf {own.conf}, iou {own.iou}, max-det {own.max_det}, "
            f"{'agnostic' if own.agnostic else 'per class'}): conf can only be raised and max-det only lowered. "
            f"For thresholds that change per run: {fix}"
        )
    return chosen


def apply_options(spec: Spec, model: Path, options: BackendOptions) -> Thresholds:
    """The thresholds with which a back end runs this model."""
    asked = {name: getattr(options, name) for name in ("conf", "iou", "max_det", "agnostic")}
    return thresholds_for(spec, model, spec.tail != "runtime", **asked)


def users_max_det(spec: Spec, options: BackendOptions) -> int | None:
    """The limit on an image's objects, if the user set one, here or at export."""
    if options.max_det is None and spec.max_det_is_users:
        return spec.thresholds.max_det
    return options.max_det


def wanted_classes(names: tuple[str, ...], classes: Classes) -> np.ndarray:
    """Names or numbers as a bool for each class; None stands for all. A name wins over a number spelled the same."""
    if classes is None:
        return np.ones(len(names), bool)
    if isinstance(classes, str | int | np.integer):
        classes = [classes]
    wanted = np.zeros(len(names), bool)
    for entry in classes:
        text = str(entry).strip()
        if isinstance(entry, str) and text in names:
            wanted |= np.array(names) == text
        elif text.isdecimal() and int(text) < len(names):
            wanted[int(text)] = True
        else:
            raise no_such_class(text, names)
    return wanted


def conf_by_class(names: tuple[str, ...], conf: ClassConf, otherwise: float | np.ndarray) -> np.ndarray:
    """FP64 [classes]: each class's threshold. A class of which `conf` says nothing gets it from `otherwise`."""
    thresholds = np.full(len(names), otherwise if conf.default is None else conf.default, np.float64)
    given = np.zeros(len(names), bool)
    for entry, value in conf.by_class:
        named = wanted_classes(names, [entry])
        if (named & given).any():
            raise PipelineError(f"{option('conf')} has two values for {names[named.argmax()]!r}. Leave one out.")
        thresholds[named] = value
        given |= named
    return thresholds


def min_scores_for(conf: float | np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """FP32 [1,classes]: the score to exceed for each class, which is infinity for one that is not wanted."""
    return np.where(wanted, conf, np.inf).astype(np.float32)[None]
