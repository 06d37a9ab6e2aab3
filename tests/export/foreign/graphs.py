"""Tiny seeded detectors whose heads have the arithmetic of each family's exporter.

Each has `predict`, from its own input to xyxy boxes and class scores, written without the code under test.
"""

import numpy as np
import onnx
import torch
from torch import nn

from pipeline.cli import main
from pipeline.export.check import check
from pipeline.graph import onnxfile

HEIGHT, WIDTH = 64, 96
STRIDES = (8, 16)


def corners(boxes):
    return torch.cat([boxes[..., :2] - boxes[..., 2:4] / 2, boxes[..., :2] + boxes[..., 2:4] / 2], -1)


def cells():
    """[A,2] columns and rows, and [A,1] strides."""
    rows = [(x, y, s) for s in STRIDES for y in range(HEIGHT // s) for x in range(WIDTH // s)]
    return torch.tensor(rows, dtype=torch.float32).split([2, 1], 1)


class Body(nn.Module):
    def __init__(self, *widths, classes=3, inputs=3, padding=1):
        super().__init__()
        torch.manual_seed(0)
        self.classes = classes
        self.stem = nn.Conv2d(inputs, 8, 2 + padding, 2 if inputs == 3 else 1, padding)
        self.down = nn.ModuleList([nn.Conv2d(8, 8, 4, 4), nn.Conv2d(8, 8, 2, 2)])
        self.heads = nn.ModuleList(nn.ModuleList(nn.Conv2d(8, width, 1) for _ in STRIDES) for width in widths)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)

    def features(self, x):
        fine = self.down[0](self.stem(x).tanh()).tanh()
        return fine, self.down[1](fine).tanh()

    def maps(self, x):
        """For each head, a map for each level."""
        features = self.features(x)
        return [[layer(level) for layer, level in zip(head, features, strict=True)] for head in self.heads]

    def planes(self, x):
        """For each head, [B,width,A]."""
        return [torch.cat([level.flatten(2) for level in levels], 2) for levels in self.maps(x)]


class V8(Body):
    def __init__(self, centred=True):
        super().__init__(4, 3)
        self.centred = centred

    def forward(self, x):
        distances, logits = self.planes(x)
        grid, stride = (table.T for table in cells())
        near, far = distances.relu().chunk(2, 1)
        low, high = grid + 0.5 - near, grid + 0.5 + far
        boxes = torch.cat([(low + high) / 2, high - low] if self.centred else [low, high], 1)
        return torch.cat([boxes * stride, logits.sigmoid()], 1)

    def predict(self, x):
        rows = V8.forward(self, x).transpose(1, 2)
        return corners(rows) if self.centred else rows[..., :4], rows[..., 4:]


class V9(V8):
    """An auxiliary branch's table comes before the main one."""

    def forward(self, x):
        return super().forward(x.flip(3)), super().forward(x)


class V5(Body):
    def __init__(self, classes=3, points=0):
        super().__init__(2 * (5 + classes + 2 * points), classes=classes)
        self.points = points

    def raw(self, x):
        return [m.view(len(x), 2, -1, *m.shape[2:]).permute(0, 1, 3, 4, 2) for m in self.maps(x)[0]]

    def forward(self, x):
        rows, (grid, strides) = [], cells()
        for level, stride in zip(self.raw(x), STRIDES, strict=True):
            where = grid[strides[:, 0] == stride].view(1, 1, HEIGHT // stride, WIDTH // stride, 2)
            anchors = torch.tensor([[1.0, 2.0], [3.0, 1.5]]).view(1, 2, 1, 1, 2) * stride
            centre, size, scores = level[..., : 5 + self.classes].sigmoid().split([2, 2, 1 + self.classes], 4)
            parts = [(centre * 2 - 0.5 + where) * stride, (size * 2) ** 2 * anchors, scores]
            if self.points:
                parts.append((level[..., 5 + self.classes :] + where.repeat(1, 1, 1, 1, self.points)) * stride)
            rows.append(torch.cat(parts, 4).reshape(len(x), -1, 5 + self.classes + 2 * self.points))
        return torch.cat(rows, 1)

    def predict(self, x):
        rows = V5.forward(self, x)
        return corners(rows), rows[..., 4:5] * rows[..., 5:]


class V6(Body):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x):
        boxes, scores = self.predict(x)
        centred = torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1)
        return torch.cat([centred, torch.ones(len(x), len(cells()[0]), 1), scores], -1)

    def predict(self, x):
        distances, logits = (table.transpose(1, 2) for table in self.planes(x))
        grid, stride = cells()
        near, far = distances.relu().chunk(2, 2)
        return torch.cat([grid + 0.5 - near, grid + 0.5 + far], 2) * stride, logits.sigmoid()


