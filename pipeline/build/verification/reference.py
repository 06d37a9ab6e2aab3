"""What an engine should find: the graph's own candidates, from ONNX Runtime."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx

from pipeline.backends.finish import finish
from pipeline.backends.masks import trace_on_cpu
from pipeline.backends.nms import Candidates, Survivors, select
from pipeline.geometry import Placement, letterbox
from pipeline.graph.inference import open_session
from pipeline.results import Detections
from pipeline.spec import INPUT, Spec, Thresholds

# Scores are compared as log-odds, where rounding moves small and large ones alike.
_CLEAR_MARGIN = 0.5  # an object this far above a threshold does not drop below it by rounding


def log_odds(scores: np.ndarray | float) -> np.ndarray:
    """The logit of scores, flattened near 0 and 1, where FP16 has no digits left."""
    scores = np.clip(scores, 0, 1, dtype=np.float64)
    return np.log((scores + 1e-6) / (1.01 - scores))


def clearly_above(scores: np.ndarray, threshold: float) -> np.ndarray:
    """Which scores pass a threshold by more than rounding could change."""
    return log_odds(scores) > log_odds(threshold) + _CLEAR_MARGIN


@dataclass(frozen=True)
class CheckPicture:
    """A picture, with the graph's candidates for it."""

    spec: Spec
    picture: np.ndarray  # HWC BGR
    placement: Placement
    candidates: Candidates  # a batch of one

    @property
    def scores(self) -> np.ndarray:
        """[K], best first."""
        return self.candidates.scores[0]

    def survivors(self, thresholds: Thresholds) -> np.ndarray:
        """The rows of the candidates that NMS keeps."""
        found = self.candidates
        angles = None
        if self.spec.task == "obb" and found.extras is not None:
            angles = found.extras[0, :, 0]
        return select(found.boxes[0], self.scores, found.classes[0], thresholds, not self.spec.end_to_end, angles)

    def clear_objects(self) -> int:
        """How many objects an engine with the model's own thresholds cannot miss."""
        thresholds = self.spec.thresholds
        return int(clearly_above(self.scores[self.survivors(thresholds)], thresholds.conf).sum())

    def detections(self, rows: np.ndarray, with_masks: bool = False) -> Detections:
        """Some of the candidates, as a detector would report them."""
        found = self.candidates
        chosen = Survivors(
            counts=np.array([len(rows)]),
            boxes=found.boxes[:, rows],
            scores=found.scores[:, rows],
            classes=found.classes[:, rows],
            extras=None if found.extras is None else found.extras[:, rows],
            cut_short=np.zeros(1, bool),
        )
        trace = None
        if with_masks and found.protos is not None:
            trace = partial(trace_on_cpu, found.protos)
        any_score = np.full((1, len(self.spec.names)), -np.inf, np.float32)
        result = finish(chosen, [self.placement], any_score, self.spec, None, trace).image(0)
        assert isinstance(result, Detections)
        return result


class Reference:
    """Runs a graph that ends at the candidates. Q/DQ nodes are simulated in float."""

    def __init__(self, model: onnx.ModelProto, spec: Spec) -> None:
        self.spec = spec
        self._session = open_session(model)

    def sample(self, picture: np.ndarray) -> CheckPicture:
        """Run the graph on an HWC BGR picture."""
        planes, placement = letterbox(picture, self.spec.canvas)
        batch = np.stack([planes] * (self.spec.fixed_batch or 1))
        outputs = self._session.run(list(self.spec.boundary), {INPUT: batch})
        return CheckPicture(self.spec, picture, placement, Candidates(*(output[:1] for output in outputs)))
