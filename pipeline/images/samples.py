"""From the samples that a file or an array holds to those that a model takes: 8 bits, and no transparency."""

from collections.abc import Sequence

import numpy as np

from pipeline.errors import ImageError, option

_SENSOR_WHITES = (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1)
_FULL_WHITE = 2**16 - 1
_OVERSHOOT = 0.1  # the share by which resampling and sharpening may take floating-point values out of range
_BLOCK = 1 << 20  # samples scaled at a time, so that a huge image needs no floating-point copy


def to_8_bits(samples: np.ndarray, bit_depth: int | None) -> np.ndarray:
    """Scale samples of any type to uint8. Without `bit_depth`, their values have to show how many bits they use.

    Raises:
        ImageError: the values do not fit the depth, or leave it open.
    """
    if samples.dtype == np.uint8:
        return samples
    if samples.dtype == bool:
        return samples.astype(np.uint8) * np.uint8(255)
    return _scaled(samples, _white(samples, bit_depth))


def with_colour_key(samples: np.ndarray, key: Sequence[int]) -> np.ndarray:
    """Grey or BGR samples with alpha after them, which is 0 wherever a pixel has the colour `key`."""
    colours = np.atleast_3d(samples)
    opaque = (colours != np.array(key)).any(axis=2)
    return np.dstack([colours, opaque.astype(samples.dtype) * np.uint8(255)])


def on_white(bgr: np.ndarray, alpha: np.ndarray, premultiplied: bool) -> np.ndarray:
    """Lay a uint8 image [H,W,3] on white, changing it. `alpha` is [H,W], of any type."""
    import cv2

    if alpha.dtype != np.uint8:
        alpha = _scaled(alpha, _opaque(alpha))
    if alpha.min() == 255:
        return bgr
    bgr = np.ascontiguousarray(bgr)
    weights = cv2.cvtColor(alpha, cv2.COLOR_GRAY2BGR)
    if not premultiplied:
        cv2.multiply(bgr, weights, dst=bgr, scale=1 / 255)
    background = np.invert(weights, out=weights)
    return cv2.add(bgr, background, dst=bgr)


def _scaled(samples: np.ndarray, white: int) -> np.ndarray:
    scale = np.float32(255 / white)
    scaled = np.empty(samples.shape, np.uint8)
    rows = max(1, _BLOCK // samples[0].size)
    for top in range(0, len(samples), rows):
        scaled[top : top + rows] = np.clip(samples[top : top + rows] * scale + np.float32(0.5), 0, 255)
    return scaled


def _opaque(alpha: np.ndarray) -> int:
    """The value of a deep alpha channel that stands for opaque."""
    peak = alpha.max()
    if peak in _SENSOR_WHITES:  # it has the same few bits as the colours
        return int(peak)
    if alpha.dtype.kind == "f":
        return 1
    return int(np.iinfo(alpha.dtype).max)


def _white(samples: np.ndarray, bit_depth: int | None) -> int:
    """The value that stands for white. A 16-bit file does not say how many of its bits the camera used."""
    low = float(samples.min())
    peak = float(samples.max())
    if not np.isfinite(low + peak):
        raise ImageError("it holds NaN or infinite values. Replace them with values from 0 to 1")
    floating = samples.dtype.kind == "f"
    slack = _OVERSHOOT if floating else 0.0
    span = f"its {samples.dtype.name} values run from {low:g} to {peak:g}"
    step = max(1, min(samples.shape[:2]) // 256)
    grid = samples[::step, ::step]

    # Colours outside the gamut are negative here and there; in a normalised image, all that is dark is.
    if low < 0 and (not floating or np.mean(grid < -slack * max(peak, 1)) > 0.1):
        raise ImageError(f"{span}, and pixels cannot be negative. Give the image as it was before normalisation")
    if peak <= 0 or (floating and peak <= 1 + slack):
        return 1

    give_depth = f"Say how many bits the values use with {option('bit_depth')}, such as 10, 12 or 16"
    most_bits = bit_depth or 16
    if peak > (2**most_bits - 1) * (1 + slack):
        fix = give_depth if peak <= _FULL_WHITE else "Scale it to 8 or 16 bits"
        raise ImageError(f"{span}, more than {most_bits} bits hold. {fix}")
    if bit_depth:
        return 2**bit_depth - 1

    # Nearly every photo has a highlight close to white, which gives its depth away.
    for white in _SENSOR_WHITES:
        if white * 7 / 8 <= peak <= white * (1 + slack):
            return white
    if peak >= 2**14 and np.mean(grid >= 2**12) > 0.001:  # more than a few hot pixels
        return _FULL_WHITE
    if not floating and _was_widened(grid):
        return _FULL_WHITE
    or_scale = ", or scale it to 0-1" if floating else ""
    raise ImageError(f"{span}, which does not show what white is. {give_depth}{or_scale}")


def _was_widened(samples: np.ndarray) -> bool:
    """Whether these are 8 bits stretched to 16, or up to 12 bits shifted to the top."""
    if samples.min() == samples.max():
        return False
    return not (samples % 257).any() or not (samples % 16).any()
