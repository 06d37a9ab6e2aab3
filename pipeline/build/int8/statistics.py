"""One pass of the float model over the images, in memory that does not grow with their number."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from pipeline.build.int8 import drift, images
from pipeline.build.int8.groups import ScaleGroup
from pipeline.build.int8.guard import CONF, after_nms
from pipeline.build.int8.options import Progress, no_progress
from pipeline.build.int8.ranges import BINS, histogram
from pipeline.spec import SCORES, Spec

PIXELS = 4096  # kept of each convolution's input, over all images
MOST_HELD_OUT = 32
_LARGEST_HALF = 65504


@dataclass
class Statistics:
    """What the float model's tensors held. Images are given by their place among the paths."""

    histograms: dict[str, np.ndarray]  # by group
    pixels: dict[str, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))  # by tensor: FP16 [C,n]
    areas: Counter[str] = field(default_factory=Counter)  # by tensor: how many pixels it had
    held_out: list[int] = field(default_factory=list)  # the images that took no part in the above
    with_objects: list[int] = field(default_factory=list)
    scores: dict[int, np.ndarray] = field(default_factory=dict)  # by image, for the first few: of its detections


def collect(
    model: onnx.ModelProto,
    spec: Spec,
    groups: Sequence[ScaleGroup],
    paths: Sequence[str],
    progress: Progress = no_progress,
) -> Statistics:
    """Run the float model on the images. One in five, up to about `MOST_HELD_OUT`, is left for the guard."""
    found = Statistics({group.name: np.zeros(BINS, np.int64) for group in groups})
    generator = np.random.default_rng(0)
    convolution_inputs = sorted({name for group in groups for name in group.convolution_inputs})
    computed = {name for group in groups for name in group.computed}
    hold_out_every = max(5, math.ceil(len(paths) / MOST_HELD_OUT))

    reported = images.reporting(paths, "Calibrating", progress)
    for number, tensors in enumerate(images.run(model, spec, reported, sorted(computed.union(convolution_inputs)))):
        # Images with and without objects are counted apart, so that the guard gets its share of rare ones.
        if tensors[SCORES].max() > CONF:
            earlier_of_its_kind = len(found.with_objects)
            found.with_objects.append(number)
        else:
            earlier_of_its_kind = number - len(found.with_objects)
        if earlier_of_its_kind % hold_out_every == 1:
            found.held_out.append(number)
            continue

        if len(found.scores) < drift.IMAGES:
            outputs = {name: tensors[name] for name in spec.boundary}
            found.scores[number] = after_nms(spec, outputs)[SCORES]
        for group in groups:
            for name in group.computed:
                found.histograms[group.name] += histogram(tensors[name])
        share_of_pixels = PIXELS * (number + 1) // len(paths) - PIXELS * number // len(paths)
        for name in convolution_inputs:
            channels, height, width = tensors[name].shape
            found.areas[name] += height * width
            places = generator.integers(height * width, size=share_of_pixels)
            sample = tensors[name].reshape(channels, -1)[:, places]
            found.pixels[name].append(sample.clip(-_LARGEST_HALF, _LARGEST_HALF).astype(np.float16))
    return found
