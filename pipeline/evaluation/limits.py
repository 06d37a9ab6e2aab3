"""The thresholds at which a model is measured, and what its limits cost."""

from collections.abc import Container
from pathlib import Path

from pipeline.errors import command
from pipeline.evaluation.dataset import Sample
from pipeline.evaluation.predictions import Prediction
from pipeline.models.files import export_again, read_sidecar
from pipeline.spec import MAX_CANDIDATES

# What published figures use.
PUBLISHED_CONF = 0.001
PUBLISHED_MAX_DET = 300


def is_comparable(conf: float, max_det: int, least_max_det: int) -> bool:
    """Whether these thresholds are as generous as those of published figures."""
    return conf <= PUBLISHED_CONF and max_det >= least_max_det


def object_count(sample: Sample, categories: Container[int]) -> int:
    """How many objects of these categories an image's labels show."""
    return sum(label.category in categories and not label.crowd for label in sample.labels)


def max_det_for(most_objects: int) -> int:
    """The published limit, or room for a false detection beside each object of the fullest image if that is more."""
    return min(max(PUBLISHED_MAX_DET, 2 * most_objects), MAX_CANDIDATES)


def is_cut_short(prediction: Prediction, objects: int, default_limit: int | None) -> bool:
    """Whether a limit that the user did not set left an image fewer detections than it has objects.

    At the published confidence nearly every list is full. That alone is part of the method.

    Args:
        prediction: the image's detections.
        objects: how many its labels show.
        default_limit: how many detections the model can give, or None if the user chose that.
    """
    count = len(prediction.found)
    if count >= objects:
        return False
    return prediction.found.truncated or count == default_limit


def rebuild_commands(engine: Path, max_det: int) -> list[str]:
    """The commands that make an engine like this one, but with the thresholds of published figures."""
    sidecar = read_sidecar(engine)
    graph = engine.with_suffix(".eval.onnx")
    settings = (f"--{sidecar.precision}", "--batch", sidecar.batch, "--opt-level", sidecar.opt_level)
    return [
        export_again(engine, "--conf", PUBLISHED_CONF, "--max-det", max_det, "-o", graph),
        command("build", graph, *settings, "-o", rebuilt_engine(engine)),
    ]


def rebuilt_engine(engine: Path) -> Path:
    """The file that `rebuild_commands` makes."""
    return engine.with_suffix(".eval.engine")
