"""The self-check must pass a right graph and fail every kind of wrong one."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pipeline.cli import main
from pipeline.errors import PipelineError
from pipeline.export.candidates import add_candidates
from pipeline.export.check import check
from pipeline.export.checkpoints.classic import folding
from pipeline.export.checkpoints.trace import open_checkpoint
from pipeline.graph.ops import Ops
from pipeline.spec import Origin, Thresholds
from tests import seeded


def finished(path, sabotage=None, **options):
    network, reference = open_checkpoint(path, **options)
    if sabotage:
        sabotage(network)
    return *add_candidates(network, Thresholds(), "runtime", Origin(path.name, "")), reference


@pytest.fixture(scope="module", params=[0, -8], ids=["usual scores", "scores near 0.0001"])
def checkpoint(request, tmp_path_factory):
    model = seeded.classic_model()
    for conv in model.model[-1].m:
        conv.bias.data.view(2, -1)[:, 4] += request.param
    return seeded.save_classic({"model": model, "opt": {"imgsz": 128}}, tmp_path_factory.mktemp("check") / "small.pt")


def wrong_priors(network):
    network.head.priors = network.head.priors[:, ::-1]


def no_class_scores(network):
    network.head.class_maps = []


def wrong_weights(network):
    weights = next(node for node in network.graph.nodes if node.op == "Conv").inputs[1]
    weights.values = weights.values[:, ::-1].copy()  # BGR for RGB


def swapped_classes(network):
    ops = Ops(network.graph)
    network.head.class_maps = [ops("Gather", level, [1, 0, 3, 2], axis=1) for level in network.head.class_maps]


def first_image_for_all(network):
    ops = Ops(network.graph)
    maps = network.head.class_maps
    network.head.class_maps = [ops("Expand", ops.slice(level, 0, 1, 0), ops("Shape", level)) for level in maps]


def traced_batch_built_in(network):
    ops = Ops(network.graph)
    network.head.class_maps = [ops("Reshape", level, [1, *level.shape[1:]]) for level in network.head.class_maps]


def test_a_right_graph_passes(checkpoint):
    model, spec, reference = finished(checkpoint)
    seen = []
    check(model, spec, lambda images: seen.append(images.shape) or reference(images))
    assert seen == [(2, 3, 128, 128)]


@pytest.mark.parametrize(
    "sabotage",
    [wrong_priors, no_class_scores, wrong_weights, swapped_classes, first_image_for_all, traced_batch_built_in],
)
def test_a_wrong_graph_fails(checkpoint, sabotage):
    with pytest.raises(PipelineError, match=r"disagrees with small\.pt"):
        check(*finished(checkpoint, sabotage))


def test_an_end_to_end_graph_gets_one_more_try_but_still_fails_if_wrong(checkpoint):
    model, spec, reference = finished(checkpoint)

    def off_by(*shifts):
        pending = list(shifts)
        return lambda images: [reference(images)[0] + pending.pop(0), reference(images)[1]]

    check(model, replace(spec, end_to_end=True), off_by(1, 0))
    for end_to_end, shifts in ((True, (1, 1)), (False, (1, 0))):
        with pytest.raises(PipelineError, match="no box"):
            check(model, replace(spec, end_to_end=end_to_end), off_by(*shifts))


def test_a_smaller_canvas_is_checked_too(checkpoint):
    model, spec, reference = finished(checkpoint, aspect=True)
    check(model, spec, reference)

    def off_on_small_canvases(images):
        boxes, scores = reference(images)
        return boxes + (images.shape[2] != images.shape[3]), scores

    check(model, replace(spec, canvas=replace(spec.canvas, smaller=())), off_on_small_canvases)
    with pytest.raises(PipelineError, match="no box"):
        check(model, spec, off_on_small_canvases)


def test_coefficients_and_prototypes_are_checked(tmp_path):
    model, spec, reference = finished(seeded.ultralytics_checkpoint(tmp_path, "yolov8n-seg"))
    for position, fault in ((2, "mask, keypoints or angle"), (3, "prototypes")):

        def mirrored(images, position=position):
            return [np.flip(array, -1) if i == position else array for i, array in enumerate(reference(images))]

        with pytest.raises(PipelineError, match=fault):
            check(model, spec, mirrored)


def test_the_command_writes_nothing_when_the_check_fails(checkpoint, tmp_path, monkeypatch, capsys):
    honest = folding._with_weights
    monkeypatch.setattr(folding, "_with_weights", lambda conv, weight, bias: honest(conv, weight, bias + 0.1))
    assert main(["export", str(checkpoint), "-o", str(tmp_path / "out.onnx")]) == 2
    assert "disagrees" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_diverged_weights_are_named_as_such(tmp_path):
    model = seeded.classic_model()
    model.model[0].conv.weight.data.fill_(torch.nan)
    with pytest.raises(PipelineError, match="diverged"):
        check(*finished(seeded.save_classic(model, tmp_path / "nan.pt"), size=(64, 64)))
