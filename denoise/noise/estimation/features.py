"""The network's input features for each 16×16 block: its spectrum, and measures of structure.

No feature depends on the image's units. Powers are logarithms, relative to the block's power.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.color import OPPONENT_BASIS
from denoise.noise.estimation import classical
from denoise.noise.estimation.sampling import NormalizedWindows
from denoise.transforms.cosine import build_dct_matrix

BLOCK_SIZE = 16  # pixels per side; small enough to fit between the edges of most images
POWER_EPSILON = np.float32(1e-13)  # below float32's rounding error; keeps logarithms finite
MAX_LOG_RATIO = 12  # ratios beyond e¹² carry no more information

# The spectrum is pooled in rings, whose edges are fractions of the Nyquist frequency. Each luma
# ring is also split into three sectors (wedges), from horizontal to vertical frequencies.
_RING_EDGES = (0.05, 0.15, 0.26, 0.4, 0.56, 0.75, 0.98, 2.0)
_VERTICAL_FREQUENCIES, _HORIZONTAL_FREQUENCIES = (
    np.indices((BLOCK_SIZE, BLOCK_SIZE)).reshape(2, -1) / BLOCK_SIZE
)
_RADII = np.hypot(_VERTICAL_FREQUENCIES, _HORIZONTAL_FREQUENCIES)
_RINGS = np.array([(low <= _RADII) & (high > _RADII) for low, high in pairwise(_RING_EDGES)])
_SECTORS = (
    np.digitize(np.arctan2(_VERTICAL_FREQUENCIES, _HORIZONTAL_FREQUENCIES), np.radians([32, 58]))
    == np.c_[:3]
)
_WEDGES = (_RINGS[1:, None] & _SECTORS).reshape(-1, BLOCK_SIZE**2)
# Rings of the quarter-size image, which cover frequencies too low for a full-size block.
COARSE_RING_COUNT = 4
RING_RADII = np.concatenate(
    [
        (_RINGS @ _RADII / _RINGS.sum(1))[rings] / factor
        for rings, factor in ((np.s_[:COARSE_RING_COUNT], 4), (np.s_[1:], 1))
    ]
)
# The noise is described by its power in these bands: luma's coarse rings and wedges, then the
# coarse and fine rings of each chroma plane. The sizes are coefficient counts per block.
_CHROMA_SIZES = np.concatenate([_RINGS[:COARSE_RING_COUNT].sum(1) / 16, _RINGS[1:].sum(1)])
BAND_SIZES = np.concatenate(
    [_CHROMA_SIZES[:COARSE_RING_COUNT], _WEDGES.sum(1), *[_CHROMA_SIZES] * 2]
)
LUMA_BAND_COUNT = COARSE_RING_COUNT + len(_WEDGES)
RING_SIZES = _RINGS.sum(1)


# After the bands come robust measures of the power, of which the last three are patch eigenvalues.
ROBUST_POWER_COUNT = 11
QUIET_POWER_INDEX = len(BAND_SIZES) + 1  # the lower quartile of the powers of 4×4 cells
DETAIL_POWER_INDEX = len(BAND_SIZES) + 7  # the robust power of the off-axis frequencies
# High frequencies that are off both axes, where lines and bars have no power.
_OFF_AXIS = np.minimum(_VERTICAL_FREQUENCIES, _HORIZONTAL_FREQUENCIES) >= np.c_[[0.25, 0.55]]
_CELL_ROWS, _CELL_COLUMNS = np.indices((BLOCK_SIZE, BLOCK_SIZE)).reshape(2, -1) // 4
# Weights (regions, 256) that average a block or its spectrum over each region.
_RING_MEANS, _WEDGE_MEANS, _OFF_AXIS_MEANS, _CELL_MEANS, _SPARSITY_MEANS, _COHERENCE_MEANS = (
    (masks / masks.sum(axis=1, keepdims=True)).astype(np.float32)
    for masks in (
        _RINGS,
        _WEDGES,
        _OFF_AXIS,
        np.c_[:16] == 4 * _CELL_ROWS + _CELL_COLUMNS,
        _RINGS[1:7:2] | _RINGS[2:7:2],
        _RINGS[0:4:2] | _RINGS[1:4:2],
    )
)
_DCT_BASIS = build_dct_matrix(BLOCK_SIZE).astype(np.float32)
# Shifts by one pixel, mirrored at the block's edges.
_NEXT_SHIFT, _PREVIOUS_SHIFT = (
    np.pad(np.eye(BLOCK_SIZE, dtype=np.float32), [(1, 1), (0, 0)], "reflect")[rows]
    for rows in (np.s_[2:], np.s_[:-2])
)
_FIRST_DIFFERENCE = _NEXT_SHIFT - _PREVIOUS_SHIFT
_SECOND_DIFFERENCE = 2 * np.eye(BLOCK_SIZE, dtype=np.float32) - _NEXT_SHIFT - _PREVIOUS_SHIFT


class FrameEvidence(NamedTuple):
    """What is known about a frame apart from its pixels."""

    is_compressed: bool = False  # by a lossy codec
    quantizer_step: float = 0.0  # of that codec at middle frequencies, in the image's units, or 0
    is_folded: bool = False  # its rows are segments of a thinner frame


class BlockFeatures(NamedTuple):
    """The statistics of a frame's blocks. The last axis of each array indexes the blocks."""

    features: NDArray[np.float32]  # (features, blocks)
    log_power: NDArray[np.float32]  # (blocks,): the power to which the features are relative
    intensities: NDArray[np.float32]  # (channels, blocks)
    channel_powers: NDArray[np.float32]  # (channels, rings, blocks)
    usable: NDArray[np.bool_]  # (blocks,): the block is not constant, and few samples are missing


