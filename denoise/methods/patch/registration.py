"""Rigid subpixel registration of a long sequence to its mean, for eigen-images.

Flow links only adjacent frames, so its errors would accumulate over hundreds of them.
"""

from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from denoise.core.tiling import split_row_bands
from denoise.kernels.resample import make_gaussian_filter, resample_planes
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.patch.subpixel import PHASE_COUNT, build_shift_matrices

MIN_FRAME_COUNT = 41  # trajectories already span much of a shorter sequence
TEMPLATE_DECAY = 0.8  # the fraction of the running template that is kept at each frame
MIN_SHIFT_Z_SCORE = 1.0  # standard deviations by which a new shift must outscore the previous one
BAND_PASS_SIGMAS = (0.8, 3.0)  # of the difference of Gaussians that extracts a frame's detail
REFINEMENT_COUNT = 2
MIN_RMS_SHIFT = 0.1  # in pixels; eigen-images absorb smaller shifts
# Registration is used if it leaves less than this fraction of the pilot's temporal variance.
MAX_VARIANCE_RATIO = 0.8


@dataclass(frozen=True)
class Registration:
    """The invertible shift of each frame. Whole pixels wrap around the edges."""

    shifts: NDArray[np.intp] | None = None  # (frames, 2), in 1 / PHASE_COUNT pixels

    def align(self, frames: NDArray) -> NDArray:
        """Return `frames` (frames, ..., height, width), moved to the position of their mean."""
        return self._shift_frames(frames, is_inverse=False)

    def restore(self, frames: NDArray) -> NDArray:
        """Return aligned `frames`, moved back to their own positions."""
        return self._shift_frames(frames, is_inverse=True)

    def _shift_frames(self, frames: NDArray, *, is_inverse: bool) -> NDArray:
        if self.shifts is None:
            return frames
        tables = [build_shift_matrices(side) for side in frames.shape[-2:]]
        vertical, horizontal = (
            (np.linalg.inv(table) if is_inverse else table).astype(np.float32) for table in tables
        )
        result = np.empty_like(frames)
        for frame, out, shift in zip(frames, result, self.shifts, strict=True):
            pixels, (row_phase, column_phase) = np.divmod(shift + PHASE_COUNT // 2, PHASE_COUNT)
            frame = np.roll(frame, pixels, (-2, -1)) if is_inverse else frame
            mean = frame.mean()  # is subtracted for precision
            frame = vertical[row_phase] @ (frame - mean) @ horizontal[column_phase].T + mean
            out[...] = frame if is_inverse else np.roll(frame, -pixels, (-2, -1))
        return result


def register_frames(
    noisy: NDArray, pilot: NDArray, covariance: NDArray, thread_pool: ThreadPool
) -> Registration:
    """Return the registration of `noisy` (frames, height, width), or the identity."""
    if len(noisy) < MIN_FRAME_COUNT:
        return Registration()
    pixels = _estimate_integer_shifts(noisy, covariance, thread_pool)
    shifts = PHASE_COUNT * (pixels - np.median(pixels, axis=0).astype(np.intp))
    for _ in range(REFINEMENT_COUNT):
        offsets = _estimate_offsets(Registration(shifts if shifts.any() else None).align(noisy))
        shifts += np.rint(PHASE_COUNT * offsets).astype(np.intp)
        if np.sqrt(np.mean(np.square(shifts))) < MIN_RMS_SHIFT * PHASE_COUNT:
            return Registration()
    # The median over pixels ignores the wrapped borders.
    before, after = (
        np.median(_extract_detail(frames).var(axis=0))
        for frames in (pilot, Registration(shifts).align(pilot))
    )
    return Registration(shifts if after < MAX_VARIANCE_RATIO * before else None)


def _extract_detail(frames: NDArray) -> NDArray:
    narrow, wide = (
        resample_planes(frames, make_gaussian_filter(sigma)) for sigma in BAND_PASS_SIGMAS
    )
    return narrow - wide


def _estimate_offsets(frames: NDArray) -> NDArray:
    """Return each frame's offset (frames, 2) from their mean, by one Lucas-Kanade step.

    The gradient comes from the frames of the other parity, whose noise is independent.
    """
    offsets, interior = np.empty((len(frames), 2)), np.s_[..., 3:-3, 3:-3]
    mean, blur_filter = frames.mean(axis=0), make_gaussian_filter(BAND_PASS_SIGMAS[0])
    gradients = [
        np.array(np.gradient(resample_planes(frames[parity::2].mean(axis=0), blur_filter)))
        for parity in range(2)
    ]
    first, second = (gradient[interior].reshape(2, -1) for gradient in gradients)
    normal_matrix = (first @ second.T + second @ first.T) / 2
    # Damping by the gradients' noise leaves a scene without detail where it is.
    normal_matrix += np.eye(2) * (np.square(first - second).sum() / 8 + 1e-6)
    differences = resample_planes(mean - frames, blur_filter)[interior].reshape(len(frames), -1)
    for parity, gradient in enumerate((second, first)):
        centered = gradient - gradient.mean(axis=1, keepdims=True)
        offsets[parity::2] = differences[parity::2] @ centered.T @ np.linalg.pinv(normal_matrix)
    return np.nan_to_num(offsets).clip(-1, 1)


def _estimate_integer_shifts(
    frames: NDArray[np.float32], covariance: NDArray, thread_pool: ThreadPool
) -> NDArray[np.intp]:
    """Return the integer shift (frames, 2) of each of `frames` relative to the first, in pixels.

    Each frame is cross-correlated with a running mean of the preceding aligned frames, which is
    less noisy than one frame.
    """
    size = np.array(frames.shape[1:])
    squared_frequencies = np.add.outer(np.fft.fftfreq(size[0]) ** 2, np.fft.rfftfreq(size[1]) ** 2)
    narrow, wide = (
        np.exp(-2 * (np.pi * sigma) ** 2 * squared_frequencies) for sigma in BAND_PASS_SIGMAS
    )
    band_pass = (narrow - wide).astype(np.float32)
    taper = np.outer(*(np.minimum(4 * np.hanning(side), 1) for side in size)).astype(np.float32)
    phase_ramps = (
        2j * np.pi * np.fft.fftfreq(size[0])[:, None],
        2j * np.pi * np.fft.rfftfreq(size[1]),
    )
    frame_shifts = np.zeros((len(frames), 2), np.intp)

    def compute_spectra(frame_slice: slice) -> NDArray:
        batch = frames[frame_slice]
        return np.fft.rfft2((batch - batch.mean(axis=(1, 2), keepdims=True)) * taper) * band_pass

    template, *spectra = chain(*thread_pool.map(compute_spectra, split_row_bands(frames)))
    for frame_index, spectrum in enumerate(spectra, 1):
        scores = np.fft.irfft2(spectrum * template.conj(), tuple(size))
        best_shift, previous_shift = (
            np.array(np.unravel_index(scores.argmax(), scores.shape)),
            frame_shifts[frame_index - 1],
        )
        frame_shifts[frame_index] = previous_shift
        if (best_shift != previous_shift).any():
            # The noise in the score difference of two shifts grows with the difference between the
            # shifted templates.
            autocorrelation = np.fft.irfft2(abs(template * band_pass) ** 2, tuple(size))
            score_std = np.sqrt(
                2
                * covariance.sum()
                * max(
                    autocorrelation[0, 0] - autocorrelation[*(best_shift - previous_shift) % size],
                    0,
                )
            )
            is_near = abs((best_shift - previous_shift + size // 2) % size - size // 2).max() <= 2
            is_plausible = is_near or scores[*best_shift] > 5 * scores.std()
            if (
                is_plausible
                and scores[*best_shift] - scores[*previous_shift] > MIN_SHIFT_Z_SCORE * score_std
            ):
                frame_shifts[frame_index] = best_shift
        vertical_phase, horizontal_phase = (
            np.exp(ramp * shift).astype(np.complex64)
            for ramp, shift in zip(phase_ramps, frame_shifts[frame_index], strict=True)
        )
        template = TEMPLATE_DECAY * template + spectrum * (
            (1 - TEMPLATE_DECAY) * vertical_phase * horizontal_phase
        )
    return (frame_shifts + size // 2) % size - size // 2
