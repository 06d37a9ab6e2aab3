"""Classic YOLOv5 and YOLOv7 against the outputs of their original code."""

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from pipeline import Detector
from pipeline.export.check import probe_pictures
from pipeline.export.checkpoints.classic import layers
from pipeline.export.checkpoints.classic.folding import fold
from pipeline.export.checkpoints.load import load
from pipeline.export.checkpoints.traceable import head_inputs
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.spec import DETECTIONS
from tests import seeded
from tests.support import assert_matches, data, iou, photos, reference, share_found

V5 = ["yolov5n", "yolov5s-focus"]
SIZE = ("--imgsz", "256x320")


def vector(name):
    """The stored input, and YOLOv7's own xyxy boxes and class scores for it."""
    stored = np.load(data("reference", f"{name}.npz"))
    rows = stored["output"][0]
    boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
    return stored["input"], boxes, rows[:, 4:5] * (rows[:, 5:] if rows.shape[1] > 6 else 1)


def wanted_detections(name):
    """The vector's input as a BGR picture, and a record of what torchvision's NMS leaves of its output."""
    pixels, boxes, table = vector(name)
    scores, classes = table.max(1), table.argmax(1)
    kept = torchvision.ops.batched_nms(*map(torch.from_numpy, (boxes, scores, classes)), 0.65).numpy()
    found = [
        {"box": boxes[i].clip(0, [320, 256] * 2), "score": scores[i], "class_id": classes[i]}
        for i in kept[scores[kept] > 0.25]
    ]
    return pixels[0, ::-1].transpose(1, 2, 0).copy(), {"source": name, "width": 320, "height": 256, "detections": found}


def assert_matches_vector(path, name):
    pixels, boxes, table = vector(name)
    runner = open_session(onnxfile.detach_tail(*onnxfile.load(path)))
    found_boxes, scores, classes = (out[0] for out in runner.run(None, {"images": pixels / np.float32(255)}))
    np.testing.assert_allclose(scores, np.sort(table.max(1))[::-1][: len(scores)], atol=2e-4)
    near = abs(found_boxes[:, None] - boxes).max(2) <= 0.2
    assert (near & (abs(table[:, classes].T - scores[:, None]) <= 2e-4)).any(1).all()


@pytest.mark.parametrize("name", ["yolov7-tiny-narrow", "yolov7-narrow", "yolov7-d6-narrow", "yolov7-e6e-narrow"])
def test_yolov7_vectors(exported, name):
    path = exported(f"{name}.pt", *SIZE)
    assert_matches_vector(path, name)
    picture, record = wanted_detections(name)
    with Detector(path) as detector:
        assert detector.spec.family == "YOLOv7"
        assert_matches([detector(picture)], [record], pixels=0.2, score=2e-4)


def test_a_fused_yolov7_checkpoint(exported, tmp_path):
    """As YOLOv7's `fuse` leaves it: the implicit layers are in the head's weights, and still in the file."""
    model = load(data("weights", "yolov7-narrow.pt")).model
    fold(model.model)
    for layer in list(model.modules()):
        if isinstance(layer, layers.Conv):
            layer.conv = fuse_conv_bn_eval(layer.conv, layer.bn)
            del layer.bn
        if isinstance(layer, layers.RepConv):
            layer.rbr_dense = layer.rbr_1x1 = None
        if isinstance(layer, layers.Conv | layers.IDetect):
            layer.forward = seeded.Call(getattr, layer, "fuseforward")
    head = model.model[-1]
    for conv, shift, gain in zip(head.m, head.ia, head.im, strict=True):
        conv.bias.data = (conv(shift.implicit) * gain.implicit).flatten()
        conv.weight.data *= gain.implicit.view(-1, 1, 1, 1)
    path = seeded.save_classic({"model": model}, tmp_path / "yolov7-fused.pt")
    assert_matches_vector(exported(path, *SIZE), "yolov7-narrow")


