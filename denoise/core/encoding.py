"""The mapping between a file's samples and physical values. All rounding and clipping is here."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# float32's 24 bits don't resolve steps below this fraction of the largest value accurately.
FLOAT32_RESOLUTION = 2.0**-20


@dataclass(frozen=True)
class SampleEncoding:
    """A sample dtype and its mapping to values: value = zero + scale × sample."""

    dtype: np.dtype
    scale: float = 1.0
    zero: float = 0.0
    maximum: int | None = None  # the largest sample, if the file declares less than the type's
    no_data: float | None = None  # the sample that marks missing data
    color_key: tuple[int, ...] | None = None  # the colour that marks a transparent pixel

    @property
    def is_scaled(self) -> bool:
        return (self.scale, self.zero) != (1, 0)

    @property
    def limits(self) -> tuple[float, float]:
        """The minimum and maximum sample."""
        if self.dtype.kind == "f":
            return float(np.finfo(self.dtype).min), float(np.finfo(self.dtype).max)
        return np.iinfo(self.dtype).min, self.maximum or np.iinfo(self.dtype).max

    @property
    def peak(self) -> float | None:
        """The declared largest value; float, signed and scaled data have none."""
        return self.limits[1] if self.dtype.kind == "u" and not self.is_scaled else None

    @property
    def step(self) -> float | None:
        """The quantisation step in value units; None for floats."""
        return None if self.dtype.kind == "f" else abs(self.scale)

    @property
    def value_dtype(self) -> np.dtype:
        """The dtype that `decode` returns."""
        if not self.is_scaled:
            return np.promote_types(self.dtype, "float32") if self.dtype.kind == "f" else self.dtype
        if self.dtype.kind == "f":
            return np.dtype("float64")
        max_magnitude = abs(self.zero) + abs(self.scale) * self.limits[1]
        return np.dtype(
            "float32" if abs(self.scale) > max_magnitude * FLOAT32_RESOLUTION else "float64"
        )

    def decode(self, samples: NDArray) -> NDArray:
        """Convert `samples` to values, without copying if no conversion is needed."""
        if not self.is_scaled:
            return samples.astype(self.value_dtype, copy=False)
        values = np.multiply(samples, self.scale, dtype=self.value_dtype)
        values += self.zero
        return values

    def encode(self, values: NDArray) -> NDArray:
        """Convert `values` to the nearest samples. In integers, NaN becomes `no_data` or 0."""
        if self.is_scaled:
            values = (values.astype(np.float64) - self.zero) / self.scale
        low, high = self.limits
        if self.dtype.kind == "f":
            if values.dtype.itemsize > self.dtype.itemsize:  # only infinity stays infinite
                values = np.where(np.isinf(values), values, np.clip(values, low, np.float64(high)))
            return values.astype(self.dtype, copy=False)
        if values.dtype.kind != "f":
            input_limits = np.iinfo(values.dtype)
            return np.clip(values, max(low, input_limits.min), min(high, input_limits.max)).astype(
                self.dtype
            )
        rounded = np.rint(values, dtype=np.float64 if self.dtype.itemsize > 2 else None)
        np.clip(rounded, low, _round_down_to_float(high), out=rounded)
        rounded[np.isnan(rounded)] = self.no_data or 0
        return rounded.astype(self.dtype)

    def encode_valid(self, values: NDArray) -> NDArray:
        """Encode valid pixels (height, width, channels), avoiding `no_data` and `color_key`."""
        samples = self.encode(values)
        if self.no_data is not None:
            is_reserved = (samples == self.no_data) & np.isfinite(values)
        elif self.color_key is not None:
            is_reserved = (samples == self.color_key).all(axis=-1, keepdims=True)
        else:
            return samples
        return (
            np.where(is_reserved, self._find_second_nearest(samples, values), samples)
            if is_reserved.any()
            else samples
        )

    def _find_second_nearest(self, samples: NDArray, values: NDArray) -> NDArray:
        """Return the second-nearest sample to each value."""
        low, high = self.limits
        is_above = (values - self.zero) / self.scale >= samples
        round_up = (is_above | (samples == low)) & (samples != high)
        if self.dtype.kind == "f":
            return np.nextafter(samples, np.where(round_up, high, low).astype(self.dtype))
        return np.where(round_up, samples + 1, samples - 1)


def _round_down_to_float(limit: float) -> float:
    """Return the largest float ≤ `limit`. A 64-bit integer maximum would round up and wrap."""
    return float(limit) if float(limit) <= limit else float(np.nextafter(float(limit), 0))
