"""Histograms and piecewise linear functions on one shared grid of knots, `KNOTS`.

Values are in units of the noise standard deviation. Knots are 1/16 apart up to ±16, and their
spacing then doubles with each octave, so the grid resolves faint texture and still covers a bright
star. float32 numbers have the same spacing, so the bit pattern of a value gives its interval index.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from denoise.kernels import jit
from denoise.transforms.checks import check_arrays

Float64Array = NDArray[np.float64]

_UNIFORM_LIMIT = np.float32(16)
_ORIGIN_BITS = int(_UNIFORM_LIMIT.view(np.int32))
# The low bits of float32's 23-bit mantissa; the other 8 bits give 256 intervals per octave.
_FRACTION_BITS = 15
_STEPS_PER_INTERVAL = 1 << _FRACTION_BITS
ZERO_KNOT_INDEX = 16 * 256  # 16 octaves cover a million standard deviations

_knot_bits = (_ORIGIN_BITS + _STEPS_PER_INTERVAL * np.arange(ZERO_KNOT_INDEX + 1)).astype(np.int32)
_nonnegative_knots = (_knot_bits.view(np.float32) - _UNIFORM_LIMIT).astype(np.float64)
KNOTS = np.concatenate([-_nonnegative_knots[:0:-1], _nonnegative_knots])


def compute_histogram(
    values: NDArray, *, unit: float = 1, weights: NDArray | None = None
) -> Float64Array:
    """Return the histogram of `values / unit`, with one count per entry of `KNOTS`.

    Linear binning splits each value's weight (default 1) between its two nearest knots.
    """
    counts, flat_weights = (
        np.zeros(len(KNOTS)),
        _flatten_float32([] if weights is None else weights),
    )
    if weights is not None:
        check_arrays((values.size,), weights=flat_weights)
    _accumulate_counts(_flatten_float32(values), np.float32(1 / unit), flat_weights, counts)
    return counts


def fold_histogram(counts: Float64Array, *, sign: int = 1) -> Float64Array:
    """Return a histogram of magnitudes: the positive half plus `sign` times the negative half."""
    folded = counts[ZERO_KNOT_INDEX:].copy()
    folded[1:] += sign * counts[ZERO_KNOT_INDEX - 1 :: -1]
    return folded


@dataclass(frozen=True)
class PiecewiseLinear:
    """A function that is linear between its knots, a subset of `KNOTS`, and constant outside."""

    knots: Float64Array
    ordinates: Float64Array

    def __call__(
        self, values: NDArray, *, unit: float = 1.0, out: NDArray | None = None
    ) -> NDArray[np.float32]:
        """Return `unit * function(values / unit)` as float32. `out` may alias `values`."""
        table = (unit * np.interp(KNOTS, self.knots, self.ordinates)).astype(np.float32)
        result = np.empty(values.shape, np.float32) if out is None else out
        check_arrays(values.shape, out=result)
        _interpolate_table(
            _flatten_float32(values), np.float32(1 / unit), table, result.reshape(-1)
        )
        return result

    def get_odd_part(self) -> Self:
        """Return the odd part, (f(y) − f(−y)) / 2, which is exactly zero at zero."""
        knots = np.union1d(np.append(self.knots, 0), -self.knots)
        ordinates = np.interp(knots, self.knots, self.ordinates)
        return type(self)(knots, (ordinates - ordinates[::-1]) / 2)


def _flatten_float32(values: NDArray | list) -> NDArray[np.float32]:
    return np.require(values, np.float32, ["C", "W"]).reshape(-1)


@jit.compile_helper
def locate_knot(value: float) -> tuple[int, float]:
    """Return the index of the knot at or below `value`, and the fractional offset to the next."""
    bits = np.float32(abs(np.float32(value)) + _UNIFORM_LIMIT).view(np.int32)
    distance: Any = min(
        (bits & 0x7FFFFFFF) - _ORIGIN_BITS, ZERO_KNOT_INDEX * _STEPS_PER_INTERVAL - 1
    )
    position = ZERO_KNOT_INDEX * _STEPS_PER_INTERVAL + (distance if value >= 0 else -distance)
    fraction = np.float32(position & (_STEPS_PER_INTERVAL - 1)) * np.float32(
        1 / _STEPS_PER_INTERVAL
    )
    return np.uint32(position >> _FRACTION_BITS), fraction  # type: ignore[return-value]


@jit.compile_kernel
def _accumulate_counts(values: NDArray, scale: float, weights: NDArray, counts: NDArray) -> None:
    for index in range(values.size):
        knot_index, fraction = locate_knot(values[index] * scale)
        weight = weights[index] if weights.size else 1.0
        counts[knot_index] += weight - weight * fraction
        counts[knot_index + 1] += weight * fraction


@jit.compile_kernel
def _interpolate_table(values: NDArray, scale: float, table: NDArray, result: NDArray) -> None:
    for index in range(values.size):
        knot_index, fraction = locate_knot(values[index] * scale)
        result[index] = table[knot_index] + fraction * (table[knot_index + 1] - table[knot_index])
