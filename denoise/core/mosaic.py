"""Colour filter arrays: pattern detection, and packing of a mosaic as one channel per site.

A pattern is the letters of a square of colour filters in row-major order, such as "RGGB". A site is
one position in that square.
"""

import functools
import math
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from denoise.core.errors import UsageError

BAYER, QUAD_BAYER = "RGGB", "RRGGRRGGGGBBGGBB"
X_TRANS = "GGRGGB" "GGBGGR" "BRGRBG" "GGBGGR" "GGRGGB" "RBGBRG"  # fmt: skip
FOUR_COLORS = "ABCD"  # any other 2×2 pattern, such as a polarisation camera's
MAX_PERIOD = 8  # pixels
BLOCK_SIZE = 24  # pixels; a multiple of each detectable period
BLOCKS_PER_AXIS = 5  # sampled at even spacing
# The fraction of a typical block's fine-scale variance in the pattern. Noise alone gives 1/130.
MIN_PATTERN_VARIANCE_FRACTION = 0.05
MIN_F_RATIO = 8  # explained / residual variance per degree of freedom, for non-Bayer patterns


def parse_pattern(text: str) -> str:
    """Return the validated filter letters in upper case, or "" if `text` is "none"."""
    if (pattern := text.upper()) == "NONE":
        return ""
    if get_pattern_period(pattern) ** 2 != len(pattern) or get_pattern_period(pattern) > MAX_PERIOD:
        raise UsageError(f"`mosaic` is {text!r}; give the letters of a square of filters, as RGGB")
    if not pattern.isalpha() or len(set(pattern)) < 2:
        raise UsageError(f"`mosaic` is {text!r}; give a letter for each colour, as RGGB")
    return pattern


def get_pattern_period(pattern: str) -> int:
    return math.isqrt(len(pattern))


def get_site_colors(pattern: str) -> NDArray[np.intp]:
    """Return each site's colour index. The most frequent colour, green, has index 0."""
    letters = [letter for letter, _ in Counter(pattern).most_common()]
    return np.array([letters.index(letter) for letter in pattern])


