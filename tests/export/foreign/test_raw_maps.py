"""Ultralytics' ONNX files become the graphs of their checkpoints, unless somebody has changed the decoding."""

import shutil
from collections import Counter

import onnx
import pytest

from pipeline import Detector
from pipeline.build.rewrites import for_fp16
from pipeline.graph.ops import Ops, producer, to_graph, to_model
from tests import seeded
from tests.build.simulation import candidates
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")


def theirs(checkpoint, folder, **settings):
    seeded.import_ultralytics()
    from ultralytics import YOLO

    model = YOLO(shutil.copy(checkpoint, folder))
    return folder / model.export(format="onnx", imgsz=seeded.SIZE, simplify=False, **settings)


def layers(path):
    """What TensorRT is given to build: the operators, with their kernels' shapes."""
    nodes = to_graph(for_fp16(candidates(path)[0])).nodes
    return Counter((node.op, tuple(node.inputs[1].shape) if node.op == "Conv" else None) for node in nodes)


def detect(model):
    with Detector(model) as detector:
        return detector(seeded.scenes(1, seeded.SIZE, seeded.SIZE)[0])


@pytest.mark.parametrize(
    ("layout", "settings", "flags"),
    [
        ("yolov8n", {}, []),
        ("yolov8n-seg", {"batch": 2}, []),
        ("yolo11n-pose", {"opset": 20}, []),
        ("yolov8n-obb", {}, []),
        ("yolo26n-obb", {}, []),
        ("yolo26n-pose", {"nms": False}, ["--nms", "none"]),
    ],
)
def test_the_export_has_the_layers_and_results_of_the_checkpoints(
    exported, checkpoint_of, tmp_path, layout, settings, flags
):
    adopted = exported(theirs(checkpoint_of(layout), tmp_path, **settings))
    direct = exported(layout, *flags)
    assert layers(adopted) == layers(direct)
    found, wanted = detect(adopted), detect(direct)
    assert len(wanted) > 3
    assert_same(found, wanted)
    for details in ("keypoints", "corners"):
        if getattr(wanted, details) is not None:
            assert getattr(found, details) == pytest.approx(getattr(wanted, details), abs=0.1)


@pytest.mark.parametrize(("operator", "number"), [("Mul", 0.8), ("Min", 0.5)])
def test_a_changed_decoding_is_kept(exported, checkpoint_of, tmp_path, operator, number):
    source = theirs(checkpoint_of("yolov8n"), tmp_path)
    original = onnx.load(source)
    graph = to_graph(original)
    table = producer(graph.outputs[0], "Concat")
    table.inputs[1] = Ops(graph)(operator, table.inputs[1], number)
    changed = to_model(graph)
    onnx.helper.set_model_props(changed, {entry.key: entry.value for entry in original.metadata_props})
    onnx.save(changed, source)
    best = detect(exported("yolov8n")).confidence[0]
    assert best > 0.55
    wanted = best * number if operator == "Mul" else number
    assert detect(exported(source)).confidence[0] == pytest.approx(wanted, abs=1e-3)
