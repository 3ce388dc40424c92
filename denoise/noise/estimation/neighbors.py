"""The frames from which a frame is predicted, and their alignment."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

NEIGHBOR_RADIUS = 2  # frames on each side that may be used to predict a frame
# Alignment uses frequencies around this one, in cycles per pixel. The scene dominates there, so a
# sensor's fixed pattern does not hold the shift at zero.
ALIGNMENT_FREQUENCY = 0.08


class Neighborhood(NamedTuple):
    """The neighbours of a frame along one axis. By default a frame has none."""

    axis_label: str = ""
    length: int = 1  # of the axis
    stride: int = 1  # frame indices per step along the axis
    lag: int = 1  # steps between neighbours
    is_aligned: bool = False  # neighbours are shifted to follow the scene

    def list_neighbors(self, frame_index: int) -> list[int]:
        position = frame_index // self.stride % self.length
        steps = self.lag * np.arange(-NEIGHBOR_RADIUS, NEIGHBOR_RADIUS + 1)
        return [
            frame_index + step * self.stride
            for step in steps.tolist()
            if step and 0 <= position + step < self.length
        ]


def estimate_shift(windows: NDArray, other_windows: NDArray) -> NDArray[np.intp]:
    """Return the integer shift (rows, columns) of the content from `windows` to `other_windows`."""
    taper, coarse_filter, fine_filter, shifts = _build_alignment_tables(windows.shape[-1])
    pair = np.array([windows, other_windows], np.float64).mean(axis=1)
    is_valid = np.isfinite(pair)
    pair = np.where(is_valid, pair, 0)
    means = pair.sum(axis=(2, 3)) / np.maximum(is_valid.sum(axis=(2, 3)), 1)
    pair = (pair - means[..., None, None]) * is_valid * taper
    first, second = np.fft.rfft2((pair / (abs(pair).max() or 1)).astype(np.float32))
    cross_spectrum = (second * first.conj()).sum(axis=0)
    coarse_scores, fine_scores = np.fft.irfft2(cross_spectrum * [coarse_filter, fine_filter])
    coarse_shift = shifts[coarse_scores.argmax()]
    # The finer detail refines that shift, but can't return it to the fixed pattern's peak.
    is_candidate = (abs(shifts - coarse_shift).max(axis=1) <= 1) & (
        shifts.any(axis=1) == coarse_shift.any()
    )
    return shifts[is_candidate][fine_scores.ravel()[is_candidate].argmax()]


@functools.cache
def _build_alignment_tables(size: int) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Return a taper, two filters for `rfft2`'s output, and the shift at each flat index."""
    taper = np.minimum(3 * np.hanning(size), 1)
    radii = np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size)) / ALIGNMENT_FREQUENCY
    coarse_filter, fine_filter = (radii**3 * np.exp(-((radii / width) ** 2)) for width in (1, 4))
    shifts = (np.indices((size, size)).reshape(2, -1).T + size // 2) % size - size // 2
    return np.outer(taper, taper), coarse_filter, fine_filter, shifts
