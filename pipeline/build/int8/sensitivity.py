"""Finding the layers that lose most accuracy for the least gain in speed, by simulating them one stretch at a time."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from pipeline.build.int8 import images, qdq
from pipeline.build.int8.guard import Candidates, detail_errors, iou
from pipeline.build.int8.placement import Group
from pipeline.build.int8.qdq import Setting
from pipeline.graph.onnxfile import CANDIDATE_COUNT
from pipeline.graph.ops import Graph
from pipeline.spec import BOXES, SCORES, Spec

log = logging.getLogger("pipeline")

IMAGES = 16
STRETCHES = 16
TOLERATED = 0.025  # of `_Probe.error`. Not less, since each float stretch costs two slow conversions


def shares_of_work(graph: Graph, groups: Sequence[Group], areas: Mapping[str, int]) -> np.ndarray:
    """Roughly each group's share of the time. A GPU moves one value in the time of 150 multiplications."""
    tensors, work = graph.tensors(), np.zeros(len(groups))
    for i, group in enumerate(groups):
        for node in qdq.convolutions(tensors, group):
            weights, area = node.inputs[1].values, areas[node.inputs[0].name]
            read = area * weights.shape[1] * node.attrs.get("group", 1)
            work[i] += 150 * read + area / np.prod(node.attrs.get("strides", 1)) * (weights.size + 150 * len(weights))
    return work / work.sum()


def worth_quantising(
    model: onnx.ModelProto,
    spec: Spec,
    groups: Sequence[Group],
    settings: Sequence[Setting],
    work: np.ndarray,
    paths: Sequence[str],
    budget: float,
) -> list[Setting]:
    """`settings` without those that hurt most. `work` is each group's share, of which `budget` may stay in float."""
    if not (budget and paths):
        return list(settings)
    probe = _Probe(model, spec, groups, paths[:IMAGES])
    total = probe.error(settings)
    log.debug("INT8 everywhere: error %.5f", total)
    if total <= TOLERATED:
        return list(settings)
    # Neighbours go together: that bounds the search, and a lone float layer costs two conversions.
    middles = np.cumsum(work) - work / 2
    labels = (middles * STRETCHES).astype(int)
    stretches = [np.flatnonzero(labels == label).tolist() for label in np.unique(labels)]
    log.info("Measuring what INT8 costs in each of %d stretches of the network", len(stretches))
    errors = np.array([probe.error([settings[i] for i in stretch]) for stretch in stretches])
    costs = np.array([work[stretch].sum() for stretch in stretches])
    for stretch, error, cost in zip(stretches, errors, costs, strict=True):
        log.debug("from %s: error %.5f, %.1f%% of the work", groups[stretch[0]].name, error, 100 * cost)
    errors *= total / max(errors.sum(), 1e-12)  # they add up only roughly
    floats = {len(stretches)}  # the head
    for i in np.argsort(-errors / costs).tolist():
        if total > TOLERATED and costs[i] <= budget:
            floats.add(i)
            total, budget = total - errors[i], budget - costs[i]
    for i, stretch in enumerate(stretches):
        # One or two INT8 layers between float ones do not pay for their conversions.
        if i not in floats and {i - 1, i + 1} <= floats and len(stretch) <= 2 and costs[i] <= budget:
            floats.add(i)
            budget -= costs[i]
    return [settings[j] for i, stretch in enumerate(stretches) if i not in floats for j in stretch]


class _Probe:
    def __init__(self, model: onnx.ModelProto, spec: Spec, groups: Sequence[Group], paths: Sequence[str]) -> None:
        self._model, self._spec, self._groups, self._paths = model, spec, groups, paths
        self._anchors = [node.output[1] for node in model.graph.node if node.input[1:] == [CANDIDATE_COUNT]][:1]
        self._floats = list(images.run(model, spec, paths, self._anchors))

    def error(self, settings: Sequence[Setting]) -> float:
        """The squared change of the likely candidates, in score and in place, relative to their squared scores."""
        int8s = images.run(qdq.insert(self._model, self._groups, settings), self._spec, self._paths, self._anchors)
        change = size = 0.0
        for first, second in zip(self._floats, int8s, strict=True):
            rows = np.flatnonzero(first[SCORES] > 0.05)[:300]
            columns, scores = self._partners(first, rows, second), first[SCORES][rows]
            moved = 1 - iou(first[BOXES][rows], second[BOXES][columns])
            detail = detail_errors(self._spec, first, rows, second, columns)
            change += ((second[SCORES][columns] - scores) ** 2 + scores**2 * (moved**2 + detail**2)).sum()
            size += (scores**2).sum()
        return float(change / size)

    def _partners(self, first: Candidates, rows: np.ndarray, second: Candidates) -> np.ndarray:
        """The candidates from the same anchors; where those are unknown or gone, the nearest boxes."""
        likeness = iou(first[BOXES][rows, None], second[BOXES])
        for name in self._anchors:
            likeness += first[name][rows, None] == second[name]
        return likeness.argmax(axis=1)
