"""Detections drawn on their image: masks, boxes, keypoints and labels."""

import colorsys
import threading
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pipeline import rle
from pipeline.outputs.records import VISIBLE
from pipeline.results import Detections

Colour = tuple[int, int, int]  # BGR
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Tried in turn, by file name in the system's font folders, for a name that Pillow's own font cannot spell.
_FONTS = (
    *("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "wqy-zenhei.ttc", "DroidSansFallbackFull.ttf", "FreeSerif.ttf"),
    *("Arial Unicode.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf", "arial.ttf"),
)
_NO_LETTER = "\U0010fffd"  # a font draws this as it draws every letter that it lacks
_MAX_NAME_LENGTH = 60
_COCO_KEYPOINTS = 17
_COCO_LIMBS = (
    *((0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6), (5, 6), (5, 7), (7, 9), (6, 8), (8, 10)),
    *((5, 11), (6, 12), (11, 12), (11, 13), (13, 15), (12, 14), (14, 16)),
)
_TINTED_AT_ONCE = 1 << 20  # pixels, so that a mask on a huge photo needs no copies of it
_freetype_lock = threading.Lock()


def annotate(image: np.ndarray, found: Detections, *, copy: bool = True) -> np.ndarray:
    """Draw detections on their upright BGR image, the best one on top.

    With `copy=False` the image itself is drawn on, if it is writable and contiguous.
    """
    image = image.copy() if copy else np.require(image, requirements=("C", "W"))
    pen = max(2, round(max(image.shape[:2]) / 400))
    class_ids = found.class_id.tolist()
    colours = [_colour(class_id) for class_id in class_ids]
    boxes = np.rint(found.xyxy).astype(int).tolist()
    corners = None if found.corners is None else np.rint(found.corners).astype(np.int32)
    worst_first = range(len(found))[::-1]

    if found.rle is not None:
        for index in worst_first:
            mask, left, top = rle.decode_box(found.rle[index], found.height, found.width)
            _tint(image[top:, left:], mask, colours[index])
    for index in worst_first:
        if corners is None:
            cv2.rectangle(image, boxes[index][:2], boxes[index][2:], colours[index], pen)
        else:
            cv2.polylines(image, [corners[index]], True, colours[index], pen, cv2.LINE_AA)
        if found.keypoints is not None:
            _draw_skeleton(image, found.keypoints[index], colours[index], pen)
    for index in worst_first:
        if corners is None:
            x, y = boxes[index][:2]
        else:
            x, y = corners[index, corners[index, :, 1].argmin()].tolist()  # the topmost
        class_id = class_ids[index]
        text = _label_text(found.names[class_id], class_id, found.confidence[index], size=7 * pen)
        _draw_label(image, text, x, y, colours[index])
    return image


def _colour(class_id: int) -> Colour:
    """Hues a golden angle apart, so that neighbouring classes differ most."""
    red, green, blue = colorsys.hsv_to_rgb((0.6 + class_id * 0.381966) % 1, 0.85, 1)
    return round(255 * blue), round(255 * green), round(255 * red)


def _tint(image: np.ndarray, mask: np.ndarray, colour: Colour) -> None:
    """Mix a colour, half and half, into the pixels under a mask that lies in the image's top left corner."""
    if mask.size == 0:
        return
    rows, columns = mask.shape
    window = image[:rows, :columns]
    half_colour = np.array(colour, np.uint8) // 2
    step = max(1, _TINTED_AT_ONCE // columns)
    for top in range(0, rows, step):
        strip = window[top : top + step]
        np.copyto(strip, strip // 2 + half_colour, where=mask[top : top + step, :, None])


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


def _draw_label(image: np.ndarray, text: np.ndarray, x: int, y: int, colour: Colour) -> None:
    """Put rendered text above a point if there is room, and always inside the image."""
    height, width = image.shape[:2]
    text = text[:height, :width]
    rows, columns = text.shape
    left = max(0, min(x, width - columns))
    top = max(0, min(y, height) - rows)
    image[top : top + rows, left : left + columns] = _shades(colour).take(text, axis=0)


@lru_cache(2048)
def _shades(colour: Colour) -> np.ndarray:
    """[256,3]: from a label's colour to that of its text, which is black or white."""
    brightness = np.dot(colour, (0.114, 0.587, 0.299))
    ink = 0 if brightness > 140 else 255
    return np.linspace(colour, (ink, ink, ink), 256).astype(np.uint8)


def _label_text(name: str, class_id: int, score: float, size: int) -> np.ndarray:
    """Render a name and a score. They are cached apart, since each comes up far more often than the pair."""
    rendered_name = _text(f" {name[:_MAX_NAME_LENGTH]}", size)
    if rendered_name is None:
        rendered_name = _text(f" class {class_id}", size)
    parts = [rendered_name, _text(f" {score:.2f} ", size)]
    return np.hstack([part for part in parts if part is not None])


@lru_cache(2048)
def _text(text: str, size: int) -> np.ndarray | None:
    """Render text as coverage from 0 to 255, in the first font that has all its letters. None if there is none."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    with _freetype_lock:
        for name in (None, *_FONTS):
            font = _font(name, size)
            if font is not None and _has_letters(font, text, size):
                return _render(text, font, size)
    return None


@lru_cache(128)
def _font(name: str | None, size: int) -> Font | None:
    """An installed font, or Pillow's own for None."""
    try:
        return ImageFont.truetype(name, size) if name else ImageFont.load_default(size)
    except OSError:
        return None


def _has_letters(font: Font, text: str, size: int) -> bool:
    missing = _render(_NO_LETTER, font, size)
    return not any(np.array_equal(_render(letter, font, size), missing) for letter in set(text) - {" "})


def _render(text: str, font: Font, size: int) -> np.ndarray:
    width = max(1, round(font.getlength(text)))
    sheet = Image.new("L", (width, round(size * 1.35)))
    ImageDraw.Draw(sheet).text((0, size), text, 255, font, anchor="ls")
    return np.asarray(sheet)
