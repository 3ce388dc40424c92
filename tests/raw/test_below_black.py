"""Samples far below a sensor's black level are noise, and must not remain as dark dots."""

from dataclasses import replace

import numpy as np

from denoise import NoiseModel
from denoise.core.arrays import from_array
from denoise.core.image import SensorInfo
from denoise.core.options import Options
from denoise.pipeline.preprocess import prepare_group


def test_only_isolated_samples_far_below_black_are_interpolated():
    pixels = np.rint(np.random.default_rng(0).normal(130, 2, (96, 96))).astype(np.uint16)
    pixels[20, 30], pixels[40, 50], pixels[70:76, 70:76] = 120, 123, 110
    image = replace(from_array(pixels, "YX"), sensor=SensorInfo(128, dark_variance=4))
    prepared = prepare_group(image, NoiseModel.from_parameters(sigma=2), Options())
    result = prepared.read_frame(0)[0].pixels[..., 0]
    assert np.argwhere(result != pixels).tolist() == [[20, 30]]
    assert abs(result[20, 30] - 130) < 3
