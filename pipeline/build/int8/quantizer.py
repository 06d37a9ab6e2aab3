"""The steps from a float graph to a checked INT8 one."""

import logging
from collections.abc import Sequence

import onnx

from pipeline.build.int8 import calibration, guard, images, qdq, sensitivity, statistics
from pipeline.build.int8.calibration import Calibration
from pipeline.build.int8.options import Options
from pipeline.build.int8.placement import Group, find_groups
from pipeline.build.int8.ranges import choose_range
from pipeline.build.rewrites import for_int8
from pipeline.errors import PipelineError
from pipeline.graph.ops import to_graph
from pipeline.spec import Spec

log = logging.getLogger("pipeline")


def quantize(model: onnx.ModelProto, spec: Spec, options: Options) -> onnx.ModelProto:
    """An FP32 graph that ends at the candidates, with Q/DQ nodes added. Fails if the guard does not pass it."""
    original, model = model, for_int8(model)
    groups = find_groups(to_graph(model))
    if not groups:
        raise PipelineError("the model has no FP32 convolutions that INT8 would speed up. Build it without --int8.")
    chosen = images.choose(options.folder, options.max_images)
    paths, inputs = list(chosen.values()), calibration.fingerprint(model, spec, groups, chosen, options)
    stored = calibration.load(options.store, inputs)
    result = stored or _calibrate(model, spec, groups, paths, options, inputs)
    _require_objects(result.with_objects, len(paths), options)

    quantized = qdq.insert(model, groups, result.settings)
    _report_layers(model, groups, result)
    held_out = [paths[number] for number in result.held_out]
    agreement = guard.compare(spec, images.run(original, spec, held_out), images.run(quantized, spec, held_out))
    log.info("INT8 on %d held-out image(s): %s", agreement.images, agreement)
    if faults := agreement.faults():
        verdict = f"the INT8 model is much worse than the float one: {'; '.join(faults)}"
        if options.guard:
            raise PipelineError(
                f"{verdict}. Calibrate on more images like those it will see, raise --max-float, try another "
                "--calib-method, or build without --int8. --no-guard builds it as it is."
            )
        log.warning("warning: %s", verdict)
    if options.store and not stored:
        calibration.save(result, options.store)
    return quantized


def _calibrate(
    model: onnx.ModelProto, spec: Spec, groups: Sequence[Group], paths: Sequence[str], options: Options, inputs: str
) -> Calibration:
    log.info("Calibrating on %d images from %s (%s ranges)", len(paths), options.folder, options.method)
    seen, graph = statistics.collect(model, spec, groups, paths), to_graph(model)
    _require_objects(len(seen.with_objects), len(paths), options)
    settings = [
        qdq.fit(graph, group, choose_range(seen.histograms[group.name], options.method), seen.pixels)
        for group in groups
    ]
    probes = [paths[number] for number in seen.with_objects if number not in seen.held_out]
    work = sensitivity.shares_of_work(graph, groups, seen.areas)
    settings = sensitivity.worth_quantising(model, spec, groups, settings, work, probes, options.max_float)
    return Calibration(inputs, tuple(settings), tuple(seen.held_out), len(seen.with_objects))


def _require_objects(with_objects: int, count: int, options: Options) -> None:
    """Ranges from empty scenes would clip just the activations that objects cause, and nothing could show it."""
    if options.guard and with_objects < min(max(2, count // 16), 8):
        raise PipelineError(
            f"the float model detects something (at conf {guard.CONF}) in {with_objects} of the {count} images from "
            f"{options.folder}, too few to calibrate on. Give --calib images with the objects it was trained on. "
            "--no-guard builds it all the same."
        )


def _report_layers(model: onnx.ModelProto, groups: Sequence[Group], result: Calibration) -> None:
    names = {node.output[0]: node.name or node.output[0] for node in model.graph.node if node.op_type == "Conv"}
    int8 = {setting.group for setting in result.settings}
    sensitive = [names[output] for group in groups if group.name not in int8 for output in group.convolutions]
    possible = sum(len(group.convolutions) for group in groups)
    log.info(
        "%d of %d convolutions are INT8; in float: %d by structure, %d for accuracy%s",
        *(possible - len(sensitive), len(names), len(names) - possible, len(sensitive)),
        f" ({', '.join(sensitive)})" if sensitive else "",
    )
