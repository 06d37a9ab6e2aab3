"""Finding the layers that lose most accuracy for the least gain in speed, by simulating them one stretch at a time."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from pipeline.build.int8 import images, qdq
from pipeline.build.int8.groups import ScaleGroup
from pipeline.build.int8.options import Progress, no_progress
from pipeline.build.int8.probe import Probe
from pipeline.build.int8.qdq import Setting
from pipeline.graph.ops import Graph
from pipeline.graph.patterns import conv_geometry
from pipeline.spec import Spec

log = logging.getLogger("pipeline")

IMAGES = 16
STRETCHES = 16
TOLERATED = 0.025  # of `Probe.error`. Not less, since each float stretch costs two slow conversions
_COST_OF_MOVING = 150  # a GPU moves one value in the time of this many multiplications


def shares_of_work(graph: Graph, groups: Sequence[ScaleGroup], areas: Mapping[str, int]) -> np.ndarray:
    """Roughly each group's share of the time. `areas` has the number of pixels in each convolution's input."""
    tensors = graph.tensors()
    work = np.zeros(len(groups))
    for index, group in enumerate(groups):
        for node in qdq.convolutions(tensors, group):
            kernel = node.inputs[1].values
            input_area = areas[node.inputs[0].name]
            output_area = input_area / np.prod(conv_geometry(node).strides)
            values_read = input_area * kernel.shape[1] * node.attrs.get("group", 1)
            values_written = output_area * len(kernel)
            work[index] += output_area * kernel.size + _COST_OF_MOVING * (values_read + values_written)
    return work / work.sum()


def worth_quantising(
    model: onnx.ModelProto,
    spec: Spec,
    groups: Sequence[ScaleGroup],
    settings: Sequence[Setting],
    work: np.ndarray,
    paths: Sequence[str],
    budget: float,
    progress: Progress = no_progress,
) -> list[Setting]:
    """`settings` without those that hurt most. `work` is each group's share, of which `budget` may stay in float."""
    if not (budget and paths):
        return list(settings)
    probe = Probe(model, spec, paths[:IMAGES])

    def error_with(chosen: Sequence[Setting]) -> float:
        return probe.error(qdq.insert(model, groups, chosen))

    total = error_with(settings)
    log.debug("INT8 everywhere: error %.5f", total)
    if total <= TOLERATED:
        return list(settings)

    stretches = _cut_into_stretches(work)
    log.info("Measuring what INT8 costs in each of %d stretches of the network", len(stretches))
    reported = images.reporting(stretches, "Choosing layers", progress)
    errors = np.array([error_with([settings[index] for index in stretch]) for stretch in reported])
    costs = np.array([work[stretch].sum() for stretch in stretches])
    for stretch, error, cost in zip(stretches, errors, costs, strict=True):
        log.debug("from %s: error %.5f, %.1f%% of the work", groups[stretch[0]].name, error, 100 * cost)
    errors *= total / max(errors.sum(), 1e-12)  # they add up only roughly

    in_float = _choose_float_stretches(stretches, errors, costs, total, budget)
    in_int8 = [stretch for number, stretch in enumerate(stretches) if number not in in_float]
    return [settings[index] for stretch in in_int8 for index in stretch]


def _cut_into_stretches(work: np.ndarray) -> list[list[int]]:
    """Runs of groups with about equal work. That bounds the search, and a lone float layer costs two conversions."""
    middles = np.cumsum(work) - work / 2
    labels = (middles * STRETCHES).astype(int)
    return [np.flatnonzero(labels == label).tolist() for label in np.unique(labels)]


def _choose_float_stretches(
    stretches: Sequence[Sequence[int]], errors: np.ndarray, costs: np.ndarray, total_error: float, budget: float
) -> set[int]:
    """Take those with the most error for their work, until the rest is tolerable or the budget is spent."""
    head = len(stretches)  # it follows the last stretch, and is always in float
    in_float = {head}
    for number in np.argsort(-errors / costs).tolist():
        if total_error > TOLERATED and costs[number] <= budget:
            in_float.add(number)
            total_error -= errors[number]
            budget -= costs[number]
    # One or two INT8 layers between float ones do not pay for their conversions.
    for number, stretch in enumerate(stretches):
        enclosed = number not in in_float and {number - 1, number + 1} <= in_float
        if enclosed and len(stretch) <= 2 and costs[number] <= budget:
            in_float.add(number)
            budget -= costs[number]
    # A first convolution that takes INT8 pixels and gives floats is slower than the whole rest of a small network.
    if 1 in in_float and len(stretches[0]) == 1:
        in_float.add(0)
    return in_float
