"""A picture's tiles as views of its pixels, on the host or the GPU. Nothing is copied."""

from typing import Any

import numpy as np

from pipeline.images.pictures import DeviceImage

# The EXIF orientations in which the upright picture's x, and its y, run against the stored order.
_X_REVERSED = (2, 3, 6, 7)
_Y_REVERSED = (3, 4, 7, 8)


def cut(picture: np.ndarray | DeviceImage, views: np.ndarray) -> list[Any]:
    """The parts of an HWC array or a `DeviceImage`, of the same type. `views` [V,4] are upright x1, y1, x2, y2."""
    if isinstance(picture, np.ndarray):
        return [picture[top:bottom, left:right] for left, top, right, bottom in views.tolist()]

    row_stride = picture.row_stride
    pixel_stride = picture.pixel_stride
    layout = (row_stride, pixel_stride, picture.channel_stride, picture.orientation)
    parts = []
    for left, top, right, bottom in _as_stored(views, picture).tolist():
        pointer = picture.pointer + top * row_stride + left * pixel_stride
        yuv = picture.yuv
        if yuv:
            yuv = yuv._replace(pointer=yuv.pointer + top // 2 * row_stride + left // 2 * 2 * pixel_stride)
        parts.append(DeviceImage(pointer, right - left, bottom - top, *layout, yuv, picture.owner))
    return parts


def _as_stored(views: np.ndarray, picture: DeviceImage) -> np.ndarray:
    """Upright rectangles in the columns and rows that the picture has in memory."""
    width, height = picture.upright_size
    stored = views.copy()
    if picture.orientation in _X_REVERSED:
        stored[:, [0, 2]] = width - views[:, [2, 0]]
    if picture.orientation in _Y_REVERSED:
        stored[:, [1, 3]] = height - views[:, [3, 1]]
    if picture.orientation > 4:
        return stored[:, [1, 0, 3, 2]]
    return stored
