"""The filters of the steerable pyramid (Simoncelli and Freeman 1995), and the noise they pass.

Frequencies are fractions of the Nyquist frequency. The squares of all the filters sum to 1.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LEVEL_COUNT = 4
_NOISE_GRID_SIZE = 32  # frequencies per axis over which a band's noise power is averaged

# Maps vertical and horizontal frequencies, in radians per pixel, to the power at each pair.
type PowerSpectrum = Callable[[NDArray, NDArray], NDArray]


class Band(NamedTuple):
    """Level 0 is the finest. The highpass is at level 0 too, and has no orientation."""

    level: int
    degrees: int | None  # the direction of its frequencies: 0 responds to vertical edges

    def __str__(self) -> str:
        return "highpass" if self.degrees is None else f"level {self.level}, {self.degrees}°"


def list_bands(order: int) -> list[Band]:
    """List the highpass, then each level's `order + 1` orientations."""
    directions = range(0, 180, 180 // (order + 1))
    return [
        Band(0, None),
        *(Band(level, angle) for level in range(LEVEL_COUNT) for angle in directions),
    ]


def compute_frequencies(size: int, level: int) -> NDArray:
    """Return the frequencies of a DCT of `size` points that remain at pyramid level `level`."""
    return np.arange(math.ceil(size / 2**level), dtype=np.float32) / size


def to_polar(rows: NDArray, columns: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Return each frequency's radius, in octaves above half Nyquist, and its cosine and sine."""
    radius = np.sqrt(rows[:, None] ** 2 + columns**2 + 1e-30)
    return np.log2(radius) + 1, columns / radius, rows[:, None] / radius


def compute_highpass(octaves: NDArray) -> NDArray:
    return np.sin(math.pi / 2 * np.clip(octaves, 0, 1))


def compute_bandpass(octaves: NDArray, level: int) -> NDArray:
    return compute_highpass(1 - np.abs(octaves + level))


def compute_lowpass(octaves: NDArray) -> NDArray:
    return compute_highpass(1 - LEVEL_COUNT - octaves)


def compute_angular_response(
    cosine: NDArray, sine: NDArray, *, degrees: float, order: int
) -> NDArray:
    """Return the angular response: the cosine of the angle from `degrees`, to the power `order`."""
    projection = cosine * math.cos(math.radians(degrees)) + sine * math.sin(math.radians(degrees))
    gain = 2**order / math.sqrt((order + 1) * math.comb(2 * order, order))
    return math.prod([projection] * order, start=gain)  # numpy's ** is slow on negative numbers


def compute_noise_stds(
    shape: tuple[int, int], power_spectrum: PowerSpectrum, *, order: int
) -> list[float]:
    """Return the noise standard deviation in each of `list_bands(order)`, for a tight frame."""
    powers = [
        power_spectrum(*(math.pi * axis for axis in _build_noise_grid(shape, level)))
        for level in range(LEVEL_COUNT)
    ]
    return [
        math.sqrt(np.mean(response * powers[band.level]))
        for band, response in zip(
            list_bands(order), _compute_squared_responses(shape, order), strict=True
        )
    ]


def _build_noise_grid(shape: tuple[int, int], level: int) -> tuple[NDArray, NDArray]:
    """Sample half the frequency plane. A short axis has few frequencies, so all are taken."""
    midpoints = (np.arange(_NOISE_GRID_SIZE) + 0.5) / (_NOISE_GRID_SIZE * 2**level)
    rows, columns = (min(midpoints, compute_frequencies(size, level), key=len) for size in shape)
    return rows, np.append(-columns, columns)


@functools.lru_cache(maxsize=16)
def _compute_squared_responses(shape: tuple[int, int], order: int) -> list[NDArray]:
    grids = [to_polar(*_build_noise_grid(shape, level)) for level in range(LEVEL_COUNT)]
    responses = [compute_highpass(grids[0][0])]
    for level, degrees in list_bands(order)[1:]:
        octaves, cosine, sine = grids[level]
        angular_response = compute_angular_response(cosine, sine, degrees=degrees or 0, order=order)
        responses.append(compute_bandpass(octaves, level) * angular_response)
    return [response**2 for response in responses]
