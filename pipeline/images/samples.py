"""Samples of more than 8 bits, scaled to 8. A 16-bit file does not say how many of its bits the camera used."""

import numpy as np

from pipeline.errors import ImageError

_SENSOR_DEPTHS = (8, 10, 12, 14, 16)
_FLAG = "Say how many bits the values use with --bit-depth (bit_depth in Python), such as 10, 12 or 16"
_BLOCK = 1 << 20  # samples scaled at a time, so that a huge image needs no floating-point copy


def to_8_bits(samples: np.ndarray, bit_depth: int | None) -> np.ndarray:
    if samples.dtype == np.uint8:
        return samples
    if samples.dtype == bool:
        return samples.astype(np.uint8) * np.uint8(255)
    scale = np.float32(255 / _white(samples, bit_depth))
    scaled = np.empty(samples.shape, np.uint8)
    rows = max(1, _BLOCK // samples[0].size)
    for top in range(0, len(samples), rows):
        scaled[top : top + rows] = np.clip(samples[top : top + rows] * scale + np.float32(0.5), 0, 255)
    return scaled


def _white(samples: np.ndarray, bit_depth: int | None) -> int:
    """The value that stands for white."""
    low, peak = float(samples.min()), float(samples.max())
    floating = samples.dtype.kind == "f"
    slack = 0.1 if floating else 0.0  # resampling and sharpening overshoot
    if not np.isfinite(low + peak):
        raise ImageError("it holds NaN or infinite values. Replace them with values from 0 to 1")
    span = f"its {samples.dtype.name} values run from {low:g} to {peak:g}"
    step = max(1, min(samples.shape[:2]) // 256)
    some = samples[::step, ::step]
    # Colours outside the gamut are negative here and there; in a normalised image, all that is dark is.
    if low < 0 and (not floating or np.count_nonzero(some < -slack * max(peak, 1)) > some.size / 10):
        raise ImageError(f"{span}, and pixels cannot be negative. Give the image as it was before normalisation")
    if peak <= 0 or (floating and peak <= 1 + slack):
        return 1
    if peak > (2 ** (bit_depth or 16) - 1) * (1 + slack):
        fix = _FLAG if bit_depth and peak < 2**16 else "Scale it to 8 or 16 bits"
        raise ImageError(f"{span}, more than {bit_depth or 16} bits hold. {fix}")
    if bit_depth:
        return 2**bit_depth - 1

    # Nearly every photo has a highlight close to white, which gives its depth away.
    for white in (2**depth - 1 for depth in _SENSOR_DEPTHS[:-1]):
        if white * 7 / 8 <= peak <= white * (1 + slack):
            return white
    if peak >= 2**14 and np.count_nonzero(some >= 2**12) > some.size / 1000:  # more than a few hot pixels
        return 2**16 - 1
    if not floating and some.min() < some.max() and not ((some % 257).any() and (some % 16).any()):
        return 2**16 - 1  # a dark image whose 8 to 12 bits were stretched or shifted to 16
    raise ImageError(
        f"{span}, which does not show what white is. {_FLAG}" + (", or scale it to 0-1" if floating else "")
    )