@pytest.mark.parametrize("groups", [1, 2])
def test_repconv_with_an_identity_branch(groups):
    torch.manual_seed(0)
    layer, x = layers.RepConv(), torch.randn(2, 6, 9, 7)
    layer.rbr_dense, layer.rbr_1x1 = (
        nn.Sequential(nn.Conv2d(6, 6, k, 1, k // 2, groups=groups, bias=False), nn.BatchNorm2d(6)) for k in (3, 1)
    )
    layer.rbr_identity, layer.act = nn.BatchNorm2d(6), nn.SiLU()
    for tensor in layer.eval().state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.2)
    wanted = nn.functional.silu(layer.rbr_dense(x) + layer.rbr_1x1(x) + layer.rbr_identity(x))
    torch.testing.assert_close(layer(x), wanted)
    fold(nn.Sequential(layer, nn.Identity()))
    torch.testing.assert_close(layer.act(layer.rbr_reparam(x)), wanted, atol=1e-4, rtol=1e-4)


def test_the_csp_block_of_early_yolov5_against_ultralytics_copy():
    seeded.import_ultralytics()
    from ultralytics.nn.modules import BottleneckCSP

    theirs, ours, x = BottleneckCSP(8, 8, 2).eval(), layers.BottleneckCSP(), torch.randn(1, 8, 5, 5)
    theirs.bn.bias.data.normal_()
    vars(ours).update(vars(theirs))
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("name", V5)
def test_yolov5_references(exported, name):
    with Detector(exported(f"{name}.pt")) as detector:
        assert detector.spec.family == "YOLOv5"
        assert_matches(list(detector.stream(photos())), reference(name))


@pytest.mark.parametrize("arguments", [["yolov5s-focus.pt"], ["yolov7-d6-narrow.pt", *SIZE]])
def test_slicing_becomes_one_convolution(exported, arguments):
    graph = onnxfile.load(exported(*arguments))[0].graph
    (first,) = (node for node in graph.node if "images" in node.input)
    settings = {attribute.name: list(attribute.ints) for attribute in first.attribute}
    assert (first.op_type, settings["kernel_shape"], settings["strides"]) == ("Conv", [6, 6], [2, 2])


def test_yolov5_with_one_class_still_multiplies(exported, tmp_path):
    model = seeded.classic_model(classes=1)
    for conv in model.model[-1].m:
        conv.weight.data.zero_()
        conv.bias.data.zero_()
    path = exported(seeded.save_classic(model, tmp_path / "halves.pt"), "--imgsz", 64, "--conf", 0.1)
    with Detector(path) as detector:
        assert set(detector(seeded.scenes(1)[0]).confidence) == {0.25}


def segmenter(masks=4):
    """The small YOLOv5 with the head of a segmentation model, which also keeps its base class's `forward`."""
    model = seeded.classic_model()
    head = model.model[-1]
    head.__class__ = layers.Segment
    head.detect = seeded.Call(getattr, layers.Detect, "forward")
    head.m = nn.ModuleList(nn.Conv2d(conv.in_channels, head.na * (7 + masks), 1) for conv in head.m)
    head.proto = layers.Proto()
    head.proto.cv1 = layers.Conv(8, 8, 3)
    head.proto.upsample = nn.Upsample(scale_factor=2.0)
    head.proto.cv2 = layers.Conv(8, 8, 3)
    head.proto.cv3 = layers.Conv(8, masks)
    return model.eval()


@pytest.mark.parametrize("flags", [[], ["--aspect"]])
def test_yolov5_segmentation(exported, tmp_path, flags):
    model = segmenter()
    path = exported(seeded.save_classic(model, tmp_path / "segmenter.pt"), "--imgsz", 64, *flags)
    graph, spec = onnxfile.load(path)
    assert (spec.family, spec.task, spec.extras) == ("YOLOv5", "segment", 4)
    images = probe_pictures(1, 64, 64)
    _, scores, _, coefficients, protos = (out[0] for out in open_session(graph).run(None, {"images": images}))

    head = model.model[-1]
    with torch.no_grad():
        features = head_inputs(model.model, torch.from_numpy(images))
        maps = [conv(x).reshape(head.na, 11, -1) for conv, x in zip(head.m, features, strict=True)]
        doubled = head.proto.cv1(features[0]).repeat_interleave(2, 2).repeat_interleave(2, 3)
        assert protos == pytest.approx(head.proto.cv3(head.proto.cv2(doubled))[0].numpy(), abs=1e-5)
    rows = torch.cat(maps, 2).transpose(1, 2).flatten(0, 1)
    wanted_scores = (rows[:, 4].sigmoid() * rows[:, 5:7].amax(1).sigmoid()).numpy()
    gaps = abs(coefficients[:, None] - rows[:, 7:].numpy()).max(2)
    assert gaps.min(1).max() < 1e-4
    assert scores == pytest.approx(wanted_scores[gaps.argmin(1)], abs=1e-5)

    with Detector(path) as detector:
        found = detector(seeded.scenes(1)[0])
    assert found.mask.shape == (len(found), found.height, found.width)
    assert found.mask.any()


@pytest.mark.gpu
def test_yolov5_segmentation_in_fp16(exported, built, tmp_path):
    model = exported(seeded.save_classic(segmenter(), tmp_path / "segmenter.pt"), "--imgsz", 64)
    pictures = seeded.scenes(4, 64, 64)
    with Detector(built(model, "--batch", 4)) as engine, Detector(model) as graph:
        pairs = list(zip(engine(pictures), graph(pictures), strict=True))
    same_pixels = []
    for found, wanted in pairs:
        overlaps = iou(wanted.xyxy, found.xyxy) * (wanted.class_id[:, None] == found.class_id)
        has_partner = overlaps.max(1) > 0.9
        assert has_partner.mean() > 0.8
        masks = wanted.mask[has_partner]
        partners = found.mask[overlaps.argmax(1)[has_partner]]
        same_pixels.append((masks & partners).sum() / (masks | partners).sum())
    assert min(same_pixels) > 0.9


@pytest.mark.gpu
def test_yolov5_in_fp16(exported, built):
    with Detector(built(exported("yolov5n.pt"))) as detector:
        assert share_found(list(detector.stream(photos())), reference("yolov5n"), 0.9) >= 0.95


@pytest.mark.gpu
def test_yolov5_with_focus_in_int8(exported, built):
    with Detector(built(exported("yolov5s-focus.pt"), "--int8", "--calib", data("coco-calib"))) as detector:
        assert share_found(list(detector.stream(photos())), reference("yolov5s-focus"), 0.7) >= 0.85


@pytest.mark.gpu
def test_yolov7_d6_engine(exported, built):
    picture, record = wanted_detections("yolov7-d6-narrow")
    with Detector(built(exported("yolov7-d6-narrow.pt", *SIZE), "--fp32")) as detector:
        assert share_found([detector(picture)], [record], 0.9) >= 0.95


@pytest.mark.gpu
def test_a_plain_tensorrt_client(exported, built):
    import tensorrt as trt

    logger = trt.Logger(trt.Logger.WARNING)
    trt.init_libnvinfer_plugins(logger, "")
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(built(exported("yolov7-d6-narrow.pt", *SIZE), "--fp32").read_bytes())
    assert {engine.get_tensor_name(i) for i in range(engine.num_io_tensors)} == {"images", *DETECTIONS}

    pixels, all_boxes, table = vector("yolov7-d6-narrow")
    tensors = {
        "images": torch.from_numpy(pixels / np.float32(255)).repeat(2, 1, 1, 1).cuda(),
        "num_dets": torch.zeros(2, 1, dtype=torch.int32, device="cuda"),
        "det_boxes": torch.zeros(2, 1000, 4, device="cuda"),
        "det_scores": torch.zeros(2, 1000, device="cuda"),
        "det_classes": torch.zeros(2, 1000, dtype=torch.int32, device="cuda"),
    }
    context = engine.create_execution_context()
    assert context.set_input_shape("images", (2, 3, 256, 320))
    for name, tensor in tensors.items():
        assert tuple(context.get_tensor_shape(name)) == tuple(tensor.shape)
        assert engine.get_tensor_dtype(name) == (trt.int32 if tensor.dtype == torch.int32 else trt.float32)
        context.set_tensor_address(name, tensor.data_ptr())
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    assert context.execute_async_v3(stream.cuda_stream)
    stream.synchronize()

    wanted = len(wanted_detections("yolov7-d6-narrow")[1]["detections"])
    for (count,), boxes, scores, classes in zip(*(tensors[name].cpu().numpy() for name in DETECTIONS), strict=True):
        assert count == pytest.approx(wanted, rel=0.25)
        same_score = abs(table[:, classes[:count]].T - scores[:count, None]) < 0.1
        assert ((iou(boxes[:count], all_boxes) > 0.7) & same_score).any(1).mean() >= 0.9
