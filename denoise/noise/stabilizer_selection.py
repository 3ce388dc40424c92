"""Selection of the transform z = ∫ dy / h(y) that gives a channel's noise unit variance."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from denoise.noise.clipping import ChannelRange
from denoise.noise.model import (
    NoiseCurve,
    ParametricNoiseCurve,
    TabulatedNoiseCurve,
    evaluate_curve,
)
from denoise.noise.stabilizers import (
    MAX_STABILIZED_VALUE,
    LinearStabilizer,
    PiecewiseStabilizer,
    Stabilizer,
)

# Counts added under the square root. Anscombe's 3/8 gives a more uniform variance, but loses more
# signal.
ANSCOMBE_OFFSET = 0.6
# With fewer photons than this in the darkest pixels, `LowCountStabilizer` is used.
LOW_COUNT_THRESHOLD = 2
STRONG_SPECKLE_THRESHOLD = 0.2  # from this value up, `SpeckleStabilizer` is used
MAX_CURVE_SLOPE = 0.5  # of an estimated curve; a steeper rise comes from stars or edges


def create_stabilizer(curve: NoiseCurve, channel_range: ChannelRange) -> Stabilizer | None:
    """Return the stabiliser that suits `curve` over `channel_range`, or None if the noise is 0."""
    if isinstance(curve, ParametricNoiseCurve) and not (curve.gain or curve.speckle):
        return (
            add_clipping_correction(
                curve, channel_range, LinearStabilizer(channel_range.typical, curve.sigma)
            )
            if curve.sigma
            else None
        )
    if isinstance(curve, TabulatedNoiseCurve):
        slope_bounds = curve.stds + MAX_CURVE_SLOPE * np.abs(
            curve.intensities[:, None] - curve.intensities
        )
        curve = TabulatedNoiseCurve(curve.intensities, slope_bounds.min(axis=1))
    knots = _select_knots(curve, channel_range)
    stds = evaluate_curve(curve, (knots[1:] + knots[:-1]) / 2)
    if not stds.any():
        return None
    if np.ptp(stds) == 0:
        return add_clipping_correction(
            curve, channel_range, LinearStabilizer(channel_range.typical, float(stds[0]))
        )
    gains = (
        np.full_like(stds, curve.gain)
        if isinstance(curve, ParametricNoiseCurve)
        else _compute_local_gains(curve, knots)
    )
    stds = np.hypot(stds, np.sqrt(ANSCOMBE_OFFSET) * gains)
    stds = np.where(stds > 0, stds, stds[stds > 0].min())
    mapped = np.concatenate(
        [[0], np.cumsum(np.minimum(np.diff(knots) / stds, 2 * MAX_STABILIZED_VALUE))]
    )
    piecewise = PiecewiseStabilizer(knots, mapped, curve, channel_range)
    if not piecewise.covers_full_range:
        return piecewise
    if isinstance(curve, TabulatedNoiseCurve):
        if channel_range.typical - channel_range.minimum > evaluate_curve(
            curve, channel_range.typical
        ):
            return piecewise
        from denoise.noise.local_stabilizers import FluxPreservingStabilizer

        return FluxPreservingStabilizer(piecewise)
    darkest_index = np.argmax(gains > 0)
    if _estimate_speckle(curve, channel_range) >= STRONG_SPECKLE_THRESHOLD and not (
        channel_range.is_clipped_low or channel_range.is_clipped_high
    ):
        from denoise.noise.local_stabilizers import SpeckleStabilizer

        return SpeckleStabilizer(knots, mapped)
    if (
        stds[darkest_index] ** 2
        < (LOW_COUNT_THRESHOLD + ANSCOMBE_OFFSET) * gains[darkest_index] ** 2
    ):
        from denoise.noise.local_stabilizers import LowCountStabilizer

        return LowCountStabilizer(piecewise)
    return piecewise


def add_clipping_correction(
    curve: NoiseCurve, channel_range: ChannelRange, linear: LinearStabilizer
) -> Stabilizer:
    """Return `linear`, or if the range is clipped, the same map with an unbiased inverse."""
    if not (channel_range.is_clipped_low or channel_range.is_clipped_high):
        return linear
    knots = _select_knots(curve, channel_range)
    return PiecewiseStabilizer(knots, (knots - linear.origin) / linear.scale, curve, channel_range)


def _compute_local_gains(curve: NoiseCurve, knots: NDArray) -> NDArray:
    """Return the slope of the variance between `knots`, which is the effective gain."""
    stds = evaluate_curve(curve, knots)
    return np.minimum(np.abs(np.diff(stds**2) / np.diff(knots)), stds.max())


def _estimate_speckle(curve: NoiseCurve, channel_range: ChannelRange) -> float:
    """Return C in h² = S² + G·f + (C·f)², from the curvature of h² above the typical intensity."""
    if (spacing := (channel_range.maximum - channel_range.typical) / 2) <= 0:
        return 0
    low, middle, high = (
        evaluate_curve(curve, channel_range.typical + spacing * np.arange(3)) / spacing
    ) ** 2
    return float(np.sqrt(max(low - 2 * middle + high, 0) / 2))


def _select_knots(curve: NoiseCurve, channel_range: ChannelRange) -> NDArray:
    """Return knots over `channel_range`, denser where h curves most and at typical intensities."""
    low, high = channel_range.minimum, channel_range.maximum
    knots: list[ArrayLike] = [np.linspace(low, high, 257)]
    if not isinstance(curve, ParametricNoiseCurve) or curve.gain or curve.speckle:
        black_level = np.clip(
            curve.offset if isinstance(curve, ParametricNoiseCurve) else 0, low, high
        )
        min_spacing = 1e-4 * (
            abs(channel_range.typical - black_level)
            or min(high - low, float(evaluate_curve(curve, high)))
            or 1
        )
        knots += [
            black_level + sign * np.geomspace(min_spacing, high - low, 160) for sign in (-1, 1)
        ] + [[black_level]]
    elif high - low > 64 * curve.sigma:
        steps = curve.sigma * np.geomspace(0.1, (high - low) / curve.sigma, 128)
        knots += [low + steps, high - steps, [channel_range.typical]]
    sorted_knots = np.unique(np.clip(np.concatenate(knots), low, high))
    is_distinct = np.diff(sorted_knots) > 1e-9 * np.abs(sorted_knots[1:])
    return np.concatenate([[low], sorted_knots[1:-1][is_distinct[:-1] & is_distinct[1:]], [high]])
