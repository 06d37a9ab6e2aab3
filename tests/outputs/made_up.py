"""Results that no model gave, for the tests of the output formats."""

import numpy as np
from pycocotools import mask as coco_mask

from pipeline import Detections
from pipeline.outputs.folders import InputNames
from pipeline.outputs.formats import FORMATS, FormatContext

NAMES = ("cat", "собака")
MASK = np.zeros((100, 200), np.uint8)
MASK[40:60, 20:40] = MASK[45:70, 50:70] = MASK[72:79, 22:30] = 1
RLE = coco_mask.encode(np.asfortranarray(MASK))["counts"].decode()


def found(source="a.jpg", count=1, **more):
    boxes = np.tile(np.float32([20.1, 40, 70.333, 80]), (count, 1))
    return Detections(boxes, np.float32([0.9] * count), np.ones(count, np.int32), NAMES, 200, 100, source, **more)


def make_format(name, out=None, task="detect", paths=(), names=NAMES):
    return FORMATS[name](FormatContext(names, task, InputNames([], paths), out))
