"""Checkpoints in the layout of the YOLOv12 authors, against PyTorch's own attention."""

import pytest
import torch
from torch import nn

from pipeline.export.check import probe_pictures
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from tests import seeded


def attend(layer, x):
    """Attention within horizontal bands, from `qk` (all queries, then all keys) and `v`."""
    values = layer.v(x)
    by_head = [
        part.reshape(len(x), layer.num_heads, layer.head_dim, layer.area, -1).movedim(2, -1)
        for part in (*layer.qk(x).chunk(2, 1), values)
    ]
    mixed = nn.functional.scaled_dot_product_attention(*by_head).movedim(-1, 2).reshape(x.shape)
    return layer.proj(mixed + layer.pe(values))


@pytest.mark.parametrize("fused", [False, True])
def test_separate_projections(exported, tmp_path, monkeypatch, fused):
    seeded.import_ultralytics()
    from ultralytics.nn.modules.block import AAttn, Conv

    construct = AAttn.__init__

    def construct_as_the_authors(layer, dim, num_heads, area=1):
        construct(layer, dim, num_heads, area)
        del layer.qkv, layer.all_head_dim
        layer.qk = Conv(dim, 2 * dim, act=False)
        layer.v = Conv(dim, dim, act=False)

    images = probe_pictures(1, seeded.SIZE, seeded.SIZE)
    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(AAttn, "__init__", construct_as_the_authors)
        patch.setattr(AAttn, "forward", attend)
        model = seeded.ultralytics_model("yolo12n")
        wanted = model(torch.from_numpy(images))[0][0, 4:].amax(0).sort(descending=True).values
    path = tmp_path / f"turbo-{fused}.pt"
    torch.save({"model": model.fuse(verbose=False) if fused else model, "train_args": {"imgsz": seeded.SIZE}}, path)

    _, scores, _ = open_session(onnxfile.detach_tail(*onnxfile.load(exported(path)))).run(None, {"images": images})
    assert scores[0] == pytest.approx(wanted.numpy(), abs=1e-4)
