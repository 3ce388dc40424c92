"""Sampling of windows from a frame, and their residual after prediction from neighbouring frames.

Noise is the part that differs between independent observations of one signal. If a frame has
neighbours (other frames, slices or bands), their least-squares combination is subtracted from it.
That cancels shared content, such as a specimen's texture, and has no effect if nothing is shared.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.frame import Frame
from denoise.core.missing import interpolate_missing
from denoise.core.tiling import R2_STEPS

WINDOW_SIZE = 64  # pixels per side
MAX_NORMALIZED_VALUE = 1e7  # the fourth power of a larger value would overflow float32
# A neighbour is a duplicate if its difference from the frame is below this relative amplitude.
DUPLICATE_THRESHOLD = 1e-3
# The residual would show the noise of a neighbour that is this many times fainter, not the frame's.
MAX_GAIN = 3.0


class NormalizedWindows(NamedTuple):
    """Square windows of one frame, as (channels, windows, WINDOW_SIZE, WINDOW_SIZE)."""

    values: NDArray[np.float32]  # (pixel − origin) / scale, with missing samples interpolated
    residual: NDArray[np.float32] | None  # `values` minus their prediction, at equal noise variance
    missing: NDArray[np.bool_] | None
    coefficients: NDArray[np.float64]  # of each neighbour in the prediction
    origin: float
    scale: float
    minimum: float  # the lowest sample value, in the image's units


def select_window_corners(
    frame_size: Sequence[int], max_count: int, shift_index: int = 0
) -> NDArray[np.intp]:
    """Return the top-left corners of up to `max_count` windows, as (windows, 2).

    They form a regular grid. If it does not cover the frame, it is shifted by `shift_index`.
    """
    covering_counts = [-(-length // WINDOW_SIZE) for length in frame_size]
    row_count = min(
        max(round(math.sqrt(max_count * covering_counts[0] / covering_counts[1])), 1),
        covering_counts[0],
        max_count,
    )
    column_count = min(max_count // row_count, covering_counts[1])
    starts = []
    for length, count, covering_count, step in zip(
        frame_size, (row_count, column_count), covering_counts, R2_STEPS, strict=True
    ):
        positions = (np.arange(count) + (0.5 + shift_index * step) % 1) / count
        positions = np.linspace(0, 1, count) if count == covering_count else positions
        starts.append(np.rint(positions * max(length - WINDOW_SIZE, 0)).astype(np.intp))
    return np.stack(np.meshgrid(*starts, indexing="ij"), axis=-1).reshape(-1, 2)


def extract_windows(
    frame: Frame, window_corners: NDArray[np.intp], size: int = WINDOW_SIZE
) -> NDArray[np.floating]:
    """Return the windows at `window_corners`, with NaN for masked or out-of-frame samples."""
    shape = (frame.pixels.shape[2], len(window_corners), size, size)
    windows = np.full(shape, np.nan, np.result_type(frame.pixels, np.float32))
    for index, (top, left) in enumerate(window_corners):
        region = np.s_[max(top, 0) : top + size, max(left, 0) : left + size]
        pixels = frame.pixels[region].transpose(2, 0, 1)
        window = windows[:, index, max(-top, 0) :, max(-left, 0) :]
        window = window[:, : pixels.shape[1], : pixels.shape[2]]
        window[...] = pixels
        if frame.masked is not None:
            np.copyto(window, np.nan, where=frame.masked[region].transpose(2, 0, 1))
    return windows


def normalize_windows(
    pixels: NDArray, neighbors: Sequence[NDArray] = ()
) -> NormalizedWindows | None:
    """Normalise the output of `extract_windows` for a frame and its `neighbors`; None if blank."""
    valid = np.isfinite(pixels)
    subsample = (pixels.ravel() if valid.all() else pixels[valid])[:: 1 + pixels.size // 8192 | 1]
    if not subsample.size:
        return None
    low, origin, high = np.sort(subsample)[
        [subsample.size // 100, subsample.size // 2, -1 - subsample.size // 100]
    ].tolist()
    scale = high - low or float(pixels[valid].max()) - float(pixels[valid].min())
    if not 1e-300 < scale < 1e300:
        return None

    def normalize_values(windows: NDArray, missing: NDArray) -> NDArray[np.float32]:
        with np.errstate(over="ignore", invalid="ignore"):
            working_dtype = windows.dtype if 1e-30 < scale < 1e30 else np.float64
            values = np.subtract(windows, origin, dtype=working_dtype) / scale
        values = values.clip(-MAX_NORMALIZED_VALUE, MAX_NORMALIZED_VALUE, out=values).astype(
            np.float32, copy=False
        )
        return interpolate_missing(values, missing) if missing.any() else values

    missing = ~valid
    # A mostly missing neighbour is replaced by the frame itself, and so ignored as a duplicate.
    neighbors = [
        neighbor if np.isfinite(neighbor).sum() > valid.sum() / 2 else pixels
        for neighbor in neighbors
    ]
    for neighbor in neighbors:
        missing = missing | ~np.isfinite(neighbor)
    values, residual, coefficients = normalize_values(pixels, missing), None, np.zeros(0)
    if neighbors:
        neighbor_values = np.array([normalize_values(neighbor, missing) for neighbor in neighbors])
        coefficients = _fit_prediction(values, neighbor_values)
        residual = subtract_prediction(values, neighbor_values, coefficients)
    return NormalizedWindows(
        values,
        residual,
        missing if missing.any() else None,
        coefficients,
        origin,
        scale,
        float(np.min(pixels, where=valid, initial=np.inf)),
    )


def subtract_prediction(
    values: NDArray, neighbor_values: NDArray, coefficients: NDArray
) -> NDArray[np.float32]:
    """Return `values` minus their prediction, scaled to preserve a common noise variance."""
    weights = coefficients.astype(np.float32)
    return (values - np.einsum("n,n...->...", weights, neighbor_values)) / np.sqrt(
        1 + weights @ weights
    )


def _fit_prediction(values: NDArray, neighbor_values: NDArray) -> NDArray[np.float64]:
    """Return least-squares coefficients, fitted to differences of pixels two steps apart."""
    frames = np.concatenate([values[None], neighbor_values])
    detail = (frames[..., 2::2, 2:] - frames[..., :-2:2, :-2]).reshape(len(frames), -1)
    gram = np.einsum("in,jn->ij", detail, detail, dtype=np.float64)
    powers = np.diag(gram)
    is_distinct = gram[0, 1:] ** 2 < (1 - DUPLICATE_THRESHOLD**2) * powers[0] * powers[1:]
    distinct_indices = 1 + np.flatnonzero(is_distinct & (MAX_GAIN**2 * powers[1:] > powers[0]))
    coefficients = np.zeros(len(frames))
    coefficients[distinct_indices] = np.linalg.lstsq(
        gram[distinct_indices][:, distinct_indices], gram[0, distinct_indices]
    )[0]
    return coefficients[1:]
