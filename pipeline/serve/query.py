"""The options in a request's URL."""

from typing import NamedTuple
from urllib.parse import parse_qs

from pipeline.backends.request import conf_by_class, wanted_classes
from pipeline.classes import ClassConf, parse_conf
from pipeline.detector import Detector
from pipeline.errors import PipelineError, option
from pipeline.serve.replies import Refusal


class Query(NamedTuple):
    """The arguments of `Detector.submit`. None leaves one to the detector."""

    conf: ClassConf | None
    classes: tuple[str, ...] | None


def lowest_conf(detector: Detector) -> float:
    """The lowest `conf` that a request may ask for. Most engines have a threshold baked in."""
    return 0.0 if detector.spec.tail == "runtime" else detector.spec.thresholds.conf


def parse_query(detector: Detector, text: bytes) -> Query:
    """Parse a query string, and raise a `Refusal` for anything in it that the detector cannot honour."""
    given = parse_qs(text.decode(errors="replace"), keep_blank_values=True)
    for name in given:
        if name not in Query._fields:
            raise Refusal(400, f"there is no option {name!r}. The URL takes conf and classes")
    try:
        return Query(_conf(detector, given.get("conf")), _classes(detector, given.get("classes")))
    except PipelineError as error:
        raise Refusal(400, str(error).replace(option("conf"), "conf")) from error  # a client types no flags


def _conf(detector: Detector, values: list[str] | None) -> ClassConf | None:
    if values is None:
        return None
    conf = parse_conf(",".join(values))
    lowest = lowest_conf(detector)
    if conf_by_class(detector.names, conf, detector.class_conf).min() < lowest:
        raise PipelineError(f"this engine was exported with conf {lowest}. Ask for that or more")
    return conf


def _classes(detector: Detector, values: list[str] | None) -> tuple[str, ...] | None:
    if values is None:
        return None
    classes = tuple(",".join(values).split(","))
    wanted_classes(detector.names, classes)
    return classes