class X(Body):
    def __init__(self, decoded=False, focus=True):
        super().__init__(4, 1, 3, inputs=12 if focus else 3)
        self.decoded, self.focus = decoded, focus
        self.stem.weight.data /= 255

    def rows(self, x):
        if self.focus:
            x = torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], 1)
        levels = [torch.cat([a, b.sigmoid(), c.sigmoid()], 1) for a, b, c in zip(*self.maps(x), strict=True)]
        return torch.cat([level.flatten(2) for level in levels], 2).transpose(1, 2)

    def decode(self, rows):
        grid, stride = cells()
        return torch.cat([(rows[..., :2] + grid) * stride, rows[..., 2:4].exp() * stride, rows[..., 4:]], 2)

    def forward(self, x):
        return self.decode(self.rows(x)) if self.decoded else self.rows(x)

    def predict(self, x):
        rows = self.decode(self.rows(x))
        return corners(rows), rows[..., 4:5] * rows[..., 5:]


class Nas(Body):
    """Boxes and scores apart, each side of a box being the mean of 17 bins."""

    def __init__(self, classes=3):
        super().__init__(4 * 17, classes)
        self.up = nn.ConvTranspose2d(8, 8, 2, 2)

    def features(self, x):
        fine, coarse = super().features(x)
        return fine + self.up(coarse), coarse

    def predict(self, x):
        bins, logits = (table.transpose(1, 2) for table in self.planes(x))
        grid, stride = cells()
        near, far = (bins.reshape(-1, len(grid), 4, 17).softmax(3) * torch.arange(17.0)).sum(3).chunk(2, 2)
        return torch.cat([grid + 0.5 - near, grid + 0.5 + far], 2) * stride, logits.sigmoid()

    forward = predict


class Paddle(Nas):
    def features(self, x):
        return [level * level.mean((2, 3), keepdim=True).sigmoid() for level in Body.features(self, x)]

    def forward(self, x, scale_factor):
        boxes, scores = self.predict(x)
        return boxes / scale_factor.flip(1).repeat(1, 2)[:, None], scores.transpose(1, 2)


class Offsets(Body):
    """Offsets from `anchors` (centre and size, in pixels), and logits."""

    def __init__(self, padding=1):
        super().__init__(4, 3, padding=padding)
        grid, stride = cells()
        self.anchors = torch.cat([(grid + 0.5) * stride, stride * torch.tensor([2.0, 3.0])], 1)

    def forward(self, x):
        return tuple(table.transpose(1, 2) for table in self.planes(x))

    def predict(self, x):
        offsets, logits = self(x)
        centre, size = self.anchors.chunk(2, 1)
        return corners(
            torch.cat([centre + offsets[..., :2] * size, offsets[..., 2:].exp() * size], 2)
        ), logits.sigmoid()


class Wrapped(nn.Module):
    """Exports `function`, which uses `model`."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs):
        return self.function(*inputs)


def save(model, path, *inputs, function=None, batch=1, opset=13, metadata=None, **options):
    module = Wrapped(model, function) if function else model
    inputs = inputs or (torch.rand(batch, 3, HEIGHT, WIDTH),)
    torch.onnx.export(module.eval(), inputs, path, opset_version=opset, dynamo=False, **options)
    if metadata:
        proto = onnx.load(path)
        onnx.helper.set_model_props(proto, metadata)
        onnx.save(proto, path)
    return path


def append(path, op, outputs, constants=(), domain="", **attributes):
    """Make a node that reads the graph's outputs, then `constants`, its new end."""
    model = onnx.load(path)
    graph = model.graph
    weights = [onnx.numpy_helper.from_array(np.asarray(value), f"given{i}") for i, value in enumerate(constants)]
    names = [f"result{index}" for index in range(outputs)]
    inputs = [value.name for value in (*graph.output, *weights)]
    graph.node.append(onnx.helper.make_node(op, inputs, names, domain=domain, **attributes))
    graph.initializer.extend(weights)
    del graph.output[:]
    graph.output.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, None) for name in names)
    if domain:
        model.opset_import.append(onnx.helper.make_opsetid(domain, 1))
    onnx.save(model, path)
    return path


def adopted(path, predict, *flags):
    """Export `path`, and compare the result with `predict`, which takes RGB from 0 to 1. Returns model and spec."""
    assert main(["export", str(path), *map(str, flags)]) == 0
    model, spec = onnxfile.load_detector(path.with_suffix(".e2e.onnx"))
    with torch.no_grad():
        check(model, spec, lambda images: [tensor.numpy() for tensor in predict(torch.from_numpy(images))])
    return model, spec


def refusal(capsys, path, *flags):
    capsys.readouterr()
    assert main(["export", str(path), *map(str, flags)]) == 2
    assert not path.with_suffix(".e2e.onnx").exists()
    return capsys.readouterr().err.splitlines()[-1]
