"""Whatever a file takes and however it is stored, the export takes FP32 NCHW RGB from 0 to 1, at opset 17."""

import onnx
import pytest
import torch

from tests.export.foreign.graphs import HEIGHT, V6, V8, WIDTH, Offsets, adopted, refusal, save

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(("padding", "first"), [(0, "Conv"), (1, "Add")])
@pytest.mark.parametrize("nhwc", [False, True])
def test_order_scale_and_mean_go_into_the_first_convolution_where_that_is_exact(path, padding, first, nhwc):
    model = Offsets(padding)
    example = torch.rand((2, HEIGHT, WIDTH, 3) if nhwc else (2, 3, HEIGHT, WIDTH))
    save(model, path, example, function=lambda x: model.predict(x.permute(0, 3, 1, 2) if nhwc else x))
    mean, std = torch.tensor([100.0, 120, 140]).view(3, 1, 1), torch.tensor([50.0, 60, 70]).view(3, 1, 1)
    flags = ["--channels", "bgr", "--mean", "100,120,140", "--std", "50,60,70", "--resize", "top-left", "--pad", 0]
    exported, spec = adopted(path, lambda x: model.predict((x.flip(1) * 255 - mean) / std), *flags, "--boxes", "xyxy")
    assert [node.op_type for node in exported.graph.node if "images" in node.input] == [first]
    assert (spec.canvas.resize, spec.canvas.pad) == ("top-left", 0)


def test_bytes_become_floats_since_tensorrt_has_none_inside_a_network(path):
    model = V8()
    example = torch.zeros(1, HEIGHT, WIDTH, 3, dtype=torch.uint8)
    save(model, path, example, function=lambda x: model(x.permute(0, 3, 1, 2).float() / 255))
    exported, _ = adopted(path, model.predict)
    casts = {node.attribute[0].i for node in exported.graph.node if node.op_type == "Cast"}
    assert onnx.TensorProto.UINT8 not in casts


def test_a_graph_that_prepares_its_own_input_is_not_given_the_familys_as_well(path, capsys):
    model = V6()
    save(model, path, function=lambda x: model(x[:, [2, 1, 0]] / 255))
    assert "--channels rgb|bgr --input-range 1|255" in refusal(capsys, path)
    adopted(path, model.predict, "--channels", "bgr", "--input-range", 255)


def test_a_graph_that_resizes_its_input_must_be_given_that_size(path, capsys):
    model = V8()
    free = {"input_names": ["x"], "dynamic_axes": {"x": {2: "h", 3: "w"}}}
    save(model, path, function=lambda x: model(torch.nn.functional.interpolate(x, (HEIGHT, WIDTH))), **free)
    assert "Add --imgsz 64x96" in refusal(capsys, path)
    adopted(path, model.predict, "--imgsz", "64x96")


def test_an_fp16_file_becomes_fp32(path):
    model = V8().half()
    model.stem.register_forward_pre_hook(lambda layer, inputs: inputs[0].to(layer.weight.dtype))
    save(model, path, torch.rand(1, 3, HEIGHT, WIDTH).half())
    exported, _ = adopted(path, model.float().predict)
    assert onnx.TensorProto.FLOAT16 not in {weight.data_type for weight in exported.graph.initializer}


def test_external_data_is_taken_in(path):
    model = V8()
    onnx.save(onnx.load(save(model, path)), path, save_as_external_data=True, location="data", size_threshold=0)
    adopted(path, model.predict)
    path.with_name("data").unlink()
    onnx.load(path.with_suffix(".e2e.onnx"))


@pytest.mark.parametrize("opset", [9, 12, 18, 20])
def test_every_opset_becomes_17(path, opset):
    model = V8()
    model.stem.register_forward_hook(lambda _, __, y: y - y.mean(1, keepdim=True))
    exported, _ = adopted(save(model, path, opset=opset), model.predict)
    assert [entry.version for entry in exported.opset_import if not entry.domain] == [17]


@pytest.mark.parametrize(("metadata", "flags"), [({"imgsz": "[64, 96]"}, []), (None, ["--imgsz", "64x96"])])
def test_a_free_size_is_pinned(path, metadata, flags):
    model = V8()
    save(model, path, input_names=["x"], dynamic_axes={"x": {0: "n", 2: "h", 3: "w"}}, metadata=metadata)
    exported, _ = adopted(path, model.predict, *flags)
    dims = exported.graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_param or dim.dim_value for dim in dims] == ["batch", 3, HEIGHT, WIDTH]


def test_a_size_that_the_graph_cannot_take_is_refused(path, capsys):
    save(V8(), path, input_names=["x"], dynamic_axes={"x": {2: "h", 3: "w"}})
    assert "--imgsz" in refusal(capsys, path)


def test_a_graph_in_which_images_affect_each_other_keeps_its_batch(path):
    model = V8()
    model.stem.register_forward_hook(lambda _, __, y: y - y.mean())
    assert adopted(save(model, path), model.predict)[1].fixed_batch == 1


def test_a_free_batch_that_does_not_lead_every_tensor_stays_free(path):
    model = V8()
    model.stem.register_forward_hook(
        lambda _, __, y: y.transpose(0, 1).flatten(2).softmax(0).reshape(8, -1, 32, 48).transpose(0, 1)
    )
    save(model, path, input_names=["x"], dynamic_axes={"x": {0: "n"}})
    assert adopted(path, model.predict)[1].fixed_batch is None
