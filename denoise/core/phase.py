"""The smooth phase of complex images, which is removed while their two parts are denoised.

Without it, the real part holds the magnitude with Gaussian noise, and the imaginary part little
else than noise. A plane holds the parts as its two samples.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from denoise.core.image import Image

PHASE_STD = 2.0  # of the Gaussian that smooths the phase, in pixels
MIN_REAL_ENERGY_FRACTION = 0.65  # 0.5 if the phase is random, as in speckle


def to_complex(plane: NDArray) -> NDArray:
    """Return the float `plane` (..., 2) as complex numbers (..., 1)."""
    return np.ascontiguousarray(plane).view(np.result_type(plane, np.complex64))


def to_parts(values: NDArray) -> NDArray:
    """Return the complex `values` (..., 1) as floats (..., 2)."""
    return np.concatenate([values.real, values.imag], axis=-1)


def rotate_plane(plane: NDArray, phasors: NDArray) -> NDArray:
    """Return `plane` times `phasors`. If either part of a pixel is not finite, neither will be."""
    with np.errstate(invalid="ignore"):
        return to_parts(to_complex(plane) * phasors).astype(plane.dtype, copy=False)


def rotate_stds(stds: NDArray, phasors: NDArray) -> NDArray:
    """Return the standard deviations of the parts after `rotate_plane`, if they are independent."""
    return np.hypot(stds * phasors.real, stds[..., ::-1] * phasors.imag)


def restore_phase(result: NDArray, original: NDArray, phasors: NDArray) -> NDArray:
    """Return the `result` for `original` in the original phase. Unchanged pixels stay exact."""
    with np.errstate(invalid="ignore"):
        change = rotate_plane(result - rotate_plane(original, phasors.conj()), phasors)
    return np.where(np.isfinite(change), original + change, original).astype(result.dtype)


def make_phase_reader(image: Image) -> Callable[[int], NDArray] | None:
    """Return a reader of each plane's phase as unit phasors, or None if the phase is not smooth."""
    from scipy import ndimage

    def read_values(plane_index: int) -> NDArray:
        frame = image.read_frame(plane_index)
        missing = frame.find_missing()
        values = to_complex(frame.pixels)[..., 0].astype(complex)
        return values if missing is None else np.where(missing.any(axis=2), 0, values)

    @lru_cache(2)
    def read_phasors(plane_index: int) -> NDArray:
        return _estimate_phasors(read_values(plane_index))[..., None]

    real_energy = total_energy = 0.0
    for plane_index in {image.plane_count * share // 7 for share in (2, 3, 4)}:
        values = read_values(plane_index) * read_phasors(plane_index)[..., 0].conj()
        weights = ndimage.gaussian_filter(abs(values) ** 2, PHASE_STD)  # favours the object
        real_energy += np.sum(weights * values.real**2)
        total_energy += np.sum(weights * abs(values) ** 2)
    return read_phasors if real_energy >= MIN_REAL_ENERGY_FRACTION * total_energy else None


def _estimate_phasors(values: NDArray) -> NDArray:
    """Return the phase of each pixel's neighbours, which its own noise does not affect."""
    from scipy import ndimage

    # Smoothing would cancel a steep ramp, so the mean slope is removed first.
    row_ramp, column_ramp = (
        np.exp(1j * np.angle(np.vdot(lines[:-1], lines[1:])) * np.arange(len(lines)))
        for lines in (values, values.T)
    )
    carrier = np.outer(row_ramp, column_ramp)
    values = values * carrier.conj()
    center_weight = 1 / (2 * np.pi * PHASE_STD**2)
    means = ndimage.gaussian_filter(values, PHASE_STD, mode="constant") - center_weight * values
    magnitudes = abs(means)
    return carrier * np.divide(means, magnitudes, out=np.ones_like(means), where=magnitudes > 0)
