"""The noise models of an image whose file or container states each sample's error.

Such a map is right about where the noise is stronger. But it says nothing of correlation, a
resampled image has less noise per pixel than it states, and weights have no scale. So the noise
is measured too, on frames that the map has made uniform.
"""

import functools
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding
from denoise.core.image import Image
from denoise.core.tiling import FULL_WINDOW
from denoise.kernels.thread_pool import ThreadPool
from denoise.noise.estimation.estimator import estimate_group_noise
from denoise.noise.model import (
    HIGH_UNCERTAINTY,
    MAX_NOISE_RATIO,
    MIN_NOISE_RATIO,
    NoiseModel,
    ParametricNoiseCurve,
)
from denoise.noise.noisy_pixels import NoisyPixels
from denoise.pipeline.planes import equalize_noise


def reconcile_noise_map(
    group: Image, stated: NoiseModel, thread_pool: ThreadPool, *, is_relative: bool, destripe: bool
) -> NoiseModel:
    """Return `stated`, which is a map's model, or the measured noise with the map's pattern."""
    uniform_group = _equalize_group(group, stated)
    measured = estimate_group_noise(uniform_group, thread_pool, destripe=destripe)
    lines = uniform_group.read_frame(group.plane_count // 2).sampled_lines[0]
    intensity = float(np.median(lines[np.isfinite(lines)])) if np.isfinite(lines).any() else 0.0
    std = float(measured.std(intensity))
    ratio = std * measured.variances.mean() ** 0.5 / float(stated.std(intensity))
    is_doubtful = measured.is_zero or (measured.uncertainty or 0) > HIGH_UNCERTAINTY
    # Unresolved sources pass for correlated noise, so more of that than stated is no evidence.
    is_white = measured.covariance.shape[1] == 1
    is_consistent = (
        MIN_NOISE_RATIO < ratio < MAX_NOISE_RATIO if is_white else ratio > MAX_NOISE_RATIO
    )
    if not is_relative and (is_doubtful or is_consistent):
        return replace(stated, banding_stds=measured.banding_stds) if destripe else stated
    if measured.is_zero:
        return measured
    curves = measured.curves
    if (terms := measured.terms) and terms.gain and not terms.speckle:
        # A map scales only the `sigma` term, which must hold all of the background's noise.
        curves = (ParametricNoiseCurve(std, terms.gain, intensity),) * len(curves)
    return replace(
        measured, curves=curves, scale_map=stated.scale_map, frame_factors=stated.frame_factors
    )


def _equalize_group(group: Image, noise: NoiseModel) -> Image:
    """Return `group` with the detail of its frames divided by the scale factors of `noise`."""

    def read_frame(frame_index: int) -> NDArray:
        noisy = NoisyPixels.from_frames(
            [group.read_frame(frame_index)], [frame_index], FULL_WINDOW, noise
        )
        values: NDArray = np.moveaxis(noisy.fill_missing(noise), 3, 1).astype(np.float64)
        origin = np.median(values[..., ::7, ::7])
        values = np.moveaxis(equalize_noise(values - origin, noisy.scale_factors), 1, 3) + origin
        return (values if noisy.missing is None else np.where(noisy.missing, np.nan, values))[0]

    return replace(
        group,
        encoding=SampleEncoding(np.dtype(np.float64)),
        read=functools.lru_cache(2)(read_frame),
        read_mask=None,
        gain=None,
    )
