"""The rewrites keep the function of networks that nobody would design, since other tools' files may hold any."""

import numpy as np
import pytest

from pipeline.build.rewrites import for_fp16, for_int8
from pipeline.graph.inference import open_session
from pipeline.graph.ops import OPSET, Ops, gs, to_model


class Tangle:
    """A random network of the layers that the rewrites look for. Each map knows its channels."""

    def __init__(self, seed):
        self.random, images = np.random.default_rng(seed), gs.Variable("images", np.float32, ["batch", 3, 16, 32])
        self.ops = Ops(graph := gs.Graph(inputs=[images], opset=OPSET))
        self.maps = [self.convolve((images, 3), 2)]
        steps = [self.convolve, self.join, self.join, self.add, self.split, self.pool, self.enlarge, self.gate]
        for stage in range(2):
            for _ in range(self.random.integers(10 if stage else 3)):
                self.maps.append(self.pick(steps)(self.recent()))
            self.maps = [self.convolve(self.join(self.maps[-1]), 2)]
        graph.outputs = [self.maps[0][0]]
        graph.outputs[0].dtype = np.float32
        self.model = to_model(graph)

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def recent(self):
        return self.pick(self.maps[-4:])

    def convolve(self, source, stride=1, width=None):
        (tensor, before), size = source, self.pick([1, 3] if stride == 1 else [3, 3, 5])
        width = width or self.pick([8, 16, 16, 26, 32])
        kernel = self.random.normal(size=(width, before, size, size)) / size / before**0.5
        bias = [self.random.normal(size=width)] * self.pick([0, 1, 1])
        linear = self.ops("Conv", tensor, kernel, *bias, strides=[stride] * 2, pads=[size // 2] * 4)
        if (kind := self.pick(["SiLU", "SiLU", "LeakyRelu", "Sigmoid", None])) == "SiLU":
            return self.ops("Mul", linear, self.ops("Sigmoid", linear)), width
        return self.ops(kind, linear) if kind else linear, width

    def join(self, source):
        parts = [*self.maps[-self.random.integers(1, 5) :], *self.pick([[], [source], [self.add(source)]])]
        joined = self.ops("Concat", *(tensor for tensor, _ in parts), axis=1), sum(width for _, width in parts)
        return self.pick([joined, self.convolve(joined), self.convolve(joined)])

    def add(self, source):
        tensor, width = source
        others = [other for other, own in self.maps if own == width]
        return self.ops("Add", tensor, self.pick([*others[-1:], self.convolve(self.recent(), 1, width)[0]])), width

    def split(self, source):
        if (width := source[1]) < 2:
            return source
        first = self.pick([width // 2, width // 2, 1])
        parts = self.ops("Split", source[0], [first, width - first], axis=1, outputs=2)
        self.maps.append((parts[0], first))
        return parts[1], width - first

    def pool(self, source):
        return self.ops("MaxPool", source[0], kernel_shape=[3, 3], pads=[1] * 4), source[1]

    def enlarge(self, source):
        tensor, width = self.convolve(source, 2)
        return self.ops("Resize", tensor, gs.Variable.empty(), [1.0, 1.0, 2.0, 2.0]), width

    def gate(self, source):
        """Attention, which broadcasts over channels or over pixels."""
        pooled = self.ops("GlobalAveragePool", source[0])
        weight = self.pick([pooled, self.convolve(source, 1, 1)[0]])
        return self.ops(self.pick(["Mul", "Add"]), source[0], weight), source[1]


@pytest.mark.parametrize("rewrite", [for_fp16, for_int8])
@pytest.mark.parametrize("seed", [*range(60), 388, 412, 710, 1531])  # those: a broadcast, and Concats in a row
def test_any_network_keeps_its_function(seed, rewrite):
    network = Tangle(seed)
    feed = {"images": network.random.random((2, 3, 16, 32), np.float32)}
    (wanted,), (found,) = (open_session(model, 1).run(None, feed) for model in (network.model, rewrite(network.model)))
    np.testing.assert_allclose(found, wanted, atol=1e-4 * max(1, abs(wanted).max()))
