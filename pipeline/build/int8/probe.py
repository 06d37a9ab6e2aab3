"""Measuring on a few images how far a changed model is from the float model."""

from collections.abc import Sequence

import numpy as np
import onnx

from pipeline.build.int8 import images
from pipeline.build.int8.guard import Candidates, detail_errors, iou, take
from pipeline.graph.onnxfile import CANDIDATE_COUNT
from pipeline.spec import BOXES, SCORES, Spec

_LIKELY_SCORE = 0.05
_FEWEST_LIKELY = 10  # candidates of one image, so that an empty scene tells something too
_MOST_LIKELY = 300


class Probe:
    """The float model's candidates in some images."""

    def __init__(self, model: onnx.ModelProto, spec: Spec, paths: Sequence[str]) -> None:
        self._spec = spec
        self._paths = paths
        # The tensor that says from which anchor each candidate comes, if the graph has one.
        self._anchors = [node.output[1] for node in model.graph.node if node.input[1:] == [CANDIDATE_COUNT]][:1]
        self._float_images = list(images.run(model, spec, paths, self._anchors))

    def error(self, changed: onnx.ModelProto) -> float:
        """The squared change of the likely candidates, in score and in place, relative to their squared scores."""
        changed_images = images.run(changed, self._spec, self._paths, self._anchors)
        change = 0.0
        size = 1e-30
        for floats, others in zip(self._float_images, changed_images, strict=True):
            count = np.clip((floats[SCORES] > _LIKELY_SCORE).sum(), _FEWEST_LIKELY, _MOST_LIKELY)
            likely = take(floats, np.argsort(-floats[SCORES], kind="stable")[:count])
            partners = self._partners(likely, others)
            scores = likely[SCORES]
            moved = iou(likely[BOXES], likely[BOXES]) - iou(likely[BOXES], partners[BOXES])  # 0 for an empty box
            detail = detail_errors(self._spec, likely, partners)
            change += ((partners[SCORES] - scores) ** 2 + scores**2 * (moved**2 + detail**2)).sum()
            size += (scores**2).sum()
        return float(change / size)

    def _partners(self, likely: Candidates, others: Candidates) -> Candidates:
        """The candidates from the same anchors; where those are unknown or gone, the nearest boxes."""
        likeness = iou(likely[BOXES][:, None], others[BOXES])
        for name in self._anchors:
            likeness += likely[name][:, None] == others[name]
        return take(others, likeness.argmax(axis=1))
