"""The CF conventions' attributes for packed and missing samples, as in NetCDF, HDF5 and Zarr."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding
from denoise.core.image import Image
from denoise.io.formats.valid_samples import avoid_reserved_range

SCALE_ATTRIBUTES = ("scale_factor", "add_offset")
NO_DATA_ATTRIBUTES = ("_FillValue", "missing_value")
# Other conventions' names for them, such as `NoDataValue` or weather radar's `undetect`.
_NO_DATA_ALIAS_PATTERN = re.compile(
    "(no[_ ]?data|undetect)([_ ]?value)?|(fill|missing)[_ ]?value", re.IGNORECASE
)
VALID_RANGE_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")
FLAG_ATTRIBUTES = ("flag_values", "flag_masks", "flag_meanings")  # these mark a categorical array
_UPDATABLE_ATTRIBUTES = (*SCALE_ATTRIBUTES, *NO_DATA_ATTRIBUTES, "actual_range")
# Other conventions' attributes that may be in terms of the stored samples.
_SAMPLE_REFERENCE_PATTERN = re.compile(
    "valid|missing|fill|no[_ ]?data|undetect"
    "|slope|intercept|scal|offset|gain|range|min|max|saturat|calib",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Packing:
    """The interpretation of an array's stored samples."""

    encoding: SampleEncoding
    # The attributes that hold samples, in the dtype of `encoding` where it can represent them.
    sample_attributes: Mapping[str, NDArray]
    fixed_scale_reason: str

    @property
    def valid_range(self) -> tuple[float, float]:
        attributes = self.sample_attributes
        low = attributes.get("valid_range", attributes.get("valid_min", [-np.inf]))[0]
        return low, attributes.get("valid_range", attributes.get("valid_max", [np.inf]))[-1]

    @property
    def missing_samples(self) -> list[float]:
        return _list_missing_samples(self.sample_attributes)

    @property
    def needs_mask(self) -> bool:
        """Whether samples other than `encoding.no_data` mark missing data."""
        return len(self.missing_samples) > 1 or self.valid_range != (-np.inf, np.inf)

    def describe_image(self, image: Image) -> Image:
        """Return `image`, whose planes are stored samples, with this encoding and mask."""

        def read_mask(plane_index: int) -> NDArray:
            plane, (low, high) = image.read(plane_index), self.valid_range
            return (plane < low) | (plane > high) | np.isin(plane, self.missing_samples)

        return replace(
            image,
            encoding=self.encoding,
            read_mask=read_mask if self.needs_mask else None,
            fixed_scale_reason=self.fixed_scale_reason,
        )

    def keep_samples_valid(self, result: Image) -> Image:
        """Return `result` with its unmasked samples inside the valid range, and none missing."""
        read_mask, encoding = result.read_mask, result.encoding
        if read_mask is None or not result.fixed_scale_reason:
            return result

        def read_plane(plane_index: int) -> NDArray:
            plane, is_masked = result.read(plane_index), read_mask(plane_index)
            assert is_masked is not None
            valid_limits = SampleEncoding(encoding.dtype).encode(np.array(self.valid_range, float))
            plane = np.where(is_masked, plane, plane.clip(*valid_limits))
            for reserved_range in _merge_consecutive(self.missing_samples, encoding):
                plane = avoid_reserved_range(plane, is_masked, reserved_range, encoding)
            return plane

        return replace(result, read=read_plane)

    def is_changed_by(self, result: Image) -> bool:
        """Return whether writing `result` requires other attributes or another dtype."""
        return result.encoding != self.encoding or (
            self.needs_mask and not result.fixed_scale_reason
        )

    def update_attributes(self, result: Image) -> dict[str, NDArray | None]:
        """Return the attributes that describe the samples of `result`. None means removal."""
        encoding = result.encoding
        updates: dict[str, NDArray | None] = dict.fromkeys(
            ("_Unsigned", *SCALE_ATTRIBUTES, *self.sample_attributes)
        )
        if encoding.is_scaled:
            updates |= {
                "scale_factor": np.array([encoding.scale], float),
                "add_offset": np.array([encoding.zero], float),
            }
        is_nan_supported = encoding.dtype.kind == "f"
        for name, samples in self.sample_attributes.items():
            if np.isnan(samples).all():
                updates[name] = samples.astype(encoding.dtype) if is_nan_supported else None
            elif self.needs_mask and result.fixed_scale_reason:
                updates[name] = SampleEncoding(encoding.dtype).encode(samples)
            elif name in NO_DATA_ATTRIBUTES and encoding.no_data is not None:
                updates[name] = np.array([encoding.no_data], encoding.dtype)
        return updates


