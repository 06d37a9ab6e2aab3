"""Choosing the pictures that an engine is checked on."""

import time
from collections.abc import Sequence
from itertools import islice

import numpy as np

from pipeline.build.verification.reference import CheckPicture, Reference
from pipeline.build.verification.search import mosaics
from pipeline.export.check import probe_pictures
from pipeline.geometry import place, resize
from pipeline.spec import Canvas

USERS_PICTURES = 6
SEARCH_SECONDS = 15.0
_SEARCH_RUNS = 150
_GENERATED_PICTURES = 3
_ENOUGH_OBJECTS = 12
_LEAST_OBJECTS = 6  # with fewer, an engine that finds nothing could pass


def choose_samples(reference: Reference, users_pictures: Sequence[np.ndarray]) -> list[CheckPicture]:
    """Run the graph on the user's pictures, and on generated ones if those show it too few objects."""
    canvas = reference.spec.canvas
    pictures = [_fitted(picture, canvas) for picture in users_pictures]
    samples = [reference.sample(picture) for picture in pictures]
    missing = _ENOUGH_OBJECTS - sum(sample.clear_objects() for sample in samples)
    if missing > 0 or len(samples) < _GENERATED_PICTURES:
        samples += generated_samples(reference, missing)

    # The engine is tuned for the full canvas, and the smallest is the furthest from that.
    covered = {(sample.placement.canvas_height, sample.placement.canvas_width) for sample in samples}
    richest = max(samples, key=CheckPicture.clear_objects).picture
    for height, width in [(canvas.height, canvas.width), *sorted(canvas.smaller, key=np.prod)[:1]]:
        if (height, width) not in covered:
            samples.append(reference.sample(_refilled(richest, height - canvas.margin, width - canvas.margin)))
    return samples


def too_few_objects(samples: Sequence[CheckPicture]) -> bool:
    """Whether too little passes the model's own threshold to prove an engine that has it baked in."""
    return sum(sample.clear_objects() for sample in samples) < _LEAST_OBJECTS


def _fitted(picture: np.ndarray, canvas: Canvas) -> np.ndarray:
    """A picture at its size on the canvas. The GPU would round its pixels differently, which is no engine's fault."""
    height, width = picture.shape[:2]
    return resize(picture, place(canvas, width, height))


def _refilled(picture: np.ndarray, height: int, width: int) -> np.ndarray:
    """A picture cut or repeated to another size, so that its objects keep theirs."""
    rows = np.arange(height) % picture.shape[0]
    columns = np.arange(width) % picture.shape[1]
    return np.ascontiguousarray(picture[rows][:, columns])


def generated_samples(reference: Reference, wanted_objects: int = 0) -> list[CheckPicture]:
    """The best of the generated pictures, once they have enough objects or the time is up."""
    canvas = reference.spec.canvas
    height = canvas.height - canvas.margin
    width = canvas.width - canvas.margin
    deadline = time.monotonic() + SEARCH_SECONDS
    best: list[tuple[tuple[int, float], CheckPicture]] = []
    for sample in islice(mosaics(reference, height, width), _SEARCH_RUNS):
        best.append(((sample.clear_objects(), float(sample.scores[0])), sample))
        best = sorted(best, key=lambda entry: entry[0], reverse=True)[:_GENERATED_PICTURES]
        objects = sum(count for (count, _), _ in best)
        if len(best) == _GENERATED_PICTURES and (objects >= wanted_objects or time.monotonic() > deadline):
            break
    # Large blocks reach the levels of the network that a mosaic's tiles are too small for.
    blocks = (probe_pictures(1, height, width)[0] * 255).astype(np.uint8).transpose(1, 2, 0)
    return [*(sample for _, sample in best), reference.sample(np.ascontiguousarray(blocks))]
