"""From a batch after NMS to its objects in source pixels, in NumPy steps that each cover the whole batch."""

from collections.abc import Sequence

import numpy as np

from pipeline.backends.masks import Tracer, encode_masks
from pipeline.backends.nms import Survivors
from pipeline.geometry import Placement, Placements, as_rows, to_source
from pipeline.results import BatchResult, ImageRows
from pipeline.spec import Spec

_CORNERS = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]], np.float32) / 2


def finish(
    survivors: Survivors,
    placements: Sequence[Placement],
    min_scores: np.ndarray,
    spec: Spec,
    users_max_det: int | None,
    trace: Tracer | None = None,
) -> BatchResult:
    """The objects that the caller wants. The result owns its memory.

    Args:
        survivors: one row for each placement. A baked tail may have let through more than is wanted.
        min_scores: [1 or images, classes].
        users_max_det: the limit on an image's objects, if the user set one. Reaching it truncates nothing.
        trace: finds the edges of masks, for a segmentation model.
    """
    image_of_row, rows = _wanted_rows(survivors, min_scores, users_max_det)
    counts = np.bincount(image_of_row, minlength=len(placements))
    truncated = survivors.cut_short.tolist()
    if any(truncated):
        truncated = _truncated(survivors, min_scores, counts, users_max_det).tolist()

    images: list[ImageRows | str] = []
    start = 0
    for placement, count, is_truncated in zip(placements, counts.tolist(), truncated, strict=True):
        images.append(ImageRows(start, start + count, placement.source_width, placement.source_height, is_truncated))
        start += count

    placement_of_row = as_rows(placements).repeat(counts, axis=0)
    boxes = survivors.boxes.reshape(-1, 2, 2).take(rows, axis=0).astype(np.float32, copy=False)
    result = BatchResult(
        spec.names,
        images,
        xyxy=to_source(boxes, placement_of_row).reshape(-1, 4),
        confidence=survivors.scores.ravel()[rows].astype(np.float32, copy=False),
        class_id=survivors.classes.ravel()[rows].astype(np.int32, copy=False),
    )
    if survivors.extras is None or spec.task == "detect":
        return result
    extras = survivors.extras.reshape(survivors.scores.size, survivors.extras.shape[2])[rows]
    if spec.task == "obb":
        result.corners = to_source(_rotate(boxes, extras[:, 0]), placement_of_row, clip=False)
        result.xyxy = _enclosing_boxes(result.corners, Placements.from_rows(placement_of_row).source_size)
    elif spec.task == "pose":
        result.keypoints = extras.reshape(len(extras), spec.extras // 3, 3)
        result.keypoints[..., :2] = to_source(result.keypoints[..., :2], placement_of_row)
    elif trace is not None:
        result.rle = encode_masks(trace, image_of_row, result.xyxy, extras, placement_of_row)
    return result


def _wanted_rows(survivors: Survivors, min_scores: np.ndarray, limit: int | None) -> tuple[np.ndarray, np.ndarray]:
    """For each object that the caller wants, its image, and its place among the survivors' rows of all images.

    This works on the rows in use and in one dimension. Over whole tables, or with two indices, NumPy releases the GIL
    at nearly every step.
    """
    counts = survivors.counts
    images, rows_per_image = survivors.scores.shape
    image = np.arange(images).repeat(counts)
    first_of_image = (counts.cumsum() - counts)[image]
    rows = image * rows_per_image + np.arange(len(image)) - first_of_image

    classes = survivors.classes.ravel()[rows]
    table_index = classes if len(min_scores) == 1 else classes + min_scores.shape[1] * image
    wanted = survivors.scores.ravel()[rows] > min_scores.take(table_index, mode="clip")
    if limit is not None:
        earlier = wanted.cumsum() - wanted
        wanted &= earlier - earlier[first_of_image] < limit
    return image[wanted], rows[wanted]


def _truncated(survivors: Survivors, min_scores: np.ndarray, counts: np.ndarray, limit: int | None) -> np.ndarray:
    """For each image, whether an object that the caller wants may be missing. `counts` has how many it gets."""
    # Whatever is missing scores no higher than the last survivor.
    last_scores = survivors.scores[np.arange(len(counts)), survivors.counts - 1]
    truncated = survivors.cut_short & ((survivors.counts == 0) | (last_scores > min_scores.min(axis=1)))
    if limit is not None:
        truncated &= counts < limit
    return truncated


def _rotate(boxes: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Boxes [N,2,2] turned about their centres, as corners [N,4,2]."""
    cos = np.cos(angles)
    sin = np.sin(angles)
    rotations = np.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2)
    sizes = boxes[:, 1:] - boxes[:, :1]
    return boxes.mean(axis=1, keepdims=True) + (_CORNERS * sizes) @ rotations


def _enclosing_boxes(corners: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
    boxes = np.hstack([corners.min(axis=1), corners.max(axis=1)])
    return np.clip(boxes, 0, np.tile(image_sizes, 2), dtype=np.float32)
