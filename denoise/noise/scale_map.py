"""Noise scale maps: factors on the standard deviation that depend on position in the frame."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from denoise.core.frame import Frame
from denoise.core.tiling import FULL_WINDOW, Window

MIN_SEAM_RATIO = 1.25  # between adjacent cells; suggests a seam rather than a gradient
MAX_FINE_CELLS = 384  # along the longer axis


@dataclass(frozen=True, eq=False)
class NoiseScaleMap:
    """An estimated factor on the standard deviation, at the cell centres of a grid over a frame."""

    grid: NDArray[np.float64]
    size: tuple[int, int]  # (height, width) of the frame

    def sample_at(self, rows: ArrayLike, columns: ArrayLike) -> NDArray[np.float64]:
        """Return the factor at `rows` and `columns`, which broadcast, by bilinear interpolation."""
        values = 0.0
        (row_cells, row_weights), (column_cells, column_weights) = (
            self._find_nearest_cells(0, rows),
            self._find_nearest_cells(1, columns),
        )
        for row, row_weight in zip(row_cells, row_weights, strict=True):
            for column, column_weight in zip(column_cells, column_weights, strict=True):
                values = values + self.grid[row, column] * (row_weight * column_weight)
        return np.asarray(values)

    def compute_window_factors(self, frame_index: int, window: Window) -> NDArray[np.float32]:
        """Return the factors in `window`, as (height, width, 1), for any frame."""
        (row_cells, row_weights), (column_cells, column_weights) = (
            self._find_nearest_cells(axis, np.arange(self.size[axis])[window[axis]])
            for axis in (0, 1)
        )
        rows = (self.grid[:, column_cells] * column_weights).sum(axis=1).astype(np.float32)
        return (rows[row_cells] * row_weights[..., None].astype(np.float32)).sum(axis=0)[..., None]

    def crop(self, window: Window) -> NoiseScaleMap:
        """Return the map of `window` of the frame, with one cell per pixel."""
        grid = self.compute_window_factors(0, window)[..., 0].astype(np.float64)
        return NoiseScaleMap(grid, (grid.shape[0], grid.shape[1]))

    def get_preview(self) -> NDArray:
        """Return the factors on a grid that is small enough to plot."""
        return self.grid

    def _find_nearest_cells(self, axis: int, pixel_indices: ArrayLike) -> tuple[NDArray, NDArray]:
        """Return the two nearest cells along `axis`, and their interpolation weights."""
        cell_count = self.grid.shape[axis]
        positions = np.clip(
            (np.asarray(pixel_indices) + 0.5) * cell_count / self.size[axis] - 0.5,
            0,
            cell_count - 1,
        )
        lower = positions.astype(np.intp)
        return np.array([lower, np.minimum(lower + 1, cell_count - 1)]), np.array(
            [1 + lower - positions, positions - lower]
        )


@dataclass(frozen=True, eq=False)
class SigmaMap:
    """A user-specified σ per pixel, relative to `base_sigma`. It scales only the `sigma` term."""

    # Returns σ as (height, width, 1 or channels), given a frame index.
    read: Callable[[int], NDArray] | None
    base_sigma: float
    size: tuple[int, int]
    sampled_factors: NDArray  # the first frame's factors, subsampled on a regular grid

    def __getstate__(self) -> dict[str, object]:
        """Omit `read` when pickling, because the map's file is not sent to other machines."""
        return vars(self) | {"read": None}

    def sample_at(self, rows: ArrayLike, columns: ArrayLike) -> NDArray[np.float64]:
        return self.compute_window_factors(0, FULL_WINDOW)[
            np.asarray(rows), np.asarray(columns)
        ].mean(axis=-1)

    def compute_window_factors(self, frame_index: int, window: Window) -> NDArray[np.float32]:
        assert self.read is not None
        return (self.read(frame_index)[window] / self.base_sigma).astype(np.float32)

    def get_preview(self) -> NDArray:
        return self.sampled_factors


def refine_seams(
    scale_map: NoiseScaleMap, frame: Frame, noise_curve: Callable[[NDArray], NDArray]
) -> NoiseScaleMap:
    """Return `scale_map` on a finer grid if it has seams, such as between two exposures.

    The coarse map blurs a seam, but gives the factors on both sides of it. Within those bounds, the
    fine map follows the highest-frequency detail of `frame`.
    """
    log_grid = np.log(scale_map.grid)
    if max(np.abs(np.diff(log_grid, axis=axis)).max(initial=0) for axis in (0, 1)) < np.log(
        MIN_SEAM_RATIO
    ):
        return scale_map
    from scipy import ndimage

    cell_size = max(4, -(-max(scale_map.size) // MAX_FINE_CELLS))
    row_count, column_count = (side // cell_size for side in scale_map.size)
    tops, lefts = (
        np.linspace(0, side - 4, count).astype(np.intp)
        for side, count in zip(scale_map.size, (row_count, column_count), strict=True)
    )
    cells = frame.pixels[np.add.outer(tops, range(4)).ravel()][
        :, np.add.outer(lefts, range(4)).ravel()
    ]
    cells = np.nan_to_num(
        cells.reshape(row_count, 4, column_count, 4, -1), posinf=0, neginf=0
    ).astype(np.float64)
    mixed_differences = np.diff(np.diff(cells.clip(-1e150, 1e150), axis=1), axis=3)
    observed_log = np.log(np.mean(mixed_differences**2, axis=(1, 3, 4)) + 1e-300) / 2 - np.log(
        noise_curve(cells.clip(-1e150, 1e150).mean(axis=(1, 3, 4))) + 1e-150
    )
    observed_log = ndimage.median_filter(observed_log, 5, mode="nearest")

    def upsample_grid(grid: NDArray) -> NDArray:
        return NoiseScaleMap(grid, scale_map.size).sample_at(tops[:, None] + 1.5, lefts + 1.5)

    coarse_log = upsample_grid(log_grid)
    observed_log -= np.median(observed_log - coarse_log)
    low, high = (
        upsample_grid(rank_filter(log_grid, 5, mode="nearest"))
        for rank_filter in (ndimage.minimum_filter, ndimage.maximum_filter)
    )
    # Where the bounds are close, as on a gradient, the coarse map is more precise.
    observed_weight = np.clip((high - low) / np.log(MIN_SEAM_RATIO) / 2 - 1, 0, 1)
    return NoiseScaleMap(
        np.exp(coarse_log + observed_weight * (observed_log.clip(low, high) - coarse_log)),
        scale_map.size,
    )
