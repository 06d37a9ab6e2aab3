"""How a frame's stored samples become an upright colour picture. The rules here serve both decoders."""

import numpy as np
from av import VideoFrame
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import VideoReformatter

from pipeline.images.decode import upright

# Codes of ITU-T H.273, which FFmpeg shares.
BT709 = 1
BT601 = 6
# FFmpeg's codes for the range.
LIMITED = 1
FULL = 2
# Kr and Kb of each matrix.
WEIGHTS = {
    BT709: (0.2126, 0.0722),
    4: (0.30, 0.11),  # FCC
    5: (0.299, 0.114),  # BT.470 B and G
    BT601: (0.299, 0.114),
    7: (0.212, 0.087),  # SMPTE 240M
    9: (0.2627, 0.0593),  # BT.2020
}
# The signs of a display matrix's a, b, c and d -> the orientation as in EXIF.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


def matrix(frame: VideoFrame) -> int:
    """The frame's own matrix; without one, as players choose: BT.709 for high definition, else BT.601."""
    if frame.colorspace in WEIGHTS:
        return frame.colorspace
    short, long = sorted((frame.width, frame.height))
    return BT709 if long >= 1280 or short > 576 else BT601


def is_full_range(frame: VideoFrame) -> bool:
    return frame.color_range == FULL or frame.format.name.startswith("yuvj")


def orientation(frame: VideoFrame) -> int:
    """The quarter turns and mirroring that the file asks for, as in EXIF."""
    # In PyAV 17, `frame.side_data` makes a cycle, which keeps the pixels until the collector's rare full run.
    display = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if display is None:
        return 1
    terms = np.frombuffer(bytes(display), np.int32)[[0, 1, 3, 4]].astype(float)
    signs = np.sign(terms) * (abs(terms) > abs(terms).max() / 100)
    return _ORIENTATIONS.get(tuple(signs.astype(int).tolist()), 1)


def upright_pixel_aspect(stored: float, exif_orientation: int) -> float:
    """A pixel's width over its height once the frame is upright. A quarter turn swaps the two."""
    return 1 / stored if exif_orientation > 4 else stored


class BgrConverter:
    """Turns the frames of one video into upright HWC BGR arrays."""

    def __init__(self, first: VideoFrame) -> None:
        self.orientation = orientation(first)
        self._reformatter = VideoReformatter()  # sets itself up once, not for each frame

    def to_bgr(self, frame: VideoFrame) -> np.ndarray:
        if frame.format.name.startswith(("yu", "nv", "uyv")):
            frame.colorspace = matrix(frame)
            frame.color_range = FULL if is_full_range(frame) else LIMITED
        # POINT takes the nearest chroma sample, as the letterbox kernel does.
        image = self._reformatter.reformat(frame, format="bgr24", interpolation="POINT", threads=1).to_ndarray()
        return np.ascontiguousarray(upright(image, self.orientation))
