"""A steerable pyramid of four orientations, with mirrored edges, exact for any size.

It equals the Fourier-domain pyramid of the image extended by its three reflections, but costs no
more than the image alone. A mirrored image is a sum of cosines, and a filter that is odd along one
axis turns them into sines, so the DCT and DST replace the FFT. The pyramid is a tight frame.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from denoise.kernels.thread_pool import ThreadPool
from denoise.transforms import pyramid_filters as filters
from denoise.transforms.pyramid_filters import LEVEL_COUNT, PowerSpectrum

DERIVATIVE_ORDER = 3  # the orientation count is one more than this
SIZE_MULTIPLE = 2**LEVEL_COUNT  # makes neighbouring tiles subsample the same pixels
_MIN_PADDED_SIZE = 128  # a shorter axis is fast at any length, and padding would distort its noise


@dataclass(frozen=True)
class _Filter:
    """A frequency response that is even along both axes, or odd along just one."""

    response: NDArray
    odd_axis: int | None = None

    def analyze(self, spectrum: NDArray, out: NDArray) -> NDArray:
        """Compute the band's coefficients in `out`, which must hold zeros."""
        spectrum_slices, band_slices = self._get_frequency_slices()
        np.multiply(spectrum[spectrum_slices], self.response[spectrum_slices], out=out[band_slices])
        return self._transform_axes(out, fft.idct, fft.idst)

    def synthesize(self, values: NDArray) -> tuple[tuple[slice, ...], NDArray]:
        """Return slices of the spectrum, and the contribution of the band's `values` to them."""
        spectrum_slices, band_slices = self._get_frequency_slices()
        values = self._transform_axes(values, fft.dct, fft.dst)[band_slices]
        values *= self.response[spectrum_slices]
        return spectrum_slices, values

    def _transform_axes(
        self, values: NDArray, even_transform: Callable, odd_transform: Callable
    ) -> NDArray:
        for axis in (0, 1):
            axis_transform = odd_transform if axis == self.odd_axis else even_transform
            values = axis_transform(values, axis=axis, norm="ortho", overwrite_x=True)
        return values

    def _get_frequency_slices(self) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        """Match the spectrum's frequencies to the band's: a DST starts from 1, a DCT from 0."""
        axes = [(int(axis == self.odd_axis), size) for axis, size in enumerate(self.response.shape)]
        return (
            tuple(slice(start, size) for start, size in axes),
            tuple(slice(size - start) for start, size in axes),
        )


class SteerablePyramid:
    """The transform for planes of one shape. Coefficients are `bands`, then the lowpass."""

    bands = filters.list_bands(DERIVATIVE_ORDER)

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = shape
        self._padded_shape = (_get_fast_size(shape[0]), _get_fast_size(shape[1]))
        self._filters = _build_filters(self._padded_shape)

    def compute_noise_stds(self, power_spectrum: PowerSpectrum) -> list[float]:
        """Return the standard deviation in each of `bands` of noise with `power_spectrum`."""
        return filters.compute_noise_stds(
            self._padded_shape, power_spectrum, order=DERIVATIVE_ORDER
        )

    def analyze(self, plane: NDArray, thread_pool: ThreadPool) -> list[NDArray]:
        """Return one 2-D coefficient array for each of `bands`, then the lowpass."""
        spectrum = fft.dctn(
            pad_symmetric(plane, self._padded_shape), norm="ortho", overwrite_x=True
        )
        # All bands share one allocation, because separate ones cost far more page faults.
        end_offsets = np.cumsum([band_filter.response.size for band_filter in self._filters])
        buffers = np.split(np.zeros(end_offsets[-1], np.float32), end_offsets[:-1])

        def analyze_band(index: int) -> NDArray:
            band_filter = self._filters[index]
            return band_filter.analyze(spectrum, buffers[index].reshape(band_filter.response.shape))

        coefficients = thread_pool.map(analyze_band, range(len(buffers)))
        _mix_diagonal_bands(coefficients)
        return coefficients

    def synthesize(self, coefficients: Sequence[NDArray], thread_pool: ThreadPool) -> NDArray:
        """Reconstruct the plane. `coefficients` is overwritten."""
        _mix_diagonal_bands(coefficients)
        filter_band_pairs = zip(self._filters, coefficients, strict=True)
        spectrum = np.zeros(self._padded_shape, np.float32)
        for window, values in thread_pool.map(
            lambda pair: pair[0].synthesize(pair[1]), filter_band_pairs
        ):
            spectrum[window] += values
        return fft.idctn(spectrum, norm="ortho", overwrite_x=True)[: self.shape[0], : self.shape[1]]


def pad_symmetric(plane: NDArray, shape: Sequence[int]) -> NDArray:
    """Return a copy of `plane`, padded to `shape` by reflection at the bottom and right."""
    return np.pad(
        plane, [(0, pad_width) for pad_width in np.subtract(shape, plane.shape)], "symmetric"
    )


def _get_fast_size(size: int) -> int:
    if size < _MIN_PADDED_SIZE:
        return size
    return SIZE_MULTIPLE * fft.next_fast_len(math.ceil(size / SIZE_MULTIPLE))


def _mix_diagonal_bands(coefficients: Sequence[NDArray]) -> None:
    """Replace two bands, each odd along one axis, by their sum and difference: 45° and 135°.

    This works in place, and is its own inverse up to a factor that the filters include.
    """
    for first_band, second_band in zip(
        coefficients[2 :: DERIVATIVE_ORDER + 1],
        coefficients[4 :: DERIVATIVE_ORDER + 1],
        strict=True,
    ):
        first_band += second_band
        second_band *= -2
        second_band += first_band


@functools.lru_cache(maxsize=4)  # enough for the shapes of a large image's tiles
def _build_filters(shape: tuple[int, int]) -> list[_Filter]:
    grids = [
        filters.to_polar(*(filters.compute_frequencies(size, level) for size in shape))
        for level in range(LEVEL_COUNT + 1)
    ]
    band_filters = [_Filter(filters.compute_highpass(grids[0][0]))]
    for level, (octaves, cosine, sine) in enumerate(grids[:-1]):
        radial = -filters.compute_bandpass(octaves, level)  # the sign of a third derivative's phase
        response_0, response_45, response_90, response_135 = (
            radial
            * filters.compute_angular_response(
                cosine, sine, degrees=degrees, order=DERIVATIVE_ORDER
            )
            for degrees in (0, 45, 90, 135)
        )
        band_filters += [
            _Filter(response_0, odd_axis=1),
            _Filter((response_45 + response_135) / 2, odd_axis=0),
            _Filter(response_90, odd_axis=0),
            _Filter((response_45 - response_135) / 2, odd_axis=1),
        ]
    return [*band_filters, _Filter(filters.compute_lowpass(grids[-1][0]))]
