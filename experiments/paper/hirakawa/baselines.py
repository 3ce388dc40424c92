"""The three ways of treating Poisson noise that Hirakawa's introduction sets out to improve on.

All use the block shrinkage of `sure`, so only the treatment of the noise differs.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.stats import poisson

from denoise.core.options import Options
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods import sure
from denoise.methods.interface import FitData, PlaneNoise
from denoise.noise.model import ParametricNoiseCurve

FISZ_LEVEL_COUNT = 5  # 32×32 pixels hold enough photons at every peak tried
FISZ_SHIFTS = (0, 5, 10, 23)  # cycle spinning; each pair of shifts differs at several levels


def denoise_anscombe(counts: NDArray) -> NDArray:
    """Denoise 2√(g + 3/8), and apply the inverse that is unbiased for Poisson counts."""
    estimate = _shrink_blocks(2 * np.sqrt(counts + 3 / 8), ParametricNoiseCurve(sigma=1))
    means = np.linspace(0, np.sqrt(counts.max() + 1), 500) ** 2
    possible_counts = np.arange(2 * counts.max() + 30)
    transform_means = poisson.pmf(possible_counts, means[:, None]) @ (
        2 * np.sqrt(possible_counts + 3 / 8)
    )
    return np.interp(estimate, transform_means, means)


def denoise_haar_fisz(counts: NDArray) -> NDArray:
    """Denoise the Haar-Fisz transform, with cycle spinning. Sides must be multiples of 32."""
    estimates = []
    for shift in FISZ_SHIFTS:
        stabilized_counts = apply_fisz_transform(np.roll(counts, shift, (0, 1)))
        estimate = apply_fisz_transform(
            _shrink_blocks(stabilized_counts, ParametricNoiseCurve(sigma=1)), inverse=True
        )
        estimates.append(np.roll(estimate, -shift, (0, 1)))
    return np.mean(estimates, axis=0)


def denoise_local_white(counts: NDArray) -> NDArray:
    """Treat the noise as Gaussian, with a known variance equal to the mean of each block."""
    return _shrink_blocks(counts, ParametricNoiseCurve(gain=1))


def apply_fisz_transform(
    image: NDArray, *, inverse: bool = False, level_count: int = FISZ_LEVEL_COUNT
) -> NDArray:
    """Divide each Haar detail by the square root of its local mean, or undo that if `inverse`."""
    height, width = image.shape
    if level_count == 0:
        return np.maximum(image, 0) ** 2 / 4 if inverse else 2 * np.sqrt(image)
    blocks = image.reshape(height // 2, 2, width // 2, 2).swapaxes(1, 2)
    means = blocks.mean(axis=(2, 3), keepdims=True)
    coarse_image = apply_fisz_transform(
        means[..., 0, 0], inverse=inverse, level_count=level_count - 1
    )[..., None, None]
    if inverse:
        details = (blocks - means) * np.sqrt(np.maximum(coarse_image, 0))
    else:
        details = (blocks - means) / np.sqrt(np.where(means > 0, means, 1))
    return (coarse_image + details).swapaxes(1, 2).reshape(height, width)


def _shrink_blocks(image: NDArray, noise_curve: ParametricNoiseCurve) -> NDArray:
    """Run `sure` for Gaussian noise, bypassing the pipeline and its handling of photon counts."""
    planes = image.astype(np.float32)[None, None]
    fit_data = FitData([planes], (PlaneNoise(np.ones((1, 1)), noise_curve),))
    with ThreadPool() as thread_pool:
        return sure.fit_denoiser(fit_data, Options(method="sure"), thread_pool).apply(
            planes, thread_pool
        )[0, 0]
