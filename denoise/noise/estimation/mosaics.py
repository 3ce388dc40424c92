"""Noise estimation on a colour mosaic, treated as one full-resolution grey image.

Each site alone undersamples the scene, so texture aliases and is mistaken for noise. After the
colours are balanced and their low-frequency differences subtracted, neighbouring pixels of all
colours, especially the two greens, sample one signal.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from denoise.core.demosaic import tile_pattern
from denoise.core.frame import Frame
from denoise.core.mosaic import get_pattern_period, get_site_colors, unpack_sites
from denoise.kernels.resample import make_gaussian_filter, resample_planes
from denoise.noise.estimation import features, sampling
from denoise.noise.estimation.inference import FrameEstimator, FrameNoiseEstimate, run_inference

CHROMA_BLUR_SIGMA = 4.0  # pixels; about 1% of the noise variance is removed with the chroma
DETAIL_BLUR_SIGMA = 1.5  # pixels; the residual of this blur is almost all the pixel's noise
MAX_BALANCE_GAIN = 4.0  # of one colour relative to the first


@dataclass(frozen=True)
class MosaicEstimator(FrameEstimator):
    """Runs the network on packed frames, with one channel per colour."""

    pattern: str

    def _get_size(self, frame: Frame) -> tuple[int, ...]:
        return tuple(side * get_pattern_period(self.pattern) for side in frame.pixels.shape[:2])

    def _extract_windows(self, frame: Frame, corners: NDArray) -> NDArray:
        """Return unpacked windows, with `corners` rounded down to whole patterns."""
        period = get_pattern_period(self.pattern)
        packed = sampling.extract_windows(
            frame, corners // period, -(-sampling.WINDOW_SIZE // period)
        )
        size = (sampling.WINDOW_SIZE, sampling.WINDOW_SIZE)
        windows = [unpack_sites(window, size)[..., 0] for window in packed.transpose(1, 2, 3, 0)]
        return np.array([windows], np.float32)

    def _estimate_windows(
        self, indices: list[int], pixels: NDArray, neighbors: list[NDArray], positions: NDArray
    ) -> FrameNoiseEstimate | None:
        return _estimate_mosaic(indices, pixels[0], neighbors, positions, self.pattern)


def _estimate_mosaic(
    indices: list[int], pixels: NDArray, neighbors: list[NDArray], positions: NDArray, pattern: str
) -> FrameNoiseEstimate | None:
    mosaic_period = get_pattern_period(pattern)
    site_colors = tile_pattern(
        get_site_colors(pattern).reshape(mosaic_period, mosaic_period), pixels.shape[1:], (0, 0)
    )
    valid = np.isfinite(pixels)
    color_masks = (
        valid & (site_colors == np.arange(site_colors.max() + 1)[:, None, None, None])
    ).astype(np.float32)
    origin = float(np.min(pixels, where=valid, initial=np.inf))
    values = np.where(valid, pixels - origin, 0)

    def compute_local_means(values: NDArray, weights: NDArray, sigma: float) -> NDArray:
        return resample_planes(values * weights, make_gaussian_filter(sigma)) / (
            resample_planes(weights, make_gaussian_filter(sigma)) + 1e-9
        )

    def average_by_color(values: NDArray) -> NDArray:
        return features.compute_block_means(values * color_masks) / (
            features.compute_block_means(color_masks) + 1e-9
        )

    low_pass = compute_local_means(values, color_masks, CHROMA_BLUR_SIGMA)
    contrasts = np.sqrt(low_pass.var(axis=(2, 3), dtype=np.float64)).mean(axis=1) + 1e-30
    gains = np.clip(contrasts[0] / contrasts, 1 / MAX_BALANCE_GAIN, MAX_BALANCE_GAIN).astype(
        np.float32
    )
    color_fractions = (np.bincount(site_colors.ravel()) / site_colors.size).astype(np.float32)

    def convert_to_gray(values: NDArray, low_pass: NDArray) -> NDArray:
        gray = np.einsum("c,c...->...", gains, (values - low_pass) * color_masks)
        return gray + np.einsum("c,c...->...", gains * color_fractions, low_pass)

    def convert_neighbor(neighbor: NDArray) -> NDArray:
        is_valid = valid & np.isfinite(neighbor)
        values = np.where(is_valid, neighbor - origin, 0)
        low_pass = compute_local_means(values, color_masks * is_valid, CHROMA_BLUR_SIGMA)
        return np.where(is_valid, convert_to_gray(values, low_pass), np.nan)[None]

    gray = convert_to_gray(values, low_pass)
    windows = sampling.normalize_windows(
        np.where(valid, gray, np.nan)[None], [convert_neighbor(other[0]) for other in neighbors]
    )
    if windows is None:
        return None
    blocks = features.compute_block_features(windows, features.FrameEvidence())
    if not (estimate := run_inference(indices, windows, blocks, positions, is_filtered=True)):
        return None
    # Divide the variance among colours by their high-pass power, where noise dominates that.
    signal = (windows.values if windows.residual is None else windows.residual)[0]
    detail = signal - compute_local_means(signal, color_masks.sum(axis=0), DETAIL_BLUR_SIGMA)
    powers = average_by_color(detail**2)[:, blocks.usable] + features.POWER_EPSILON
    noise_fraction = np.minimum(
        np.exp(estimate.compute_log_variances(white=True))
        / windows.scale**2
        / (color_fractions @ powers),
        1,
    )
    # Undo the balance, whose gains differ between frames: a strength is the mean over the colours.
    color_ratios = powers / (color_fractions @ powers) / gains[:, None] ** 2
    log_scales = np.log(color_ratios.mean(axis=0))
    return estimate._replace(
        log_strengths=estimate.log_strengths + log_scales,
        log_detail_powers=estimate.log_detail_powers + log_scales,
        intensities=origin + average_by_color(values)[:, blocks.usable].astype(float),
        channel_log_ratios=np.log(color_ratios) - log_scales,
        weights=estimate.weights * noise_fraction**3,
        white_logit=np.inf,
        minimum=origin,
        channel_maxima=origin + (values * color_masks).max(axis=(1, 2, 3)).astype(float),
    )
