"""Images that are not plain arrays: pixels in GPU memory, and frames of a video."""

from typing import NamedTuple

import numpy as np


class Yuv(NamedTuple):
    """The colour of a 4:2:0 frame: one plane of interleaved U and V, with the luma plane's strides."""

    pointer: int
    red: float  # the matrix's luma weights Kr and Kb: 0.299 and 0.114 for BT.601, 0.2126 and 0.0722 for BT.709
    blue: float
    full_range: bool


class DeviceImage(NamedTuple):
    """8-bit pixels in GPU memory, as the letterbox kernel reads them. Strides are in bytes and may be 0 or negative."""

    pointer: int  # the red (or luma) sample of the first stored pixel
    width: int  # as stored, before `orientation`
    height: int
    row_stride: int
    pixel_stride: int
    channel_stride: int  # from red to green to blue: 1 for RGB, -1 for BGR, 0 for grey
    orientation: int = 1  # as in EXIF
    yuv: Yuv | None = None
    owner: object = None  # keeps the memory alive

    @property
    def upright_size(self) -> tuple[int, int]:
        """Width and height as displayed."""
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)


class Frame(NamedTuple):
    """One frame of a video."""

    source: str
    number: int  # from 0, counting frames that a stride skips
    time: float  # seconds from the first frame
    pixels: np.ndarray | DeviceImage  # upright HWC BGR, or complete on the GPU (no work pending on any stream)
    image: np.ndarray | None = None  # upright HWC BGR to hand back with the result
    pixel_aspect: float = 1.0  # a pixel's width over its height, in the upright frame
