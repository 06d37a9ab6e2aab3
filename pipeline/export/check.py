"""The self-check: whether an exported graph computes what its source does."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from pipeline.errors import PipelineError
from pipeline.graph.inference import open_session
from pipeline.graph.onnxfile import detach_tail
from pipeline.spec import INPUT, Spec

# From FP32 [B,3,H,W] RGB 0-1 to the source model's own xyxy canvas boxes [B,A,4] and class scores [B,A,classes].
# For other tasks, extras [B,A,E] and prototypes [B,E,h,w] follow, as `pipeline.spec` describes them.
Reference = Callable[[np.ndarray], Sequence[np.ndarray]]

# They differ, so that a batch size that the trace built in is noticed.
TRACED_BATCH = 1
CHECKED_BATCH = 2

# Scores are compared by ratio: on a test picture they may all be tiny, and any two would pass for equal.
_SCORE_RATIO = 5e-3
_SCORE_FLOOR = 1e-6
_BOX_PIXELS = 0.1
_BOX_RATIO = 1e-3
_EXTRAS_TOLERANCE = 1e-2
_EXTRAS_RATIO = 1e-3
_ROWS = 128  # this many of the best candidates, and as many spread over the rest, are looked up one by one


class _Candidates(NamedTuple):
    """What the exported graph yields for one image."""

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    extras: Any = None
    protos: Any = None


class _Predictions(NamedTuple):
    """What a `Reference` yields for one image."""

    boxes: np.ndarray
    class_scores: np.ndarray
    extras: np.ndarray | None = None
    protos: np.ndarray | None = None


def check(model: onnx.ModelProto, spec: Spec, reference: Reference) -> None:
    """Raise a `PipelineError` unless the candidates of `model` are the best predictions of `reference`."""
    session = open_session(detach_tail(model, spec))
    for size in [(spec.canvas.height, spec.canvas.width), *spec.canvas.smaller[-1:]]:
        fault = _batch_fault(session, spec, reference, size, seed=0)
        # RT-DETR picks its queries by rank, so rounding can swap two that tie. That does not happen twice in a row.
        if fault and spec.end_to_end:
            fault = _batch_fault(session, spec, reference, size, seed=1)
        if fault:
            raise PipelineError(
                f"the exported graph disagrees with {spec.origin.name} ({fault}), so nothing was written. "
                "It may hold a changed layer or head: export it to ONNX, with decoded boxes and scores, by the code "
                "that trained it, and give that file to this command."
            )


def probe_pictures(count: int, height: int, width: int, seed: int = 0) -> np.ndarray:
    """Seeded pictures, FP32 [count,3,height,width] from 0 to 1.

    Their coloured blocks of many sizes activate every level of a network, and their noise breaks ties.
    """
    random = np.random.default_rng(seed)
    images = np.full((count, 3, height, width), 0.45, np.float32)
    for image in images:
        for share in np.geomspace(0.8, 0.03, 60):
            rows, columns = (random.uniform(0.4, 1, 2) * share * (height, width)).astype(int)
            top = random.integers(height - rows)
            left = random.integers(width - columns)
            image[:, top : top + rows, left : left + columns] = random.uniform(0, 0.9, (3, 1, 1))
    return images + random.random(images.shape, np.float32) * np.float32(0.1)


def _batch_fault(session: Any, spec: Spec, reference: Reference, size: tuple[int, int], seed: int) -> str | None:
    """What is wrong on one batch of pictures, if anything."""
    height, width = size
    images = probe_pictures(spec.fixed_batch or CHECKED_BATCH, height, width, seed)
    predictions = reference(images)
    if not all(np.isfinite(array).all() for array in predictions):
        raise PipelineError(
            f"{spec.origin.name} itself yields NaN or infinity: its training diverged. Use an earlier checkpoint."
        )
    try:
        candidates = session.run(None, {INPUT: images})
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        return f"the graph fails on {len(images)} images of {height}x{width}: {error}"
    for index in range(len(images)):
        found = _Candidates(*(array[index] for array in candidates))
        wanted = _Predictions(*(array[index] for array in predictions))
        fault = _score_fault(found, wanted) or _row_fault(found, wanted) or _protos_fault(found, wanted)
        if fault:
            return fault
    return None


def _same_score(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.isclose(a, b, rtol=_SCORE_RATIO, atol=_SCORE_FLOOR)


def _score_fault(found: _Candidates, wanted: _Predictions) -> str | None:
    """Compare all K scores, in order."""
    top = np.sort(wanted.class_scores.max(axis=1))[::-1][: len(found.scores)]
    if len(top) < len(found.scores):
        return f"{len(found.scores)} candidates from {len(top)} predictions"
    wrong = np.flatnonzero(~_same_score(found.scores, top))
    if wrong.size:
        row = wrong[0]
        return f"score number {row + 1} is {found.scores[row]:.4g}, not {top[row]:.4g}"
    if found.classes.min() < 0 or found.classes.max() >= wanted.class_scores.shape[1]:
        return f"class ids run from {found.classes.min()} to {found.classes.max()}"
    return None


def _row_fault(found: _Candidates, wanted: _Predictions) -> str | None:
    """Look up a sample of the candidates among the predictions. By value, since near ties may come in any order."""
    best = wanted.class_scores.max(axis=1)
    lowest = found.scores[-1]
    high_enough = np.flatnonzero(best >= lowest - 3 * (abs(lowest) * _SCORE_RATIO + _SCORE_FLOOR))
    boxes = wanted.boxes[high_enough]
    tolerance = _BOX_PIXELS + _BOX_RATIO * abs(boxes[:, 2:] - boxes[:, :2]).max(axis=1)

    count = len(found.scores)
    sample = np.union1d(np.arange(min(count, _ROWS)), np.linspace(0, count - 1, _ROWS).astype(int))
    for row in sample:
        score = found.scores[row]
        class_id = found.classes[row]
        matches = high_enough[abs(boxes - found.boxes[row]).max(axis=1) <= tolerance]
        matches = matches[_same_score(score, best[matches])]
        matches = matches[_same_score(score, wanted.class_scores[matches, class_id])]
        if not matches.size:
            box = [round(side, 1) for side in found.boxes[row].tolist()]
            return f"the source has no box {box} of class {class_id} with score {score:.4g}"
        if wanted.extras is not None:
            close = np.isclose(found.extras[row], wanted.extras[matches], _EXTRAS_RATIO, _EXTRAS_TOLERANCE)
            if not close.all(axis=1).any():
                return f"the mask, keypoints or angle of candidate {row + 1} differ"
    return None


def _protos_fault(found: _Candidates, wanted: _Predictions) -> str | None:
    if wanted.protos is None:
        return None
    if np.allclose(found.protos, wanted.protos, rtol=0, atol=_EXTRAS_TOLERANCE * abs(wanted.protos).max()):
        return None
    return "the mask prototypes differ"
