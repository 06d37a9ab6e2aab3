"""Detections drawn on their image: masks, boxes, keypoints and labels."""

import colorsys
import threading
from contextlib import suppress
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pipeline import rle
from pipeline.outputs.records import VISIBLE
from pipeline.results import Detections

Colour = tuple[int, int, int]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Tried in turn, by file name in the system's font folders, for a name that Pillow's own font cannot spell.
_FONTS = (
    *("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "wqy-zenhei.ttc", "DroidSansFallbackFull.ttf", "FreeSerif.ttf"),
    *("Arial Unicode.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf", "arial.ttf"),
)
_LIMBS = (  # between COCO's 17 keypoints
    *((0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6), (5, 6), (5, 7), (7, 9), (6, 8), (8, 10)),
    *((5, 11), (6, 12), (11, 12), (11, 13), (13, 15), (12, 14), (14, 16)),
)
_freetype = threading.Lock()


def annotate(image: np.ndarray, found: Detections, *, copy: bool = True) -> np.ndarray:
    """An upright BGR image with its detections drawn on, the best one on top."""
    image = image.copy() if copy else np.require(image, requirements=("C", "W"))
    pen = max(2, round(max(image.shape[:2]) / 400))
    boxes = np.rint(found.xyxy).astype(int).tolist()
    order = [(index, _colour(int(found.class_id[index]))) for index in reversed(range(len(found)))]
    for index, colour in order if found.rle else ():
        left, top, right, bottom = boxes[index]
        window = np.s_[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1]
        inside = rle.decode((found.rle or [])[index], found.height, found.width)[window]
        np.copyto(image[window], image[window] // 2 + np.array(colour, np.uint8) // 2, where=inside[..., None])
    for index, colour in order:
        if found.corners is None:
            cv2.rectangle(image, boxes[index][:2], boxes[index][2:], colour, pen)
        else:
            cv2.polylines(image, [np.rint(found.corners[index]).astype(np.int32)], True, colour, pen, cv2.LINE_AA)
        if found.keypoints is not None:
            _skeleton(image, found.keypoints[index], colour, pen)
    for index, colour in order:
        corners = [boxes[index][:2]] if found.corners is None else np.rint(found.corners[index]).astype(int).tolist()
        number, size = int(found.class_id[index]), 7 * pen
        name = _lettering(f" {found.names[number][:60]}", size)
        words = [_lettering(f" class {number}", size) if name is None else name]
        words.append(_lettering(f" {found.confidence[index]:.2f} ", size))
        x, y = min(corners, key=lambda corner: corner[1])
        _label(image, np.hstack([word for word in words if word is not None]), x, y, colour)
    return image


def _colour(class_id: int) -> Colour:
    """Hues a golden angle apart, so that neighbouring classes differ most."""
    red, green, blue = colorsys.hsv_to_rgb((0.6 + class_id * 0.381966) % 1, 0.85, 1)
    return round(255 * blue), round(255 * green), round(255 * red)


def _skeleton(image: np.ndarray, keypoints: np.ndarray, colour: Colour, pen: int) -> None:
    seen = {n: (round(x), round(y)) for n, (x, y, confidence) in enumerate(keypoints.tolist()) if confidence >= VISIBLE}
    for start, end in _LIMBS if len(keypoints) == 17 else ():
        if start in seen and end in seen:
            cv2.line(image, seen[start], seen[end], colour, pen, cv2.LINE_AA)
    for number, point in seen.items():
        cv2.circle(image, point, pen + 1, _colour(number + 1), cv2.FILLED, cv2.LINE_AA)


def _label(image: np.ndarray, ink: np.ndarray, x: int, y: int, colour: Colour) -> None:
    """Above the point if there is room, and always inside the image."""
    ink = ink[: image.shape[0], : image.shape[1]]
    rows, columns = ink.shape
    left, top = max(0, min(x, image.shape[1] - columns)), max(0, min(y, image.shape[0]) - rows)
    image[top : top + rows, left : left + columns] = _shades(colour).take(ink, axis=0)


@lru_cache(2048)
def _shades(colour: Colour) -> np.ndarray:
    """[256,3]: from a label's colour to that of its text."""
    text = 0 if np.dot(colour, (0.114, 0.587, 0.299)) > 140 else 255
    return np.linspace(colour, (text,) * 3, 256).astype(np.uint8)


@lru_cache(2048)
def _lettering(text: str, size: int) -> np.ndarray | None:
    """Text as coverage from 0 to 255, or None if no font has all its letters."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    with _freetype:
        for name in (None, *_FONTS):
            font = _font(name, size)
            if font is None:
                continue
            missing = _render("\U0010fffd", font, size)
            if not any(np.array_equal(_render(letter, font, size), missing) for letter in set(text) - {" "}):
                return _render(text, font, size)
    return None


@lru_cache(128)
def _font(name: str | None, size: int) -> Font | None:
    with suppress(OSError):
        return ImageFont.truetype(name, size) if name else ImageFont.load_default(size)
    return None


def _render(text: str, font: Font, size: int) -> np.ndarray:
    sheet = Image.new("L", (max(1, round(font.getlength(text))), round(size * 1.35)))
    ImageDraw.Draw(sheet).text((0, size), text, 255, font, anchor="ls")
    return np.asarray(sheet)
