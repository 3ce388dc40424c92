"""Simple demosaicing, for displaying a mosaic of any pattern."""

import numpy as np
from numpy.typing import NDArray


def tile_pattern(pattern: NDArray, shape: tuple[int, ...], origin: tuple[int, int]) -> NDArray:
    """Return `pattern` tiled over a window of `shape` whose top-left corner is at `origin`."""
    rows, columns = (
        (origin[axis] + np.arange(shape[axis])) % pattern.shape[axis] for axis in (0, 1)
    )
    return pattern[rows[:, None], columns]


def interpolate_colors(
    values: NDArray, color_indices: NDArray, color_count: int
) -> NDArray[np.float32]:
    """Interpolate `color_count` colour planes from their nearest samples (bilinear for Bayer).

    `values` and `color_indices`, the colour of each sample, are (height, width). The result is
    (height, width, color_count).
    """
    result = np.zeros((*values.shape, color_count), np.float32)
    for color_index in range(color_count):
        is_known = color_indices == color_index
        sums, weights = (
            np.where(is_known, values, 0).astype(np.float32),
            is_known.astype(np.float32),
        )
        result[..., color_index] = sums
        while is_known.any() and not is_known.all():
            sums, weights = _blur_binomial(sums), _blur_binomial(weights)
            newly_known = ~is_known & (weights > 0)
            np.divide(sums, weights, out=result[..., color_index], where=newly_known)
            is_known |= newly_known
    return result


def _blur_binomial(plane: NDArray) -> NDArray:
    padded = np.pad(plane, 1)
    vertical_sums = padded[:-2] + 2 * padded[1:-1] + padded[2:]
    return (vertical_sums[:, :-2] + 2 * vertical_sums[:, 1:-1] + vertical_sums[:, 2:]) / 16
