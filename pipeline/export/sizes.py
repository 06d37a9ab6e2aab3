"""The size of a network's input, as (height, width)."""

import math
import re
from collections.abc import Sequence

from pipeline.errors import PipelineError, option

Size = tuple[int, int]

DEFAULT_SIZE = (640, 640)
MAX_SIDE = 4096

# The short side of the smaller canvases, as a share of the full side. They hold 4:3 and 16:9 pictures.
_SHORT_SIDES = ((3, 4), (3, 5))


def parse_size(given: int | str | Sequence[int]) -> Size:
    """A size from a side (640), a height and a width ((384, 640)), or either as text ("640", "384x640")."""
    text = "x".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    match = re.fullmatch(r"(\d{1,9})(?:[x,](\d{1,9}))?", text.strip().lower())
    if not match:
        raise PipelineError(f"{option('imgsz')} takes a side (640) or height x width (384x640), not {given!r}")
    height = int(match[1])
    width = int(match[2] or height)
    if not (1 <= height <= MAX_SIDE and 1 <= width <= MAX_SIDE):
        raise PipelineError(f"{option('imgsz')} takes sides from 1 to {MAX_SIDE}, not {text}")
    return height, width


def show_size(size: Size) -> str:
    """A size as `parse_size` reads it."""
    height, width = size
    return str(height) if height == width else f"{height}x{width}"


def round_up(size: Size, stride: int) -> Size:
    height, width = size
    return math.ceil(height / stride) * stride, math.ceil(width / stride) * stride


def aligned(size: Size, stride: int) -> Size:
    """`size`, if a network whose coarsest map has this stride can take it. The error names the nearest that it can."""
    above = round_up(size, stride)
    if above == size:
        return size
    height, width = size
    below = (max(height // stride, 1) * stride, max(width // stride, 1) * stride)
    nearest = " or ".join(option("imgsz", show_size(near)) for near in sorted({below, above}))
    raise PipelineError(f"{show_size(size)} is no multiple of this model's stride, {stride}. Use {nearest}.")


def smaller_canvases(size: Size, stride: int) -> tuple[Size, ...]:
    """Landscape and portrait canvases for 4:3 and 16:9 pictures."""
    height, width = size
    canvases = []
    for part, whole in _SHORT_SIDES:
        short_sides = (math.ceil(height * part / whole), math.ceil(width * part / whole))
        short_height, short_width = round_up(short_sides, stride)
        canvases += [(short_height, width), (height, short_width)]
    return tuple(canvas for canvas in dict.fromkeys(canvases) if canvas != size)
