"""Detection of whether three channels are a photograph's colours, and whether a fourth is alpha.

Colours share their edges, so their detail is sparser in luma and chroma than in the channels.
The detail of stains is sparser in the channels, and denoising it as colour would move part of
each spot to the other stains.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from denoise.core.channels import split_channel_groups
from denoise.core.color import OPPONENT_BASIS
from denoise.core.image import Image

WINDOW_SIDE = 64
# Windows per axis. The small sample settles most photographs; sparse spots need the large one.
SMALL_WINDOW_COUNT, LARGE_WINDOW_COUNT = 2, 6
CELL_SIDE = 8  # the support of the coarsest Haar coefficient
MIN_DETAIL_NORM = 4.5  # in standard deviations; white noise exceeds it once in 7,000 coefficients
MEDIAN_SQUARED_NORM = 2.37  # of three independent unit Gaussians
# The cost of the detail in luma and chroma, over its cost in the channels, is 0.5 to 0.95 in
# most photographs, and 1 to 1.6 in stains. A file that declares colour needs more evidence.
MAX_INFERRED_COST_RATIO, MAX_DECLARED_COST_RATIO = 0.97, 1.1
MIN_STAIN_SCORE, MIN_COLOR_SCORE = 2.5, 4  # in standard errors
# Above this correlation of the finest detail, the channels share noise, as after demosaicing.
MAX_STAIN_CORRELATION = 0.2
ALPHA_WINDOW_COUNT = 3
MIN_NOISY_CELL_FRACTION = 0.4


def detect_channel_layout(image: Image) -> Image:
    """Return `image` with its colours separated if they are stains, and its alpha if it is data.

    An alpha channel that the source declares is always alpha.
    """
    opaque_image = convert_alpha_to_channel(image) if image.is_color_inferred else image
    colors, *other_groups = split_channel_groups(opaque_image)
    if colors.plane_shape[2] != 3 or min(colors.plane_shape[:2]) < 2 * CELL_SIDE:
        return image
    # A lossy codec or a demosaicing has mixed the channels already.
    is_mixed = image.is_compressed or image.sensor is not None
    max_ratio = MAX_INFERRED_COST_RATIO if image.is_color_inferred else MAX_DECLARED_COST_RATIO
    are_stains = not is_mixed and _has_independent_detail(colors, max_ratio)
    if len(opaque_image.non_alpha_samples) > len(image.non_alpha_samples) and _is_data(
        other_groups[0], are_stains
    ):
        image = opaque_image
    return replace(image, has_independent_colors=are_stains)


def copy_channel_layout(source: Image, image: Image) -> Image:
    """Return `image` with the layout that was detected in `source`, another version of it."""
    if source.is_color_inferred and source.alpha_index is None:
        image = convert_alpha_to_channel(image)
    return replace(image, has_independent_colors=source.has_independent_colors)


def convert_alpha_to_channel(image: Image) -> Image:
    """Return `image` with any alpha as one more sample to denoise."""
    axes = image.stated_axes
    if axes and image.alpha_index is not None:
        axes = (*axes[:-1], (axes[-1][0], axes[-1][1] + 1))
    return replace(image, alpha_index=None, stated_axes=axes)


def _sample_frame(group: Image, max_window_count: int) -> NDArray[np.float32]:
    """Return a montage (channels, height, width) of whole cells; NaN where samples are missing."""
    frame, axis_slices = group.read_frame(group.plane_count // 2), []
    for length in group.plane_shape[:2]:
        count = min(-(-length // WINDOW_SIDE), max_window_count)
        side = min(WINDOW_SIDE, length // count // CELL_SIDE * CELL_SIDE)
        starts = [length * index // count + (length // count - side) // 2 for index in range(count)]
        axis_slices.append([slice(start, start + side) for start in starts])
    windows = [
        [np.moveaxis(frame.get_values((rows, columns)), 2, 0) for columns in axis_slices[1]]
        for rows in axis_slices[0]
    ]
    montage = np.ascontiguousarray(np.block(windows))
    # A power of two scales exactly, and keeps the squares within the range of float32.
    _, exponent = np.frexp(np.fmax.reduce(abs(montage), axis=(1, 2), keepdims=True))
    return np.ldexp(montage, -exponent).astype(np.float32, copy=False)


def _apply_haar_step(values: NDArray) -> tuple[NDArray, NDArray]:
    """Return the low-pass band of `values` (..., height, width), and 3 others along a new axis."""
    top, bottom = values[..., ::2, :], values[..., 1::2, :]
    sums, differences = (top + bottom) / 2, (top - bottom) / 2
    details = [
        sums[..., ::2] - sums[..., 1::2],
        differences[..., ::2] + differences[..., 1::2],
        differences[..., ::2] - differences[..., 1::2],  # the diagonal band
    ]
    return sums[..., ::2] + sums[..., 1::2], np.stack(details, axis=-3)


def _has_independent_detail(colors: Image, max_ratio: float) -> bool:
    return (
        _score_independence(_sample_frame(colors, SMALL_WINDOW_COUNT), max_ratio) > -MIN_COLOR_SCORE
        and _score_independence(_sample_frame(colors, LARGE_WINDOW_COUNT), max_ratio)
        > MIN_STAIN_SCORE
    )


def _score_independence(channels: NDArray, max_ratio: float) -> float:
    """Return by how many standard errors the detail is sparser in `channels` than as colour."""
    low_pass, finest_bands = _apply_haar_step(channels)
    diagonal = finest_bands[:, -1].reshape(3, -1)
    diagonal = diagonal.compress(np.isfinite(diagonal).all(axis=0), axis=1)
    if not diagonal.size:
        return 0
    stds = np.sqrt(np.pi / 2) * abs(diagonal).mean(axis=1, keepdims=True)
    stds = np.where(stds > 0, stds, np.inf).astype(np.float32)
    clipped = np.clip(diagonal / stds, -2, 2)
    covariance = clipped @ clipped.T
    limits = MAX_STAIN_CORRELATION * np.sqrt(np.outer(*[covariance.diagonal()] * 2))
    if np.triu(abs(covariance) > limits + 3 * np.sqrt(clipped.shape[1]), 1).any():
        return -np.inf
    low_pass, middle_bands = _apply_haar_step(low_pass)
    bands = (middle_bands, _apply_haar_step(low_pass)[1])
    details = np.hstack([_normalize_level(band.reshape(3, -1) / stds) for band in bands])
    details = details.compress(np.sum(details**2, axis=0) > MIN_DETAIL_NORM**2, axis=1)
    color_costs, channel_costs = (
        np.log1p((values / 2) ** 2).sum(axis=0) for values in (OPPONENT_BASIS @ details, details)
    )
    excess_costs = color_costs - max_ratio * channel_costs
    return float(excess_costs.sum() / (np.linalg.norm(excess_costs) or 1))


def _normalize_level(details: NDArray) -> NDArray:
    """Return `details` (3, count) in units of their noise, which exceeds 1 if it is correlated."""
    squared_norms = np.sum(details**2, axis=0)
    squared_norms = squared_norms[np.isfinite(squared_norms)]
    variance = np.median(squared_norms) / MEDIAN_SQUARED_NORM if squared_norms.size else 1
    return details / max(variance, 1) ** 0.5


def _is_data(group: Image, follows_stains: bool) -> bool:
    """Return whether the one channel of `group` is a measurement rather than an opacity.

    An opacity is constant or smooth except at edges. A measurement has cells of white noise; after
    three stains it is enough that most of it varies.
    """
    (channel,) = _sample_frame(group, ALPHA_WINDOW_COUNT)
    cells = channel.reshape(-1, CELL_SIDE, channel.shape[1] // CELL_SIDE, CELL_SIDE).swapaxes(1, 2)
    cells = cells[np.isfinite(cells).all(axis=(2, 3))]
    is_varying = np.ptp(cells, axis=(1, 2)) > 0
    if not is_varying.any():
        return False
    if follows_stains and is_varying.mean() > 1 / 2:
        return True
    cells = cells[cells.max(axis=(1, 2)) > cells.min()]  # transparent, or without photons
    low_pass, finest_bands = _apply_haar_step(cells)
    fine_variances, coarse_variances = (
        np.mean(bands[:, -1] ** 2, axis=(1, 2))
        for bands in (finest_bands, _apply_haar_step(low_pass)[1])
    )
    # The rounding errors of a gradient are white too, but they make no local maxima.
    neighbors = (cells[:, :-2, 1:-1], cells[:, 2:, 1:-1], cells[:, 1:-1, :-2], cells[:, 1:-1, 2:])
    has_maximum = (cells[:, 1:-1, 1:-1] > np.max(neighbors, axis=0)).any(axis=(1, 2))
    is_noise = has_maximum & (fine_variances > coarse_variances / 2)
    return bool(is_noise.mean() > MIN_NOISY_CELL_FRACTION)
