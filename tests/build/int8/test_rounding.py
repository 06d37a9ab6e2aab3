"""Rounding kernels, judged by torch's convolution on maps that the rounding has not seen."""

import base64
import zlib

import numpy as np
import pytest
import torch

from pipeline.build.int8 import rounding


def smooth_map(generator, mixing, side=48):
    """[C,H,W], alike from pixel to pixel and from channel to channel, as a network's maps are."""
    noise = torch.tensor(generator.normal(size=(mixing.shape[1], side + 2, side + 2)))
    blurred = torch.nn.functional.avg_pool2d(noise, 3, 1).numpy()
    return np.einsum("cs,shw->chw", mixing, blurred).astype(np.float32)


def nearest(kernel):
    scales = rounding.kernel_scales(kernel)[:, None, None, None]
    return np.rint(kernel / scales) * scales


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("shape", "groups", "most"),
    [((24, 16, 1, 1), 1, 0.6), ((24, 16, 3, 3), 1, 0.4), ((24, 16, 3, 2), 1, 0.4), ((16, 1, 5, 5), 16, 0.8)],
)
def test_the_output_errs_less_than_with_the_nearest_steps(seed, shape, groups, most):
    generator = np.random.default_rng(seed)
    mixing = generator.normal(size=(16, 16)) * 0.6 ** np.arange(16)
    kernel = generator.normal(size=shape).astype(np.float32)
    seen, unseen = smooth_map(generator, mixing), torch.tensor(smooth_map(generator, mixing))
    chosen = rounding.apply(kernel, rounding.choose(kernel, seen.reshape(16, -1)))

    def error(rounded):
        return torch.nn.functional.conv2d(unseen, torch.tensor(rounded - kernel), groups=groups).square().mean()

    assert error(chosen) < most * error(nearest(kernel))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_quantising_the_rounded_kernel_gives_the_chosen_steps(dtype):
    """Also in FP16, to which a strongly typed build converts kernels and scales."""
    generator = np.random.default_rng(0)
    kernel = generator.normal(size=(32, 16, 3, 3)).astype(np.float32)
    pixels = smooth_map(generator, generator.normal(size=(16, 4))).reshape(16, -1)
    chosen = rounding.apply(kernel, rounding.choose(kernel, pixels))
    scales = rounding.kernel_scales(kernel)[:, None, None, None]
    steps = np.rint(chosen.astype(dtype) / scales.astype(dtype))
    assert abs(steps).max() == 127
    np.testing.assert_allclose(steps * scales, chosen, rtol=1e-6)


@pytest.mark.parametrize("pixels", [np.zeros((8, 100)), np.ones((8, 100)), np.arange(800.0).reshape(8, 100)])
def test_copies_and_dead_channels_stay_exact(pixels):
    kernel = np.eye(12, 8, dtype=np.float32)[:, :, None, None]
    np.testing.assert_allclose(rounding.apply(kernel, rounding.choose(kernel, pixels)), kernel, rtol=1e-6)


def test_the_text_in_calibration_files_keeps_its_meaning():
    kernel = np.float32([[127, 10.4], [-0.6, 254]])[:, :, None, None]
    text = base64.b64encode(zlib.compress(bytes([0, 1, 255, 0]))).decode()
    assert rounding.apply(kernel, text).ravel().tolist() == [127, 11, -2, 254]
