"""Labels: text in any script, placed so that none covers another."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]  # BGR
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Tried in turn, by file name in the system's font folders, for a name that Pillow's own font cannot spell.
_FONTS = (
    *("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "wqy-zenhei.ttc", "DroidSansFallbackFull.ttf", "FreeSerif.ttf"),
    *("Arial Unicode.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf", "arial.ttf"),
)
_NO_LETTER = "\U0010fffd"  # a font draws this as it draws every letter that it lacks
_MAX_NAME_LENGTH = 60
_freetype_lock = threading.Lock()


class Label(NamedTuple):
    """A rectangle of one colour with text on it."""

    box: tuple[int, int, int, int]  # x1, y1, x2, y2, within the image
    colour: Colour
    text: bytes  # coverage from 0 to 255, column by column. On a tiny image it is larger than the box
    text_rows: int

    def paint(self, image: np.ndarray) -> None:
        left, top, right, bottom = self.box
        coverage = np.frombuffer(self.text, np.uint8).reshape(-1, self.text_rows).T[: bottom - top, : right - left]
        image[top:bottom, left:right] = _shades(self.colour).take(coverage, axis=0)


class Labels:
    """Places the labels of one image, in letters of `size` pixels. Those that come first get the best places."""

    def __init__(self, width: int, height: int, size: int) -> None:
        self.placed: list[Label] = []
        self._width = width
        self._height = height
        self._size = size
        self._text_rows = _text_rows(size)
        # The left, right and top of each label, under its top divided by the height, which all labels share.
        self._taken: dict[int, list[tuple[int, int, int]]] = defaultdict(list)

    def add_object(
        self, box: Sequence[int], colour: Colour, name: str, class_id: int, score: float, track_id: int | None
    ) -> None:
        """Label an object. The parts are cached apart, since each comes up far more often than the whole."""
        rendered_name = _text(f" {name[:_MAX_NAME_LENGTH]}", self._size)
        if rendered_name is None:
            rendered_name = _text(f" class {class_id}", self._size)
        parts = [rendered_name, _text(f" {score:.2f} ", self._size)]
        if track_id is not None:
            parts.insert(0, _text(f" #{track_id}", self._size))
        self._add(parts, box, colour)

    def add_words(self, box: Sequence[int], colour: Colour, words: str) -> None:
        """Label something else, in plain ASCII."""
        self._add([_text(f" {word}", self._size) for word in [*words.split(), ""]], box, colour)

    def _add(self, parts: list[bytes | None], box: Sequence[int], colour: Colour) -> None:
        """Put rendered text at the first free place around a box, inside the image. Without one, it is left out."""
        text = b"".join(filter(None, parts))
        rows = min(self._text_rows, self._height)
        columns = min(len(text) // self._text_rows, self._width)
        for x, y in _places(box, rows, columns):
            left = max(0, min(x, self._width - columns))
            top = max(0, min(y, self._height - rows))
            if self._is_free(left, left + columns, top, rows):
                self._taken[top // rows].append((left, left + columns, top))
                self.placed.append(Label((left, top, left + columns, top + rows), colour, text, self._text_rows))
                return

    def _is_free(self, left: int, right: int, top: int, rows: int) -> bool:
        band = top // rows
        for near in (band, band - 1, band + 1):
            for other_left, other_right, other_top in self._taken.get(near, ()):
                if other_left < right and left < other_right and abs(other_top - top) < rows:
                    return False
        return True


def _places(box: Sequence[int], rows: int, columns: int) -> Iterator[tuple[int, int]]:
    """The left and top of a label, best first: above the box, inside its top, below it, and inside its bottom."""
    left, top, right, bottom = box
    for y in (top - rows, top, bottom, bottom - rows, top - 2 * rows, top + rows):
        yield left, y
        yield right - columns, y


@lru_cache(2048)
def ink_of(colour: Colour) -> int:
    """The grey level of the text on a label of this colour: black or white."""
    brightness = np.dot(colour, (0.114, 0.587, 0.299))
    return 0 if brightness > 140 else 255


@lru_cache(2048)
def _shades(colour: Colour) -> np.ndarray:
    """[256,3]: from a label's colour to that of its text."""
    return np.linspace(colour, [ink_of(colour)] * 3, 256).astype(np.uint8)


@lru_cache(2048)
def _text(text: str, size: int) -> bytes | None:
    """Render text as a `Label` has it, in the first font that has all its letters. None if there is none."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    with _freetype_lock:
        for name in (None, *_FONTS):
            font = _font(name, size)
            if font is not None and _has_letters(font, text, size):
                return _render(text, font, size).T.tobytes()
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


def _text_rows(size: int) -> int:
    return round(size * 1.35)


def _render(text: str, font: Font, size: int) -> np.ndarray:
    width = max(1, round(font.getlength(text)))
    sheet = Image.new("L", (width, _text_rows(size)))
    ImageDraw.Draw(sheet).text((0, size), text, 255, font, anchor="ls")
    return np.asarray(sheet)
