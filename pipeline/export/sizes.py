"""The size of a network's input, as (height, width)."""

import re

from pipeline.errors import PipelineError

Size = tuple[int, int]

DEFAULT_SIZE = (640, 640)
MAX_SIDE = 4096


def parse_size(text: str) -> Size:
    """The value of `--imgsz`: 640 or 384x640."""
    match = re.fullmatch(r"(\d{1,9})(?:[x,](\d{1,9}))?", text.strip().lower())
    if not match:
        raise PipelineError(f"--imgsz takes a side (640) or height x width (384x640), not {text!r}")
    size = int(match[1]), int(match[2] or match[1])
    if not all(1 <= side <= MAX_SIDE for side in size):
        raise PipelineError(f"--imgsz takes sides from 1 to {MAX_SIDE}, not {text}")
    return size


def show_size(size: Size) -> str:
    return str(size[0]) if size[0] == size[1] else f"{size[0]}x{size[1]}"


def round_up(size: Size, stride: int) -> Size:
    return size[0] + -size[0] % stride, size[1] + -size[1] % stride


def aligned(size: Size, stride: int) -> Size:
    """`size`, if a network whose coarsest map has this stride can take it."""
    above = round_up(size, stride)
    if above != size:
        below = max(stride, size[0] - size[0] % stride), max(stride, size[1] - size[1] % stride)
        nearest = " or ".join(f"--imgsz {show_size(option)}" for option in sorted({below, above}))
        raise PipelineError(f"{show_size(size)} is no multiple of this model's stride, {stride}. Use {nearest}.")
    return size


def smaller_canvases(size: Size, stride: int) -> tuple[Size, ...]:
    """Landscape and portrait canvases for 4:3 and 16:9 pictures."""
    height, width = size
    options = []
    for part, whole in ((3, 4), (3, 5)):
        rows, columns = round_up((-(-height * part // whole), -(-width * part // whole)), stride)
        options += [(rows, width), (height, columns)]
    return tuple(option for option in dict.fromkeys(options) if option != size)
