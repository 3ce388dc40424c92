"""Detection of invalid pixels: fill values, holes, saturation and padding.

Invalid pixels share a sentinel value, which makes a histogram spike. Clipped noise makes one too,
but its neighbouring pixels are close to the clipped value. A sentinel either differs widely from
its neighbours, or fills regions that end abruptly.
"""

import statistics

import numpy as np
from numpy.typing import NDArray

from denoise.core.frame import Frame

# The difference from a sentinel to its neighbour, over the difference from there to the next pixel.
MIN_JUMP_RATIO = 3.5
MIN_SPIKE_RATIO = 3  # count of a sentinel over the typical count of the adjacent values
MIN_GAP_STEPS = 20  # quantisation steps to the next value, beyond which any count is a spike
# A value with this fraction of the samples may be a sentinel even without a histogram spike.
MIN_REGION_FRACTION = 0.01
MIN_RUN_LENGTH = 8  # consecutive equal pixels, which noise is unlikely to produce
MIN_SENTINEL_SAMPLES = 4  # occurrences of a value that make it a candidate
MAX_SENTINEL_COUNT = 3  # at each end of the intensity range


def mask_invalid_pixels(frame: Frame, *, is_zero_clipped: bool = False) -> Frame:
    """Return `frame` with its invalid pixels masked, or the same object if it has none.

    `is_zero_clipped` states that noise reaches 0 in single channels, as in a demosaiced photograph,
    whose tone curve makes that a jump. Then 0 is invalid only in solid regions of all channels.
    """
    invalid_mask = None
    for channel in range(frame.pixels.shape[2]):
        lines = [axis_lines[..., channel] for axis_lines in frame.sampled_lines]
        for value, is_always_invalid in _find_sentinels(lines):
            matches = frame.pixels[..., channel] == value
            if is_zero_clipped and value == 0:
                matches, is_always_invalid = ~frame.pixels.any(axis=2), False
            invalid_mask = (
                np.zeros(frame.pixels.shape, bool) if invalid_mask is None else invalid_mask
            )
            invalid_mask[..., channel] |= (
                matches if is_always_invalid else select_solid_regions(matches)
            )
    if invalid_mask is None or not invalid_mask.any():
        return frame
    return Frame(
        frame.pixels, invalid_mask if frame.masked is None else invalid_mask | frame.masked
    )


def select_solid_regions(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the pixels of a 2-D `mask` that lie in a fully set 3×3 square, row or column."""
    padded = np.pad(mask, 1, "edge")
    rows = padded[:-2] & padded[1:-1] & padded[2:]
    padded = np.pad(rows[:, :-2] & rows[:, 1:-1] & rows[:, 2:], 1)
    rows = padded[:-2] | padded[1:-1] | padded[2:]
    return (
        rows[:, :-2]
        | rows[:, 1:-1]
        | rows[:, 2:]
        | mask.all(axis=0)
        | mask.all(axis=1, keepdims=True)
    )


def _find_sentinels(lines: list[NDArray]) -> list[tuple[float, bool]]:
    """Return each sentinel in a channel's `lines`, and whether it is invalid as a single pixel."""
    values = np.concatenate([axis_lines.ravel() for axis_lines in lines])
    sentinels: list[tuple[float, bool]] = []
    extremes = np.fmin.reduce(values), np.fmax.reduce(values)
    if np.isfinite(extremes).all() and all(
        np.count_nonzero(values == value) < MIN_SENTINEL_SAMPLES for value in (*extremes, 0)
    ):
        return sentinels
    values = values[np.isfinite(values)]
    sorted_values = np.sort(values)
    if not sorted_values.size:
        return sentinels
    run_starts = np.flatnonzero(np.r_[True, sorted_values[1:] != sorted_values[:-1], True])
    unique_values, counts = sorted_values[run_starts[:-1]], np.diff(run_starts)
    if len(unique_values) <= 2 * MAX_SENTINEL_COUNT:
        return sentinels
    quantization_step = np.diff(
        unique_values[len(unique_values) // 2 - 1 :][:2].astype(np.float64)
    ).item()
    zero_indices = (np.flatnonzero(unique_values[1:-1] == 0) + 1).tolist()
    for candidates in (
        range(MAX_SENTINEL_COUNT),
        range(-1, -1 - MAX_SENTINEL_COUNT, -1),
        zero_indices,
    ):
        for index in candidates:
            is_spike = _is_histogram_spike(unique_values, counts, index, quantization_step)
            if counts[index] < (
                MIN_SENTINEL_SAMPLES if is_spike else MIN_REGION_FRACTION * len(sorted_values)
            ):
                break
            # If other values rarely repeat, a frequent exact zero is padding.
            is_padding = candidates is zero_indices and bool(
                counts[index] > 10 * np.delete(counts, index).max()
            )
            known_sentinels = [value for value, _ in sentinels]
            is_always_invalid = is_padding or _classify_sentinel(
                values, unique_values[index], known_sentinels, quantization_step
            )
            if is_always_invalid is None:
                break
            sentinels.append((unique_values[index], is_always_invalid))
    return sentinels


def _is_histogram_spike(
    unique_values: NDArray, counts: NDArray, index: int, quantization_step: float
) -> bool:
    """Return whether the value at `index` is far from, or far more frequent than, the next ones.

    The next values are the higher ones, or the lower ones if `index` is negative.
    """
    inner_index = index + 1 if index >= 0 else index - 1
    adjacent_counts = counts[inner_index:][:5] if index >= 0 else counts[: inner_index + 1][-5:]
    gap = abs(float(unique_values[inner_index]) - float(unique_values[index]))
    return bool(
        gap > MIN_GAP_STEPS * quantization_step
        or counts[index] >= MIN_SPIKE_RATIO * statistics.median(adjacent_counts.tolist())
    )


def _classify_sentinel(
    values: NDArray, value: float, known_sentinels: list[float], quantization_step: float
) -> bool | None:
    """Return True if `value` is always invalid, False if only in solid regions, None if valid."""
    values = values[~np.isin(values, known_sentinels)] if known_sentinels else values
    matches = values == value
    run_ends = np.flatnonzero(matches[:-MIN_RUN_LENGTH] & ~matches[1 : 1 - MIN_RUN_LENGTH])
    other_count = len(values) - np.count_nonzero(matches)
    # false for a line drawing on a plain background
    is_solid = other_count > 2 * MIN_RUN_LENGTH * len(run_ends)
    if not len(run_ends) or not (is_solid or other_count > len(values) / 2):
        return None
    clear_ends = run_ends[~matches[run_ends + 2]]
    first, second = (values[clear_ends + offset].astype(np.float64) for offset in (1, 2))
    is_jump = abs(first - float(value)) > MIN_JUMP_RATIO * np.maximum(
        abs(second - first), quantization_step
    )
    if len(clear_ends) and is_jump.mean() > 0.5:
        return True
    long_run_ends = run_ends[run_ends >= MIN_RUN_LENGTH]
    long_run_ends = long_run_ends[
        matches[long_run_ends[:, None] - np.arange(MIN_RUN_LENGTH)].all(axis=1)
    ]
    is_abrupt = (
        len(long_run_ends) >= MIN_RUN_LENGTH
        and matches[long_run_ends[:, None] + np.arange(2, MIN_RUN_LENGTH)].mean() < 0.1
    )
    return False if is_abrupt else None