def parse_packing(attributes: Mapping[str, Any], stored_dtype: np.dtype) -> Packing:
    """Return the packing of an array of `stored_dtype` that has `attributes`."""
    stored_dtype = dtype = stored_dtype.newbyteorder("=")
    unsigned_text = np.ravel(attributes.get("_Unsigned", "")).astype(str)[0].lower()
    if stored_dtype.kind in "iu" and unsigned_text in ("true", "false"):
        dtype = np.dtype(f"{'u' if unsigned_text == 'true' else 'i'}{stored_dtype.itemsize}")
    numbers = {
        name: array
        for name, value in attributes.items()
        if _SAMPLE_REFERENCE_PATTERN.search(name) and (array := _parse_numbers(value)) is not None
    }
    if missing_values := [
        array for name, array in numbers.items() if _NO_DATA_ALIAS_PATTERN.fullmatch(name)
    ]:
        numbers["missing_value"] = np.concatenate(missing_values)
    sample_attributes = {
        name: _cast_samples(numbers[name], stored_dtype, dtype)
        for name in (*NO_DATA_ATTRIBUTES, *VALID_RANGE_ATTRIBUTES)
        if name in numbers
    }
    scale, zero = (numbers[name][0].item() if name in numbers else 0 for name in SCALE_ATTRIBUTES)
    encoding = SampleEncoding(dtype, scale or 1, zero)
    low, high = encoding.limits
    missing_samples = _list_missing_samples(sample_attributes)
    no_data = next((sample for sample in missing_samples if low <= sample <= high), None)
    fixed_names = [name for name in numbers if name not in _UPDATABLE_ATTRIBUTES]
    fixed_names += ["missing_value"] * (len(missing_samples) > 1)
    return Packing(
        replace(encoding, no_data=no_data),
        sample_attributes,
        f"the attribute {fixed_names[0]}" if fixed_names else "",
    )


def _parse_numbers(value: Any) -> NDArray | None:
    try:
        array = np.ravel(value)
    except ValueError:  # a ragged JSON list
        return None
    return array if array.size and array.dtype.kind in "uif" else None


def _cast_samples(samples: NDArray, stored_dtype: np.dtype, dtype: np.dtype) -> NDArray:
    """Return `samples` as a reader of `dtype` compares them: rounded, or with the sign changed."""
    if dtype.kind == "f":
        return SampleEncoding(dtype).encode(samples)
    if dtype != stored_dtype and samples.dtype.kind != "f":
        return samples.astype(dtype)
    return samples


def _list_missing_samples(sample_attributes: Mapping[str, NDArray]) -> list[float]:
    samples = (
        sample.item() for name in NO_DATA_ATTRIBUTES for sample in sample_attributes.get(name, ())
    )
    return list(dict.fromkeys(sample for sample in samples if not np.isnan(sample)))


def _merge_consecutive(samples: list[float], encoding: SampleEncoding) -> list[tuple[float, float]]:
    """Return `samples` as closed ranges, each a maximal run of consecutive integer samples."""
    ranges: list[tuple[float, float]] = []
    for sample in sorted(samples):
        is_adjacent = encoding.dtype.kind != "f" and ranges and ranges[-1][1] + 1 == sample
        ranges.append((ranges.pop()[0] if is_adjacent else sample, sample))
    return ranges
