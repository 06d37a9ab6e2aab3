"""The layers of classic YOLOv5 and YOLOv7. Attribute names are those found in their checkpoints.

Loading runs no constructor, so only the layers that the demo model is trained from have one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.export.checkpoints.traceable import head_inputs


class Conv(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
        self.bn = nn.BatchNorm2d(outputs, eps=1e-3, momentum=0.03)
        self.act = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        return self.act(self.bn(x) if hasattr(self, "bn") else x)

    forward_fuse = fuseforward = forward  # what fused checkpoints ask for; they have no `bn`


class Bottleneck(nn.Module):
    def __init__(self, width: int, shortcut: bool = True) -> None:
        super().__init__()
        self.cv1 = Conv(width, width)
        self.cv2 = Conv(width, width, 3)
        self.add = shortcut

    def forward(self, x: Tensor) -> Tensor:
        y = self.cv2(self.cv1(x))
        return x + y if self.add else y


class C3(nn.Module):
    def __init__(self, inputs: int, outputs: int, depth: int = 1, shortcut: bool = True) -> None:
        super().__init__()
        half = outputs // 2
        self.cv1 = Conv(inputs, half)
        self.cv2 = Conv(inputs, half)
        self.cv3 = Conv(2 * half, outputs)
        self.m = nn.Sequential(*(Bottleneck(half, shortcut) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        return self.cv3(torch.cat([self.m(self.cv1(x)), self.cv2(x)], 1))


class SPPF(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = inputs // 2
        self.cv1 = Conv(inputs, half)
        self.cv2 = Conv(4 * half, outputs)
        self.m = nn.MaxPool2d(5, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        pooled = [self.cv1(x)]
        for _ in range(3):
            pooled.append(self.m(pooled[-1]))
        return self.cv2(torch.cat(pooled, 1))


class Concat(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.d = 1

    def forward(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, self.d)


class Saved(nn.Module):
    """A layer whose parts all come from a checkpoint."""

    def __getattr__(self, name: str) -> Any:  # only so that type checkers let the parts be called
        return super().__getattr__(name)


class BottleneckCSP(Saved):
    def forward(self, x: Tensor) -> Tensor:
        both = torch.cat([self.cv3(self.m(self.cv1(x))), self.cv2(x)], 1)
        return self.cv4(self.act(self.bn(both)))


def _pyramid(x: Tensor, pools: nn.ModuleList) -> Tensor:
    return torch.cat([x, *(pool(x) for pool in pools)], 1)


class SPP(Saved):
    def forward(self, x: Tensor) -> Tensor:
        return self.cv2(_pyramid(self.cv1(x), self.m))


class SPPCSPC(Saved):
    def forward(self, x: Tensor) -> Tensor:
        deep = self.cv6(self.cv5(_pyramid(self.cv4(self.cv3(self.cv1(x))), self.m)))
        return self.cv7(torch.cat([deep, self.cv2(x)], 1))


class ReOrg(Saved):
    """Each 2x2 block of pixels as four times the channels."""

    CORNERS = ((0, 0), (1, 0), (0, 1), (1, 1))  # row and column, in channel order

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, :, row::2, column::2] for row, column in self.CORNERS], 1)


class Focus(ReOrg):
    def forward(self, x: Tensor) -> Tensor:
        return self.conv(super().forward(x))


class Pooling(Saved):
    """YOLOv7's MP and SP, which each wrap one max pooling."""

    def forward(self, x: Tensor) -> Tensor:
        return self.m(x)


class DownC(Saved):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.cv2(self.cv1(x)), self.cv3(self.mp(x))], 1)


class Shortcut(Saved):
    def forward(self, parts: list[Tensor]) -> Tensor:
        return parts[0] + parts[1]


class RepConv(Saved):
    """Trained as the sum of a 3x3, a 1x1 and perhaps an identity branch; fused, one convolution."""

    def forward(self, x: Tensor) -> Tensor:
        if hasattr(self, "rbr_reparam"):
            return self.act(self.rbr_reparam(x))
        y = self.rbr_dense(x) + self.rbr_1x1(x)
        return self.act(y if self.rbr_identity is None else y + self.rbr_identity(x))


class Implicit(Saved):
    """Holds `implicit`, [1,channels,1,1], which the head adds or multiplies by."""


class Proto(Saved):
    """Makes the mask prototypes, at twice the size of its input."""

    def forward(self, x: Tensor) -> Tensor:
        for part in (self.cv1, self.upsample, self.cv2, self.cv3):
            x = part(x)
        return x


class Detect(nn.Module):
    """Yields a raw map [B, anchors * (5 + classes), H, W] for each level."""

    def __init__(self, classes: int, anchors: Tensor, widths: Sequence[int], strides: Sequence[int]) -> None:
        """`anchors` is [levels, anchors, 2]: widths and heights in pixels."""
        super().__init__()
        self.nc = classes
        self.no = 5 + classes  # outputs of each anchor
        self.nl, self.na, _ = anchors.shape  # levels, and anchors in each cell
        self.stride = torch.tensor(strides, dtype=torch.float32)
        self.anchors: Tensor
        self.register_buffer("anchors", anchors / self.stride.view(-1, 1, 1))
        self.m = nn.ModuleList(nn.Conv2d(width, self.na * self.no, 1) for width in widths)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        return [conv(x) for conv, x in zip(self.m, features, strict=False)]  # the rest feed IAuxDetect's extra head


class IDetect(Detect):
    ia: Any
    im: Any

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        maps = super().forward([x + shift.implicit for x, shift in zip(features, self.ia, strict=False)])
        return [x * gain.implicit for x, gain in zip(maps, self.im, strict=True)]

    # A fused head still carries `ia` and `im`, though they are in its weights. Only this method tells it apart.
    fuseforward = Detect.forward


class Segment(Detect):
    """Each anchor's outputs end with its mask coefficients. The prototypes follow the levels' maps."""

    proto: Any

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        return [*super().forward(features), self.proto(features[0])]


class Model(nn.Module):
    def __init__(self, layers: Sequence[tuple[int | list[int], nn.Module]], names: Sequence[str]) -> None:
        """`layers` pairs each layer with those that feed it, and ends with the head."""
        super().__init__()
        for index, (sources, layer) in enumerate(layers):
            vars(layer).update(i=index, f=sources)
        self.model = nn.Sequential(*(layer for _, layer in layers))
        self.names = list(names)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.model[-1](head_inputs(self.model, images))
