"""Calcium transients of a known amplitude, to be added to a real movie."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CELL_SPACING, CELL_RADII = 28, (3, 6)  # in pixels
DECAY_FRAMES = (2, 6)  # the range of the time constant


class Transients(NamedTuple):
    signal: NDArray  # (frames, height, width)
    footprints: NDArray  # (cells, height, width)
    peak_frames: NDArray[np.intp]

    def measure_peaks(self, movie: NDArray) -> NDArray:
        """Return each cell's trace in `movie`, at the frame of its transient's peak."""
        return extract_traces(movie, self.footprints)[range(len(self.footprints)), self.peak_frames]


def extract_traces(movie: NDArray, footprints: NDArray) -> NDArray:
    """Return the least-squares amplitude (cells, frames) of each of `footprints` in `movie`."""
    weights = footprints.reshape(len(footprints), -1)
    return weights @ movie.reshape(len(movie), -1).T / np.square(weights).sum(axis=1)[:, None]


def simulate_transients(movie: NDArray, snr: float, gain: float, seed: int) -> Transients:
    """Return one transient in each of a grid of discs, with an abrupt onset and exponential decay.

    Its peak is `snr` times the noise of the disc's trace in `movie`, from successive differences.
    It has photon noise, with `gain` units per photon.
    """
    rng, (frame_count, *size) = np.random.default_rng(seed), movie.shape
    centers = np.mgrid[*(slice(CELL_SPACING // 2, side - 10, CELL_SPACING) for side in size)]
    centers = centers.reshape(2, -1, 1, 1) + rng.uniform(-4, 4, (2, centers[0].size, 1, 1))
    distances = np.linalg.norm(np.indices(size)[:, None] - centers, axis=0)
    footprints = 1 / (
        1 + np.exp(np.minimum(distances - rng.uniform(*CELL_RADII, centers[0].shape), 50) / 0.8)
    )
    noise_stds = np.diff(extract_traces(movie, footprints)).std(axis=1) / 2**0.5
    peak_frames = rng.integers(2, frame_count - 3, len(footprints))
    ages = np.arange(frame_count)[:, None] - peak_frames
    traces = (ages >= 0) * np.exp(-abs(ages) / rng.uniform(*DECAY_FRAMES, len(footprints)))
    signal = gain * rng.poisson(np.tensordot(snr * noise_stds * traces, footprints, 1) / gain)
    return Transients(signal, footprints, peak_frames)
