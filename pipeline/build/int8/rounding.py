"""Rounding a kernel to INT8 so that its convolution's output changes little.

The weights are rounded one at a time, and those still to come make up for the errors so far, as far as the inputs that
they multiply are alike. This is the idea of GPTQ (Frantar et al., 2022). The inputs' covariance is taken to be that of
the channels times that of the kernel's taps, so a sample of single pixels is enough to know it.
"""

import base64
import zlib

import numpy as np

from pipeline.build.int8.ranges import STEPS

_LIKENESS_OF_NEIGHBOURS = 0.6  # the correlation of adjacent pixels in a channel
_DAMPING = 0.05  # added to each variance, as a share of their mean: unseen images may differ where these did not


def kernel_scales(kernel: np.ndarray) -> np.ndarray:
    """One scale for each output channel. The floor keeps that of a dead channel above zero in FP16."""
    return np.maximum(np.abs(kernel).max(axis=(1, 2, 3)) / STEPS, 2.0**-23)


def choose(kernel: np.ndarray, pixels: np.ndarray) -> str:
    """How to round a kernel, given a sample [C,n] of its input's pixels.

    The result is text for the calibration file: for each weight, how many steps it lies from the nearest one.
    """
    steps = kernel / kernel_scales(kernel)[:, None, None, None]
    offsets = (_round_with_feedback(steps, pixels) - np.rint(steps)).astype(np.int8)
    return base64.b64encode(zlib.compress(offsets.tobytes())).decode()


def apply(kernel: np.ndarray, chosen: str) -> np.ndarray:
    """The kernel as `choose` has rounded it: FP32 multiples of its `kernel_scales`."""
    offsets = np.frombuffer(zlib.decompress(base64.b64decode(chosen)), np.int8).reshape(kernel.shape)
    scales = kernel_scales(kernel)[:, None, None, None]
    return (np.rint(kernel / scales) + offsets) * scales


def _round_with_feedback(steps: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Whole numbers for a kernel that is given in units of its scales."""
    outputs, inputs, rows, columns = steps.shape
    is_grouped = inputs != len(pixels)
    channel_covariance = np.eye(inputs) if is_grouped else np.atleast_2d(np.cov(pixels))
    order = np.argsort(-np.diag(channel_covariance), kind="stable")  # the last errors stay, so let them matter least
    across_channels = _feedback(channel_covariance[np.ix_(order, order)])
    across_taps = _feedback(np.kron(_line_covariance(rows), _line_covariance(columns)))

    exact = steps.reshape(outputs, inputs, -1).transpose(1, 2, 0)[order]  # [inputs, taps, outputs]
    rounded = np.zeros(exact.shape, np.float32)
    errors = np.zeros(exact.shape, np.float32)
    for channel in range(inputs):
        carried = np.tensordot(across_channels[channel, :channel], errors[:channel], 1)
        wanted = exact[channel] + across_taps @ carried
        for tap in range(rows * columns):
            value = wanted[tap] + across_taps[tap, :tap] @ errors[channel, :tap]
            rounded[channel, tap] = np.rint(value).clip(-STEPS, STEPS)
            errors[channel, tap] = exact[channel, tap] - rounded[channel, tap]
    return rounded[np.argsort(order)].transpose(2, 0, 1).reshape(steps.shape)


def _line_covariance(length: int) -> np.ndarray:
    places = np.arange(length)
    return _LIKENESS_OF_NEIGHBOURS ** np.abs(places[:, None] - places)


def _feedback(covariance: np.ndarray) -> np.ndarray:
    """[i,j] is how much of weight j's error weight i takes on: lower triangular, with ones on the diagonal."""
    damping = _DAMPING * np.diag(covariance).mean() + 1e-12
    damped = covariance + damping * np.eye(len(covariance))
    upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]  # damped == upper @ upper.T
    return (upper / np.diag(upper)).T.astype(np.float32, order="C")
