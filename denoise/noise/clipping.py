"""The intensity range of each channel, and detection of noise that was clipped at its ends."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.frame import Frame
from denoise.core.tiling import split_row_bands
from denoise.noise.model import NoiseCurve, evaluate_curve

TARGET_SAMPLE_COUNT = 1 << 17  # approximate; for the typical intensity and the clipping test
EXTREME_VALUE_RATIO = 1e6  # relative to the image's spread, or to the noise at that value
# Clipping makes a histogram spike at the limit. Without clipping, the limit has fewer samples than
# the adjacent band, which is this many standard deviations wide, or at least one quantisation step.
ADJACENT_BAND_STDS = 0.15
# Noise on black is 50% clipped. At a much higher fraction, the other samples are single photons.
MAX_CLIPPED_FRACTION = 0.7
RUN_LENGTH = 16  # consecutive samples whose mean estimates their intensity
# For a unit Gaussian clipped at 0: its mean after clipping, and the fraction that is clipped.
CLIPPED_FRACTION_BY_MEAN = ((0.40, 0.70, 1.08, 1.53, 2.01), (0.5, 0.309, 0.159, 0.067, 0.023))


class ChannelRange(NamedTuple):
    """The range of valid intensities of one channel, and whether either end is clipped."""

    minimum: float
    typical: float
    maximum: float
    is_constant: bool  # such as the empty channel of a two-stain micrograph
    is_clipped_low: bool = False  # the noise was clipped at `minimum`
    is_clipped_high: bool = False  # the sensor or the file saturated at `maximum`
    has_correlated_noise: bool = False  # if so, the stabiliser does not shift clipped samples


def find_channel_ranges(
    frames: Sequence[Frame],
    curves: Sequence[NoiseCurve],
    on_frame_done: Callable[[], None] = lambda: None,
) -> list[ChannelRange] | None:
    """Return each channel's range, or None if no channel varies and there is nothing to denoise."""
    height, width, channel_count = frames[0].pixels.shape
    # The stride is odd, to sample both fields of an interlaced video.
    stride = 1 + len(frames) * height * width // TARGET_SAMPLE_COUNT | 1
    frame_ranges, sampled_rows = [], []
    for frame in frames:
        frame_ranges.append(frame.channel_ranges)
        sampled_rows.append(
            frame.get_values((slice(None, None, stride), slice(None))).reshape(-1, channel_count)
        )
        on_frame_done()
    minima, maxima = np.min(frame_ranges, axis=0)[:, 0], np.max(frame_ranges, axis=0)[:, 1]
    if not minima.min() < maxima.max():
        return None
    channel_ranges = []
    for curve, values, low, high in zip(
        curves, np.concatenate(sampled_rows).T, minima.tolist(), maxima.tolist(), strict=True
    ):
        values = values if (valid := values == values).all() else values[valid]
        subsample = (
            np.sort(values[:: 1 + values.size // 1024])
            if values.size
            else minima.min(keepdims=True)
        )
        typical = float(subsample[subsample.size // 2])
        # One channel may saturate below the others, as green does before white balance.
        is_clipped_low, is_clipped_high = (
            low < high and _is_clipped(values, limit, curve) for limit in (low, high)
        )
        limits = (
            low if is_clipped_low else float(minima.min()),
            high if is_clipped_high else float(maxima.max()),
        )
        channel_ranges.append(
            ChannelRange(
                limits[0], typical, limits[1], not low < high, is_clipped_low, is_clipped_high
            )
        )
    return channel_ranges


def extend_channel_range(sampled: ChannelRange, block: ChannelRange) -> ChannelRange:
    """Return the range of a sample of an image, extended to cover one `block` of that image."""
    low_end = block if block.minimum < sampled.minimum else sampled
    high_end = block if block.maximum > sampled.maximum else sampled
    return sampled._replace(
        minimum=low_end.minimum,
        maximum=high_end.maximum,
        is_constant=sampled.is_constant and block.is_constant,
        is_clipped_low=low_end.is_clipped_low,
        is_clipped_high=high_end.is_clipped_high,
    )


def pool_channel_ranges(
    channel_ranges: Sequence[ChannelRange], color_indices: NDArray
) -> list[ChannelRange]:
    """Give one range to all channels with the same colour index, such as a mosaic's greens."""

    def pool_color(color_index: int) -> ChannelRange:
        minima, typical, maxima, is_constant, is_clipped_low, is_clipped_high, _ = np.array(
            channel_ranges
        )[color_indices == color_index].T
        intensities = float(minima.min()), float(np.median(typical)), float(maxima.max())
        return ChannelRange(
            *intensities,
            bool(is_constant.all()),
            bool(is_clipped_low.any()),
            bool(is_clipped_high.any()),
        )

    pooled_ranges = list(map(pool_color, range(color_indices.max() + 1)))
    return [pooled_ranges[color_index] for color_index in color_indices]


def mask_extreme_values(frame: Frame, curve: NoiseCurve) -> Frame:
    """Return `frame` with a mask on values too extreme to share float32 with the other pixels."""
    low, high = frame.get_valid_range()
    if low > high or (high - low) / EXTREME_VALUE_RATIO <= evaluate_curve(curve, (low, high)).min():
        return frame
    subsample = frame.sampled_lines[0].ravel()[::7]
    if not (subsample := subsample[subsample == subsample].astype(np.float64)).size:
        return frame
    typical = np.partition(subsample, subsample.size // 2)[subsample.size // 2]
    spread = max(
        np.partition(abs(subsample - typical), subsample.size // 2)[subsample.size // 2],
        float(evaluate_curve(curve, typical)),
    )

    def is_extreme(values: NDArray) -> NDArray[np.bool_]:
        values = np.where(np.isfinite(values), values, typical)
        return np.abs(values - typical) / EXTREME_VALUE_RATIO > np.maximum(
            spread, evaluate_curve(curve, values)
        )

    if not (spread and is_extreme(np.array(frame.get_valid_range())).any()):
        return frame
    extreme_mask = np.concatenate(
        [is_extreme(frame.pixels[rows]) for rows in split_row_bands(frame.pixels)]
    )
    return Frame(
        frame.pixels, extreme_mask if frame.masked is None else extreme_mask | frame.masked
    )


def _is_clipped(values: NDArray, limit: float, curve: NoiseCurve) -> bool:
    """Return whether `values` have the histogram spike at `limit` that clipping would cause."""
    spike_count = np.count_nonzero(values == limit)
    if spike_count < 8 or spike_count == values.size:
        return False
    std = float(evaluate_curve(curve, limit))
    distances = np.abs(values.astype(np.float64) - limit)
    step = distances[distances > 0].min()
    if step > std / 2:  # the spike is zero photon counts, or the black of a noiseless image
        return False
    adjacent_count = (
        np.count_nonzero(distances <= max(ADJACENT_BAND_STDS * std, 1.01 * step)) - spike_count
    )
    if spike_count <= adjacent_count + 3 * np.sqrt(adjacent_count):
        return False
    # An overestimated `curve` predicts more clipping than occurs. Correcting for that would darken
    # the shadows.
    runs = distances[: distances.size // RUN_LENGTH * RUN_LENGTH].reshape(-1, RUN_LENGTH)
    runs_near_limit = runs[runs.any(axis=1) & (runs.mean(axis=1) < 2 * std)]
    if (
        limit <= values.min()
        and runs_near_limit.size
        and np.mean(runs_near_limit == 0) > MAX_CLIPPED_FRACTION
    ):
        return False
    expected_fractions = np.interp(
        runs.mean(axis=1) / std, *CLIPPED_FRACTION_BY_MEAN, left=0, right=0
    )
    return bool(
        np.count_nonzero(runs[expected_fractions > 0] == 0)
        >= 0.6 * RUN_LENGTH * expected_fractions.sum()
    )


def resample_clipped_values(
    noisy: NDArray,
    denoised: NDArray,
    curve: NoiseCurve,
    channel_range: ChannelRange,
    quantization_step: float,
    rng: np.random.Generator,
) -> None:
    """Replace each clipped sample of `noisy`, in place, by a draw of its value before clipping.

    The draw is conditional on the intensity in `denoised`. `quantization_step` is the step to which
    the samples were rounded, or 0.
    """
    for is_clipped, limit, sign in (
        (channel_range.is_clipped_low, channel_range.minimum, -1),
        (channel_range.is_clipped_high, channel_range.maximum, 1),
    ):
        if is_clipped and (clipped_mask := noisy == limit).any():
            intensity = denoised[clipped_mask].astype(np.float64)
            std = evaluate_curve(curve, intensity)
            limit_z_score = np.divide(
                sign * (limit - intensity) - quantization_step / 2,
                std,
                out=np.zeros_like(std),
                where=std > 0,
            )
            noisy[clipped_mask] = intensity + sign * std * _draw_normal_tail(
                np.maximum(limit_z_score, -0.5), rng
            )


def _draw_normal_tail(lower_bounds: NDArray, rng: np.random.Generator) -> NDArray:
    """Draw unit normals above `lower_bounds`, by rejection from an exponential (Robert 1995)."""
    rate = (lower_bounds + np.hypot(lower_bounds, 2)) / 2
    draws = np.empty_like(lower_bounds)
    pending = np.arange(lower_bounds.size)
    while pending.size:
        draws[pending] = (
            lower_bounds[pending] + rng.standard_exponential(pending.size) / rate[pending]
        )
        pending = pending[
            (draws[pending] - rate[pending]) ** 2 > 2 * rng.standard_exponential(pending.size)
        ]
    return draws
