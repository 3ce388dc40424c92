"""pyrtools' steerable pyramid, as in Raphan and Simoncelli: two orientations, periodic edges."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pyrtools.pyramids import SteerablePyramidFreq

from denoise.kernels.thread_pool import ThreadPool
from denoise.transforms import pyramid_filters as filters
from denoise.transforms.pyramid import SIZE_MULTIPLE, pad_symmetric
from denoise.transforms.pyramid_filters import LEVEL_COUNT, PowerSpectrum

DERIVATIVE_ORDER = 1
# The pyrtools library rejects smaller sizes, and is inexact if a pyramid level has an odd size.
_MIN_SIZE = 4 * SIZE_MULTIPLE


class PyrtoolsPyramid:
    """The transform for planes of one shape. Coefficients are `bands`, then the lowpass."""

    bands = filters.list_bands(DERIVATIVE_ORDER)

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = shape
        self._padded_shape = [max(size + -size % SIZE_MULTIPLE, _MIN_SIZE) for size in shape]

    def compute_noise_stds(self, power_spectrum: PowerSpectrum) -> list[float]:
        """Scale a tight frame's noise, because pyrtools' coefficients double at each level."""
        stds = filters.compute_noise_stds(self.shape, power_spectrum, order=DERIVATIVE_ORDER)
        return [std * 2**band.level for band, std in zip(self.bands, stds, strict=True)]

    def analyze(self, plane: NDArray, thread_pool: ThreadPool) -> list[NDArray]:
        self._pyramid = SteerablePyramidFreq(
            pad_symmetric(plane, self._padded_shape), LEVEL_COUNT, DERIVATIVE_ORDER
        )
        return [
            values.astype(np.float32, order="C") for values in self._pyramid.pyr_coeffs.values()
        ]

    def synthesize(self, coefficients: Sequence[NDArray], thread_pool: ThreadPool) -> NDArray:
        """Reconstruct the plane. Call `analyze` first: pyrtools needs the object that it built."""
        stored_bands = self._pyramid.pyr_coeffs
        stored_bands.update(zip(list(stored_bands), coefficients, strict=True))
        return self._pyramid.recon_pyr()[: self.shape[0], : self.shape[1]].astype(np.float32)
