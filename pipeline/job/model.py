"""A job's model as it runs, also where that is on Ray's workers and no `Detector` is at hand to ask."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pipeline.backends import describe
from pipeline.backends.request import conf_by_class, thresholds_for
from pipeline.classes import parse_conf
from pipeline.job.options import JobOptions
from pipeline.job.plan import JobPlan
from pipeline.models.devices import parse_device
from pipeline.models.files import is_engine
from pipeline.spec import Spec, Thresholds


class RunningModel(NamedTuple):
    path: Path  # an ONNX file or an engine
    spec: Spec
    thresholds: Thresholds


def describe_for_ray(plan: JobPlan) -> RunningModel:
    """Learn what the workers' detectors will be like, and refuse here what they would."""
    from pipeline import cluster

    options = plan.options
    path = cluster.model_for_workers(plan.model, ray_devices(options), options.ray, options.batch)
    spec = describe(path)
    if not is_engine(path):
        spec = replace(spec, tail="runtime")  # on the CPU, nothing is baked in
    conf = conf_by_class(spec.names, parse_conf(options.conf), spec.thresholds.conf)
    others = {"iou": options.iou, "max_det": options.max_det, "agnostic": options.agnostic}
    thresholds = thresholds_for(spec, path, spec.tail != "runtime", conf=float(conf.min()), **others)
    return RunningModel(path, spec, thresholds)


def ray_devices(options: JobOptions) -> str | list[int]:
    """The job's device as `cluster.stream` takes it."""
    if isinstance(options.device, list) or options.device == "all":
        return options.device
    device = parse_device(options.device)
    return [device] if isinstance(device, int) else device
