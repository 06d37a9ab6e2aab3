"""One pass of the float model over the images, in memory that does not grow with their number."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from pipeline.build.int8 import images
from pipeline.build.int8.guard import CONF
from pipeline.build.int8.placement import Group
from pipeline.build.int8.ranges import histogram
from pipeline.spec import SCORES, Spec

PIXELS = 4096  # kept of each convolution's input, over all images
MOST_HELD_OUT = 32


@dataclass
class Statistics:
    histograms: dict[str, np.ndarray] = field(default_factory=dict)  # by group
    pixels: dict[str, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))  # by tensor: FP16 [C,n]
    areas: Counter[str] = field(default_factory=Counter)  # by tensor: how many pixels it had
    held_out: list[int] = field(default_factory=list)  # the images that took no part in the above
    with_objects: list[int] = field(default_factory=list)


def collect(model: onnx.ModelProto, spec: Spec, groups: Sequence[Group], paths: Sequence[str]) -> Statistics:
    found, generator = Statistics(), np.random.default_rng(0)
    read = sorted({tensor for group in groups for tensor in group.read})
    inner = sorted({*read, *(tensor for group in groups for tensor in group.sources)})
    every = max(5, -(-len(paths) // MOST_HELD_OUT))
    for number, tensors in enumerate(images.run(model, spec, paths, inner)):
        # Images with and without objects take turns apart, so that the guard gets its share of rare ones.
        turn = number - len(found.with_objects)
        if tensors[SCORES].max() > CONF:
            turn = len(found.with_objects)
            found.with_objects.append(number)
        if turn % every == 1:
            found.held_out.append(number)
            continue
        for group in groups:
            counts = (histogram(tensors[name]) for name in group.sources)
            found.histograms[group.name] = sum(counts, found.histograms.get(group.name, np.zeros(1, np.int64)))
        count = PIXELS * (number + 1) // len(paths) - PIXELS * number // len(paths)
        for name in read:
            values = tensors[name].reshape(len(tensors[name]), -1)
            found.areas[name] += values.shape[1]
            sample = values[:, generator.integers(values.shape[1], size=count)]
            found.pixels[name].append(sample.clip(-65504, 65504).astype(np.float16))
    return found
