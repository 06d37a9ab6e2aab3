from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

from pipeline import Detector
from pipeline.cli import main
from pipeline.files import sha256
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.ownership import MANIFEST
from pipeline.spec import Thresholds
from tests import seeded
from tests.support import assert_matches, photos, reference


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds weights/small2.pt, and returns its status and messages."""
    monkeypatch.chdir(tmp_path)
    Path("weights").mkdir()
    seeded.classic_checkpoint(Path("weights"))

    def run(*words):
        status = main(["export", *map(str, words)])
        printed = capsys.readouterr()
        assert not printed.out
        return status, printed.err

    return run


def spec_of(path="weights/small2.onnx"):
    return onnxfile.load(Path(path))[1]


def test_with_no_arguments(export):
    status, messages = export()
    assert status == 0
    assert "Size 128, as the checkpoint was trained" in messages
    spec = spec_of()
    assert (spec.tail, spec.thresholds, spec.names) == ("efficient", Thresholds(), ("thing0", "thing1"))
    assert (spec.origin.name, spec.origin.sha256) == ("small2.pt", sha256(Path("weights/small2.pt")))
    assert export("--conf", 0.5)[0] == 0  # its own output may be replaced
    assert spec_of().thresholds.conf == 0.5


def test_a_checkpoint_without_size_or_names(export):
    model = seeded.classic_model()
    del model.names
    status, messages = export(seeded.save_classic({"model": model}, Path("bare.pt")))
    assert (status, spec_of("bare.onnx").canvas.width, spec_of("bare.onnx").names) == (0, 640, ("class0", "class1"))
    assert "Size 640, since the checkpoint does not" in messages


def test_yolov7s_command_line(export):
    words = "--weights weights/small2.pt --grid --end2end --simplify --topk-all 30 --iou-thres 0.5 --conf-thres 0.35"
    assert export(*words.split(), "--img-size", 64, 96, "--agnostic", "--names", "cat,dog")[0] == 0
    model, spec = onnxfile.load(Path("weights/small2.onnx"))
    assert (spec.canvas.height, spec.canvas.width, spec.names) == (64, 96, ("cat", "dog"))
    (plugin,) = (node for node in model.graph.node if node.op_type == "EfficientNMS_TRT")
    settings = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in plugin.attribute}
    keys = ("score_threshold", "iou_threshold", "max_output_boxes", "class_agnostic")
    assert [settings[key] for key in keys] == pytest.approx([0.35, 0.5, 30, 1])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--imgsz 100", "--imgsz 96 or --imgsz 112"),
        ("--imgsz 32 --aspect", "Leave out --aspect"),
        ("--imgsz 64 --img-size 64", "given twice"),
        ("a.pt --weights b.pt", "given twice"),
        ("--conf 25", "between 0 and 1"),
        ("--conf nan", "between 0 and 1"),
        ("--max-det 0", "det must be"),
        ("--names cat", "1 name, but the model has 2 classes"),
        ("--names missing.txt", "missing.txt: No such file"),
        ("--channels bgr --pad 0", "--channels, --pad: only for ONNX files"),
        ("-o weights/small2.pt", "an .onnx file"),
        ("-o weights", "an .onnx file"),
        ("--nms none", "no NMS-free head"),
        ("weights", "is a folder"),
        ("-o weights/small2.pt/a.onnx", "small2.pt is a file. Name another place"),
        ("--triton weights/small2.pt", "small2.pt is a file. Name another place"),
    ],
)
def test_refusals(export, words, message):
    status, messages = export(*words.split())
    assert (status, message in messages) == (2, True), messages
    assert [file.name for file in Path("weights").iterdir()] == ["small2.pt"]


@pytest.mark.parametrize("output", [[], ["-o", "weights/small2.onnx"]], ids=["default name", "-o"])
def test_another_tools_file_is_replaced_only_on_request(export, output):
    theirs = Path("weights/small2.onnx")
    text = '<ir_version: 8, opset_import: ["": 17]> relu (float[1] x) => (float[1] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), theirs)
    before = theirs.read_bytes()
    status, messages = export("weights/small2.pt", *output)
    assert (status, "--overwrite" in messages, theirs.read_bytes()) == (2, True, before)
    assert export("weights/small2.pt", *output, "--overwrite")[0] == 0
    assert spec_of().family == "YOLOv5"


def test_an_export_that_was_edited_is_replaced_only_on_request(export):
    assert export()[0] == 0
    model = onnx.load("weights/small2.onnx")
    model.doc_string = "edited"
    onnx.save(model, "weights/small2.onnx")
    status, messages = export("weights/small2.pt")
    assert (status, "has been changed" in messages) == (2, True)
    assert onnx.load("weights/small2.onnx").doc_string == "edited"
    assert export("weights/small2.pt", "--overwrite")[0] == 0


def test_an_export_that_no_manifest_lists_is_known_by_its_metadata(export):
    assert export()[0] == 0
    Path("weights", MANIFEST).unlink()
    assert export("weights/small2.pt", "--conf", 0.5)[0] == 0
    assert spec_of().thresholds.conf == 0.5


def test_the_input_is_never_replaced(export):
    assert export()[0] == 0
    Path("link.onnx").symlink_to("weights/small2.onnx")
    status, messages = export("weights/small2.onnx", "-o", "link.onnx", "--conf", 0.5, "--overwrite")
    assert (status, "overwrite the input" in messages, spec_of().thresholds.conf) == (2, True, 0.25)


@pytest.mark.parametrize("canvas", [["--imgsz", 512], ["--imgsz", 384, "--aspect"]])
def test_exporting_our_own_file_again_equals_a_fresh_export(export, canvas):
    changes = ["--conf", 0.05, "--nms", "onnx", "--names", "cat,dog"]
    assert export(*canvas, "--max-det", 7)[0] == 0
    assert export("weights/small2.onnx", *changes)[0] == 0
    assert export(*canvas, "--max-det", 7, *changes, "-o", "fresh.onnx")[0] == 0
    (again, spec), (fresh, wanted) = (onnxfile.load(Path(p)) for p in ("weights/small2.e2e.onnx", "fresh.onnx"))
    assert spec == wanted
    assert spec.candidates > spec_of().candidates
    feed = {"images": seeded.probe_pictures(2, spec.canvas.height, spec.canvas.width)}
    np.testing.assert_equal(open_session(again).run(None, feed), open_session(fresh).run(None, feed))
    assert "is built in" in export("weights/small2.onnx", "--imgsz", 64)[1]
    assert "no NMS-free head" in export("weights/small2.onnx", "--nms", "none")[1]


def test_yolov8n_matches_its_reference(exported):
    with Detector(exported("yolov8n.pt")) as detector:
        assert_matches(list(detector.stream(photos())), reference("yolov8n"))


def test_the_graph_is_what_clients_and_tensorrt_expect(exported):
    model = onnx.load(exported("yolov8n", "--imgsz", 640))
    shapes = {
        tensor.name: [side.dim_param or side.dim_value for side in tensor.type.tensor_type.shape.dim]
        for tensor in (*model.graph.input, *model.graph.output)
    }
    assert shapes == {
        "images": ["batch", 3, 640, 640],
        "num_dets": ["batch", 1],
        "det_boxes": ["batch", 1000, 4],
        "det_scores": ["batch", 1000],
        "det_classes": ["batch", 1000],
    }
    assert model.opset_import[0].version == 17
    last = max(index for index, node in enumerate(model.graph.node) if node.op_type == "Conv")
    network = Counter(node.op_type for node in model.graph.node[:last])
    assert (network["Split"], network["Resize"], network["Shape"], network["BatchNormalization"]) == (8, 2, 0, 0)


def test_aspect_canvases_give_what_a_model_of_that_size_does(export):
    assert export("--aspect")[0] == 0
    assert set(spec_of().canvas.smaller) == {(96, 128), (128, 96), (80, 128), (128, 80)}
    for height, width in ((96, 128), (128, 80), (128, 128)):
        assert export("--imgsz", f"{height}x{width}", "-o", "fixed.onnx")[0] == 0
        (picture,) = seeded.scenes(1, 2 * height, 2 * width)
        with Detector("weights/small2.onnx") as flexible, Detector("fixed.onnx") as fixed:
            found, wanted = flexible(picture), fixed(picture)
        assert len(wanted) > 10
        np.testing.assert_allclose(found.xyxy, wanted.xyxy, atol=0.01)


def test_a_triton_repository(export):
    assert export("--nms", "onnx", "--triton", "repository")[0] == 0
    (config,) = Path("repository").glob("*/config.pbtxt")
    assert "det_boxes" in config.read_text()
    config.write_text("edited")
    assert export("--triton", "repository")[0] == 2
    assert config.read_text() == "edited"
    assert export("--triton", "repository", "--overwrite")[0] == 0
    assert "det_boxes" in config.read_text()
