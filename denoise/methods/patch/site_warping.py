"""The sampling of a full-colour scene at the displaced sites of a mosaic, and its adjoint."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from denoise.kernels.jit import compile_helper, compile_kernel
from denoise.kernels.simd import ROW_LANES, get_pointer, load_row, store_vector, sum_lanes

PHASE_COUNT = 64  # subpixel positions per pixel
MARGIN = ROW_LANES // 2  # the Lanczos kernel's radius, by which a scene is padded


def _compute_taps(offset: float) -> NDArray:
    """Return the Lanczos weights (PHASE_COUNT, 8) of each phase plus `offset` pixels."""
    phases = np.arange(PHASE_COUNT)[:, None] / PHASE_COUNT + offset
    distances = np.arange(1 - MARGIN, MARGIN + 1) - phases
    taps = np.sinc(distances) * np.sinc(distances / MARGIN)
    return taps / taps.sum(axis=1, keepdims=True)


# The weights of the interpolant and of its derivative.
_TAPS = np.array(
    [_compute_taps(0), (_compute_taps(1e-3) - _compute_taps(-1e-3)) / 2e-3], np.float32
)


def pad_scene(scene: NDArray) -> NDArray[np.float32]:
    """Return `scene` (colours, height, width) with the margin that `SiteWarp` needs."""
    return np.pad(scene.astype(np.float32), [(0, 0), *[(MARGIN, MARGIN)] * 2], "reflect")


def crop_scene(padded: NDArray) -> NDArray:
    return padded[:, MARGIN:-MARGIN, MARGIN:-MARGIN]


@dataclass(frozen=True)
class SiteWarp:
    """Where each pixel of one frame lies in a scene of the same size."""

    site_colors: NDArray[np.intp]  # (period, period)
    displacements: NDArray[np.float32]  # (2, height, width), in pixels

    def sample(self, padded_scene: NDArray) -> NDArray[np.float32]:
        """Return (3, height, width): each site's value, and its vertical and horizontal slope.

        They are NaN where the site lies outside the scene.
        """
        self._validate(padded_scene)
        samples = np.empty((3, *self.displacements.shape[1:]), np.float32)
        _sample_sites(padded_scene, self.site_colors, self.displacements, _TAPS, samples)
        return samples

    def accumulate(self, values: NDArray, padded_sums: NDArray) -> None:
        """Add `values` (height, width) to `padded_sums`, with the weights that `sample` uses."""
        self._validate(padded_sums)
        values = np.ascontiguousarray(np.broadcast_to(values, self.displacements.shape[1:]), "f")
        _accumulate_sites(values, self.site_colors, self.displacements, _TAPS, padded_sums)

    def _validate(self, padded: NDArray) -> None:
        size = (side + 2 * MARGIN for side in self.displacements.shape[1:])
        if padded.shape != (expected := (self.site_colors.max() + 1, *size)):
            raise ValueError(f"expected a scene of shape {expected}, got {padded.shape}")


@compile_helper
def _locate_site(displacements: NDArray, row: int, column: int) -> tuple[int, int, int]:
    """Return the offset of a site's 8×8 pixels in a padded plane, or −1, and its two phases."""
    _, height, width = displacements.shape
    dy, dx = displacements[0, row, column], displacements[1, row, column]
    if not (-0.5 < row + dy < height - 0.5 and -0.5 < column + dx < width - 0.5):
        return -1, 0, 0
    y, x = int((row + 1 + dy) * PHASE_COUNT + 0.5), int((column + 1 + dx) * PHASE_COUNT + 0.5)
    offset = y // PHASE_COUNT * (width + 2 * MARGIN) + x // PHASE_COUNT
    return offset, y % PHASE_COUNT, x % PHASE_COUNT


@compile_kernel
def _sample_sites(
    scene: NDArray, site_colors: NDArray, displacements: NDArray, taps: NDArray, out: NDArray
) -> None:
    period, pitch = len(site_colors), scene.shape[2]
    for row in range(out.shape[1]):
        for first_column in range(period):
            plane = get_pointer(scene[site_colors[row % period, first_column]])
            for column in range(first_column, out.shape[2], period):
                offset, row_phase, column_phase = _locate_site(displacements, row, column)
                if offset < 0:
                    out[0, row, column] = out[1, row, column] = out[2, row, column] = np.nan
                    continue
                pixels = load_row(plane + offset)
                values, slopes = pixels * taps[0, row_phase, 0], pixels * taps[1, row_phase, 0]
                for tap_index in range(1, ROW_LANES):
                    pixels = load_row(plane + (offset + tap_index * pitch))
                    values += pixels * taps[0, row_phase, tap_index]
                    slopes += pixels * taps[1, row_phase, tap_index]
                weights = load_row(get_pointer(taps[0, column_phase]))
                out[0, row, column] = sum_lanes(values * weights)
                out[1, row, column] = sum_lanes(slopes * weights)
                out[2, row, column] = sum_lanes(
                    values * load_row(get_pointer(taps[1, column_phase]))
                )


@compile_kernel
def _accumulate_sites(
    values: NDArray, site_colors: NDArray, displacements: NDArray, taps: NDArray, sums: NDArray
) -> None:
    period, pitch = len(site_colors), sums.shape[2]
    for row in range(len(values)):
        for first_column in range(period):
            plane = get_pointer(sums[site_colors[row % period, first_column]])
            for column in range(first_column, values.shape[1], period):
                offset, row_phase, column_phase = _locate_site(displacements, row, column)
                if offset < 0:
                    continue
                weighted = load_row(get_pointer(taps[0, column_phase])) * values[row, column]
                for tap_index in range(ROW_LANES):
                    target = plane + (offset + tap_index * pitch)
                    store_vector(
                        target, load_row(target) + weighted * taps[0, row_phase, tap_index]
                    )
