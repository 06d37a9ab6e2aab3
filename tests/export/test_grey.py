"""One-channel models, against Ultralytics and OpenCV, which make the pictures grey before the network."""

import os
import shutil
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from pipeline.build.int8.options import Int8Options
from pipeline.build.int8.quantizer import quantize
from pipeline.build.rewrites import for_fp16, for_int8
from pipeline.export.check import probe_pictures
from pipeline.export.checkpoints.classic import layers
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from tests import seeded
from tests.export.checkpoints.test_modern import detect, predict, records
from tests.export.foreign import graphs
from tests.export.foreign.test_real_models import assert_close
from tests.support import SCENES, assert_matches, share_found


@pytest.fixture(scope="module")
def checkpoint(checkpoint_of):
    return checkpoint_of("yolov8n", channels=1)


@pytest.fixture(scope="module", params=["checkpoint", "onnx"])
def model(request, checkpoint, exported, tmp_path_factory):
    """The export of the checkpoint, or of the ONNX file that Ultralytics makes of it."""
    if request.param == "checkpoint":
        return exported(checkpoint)
    seeded.import_ultralytics()
    from ultralytics import YOLO

    copy = shutil.copyfile(checkpoint, tmp_path_factory.mktemp("grey") / "grey-by-ultralytics.pt")
    with mock.patch.dict(os.environ):  # choosing the CPU may hide the GPU from all later tests
        YOLO(copy).export(format="onnx", imgsz=seeded.SIZE, simplify=False, device="cpu")
    return exported(copy.with_suffix(".onnx"))


def saved(pictures, folder):
    paths = [str(folder / f"{index}.png") for index in range(len(pictures))]
    for path, picture in zip(paths, pictures, strict=True):
        cv2.imwrite(path, picture)
    return paths


def opencv_grey(images):
    """A tensor of RGB [B,3,H,W] as one of grey [B,1,H,W]."""
    planes = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in images.permute(0, 2, 3, 1).numpy()]
    return torch.from_numpy(np.stack(planes)[:, None])


def test_grey_files_give_what_ultralytics_gives(model, checkpoint, tmp_path):
    paths = saved([cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY) for picture in seeded.scenes()], tmp_path)
    wanted = list(records(predict(checkpoint, paths)))
    assert len(assert_matches(detect(model, paths), wanted, pixels=0.1, score=1e-3)) > 20


def test_colour_files_give_that_but_for_its_rounding_to_whole_levels(model, checkpoint, tmp_path):
    paths = saved(seeded.scenes(), tmp_path)
    assert share_found(detect(model, paths), list(records(predict(checkpoint, paths))), 0.95) > 0.9


@pytest.mark.gpu
def test_an_fp16_engine_gives_what_the_graph_gives(tmp_path, exported, built):
    path = graphs.save(grey_detector(), tmp_path / "grey.onnx", torch.rand(1, 1, graphs.HEIGHT, graphs.WIDTH))
    model = exported(path, "--nms", "runtime")
    pictures = seeded.scenes(4, graphs.HEIGHT, graphs.WIDTH)
    assert_close(detect(built(model, "--batch", 4), pictures), detect(model, pictures), 0.35)


def test_the_conversion_costs_no_node(model):
    graph = onnxfile.load(model)[0].graph
    assert onnxfile.declared_shape(graph.input[0]) == [None, 3, seeded.SIZE, seeded.SIZE]
    assert [node.op_type for node in graph.node if "images" in node.input] == ["Conv"]


def test_the_rewrites_and_int8_take_the_graph(exported, checkpoint):
    whole, spec = onnxfile.load(exported(checkpoint))
    graph = onnxfile.detach_tail(whole, spec)
    feed = {"images": probe_pictures(1, seeded.SIZE, seeded.SIZE)}

    def scores(variant):
        return open_session(variant).run(None, feed)[1]

    assert scores(for_fp16(graph)) == pytest.approx(scores(graph), abs=1e-4)
    options = Int8Options(SCENES[0].parent, calib_images=4, calib_method="max", max_float=0, no_guard=True)
    error = abs(scores(quantize(for_int8(graph), spec, options)) - scores(graph))
    assert 0 < error.mean() < 0.05


def test_a_classic_checkpoint_whose_focus_makes_four_channels(exported, tmp_path):
    network = seeded.classic_model()
    focus = layers.Focus()
    focus.conv = layers.Conv(4, 8, 3).eval()
    focus.f = -1
    network.model[0] = focus
    path = exported(seeded.save_classic(network, tmp_path / "grey-focus.pt"), "--imgsz", 64)
    images = probe_pictures(1, 64, 64)
    _, scores, _ = open_session(onnxfile.detach_tail(*onnxfile.load(path))).run(None, {"images": images})
    with torch.no_grad():
        levels = [level.reshape(2, 7, -1).sigmoid() for level in network(opencv_grey(torch.from_numpy(images)))]
    wanted = torch.cat([(level[:, 4] * level[:, 5:].amax(1)).flatten() for level in levels])
    assert scores[0] == pytest.approx(wanted.sort(descending=True).values.numpy(), abs=1e-4)


def grey_detector():
    detector = graphs.V8()
    detector.stem = nn.Conv2d(1, 8, 3, 2, 1)
    return detector


def test_an_onnx_file_with_a_mean_and_a_deviation(tmp_path):
    detector = grey_detector()
    path = graphs.save(detector, tmp_path / "grey.onnx", torch.rand(1, 1, graphs.HEIGHT, graphs.WIDTH))
    graphs.adopted(path, lambda x: detector.predict((opencv_grey(x) - 0.4) / 0.2), "--mean", 0.4, "--std", 0.2)


def test_an_onnx_file_that_takes_bytes_with_the_channel_last(tmp_path):
    detector = grey_detector()
    example = torch.zeros(1, graphs.HEIGHT, graphs.WIDTH, 1, dtype=torch.uint8)
    path = graphs.save(
        detector, tmp_path / "grey.onnx", example, function=lambda x: detector(x.permute(0, 3, 1, 2).float() / 255)
    )
    graphs.adopted(path, lambda x: detector.predict(opencv_grey(x)))


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--channels", "bgr"], "Leave out --channels"), (["--mean", "0.4,0.5,0.6"], "one number each")],
)
def test_flags_for_three_channels_are_refused(tmp_path, capsys, flags, message):
    path = graphs.save(grey_detector(), tmp_path / "grey.onnx", torch.rand(1, 1, graphs.HEIGHT, graphs.WIDTH))
    assert message in graphs.refusal(capsys, path, *flags)
