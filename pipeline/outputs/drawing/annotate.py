"""Detections drawn on their image: masks, boxes, keypoints and labels, and the trails, lines and zones of tracking."""

import colorsys
from functools import lru_cache

import cv2
import numpy as np

from pipeline import rle
from pipeline.outputs.drawing.labels import Colour, Label, Labels
from pipeline.outputs.drawing.overlay import TRAIL_SECONDS, Marker, Overlay
from pipeline.outputs.records import VISIBLE
from pipeline.results import Detections

_COCO_KEYPOINTS = 17
_COCO_LIMBS = (
    *((0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6), (5, 6), (5, 7), (7, 9), (6, 8), (8, 10)),
    *((5, 11), (6, 12), (11, 12), (11, 13), (13, 15), (12, 14), (14, 16)),
)
_TINTED_AT_ONCE = 1 << 20  # pixels, so that a mask on a huge photo needs no copies of it
_WHITE = (255, 255, 255)
_BLACK = (0, 0, 0)


def annotate(image: np.ndarray, found: Detections, *, copy: bool = True) -> np.ndarray:
    """Draw detections on their upright BGR image, the best one on top, in a colour for each class or track.

    With `copy=False` the image itself is drawn on, if it is writable and contiguous.
    """
    image = image.copy() if copy else np.require(image, requirements=("C", "W"))
    height, width = image.shape[:2]
    pen = pen_width(width, height)
    colours = box_colours(found)
    boxes = whole_boxes(found)
    corners = None if found.corners is None else np.rint(found.corners).astype(np.int32)
    worst_first = range(len(found))[::-1]

    if found.rle is not None:
        for index in worst_first:
            mask, left, top = rle.decode_box(found.rle[index], found.height, found.width)
            _draw_mask(image[top:, left:], mask, colours[index], pen)
    if found.overlay is not None:
        for marker in found.overlay.markers:
            _draw_marker(image, marker, pen)
        for trail, colour in zip(_trails(found, found.overlay), colours, strict=True):
            cv2.polylines(image, [trail], False, colour, pen, cv2.LINE_AA)
    for index in worst_first:
        if corners is None:
            cv2.rectangle(image, boxes[index][:2], boxes[index][2:], colours[index], pen)
        else:
            cv2.polylines(image, [corners[index]], True, colours[index], pen, cv2.LINE_AA)
        if found.keypoints is not None:
            _draw_skeleton(image, found.keypoints[index], colours[index], pen)
    for label in object_labels(found, width, height):
        label.paint(image)
    return image


def is_boxes_only(found: Detections) -> bool:
    """Whether `annotate` draws nothing but upright boxes and their labels."""
    return found.rle is None and found.overlay is None and found.corners is None and found.keypoints is None


def pen_width(width: int, height: int) -> int:
    """The thickness of lines on an image of this size."""
    return max(2, round(max(width, height) / 400))


def whole_boxes(found: Detections) -> list[list[int]]:
    """The boxes in whole pixels."""
    return np.rint(found.xyxy).astype(int).tolist()


def box_colours(found: Detections) -> list[Colour]:
    """Each object's colour: that of its track, or else of its class."""
    numbers = found.class_id if found.track_id is None else found.track_id
    return list(map(_colour, numbers.tolist()))


def object_labels(found: Detections, width: int, height: int) -> list[Label]:
    """The labels of lines, zones and objects, as far as there is room for them on an image of this size."""
    labels = Labels(width, height, size=7 * pen_width(width, height))
    if found.overlay is not None:
        for marker in found.overlay.markers:
            x, y = map(round, min(marker.points.tolist(), key=sum))  # the corner nearest the top left
            labels.add_words((x, y, x, y), _WHITE, marker.text)
    boxes = whole_boxes(found)
    if found.corners is not None:
        all_corners = np.rint(found.corners).astype(int)
        boxes = [2 * corners[corners[:, 1].argmin()].tolist() for corners in all_corners]  # the topmost corner
    track_ids = [None] * len(found) if found.track_id is None else found.track_id.tolist()
    objects = zip(boxes, box_colours(found), found.class_id.tolist(), found.confidence.tolist(), track_ids, strict=True)
    for box, colour, class_id, score, track_id in objects:
        labels.add_object(box, colour, found.names[class_id], class_id, score, track_id)
    return labels.placed