@functools.cache
def compute_color_bins(pattern: str) -> NDArray[np.bool_]:
    """Return the sites of each colour in each bin, as a boolean mask.

    Bins are the smallest squares that all contain the same number of sites of each colour. The
    shape is (bin rows, bin columns, colours, sites).
    """
    pattern_period, site_colors = get_pattern_period(pattern), get_site_colors(pattern)
    rows, columns = np.divmod(np.arange(len(pattern)), pattern_period)
    for bin_size in (size for size in range(1, pattern_period + 1) if pattern_period % size == 0):
        bin_row, bin_column, color = np.indices(
            (pattern_period // bin_size, pattern_period // bin_size, int(site_colors.max()) + 1)
        )[..., None]
        membership = (
            (rows // bin_size == bin_row)
            & (columns // bin_size == bin_column)
            & (site_colors == color)
        )
        if (membership.sum(axis=3) == membership[0, 0].sum(axis=1)).all():
            break
    return membership


def compute_chroma_projector(pattern: str) -> NDArray[np.float64]:
    """Return the projector (sites, sites) onto each colour's difference from its bin's mean."""
    by_color = compute_color_bins(pattern).reshape(-1, len(pattern))
    by_bin = compute_color_bins(pattern).any(axis=2).reshape(-1, len(pattern))
    return by_color.T / by_color.sum(1) @ by_color - by_bin.T / by_bin.sum(1) @ by_bin


def pack_sites(plane: NDArray, side: int, fill: bool | None = None) -> NDArray:
    """Pack a mosaic (height, width, 1) of period `side` into one channel per site.

    A partial pattern at the edge is padded with `fill` or, if that is None, from the preceding
    pattern.
    """
    height, width = (-(-length // side) for length in plane.shape[:2])
    packed = np.empty((height, width, side * side), plane.dtype)
    if plane.shape == (height * side, width * side, 1) and plane[0].flags.c_contiguous:
        pattern_row = np.dtype((np.void, side * plane.itemsize))  # copied as one element
        for row in range(side):
            packed.view(pattern_row)[..., row] = plane[row::side, :, 0].view(pattern_row)
        return packed
    for site, (row, column) in enumerate(np.ndindex(side, side)):
        site_samples, out = plane[row::side, column::side, 0], packed[..., site]
        out[: len(site_samples), : site_samples.shape[1]] = site_samples
        out[len(site_samples) :] = out[len(site_samples) - 1] if fill is None else fill
        out[:, site_samples.shape[1] :] = (
            out[:, site_samples.shape[1] - 1, None] if fill is None else fill
        )
    return packed


def unpack_sites(packed: NDArray, size: tuple[int, ...]) -> NDArray:
    """Invert `pack_sites`, for a plane of `size` (height, width)."""
    plane, side = np.empty((*size, 1), packed.dtype), math.isqrt(packed.shape[2])
    for site, (row, column) in enumerate(np.ndindex(side, side)):
        out = plane[row::side, column::side, 0]
        out[...] = packed[: len(out), : out.shape[1], site]
    return plane


def find_pattern(plane: NDArray, stated_pattern: str = "") -> str:
    """Return the pattern detected in most of `plane` (height, width), or else `stated_pattern`.

    Red and blue can't be distinguished from the pixels, which doesn't affect denoising. Detection
    overrides a stated Bayer pattern, since programs flip and crop frames without updating the
    header.
    """
    if min(plane.shape) < 32 or get_pattern_period(stated_pattern) > 2:
        return stated_pattern
    rows, columns = (
        [index * (length // 12 - 2) // max(block_count - 1, 1) * 12 for index in range(block_count)]
        for length in plane.shape
        for block_count in [min(BLOCKS_PER_AXIS, length // BLOCK_SIZE)]
    )
    blocks = np.array(
        [plane[y : y + BLOCK_SIZE, x : x + BLOCK_SIZE] for y in rows for x in columns], float
    )
    blocks = blocks[(np.abs(blocks) < np.finfo(np.float32).max).all(axis=(1, 2))]
    blocks -= blocks.mean(axis=(1, 2), keepdims=True)
    best_pattern, max_power = stated_pattern, 0.0
    for base_pattern in (BAYER,) if stated_pattern else (BAYER, QUAD_BAYER, X_TRANS):
        pattern, powers = _find_best_shift(blocks, base_pattern)
        if 2 * np.count_nonzero(powers) <= len(blocks):
            continue
        lag = get_pattern_period(base_pattern)
        within_site_power = np.mean(
            (blocks[:, lag:, lag:] - blocks[:, :-lag, :-lag]) ** 2, axis=(1, 2)
        )
        has_pattern = powers > MIN_PATTERN_VARIANCE_FRACTION * within_site_power / lag
        if 2 * has_pattern.sum() > len(blocks) and np.median(powers) > max_power:
            best_pattern, max_power = pattern, np.median(powers)
    return best_pattern


def _find_best_shift(blocks: NDArray, base_pattern: str) -> tuple[str, NDArray]:
    """Return the best-fitting shift of `base_pattern`, and the variance it explains per block."""
    side = get_pattern_period(base_pattern)
    site_weights, patterns, projectors = _build_shift_tables(base_pattern)
    site_means = (site_weights @ blocks @ site_weights.T).reshape(len(blocks), side**2)
    site_means -= site_means.mean(axis=1, keepdims=True)
    best_index = (
        projectors.reshape(len(patterns), -1) @ (site_means.T @ site_means).ravel()
    ).argmax()
    explained_variance = np.vecdot(site_means @ projectors[best_index], site_means) / side**2
    # Banding in one direction, as from interlacing, has equal explained and residual variance.
    residual_variance = np.mean(site_means**2, axis=1) - explained_variance
    if base_pattern != BAYER:
        return patterns[best_index], explained_variance * (
            explained_variance / 2 > MIN_F_RATIO * residual_variance / (side**2 - 3)
        )
    row_power, column_power, checker_power = (
        site_means @ [[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]] / 4
    ).T ** 2
    greens_agree = residual_variance.sum() <= 0.1 * explained_variance.sum()
    return patterns[best_index] if greens_agree else FOUR_COLORS, np.minimum(
        row_power, column_power
    ) + checker_power


@functools.cache
def _build_shift_tables(base_pattern: str) -> tuple[NDArray, list[str], NDArray]:
    """Return the 1-D weights that average a block by site, all shifts, and their projectors."""
    side, taper = get_pattern_period(base_pattern), np.hanning(BLOCK_SIZE + 2)[1:-1]
    site_weights = (np.arange(BLOCK_SIZE) % side == np.c_[:side]) * taper
    square = np.array(list(base_pattern)).reshape(side, side)
    patterns = ["".join(np.roll(square, shift, (0, 1)).ravel()) for shift in np.ndindex(side, side)]
    same_color = np.array([np.equal.outer(list(pattern), list(pattern)) for pattern in patterns])
    return (
        site_weights / site_weights.sum(axis=1, keepdims=True),
        patterns,
        same_color / same_color.sum(axis=2, keepdims=True),
    )