def compute_block_features(windows: NormalizedWindows, evidence: FrameEvidence) -> BlockFeatures:
    """Return each block's features. The first are its log powers in the bands of `BAND_SIZES`."""
    pixels = windows.values
    values = pixels if windows.residual is None else windows.residual
    opponent = _convert_to_opponent(values)
    pyramid = _build_pyramid(opponent)
    spectra = [_compute_dct(blocks) for blocks in pyramid]
    missing_fraction = (
        _make_block_zeros(pixels)
        if windows.missing is None
        else _compute_block_fractions(windows.missing)
    )
    valid_fraction = 1 - np.minimum(missing_fraction, 0.9)
    bands, rings = (
        _pool_band_powers(spectra[0], spectra[2]),
        _pool_means(spectra[0] ** 2, _RING_MEANS),
    )
    power = rings[0, 1:5].mean(axis=0) + POWER_EPSILON

    def compute_log_ratio(other_power: NDArray) -> NDArray:
        return np.log(other_power / power + POWER_EPSILON).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)

    structure = [
        _compute_structure_statistics(blocks[0], spectrum[0])
        for blocks, spectrum in zip(pyramid, spectra, strict=True)
    ]
    intensities = compute_block_means(pixels)
    minimum, maximum, flat_pixels = pixels.min(), pixels.max(), pixels.ravel()
    unique_values = np.unique(
        flat_pixels[:: 1 + flat_pixels.size // 4096 | 1]
        if windows.missing is None
        else pixels[~windows.missing][::7]
    )
    quantization_step = np.diff(unique_values).min(initial=1)
    repeat_fractions = (
        _compute_block_fractions(pixels == np.roll(pixels, 1, axis=3)),
        _compute_block_fractions(pixels == np.roll(pixels, 1, axis=2)),
    )
    brightness = intensities.mean(axis=0) - minimum
    prediction_gain = np.zeros_like(rings[0])
    if windows.residual is not None:
        prediction_gain = compute_log_ratio(
            _pool_means(
                _compute_dct(_split_blocks(_convert_to_opponent(pixels)[:1])) ** 2, _RING_MEANS
            )[0]
        ) - compute_log_ratio(rings[0])
    constants = [len(pixels) > 1, windows.residual is not None, np.log(unique_values.size) / 4]
    constants += [evidence.is_compressed, evidence.is_folded, evidence.quantizer_step > 0]
    quantizer_power = (evidence.quantizer_step / windows.scale) ** 2 / 12
    eigenvalues = classical.compute_patch_eigenvalues(
        opponent[0], None if windows.missing is None else windows.missing.any(axis=0)
    )
    entropy_powers = classical.compute_entropy_powers(
        pyramid[0][0].reshape(-1, BLOCK_SIZE**2), float(quantization_step)
    )
    features = np.vstack(
        [
            compute_log_ratio(bands),
            compute_log_ratio(structure[0][0]),
            compute_log_ratio(_pool_means(spectra[0][0] ** 2, _OFF_AXIS_MEANS)),
            compute_log_ratio(_pool_means(np.sqrt(abs(spectra[0][0])), _OFF_AXIS_MEANS[:1]) ** 4),
            compute_log_ratio(_repeat_for_children(eigenvalues, 4) * valid_fraction),
            compute_log_ratio(brightness**2),
            compute_log_ratio(
                np.array([rings[0, 0], power * 0 + quantization_step**2, power * 0 + 1])
            ),
            compute_log_ratio(
                _repeat_for_children(_pool_means(spectra[1][0] ** 2, _RING_MEANS[2:5]), 2)
            ),
            compute_log_ratio(_repeat_for_children(structure[1][0][[0, -2]], 2)),
            *(
                _repeat_for_children(level_structure[1], 2**level)
                for level, level_structure in enumerate(structure)
            ),
            _compute_chroma_coherence(spectra[0]),
            _repeat_for_children(_compute_chroma_coherence(spectra[2]), 4),
            prediction_gain,
            np.log(
                np.maximum(intensities.max(axis=0) - minimum, POWER_EPSILON)
                / np.maximum(brightness, POWER_EPSILON)
            ),
            np.minimum(brightness, 2),
            _repeat_for_children(_measure_blockiness(values[len(values) // 2]), 4),
            3
            * np.sqrt(
                [
                    *repeat_fractions,
                    _compute_block_fractions(pixels == minimum),
                    _compute_block_fractions(pixels == maximum),
                    missing_fraction,
                ]
            ),
            3 * _repeat_for_children(missing_fraction.reshape(-1, 16).mean(axis=1), 4),
            compute_log_ratio(power * 0 + quantizer_power) * (quantizer_power > 0) / 2,
            np.outer(constants, np.ones_like(power)),
            compute_log_ratio(
                _repeat_for_children(classical.compute_spectral_floors(opponent[0]), 4)
            ),
            compute_log_ratio(entropy_powers),
            compute_log_ratio(pyramid[0][0].var(axis=(1, 2))),
        ],
        dtype=np.float32,
    )
    channel_powers = (
        rings
        if len(pixels) == 1
        else _pool_means(
            np.einsum("pc,p...->c...", OPPONENT_BASIS.astype("f4"), spectra[0]) ** 2, _RING_MEANS
        )
    )
    usable = (
        (missing_fraction < 0.6)
        & (np.minimum(*repeat_fractions) < 0.999)
        & (power > 10 * POWER_EPSILON)
    )
    return BlockFeatures(
        features,
        np.log(power / valid_fraction),
        intensities,
        channel_powers / valid_fraction,
        usable,
    )


def compute_band_powers(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the power of windows in the bands of `BAND_SIZES`, as (bands, blocks)."""
    full, _, quarter = _build_pyramid(_convert_to_opponent(values))
    return _pool_band_powers(_compute_dct(full), _compute_dct(quarter))


def compute_ring_means(log_powers: NDArray) -> NDArray:
    """Return the log power of each fine ring over all planes, given that of each band."""
    luma = log_powers[COARSE_RING_COUNT:LUMA_BAND_COUNT].reshape(-1, 3).mean(axis=1)
    chroma = log_powers[LUMA_BAND_COUNT:].reshape(2, -1)[:, COARSE_RING_COUNT:]
    return np.log(np.exp([luma, *chroma]).mean(axis=0))


def compute_block_means(windows: NDArray) -> NDArray:
    """Return the mean of each block, as (channels, blocks)."""
    return _split_blocks(windows).mean(axis=(2, 3))


def compute_block_offsets() -> NDArray[np.intp]:
    """Return the row and column of each block's centre within its window, as (16, 2)."""
    digits = np.indices((2, 2, 2, 2)).reshape(4, -1)
    return (2 * digits[:2] + digits[2:]).T * BLOCK_SIZE + BLOCK_SIZE // 2


def _convert_to_opponent(values: NDArray) -> NDArray:
    return (
        values
        if len(values) == 1
        else np.einsum("pc,c...->p...", OPPONENT_BASIS.astype("f4"), values)
    )


def _build_pyramid(opponent: NDArray) -> list[NDArray]:
    """Return luma and chroma blocks at full, half and quarter size, preserving white variance."""
    pyramid = [opponent]
    for _ in range(2):
        row_sums = pyramid[-1][..., ::2, :] + pyramid[-1][..., 1::2, :]
        pyramid.append((row_sums[..., ::2] + row_sums[..., 1::2]) / 2)
    return list(map(_split_blocks, pyramid))


def _split_blocks(windows: NDArray) -> NDArray:
    """Return (channels, blocks, 16, 16), ordered so that a block's four children are adjacent."""
    channel_count, window_count, window_size, _ = windows.shape
    outer, inner = max(window_size // 32, 1), min(window_size // BLOCK_SIZE, 2)
    nested_blocks = windows.reshape(
        channel_count, window_count, outer, inner, BLOCK_SIZE, outer, inner, BLOCK_SIZE
    )
    return nested_blocks.transpose(0, 1, 2, 5, 3, 6, 4, 7).reshape(
        channel_count, -1, BLOCK_SIZE, BLOCK_SIZE
    )


def _repeat_for_children(features: NDArray, downscale_factor: int) -> NDArray:
    """Repeat the features of each downscaled block for the full-size blocks that it covers."""
    return features.repeat(downscale_factor**2, axis=-1)


def _make_block_zeros(windows: NDArray) -> NDArray:
    return np.zeros(windows[0].size // BLOCK_SIZE**2, np.float32)


def _compute_block_fractions(mask: NDArray[np.bool_]) -> NDArray:
    """Return the fraction of each block's samples that are set in `mask`."""
    counts = np.bitwise_count(np.packbits(mask).view(np.uint16)).reshape(
        len(mask), -1, 2, 2, BLOCK_SIZE, 2, 2
    )
    return counts.sum(axis=(0, 4), dtype=np.float32).transpose(0, 1, 3, 2, 4).ravel() / (
        len(mask) * BLOCK_SIZE**2
    )


def _compute_dct(blocks: NDArray) -> NDArray:
    row_transforms = (blocks.reshape(-1, BLOCK_SIZE) @ _DCT_BASIS.T).reshape(blocks.shape)
    return (_DCT_BASIS @ row_transforms).reshape(*blocks.shape[:-2], BLOCK_SIZE**2)


def _pool_means(values: NDArray, weights: NDArray) -> NDArray:
    """Average (..., blocks, 256) with each row of `weights`, giving (..., rows, blocks)."""
    return weights @ values.mT


def _pool_band_powers(full: NDArray, quarter: NDArray) -> NDArray:
    """Pool full-size and quarter-size spectra into bands. For grey input, chroma repeats luma."""
    squares, coarse = (
        full**2,
        _repeat_for_children(_pool_means(quarter**2, _RING_MEANS[:COARSE_RING_COUNT]), 4),
    )
    fine = _pool_means(squares, _RING_MEANS[1:])
    chroma = [ring_powers[plane % len(full)] for plane in (1, 2) for ring_powers in (coarse, fine)]
    return np.vstack([coarse[0], _pool_means(squares[0], _WEDGE_MEANS), *chroma])


def _compute_structure_statistics(blocks: NDArray, spectrum: NDArray) -> tuple[NDArray, NDArray]:
    """Return robust high-frequency powers, and statistics that separate structure from noise."""

    def filter_both_axes(matrix: NDArray) -> list[NDArray]:
        horizontal = blocks.reshape(-1, BLOCK_SIZE) @ matrix.T
        return [response.reshape(len(blocks), -1) for response in (matrix @ blocks, horizontal)]

    def compute_shape_moments(values: NDArray) -> list[NDArray]:
        """Return the log kurtosis and the skewness of each zero-mean row of `values`."""
        z_scores = (
            values / np.sqrt(np.vecdot(values, values) / BLOCK_SIZE**2 + POWER_EPSILON)[:, None]
        )
        squares = z_scores * z_scores
        moments = (
            np.vecdot(squares, squares) / BLOCK_SIZE**2,
            np.vecdot(squares, z_scores) / BLOCK_SIZE**2,
        )
        return [np.log(moments[0] / 3 + 0.1), np.arcsinh(moments[1])]

    def compute_correlation(first: NDArray, second: NDArray) -> NDArray:
        first, second = first - first.mean(axis=0), second - second.mean(axis=0)
        norms = np.sqrt((first**2).sum(axis=0)) * np.sqrt((second**2).sum(axis=0))
        return 2 * (first * second).sum(axis=0) / (norms + POWER_EPSILON)

    laplacian, (vertical, horizontal) = (
        np.add(*filter_both_axes(_SECOND_DIFFERENCE)) / np.float32(20**0.5),
        filter_both_axes(_FIRST_DIFFERENCE),
    )
    pixels = blocks.reshape(len(blocks), -1)
    energies, means = (
        _pool_means(laplacian**2, _CELL_MEANS),
        _pool_means(pixels, _CELL_MEANS),
    )
    yy, xx, xy = (
        _pool_means(a * b, _CELL_MEANS)
        for a, b in ((vertical, vertical), (horizontal, horizontal), (vertical, horizontal))
    )
    coherence = np.hypot(yy - xx, 2 * xy) / (yy + xx + POWER_EPSILON)
    sparsity = (_pool_means(abs(spectrum), _SPARSITY_MEANS) ** 2 + POWER_EPSILON) / (
        _pool_means(spectrum**2, _SPARSITY_MEANS) + POWER_EPSILON
    )
    robust_power = np.sqrt(abs(laplacian)).mean(axis=1) ** 4
    statistics = [
        *compute_shape_moments(laplacian),
        *compute_shape_moments(pixels - means.mean(axis=0)[:, None]),
        compute_shape_moments(vertical)[0] + compute_shape_moments(horizontal)[0],
        5 * coherence.mean(axis=0) - 2,
        np.log((yy + xx).max(axis=0) + POWER_EPSILON)
        - np.log((yy + xx).min(axis=0) + POWER_EPSILON)
        - 1,
        compute_correlation(np.sqrt(energies), means),
        compute_correlation(np.sqrt(energies), np.sqrt(yy + xx)),
        *(4 * np.log(sparsity * np.pi / 2)),
    ]
    return np.vstack([np.sort(energies, axis=0)[[1, 4, 8, 15]], robust_power]), np.clip(
        statistics, -6, 6
    )


def _compute_chroma_coherence(spectra: NDArray) -> NDArray:
    """Return the fraction of chroma power that luma predicts, at low and middle frequencies.

    Scene edges change brightness and colour together, whereas noise does not.
    """
    if len(spectra) == 1:
        return np.zeros((2, spectra.shape[1]), np.float32)
    powers, cross_powers = (
        _pool_means(spectra**2, _COHERENCE_MEANS) + POWER_EPSILON,
        _pool_means(spectra[1:] * spectra[0], _COHERENCE_MEANS),
    )
    return 3 * (cross_powers / powers[0] * cross_powers).sum(axis=0) / powers[1:].sum(axis=0)


def _measure_blockiness(windows: NDArray) -> NDArray:
    """Return the strength of an 8-pixel grid, such as JPEG's, in each window."""
    phase_sums = [
        abs(np.diff(oriented[:, :59, ::2], 3, axis=1)).sum(axis=2).reshape(-1, 7, 8).sum(axis=1)
        for oriented in (windows, windows.mT)
    ]
    phase_energies = np.array(phase_sums) + POWER_EPSILON
    return 10 * np.mean(phase_energies.std(axis=2) / phase_energies.mean(axis=2), axis=0)