@lru_cache(2048)
def _colour(number: int) -> Colour:
    """Hues a golden angle apart, so that neighbouring numbers differ most."""
    red, green, blue = colorsys.hsv_to_rgb((0.6 + number * 0.381966) % 1, 0.85, 1)
    return round(255 * blue), round(255 * green), round(255 * red)


def _draw_mask(image: np.ndarray, mask: np.ndarray, colour: Colour, pen: int) -> None:
    """Tint the pixels under a mask that lies in the image's top left corner, and outline it on the inside."""
    if mask.size == 0:
        return
    rows, columns = mask.shape
    edge = pen // 2
    kernel = np.ones((2 * edge + 1, 2 * edge + 1), np.uint8)
    half_colour = np.array(colour) / 2
    tint = np.column_stack([np.eye(3) / 2, half_colour])  # affine maps of a pixel
    pale = np.column_stack([np.zeros((3, 3)), half_colour + 127])
    step = max(1, _TINTED_AT_ONCE // columns)
    for top in range(0, rows, step):
        bottom = min(top + step, rows)
        start = max(0, top - edge)  # the outline depends on the rows around the strip
        own = slice(top - start, bottom - start)
        covered = cv2.transpose(mask[start : bottom + edge].T.view(np.uint8))  # masks are stored by columns
        inner = cv2.erode(covered, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=0)
        strip = image[top:bottom, :columns]
        cv2.copyTo(cv2.transform(strip, tint), inner[own], strip)
        cv2.copyTo(cv2.transform(strip, pale), (covered - inner)[own], strip)


def _draw_marker(image: np.ndarray, marker: Marker, pen: int) -> None:
    """A white line or polygon with a black rim, which shows on any ground."""
    points = [np.rint(marker.points).astype(np.int32)]
    is_zone = len(marker.points) > 2
    cv2.polylines(image, points, is_zone, _BLACK, pen + 2, cv2.LINE_AA)
    cv2.polylines(image, points, is_zone, _WHITE, pen, cv2.LINE_AA)


def _trails(found: Detections, overlay: Overlay) -> list[np.ndarray]:
    """For each object, INT32 [points,2]: where its centre has lately been, and is now."""
    if found.track_id is None:
        return [np.empty((0, 2), np.int32)] * len(found)
    recent = [sighting for sighting in overlay.trail if overlay.time - sighting.time <= TRAIL_SECONDS]
    track_ids = np.concatenate([*(sighting.track_id for sighting in recent), found.track_id])
    boxes = np.concatenate([*(sighting.xyxy for sighting in recent), found.xyxy])
    centres = np.rint((boxes[:, :2] + boxes[:, 2:]) / 2).astype(np.int32)
    return [centres[track_ids == track_id] for track_id in found.track_id.tolist()]


def _draw_skeleton(image: np.ndarray, keypoints: np.ndarray, colour: Colour, pen: int) -> None:
    visible = {}
    for number, (x, y, confidence) in enumerate(keypoints.tolist()):
        if confidence >= VISIBLE:
            visible[number] = (round(x), round(y))
    if len(keypoints) == _COCO_KEYPOINTS:
        for start, end in _COCO_LIMBS:
            if start in visible and end in visible:
                cv2.line(image, visible[start], visible[end], colour, pen, cv2.LINE_AA)
    for number, point in visible.items():
        cv2.circle(image, point, pen + 1, _colour(number + 1), cv2.FILLED, cv2.LINE_AA)
