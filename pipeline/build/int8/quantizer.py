"""The steps from a float graph to a checked INT8 one."""

import logging
from collections.abc import Sequence

import onnx

from pipeline.build.int8 import calibration, drift, guard, images, qdq, sensitivity, statistics
from pipeline.build.int8.calibration import Calibration
from pipeline.build.int8.groups import ScaleGroup, find_groups
from pipeline.build.int8.options import Int8Options
from pipeline.build.int8.probe import Probe
from pipeline.build.int8.ranges import choose_range, clipping_weights
from pipeline.build.rewrites import for_int8
from pipeline.errors import PipelineError, option
from pipeline.graph.ops import to_graph
from pipeline.spec import SCORES, Spec

log = logging.getLogger("pipeline")

_REWRITE_IMAGES = 2
_REWRITE_TOLERANCE = 1e-4  # of `Probe.error`. One point of a mask may fall on either side of zero
_END_TO_END_TOLERANCE = 1e-2  # a DETR picks its queries by rank, so a tie that falls the other way changes them all


def quantize(model: onnx.ModelProto, spec: Spec, options: Int8Options) -> onnx.ModelProto:
    """Add Q/DQ nodes to a copy of an FP32 graph that ends at the candidates.

    Raises a `PipelineError` if the images are too few or show no objects, or if the guard does not pass the result.
    """
    with images.image_files(options.calib, options.calib_images, spec.canvas) as files:
        return _quantize(model, spec, files, options)


def _quantize(model: onnx.ModelProto, spec: Spec, files: Sequence[str], options: Int8Options) -> onnx.ModelProto:
    paths_by_hash = images.choose(files, options.calib, options.calib_images)
    paths = list(paths_by_hash.values())
    rewritten = _rewritten(model, spec, paths)
    groups = find_groups(to_graph(rewritten))
    if not groups:
        raise PipelineError(
            f"the model has no FP32 convolutions that INT8 would speed up. Build it without {option('int8', True)}."
        )
    inputs = calibration.fingerprint(rewritten, spec.canvas, groups, paths_by_hash.keys(), options)
    stored = calibration.load(options.calibration_file, inputs)
    file_to_write = None if stored else options.calibration_file
    if file_to_write:
        calibration.check_replaceable(file_to_write, options.overwrite)
    result = stored or _calibrate(rewritten, spec, groups, paths, options, inputs)
    _require_objects(result.with_objects, len(paths), options)

    quantized = qdq.insert(drift.shift_logits(rewritten, result.logit_shift), groups, result.settings)
    _report_layers(rewritten, groups, result)
    _guard(model, quantized, spec, [paths[number] for number in result.held_out], options)
    if file_to_write:
        calibration.save(result, file_to_write)
    return quantized


def _rewritten(model: onnx.ModelProto, spec: Spec, paths: Sequence[str]) -> onnx.ModelProto:
    """The model with the rewrites for INT8, if they keep its results. After rounding, a small fault would not show."""
    rewritten = for_int8(model)
    tolerance = _END_TO_END_TOLERANCE if spec.end_to_end else _REWRITE_TOLERANCE
    if Probe(model, spec, paths[:_REWRITE_IMAGES]).error(rewritten) <= tolerance:
        return rewritten
    log.warning("warning: the rewrites for speed change this model's results, so it is built without them")
    return model


def _calibrate(
    model: onnx.ModelProto,
    spec: Spec,
    groups: Sequence[ScaleGroup],
    paths: Sequence[str],
    options: Int8Options,
    inputs: str,
) -> Calibration:
    log.info("Calibrating on %d images from %s (%s ranges)", len(paths), options.calib, options.calib_method)
    seen = statistics.collect(model, spec, groups, paths, options.progress)
    _require_objects(len(seen.with_objects), len(paths), options)

    graph = to_graph(model)
    settings = []
    reported = images.reporting(groups, "Rounding weights", options.progress)
    for group, clipping_weight in zip(reported, clipping_weights(len(groups)), strict=True):
        limit = choose_range(seen.histograms[group.name], options.calib_method, clipping_weight)
        settings.append(qdq.setting_for(graph, group, limit, seen.pixels))

    probes = [paths[number] for number in seen.with_objects if number not in seen.held_out]
    work = sensitivity.shares_of_work(graph, groups, seen.areas)
    settings = sensitivity.worth_quantising(
        model, spec, groups, settings, work, probes, options.max_float, options.progress
    )

    logit_shift = 0.0
    if drift.score_channels(graph):
        scored = images.reporting([paths[number] for number in seen.scores], "Measuring drift", options.progress)
        in_int8 = images.run(qdq.insert(model, groups, settings), spec, scored)
        int8_scores = (guard.after_nms(spec, candidates)[SCORES] for candidates in in_int8)
        logit_shift = drift.logit_shift(seen.scores.values(), int8_scores)
    return Calibration(inputs, tuple(settings), tuple(seen.held_out), len(seen.with_objects), logit_shift)


def _guard(
    original: onnx.ModelProto, quantized: onnx.ModelProto, spec: Spec, held_out: Sequence[str], options: Int8Options
) -> None:
    in_float = images.run(original, spec, images.reporting(held_out, "Comparing with float", options.progress))
    agreement = guard.compare(spec, in_float, images.run(quantized, spec, held_out))
    log.info("INT8 on %d held-out image(s): %s", agreement.images, agreement)
    faults = agreement.faults()
    if not faults:
        return
    verdict = f"the INT8 model is much worse than the float one: {'; '.join(faults)}"
    if not options.no_guard:
        raise PipelineError(
            f"{verdict}. Calibrate on more images like those it will see, raise {option('max_float')}, try another "
            f"{option('calib_method')}, or build without {option('int8', True)}. "
            f"{option('no_guard', True)} builds it as it is."
        )
    log.warning("warning: %s", verdict)


def _require_objects(with_objects: int, count: int, options: Int8Options) -> None:
    """Refuse empty scenes: their ranges would clip just the activations that objects cause, unnoticed."""
    needed = min(max(2, count // 16), 8)
    if with_objects < needed and not options.no_guard:
        raise PipelineError(
            f"the float model detects something (at conf {guard.CONF}) in {with_objects} of the {count} images from "
            f"{options.calib}, too few to calibrate on. Give {option('calib')} images with the objects it was trained "
            f"on. {option('no_guard', True)} builds it all the same."
        )


def _report_layers(model: onnx.ModelProto, groups: Sequence[ScaleGroup], result: Calibration) -> None:
    names = {node.output[0]: node.name or node.output[0] for node in model.graph.node if node.op_type == "Conv"}
    in_int8 = {setting.group for setting in result.settings}
    sensitive = [names[output] for group in groups if group.name not in in_int8 for output in group.convolutions]
    quantisable = sum(len(group.convolutions) for group in groups)
    log.info(
        "%d of %d convolutions are INT8; in float: %d by structure, %d for accuracy%s",
        quantisable - len(sensitive),
        len(names),
        len(names) - quantisable,
        len(sensitive),
        f" ({', '.join(sensitive)})" if sensitive else "",
    )
