"""Pointwise variance-stabilising transforms of one channel, and their unbiased inverses.

A method estimates the mean of the stabilised value z, so the inverse transform inverts E[z | f],
clipping included, rather than z(f) (the exact unbiased inverse of Mäkitalo and Foi 2011).
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from denoise.noise.clipping import ChannelRange
from denoise.noise.model import NoiseCurve, evaluate_curve
from denoise.noise.piecewise import LookupTable, PiecewiseMap

# Values more than this many standard deviations from the typical intensity are not denoised:
# float32 cannot resolve their noise, and their squares would overflow.
MAX_STABILIZED_VALUE = 2.0**18
# A clipped sample represents values beyond the limit. Shifting it outwards by this many standard
# deviations keeps the variance near 1 there. Under correlated noise there is no shift, because it
# would be mistaken for fine detail.
CLIPPED_SHIFT_STDS = 0.6
# The limit, in standard deviations, on the bias that noise gives the mean of z. Shot noise and
# clipping give 0.2; a curve that predicts more than the limit is unreliable.
MAX_BIAS_STDS = 0.6


class Stabilizer(Protocol):
    """A variance-stabilising transform of finite arrays of shape (frames, height, width)."""

    def apply_forward(self, values: NDArray) -> NDArray[np.float32]: ...

    def apply_inverse(
        self, estimate: NDArray, stabilized: NDArray, values: NDArray, out: NDArray
    ) -> None:
        """Write to `out` the intensities that correspond to `estimate`.

        `stabilized` is `apply_forward(values)`, and `estimate` is its denoised version.
        """


@dataclass(frozen=True)
class LinearStabilizer:
    """z = (y − origin) / scale: for constant noise, and for methods that model h themselves."""

    origin: float
    scale: float

    def apply_forward(self, values: NDArray) -> NDArray[np.float32]:
        working_dtype = np.result_type(
            values, np.float32 if 1e-30 < self.scale < 1e30 else np.float64
        )
        with np.errstate(over="ignore"):
            scaled = np.subtract(values, self.origin, dtype=working_dtype, order="C")
            scaled /= self.scale
        return scaled.clip(-(MAX_STABILIZED_VALUE**2), MAX_STABILIZED_VALUE**2, out=scaled).astype(
            np.float32, copy=False
        )

    def apply_inverse(
        self, estimate: NDArray, stabilized: NDArray, values: NDArray, out: NDArray
    ) -> None:
        np.subtract(estimate, stabilized, out=out)
        out *= self.scale
        out += values  # adding only the change preserves precision on a large pedestal


class PiecewiseStabilizer:
    """A piecewise-linear map through (`knots`, `mapped`), and its unbiased inverse."""

    def __init__(
        self, knots: NDArray, mapped: NDArray, curve: NoiseCurve, channel_range: ChannelRange
    ) -> None:
        shift_stds = 0 if channel_range.has_correlated_noise else CLIPPED_SHIFT_STDS
        shifts = shift_stds * (np.gradient(mapped, knots) * evaluate_curve(curve, knots))[[0, -1]]
        # float32 is most precise near 0, so the typical intensity maps to 0.
        mapped = mapped - np.interp(channel_range.typical, knots, mapped)
        distances = np.abs(mapped)
        in_range = distances <= max(MAX_STABILIZED_VALUE, np.sort(distances)[1])
        self.covers_full_range = in_range.all()  # no knot exceeds MAX_STABILIZED_VALUE
        is_clipped_low, is_clipped_high = (
            channel_range.is_clipped_low and in_range[0],
            channel_range.is_clipped_high and in_range[-1],
        )
        end_shifts = (shifts[0] if is_clipped_low else None, shifts[1] if is_clipped_high else None)
        self.map = PiecewiseMap(knots[in_range], mapped[in_range], end_shifts)
        means, self.variances = self.map.compute_moments(curve)
        means = mapped[in_range] + np.clip(means - mapped[in_range], -MAX_BIAS_STDS, MAX_BIAS_STDS)
        self.means = np.maximum.accumulate(means)
        self._inverse_table = LookupTable(self.means, self.map.knots)

    def apply_forward(self, values: NDArray) -> NDArray[np.float32]:
        return self.map(values)

    def apply_inverse(
        self, estimate: NDArray, stabilized: NDArray, values: NDArray, out: NDArray
    ) -> None:
        out[...] = self._inverse_table(estimate)
        if not self.covers_full_range:
            knots = self.map.knots
            np.copyto(out, values, where=(values < knots[0]) | (values > knots[-1]))
