"""Selection of an output's sample encoding. A lossy choice requires the user's permission."""

from dataclasses import dataclass, replace

import numpy as np

from denoise.core.channels import split_channel_groups
from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.frame import ValueRange
from denoise.core.image import Image
from denoise.io.formats import FileFormat

# Noise may take values outside their nominal range by up to this multiple of the range's width.
MAX_OVERSHOOT = 1
MIN_QUANTIZATION_STEP = 2**-8  # in counts, for low counts stored with a scale factor


@dataclass(frozen=True, kw_only=True)
class OutputTarget:
    """The requested output format and dtype, and whether losses are allowed."""

    format: FileFormat
    is_conversion: bool
    dtype: str | None = None
    allow_loss: bool = False
    low_counts: bool = False
    fill_range: bool = False  # scale the declared maximum to the dtype's maximum
    is_photograph: bool = False  # scale white to the dtype's maximum, or to 1 in floats

    def report_loss(self, description: str, *, alternative: str = ".tif") -> str:
        """Return a note on the loss of `description`, or raise unless `allow_loss` is set."""
        if not self.allow_loss:
            raise DenoiseError(
                f"{self.format.name} can't hold {description}; write {alternative}, "
                "or use `allow_loss=True`"
            )
        return f"lost, since {self.format.name} can't hold it: {description}"


def choose_output_encoding(image: Image, target: OutputTarget) -> tuple[SampleEncoding, list[str]]:
    """Return the encoding from the values of `image` to output samples, and notes on changes."""
    source_encoding, supported_dtypes = image.encoding, target.format.dtypes
    is_dtype_supported = target.dtype in (None, *supported_dtypes)
    if image.fixed_scale_reason and not target.is_conversion and is_dtype_supported:
        return _choose_fixed_scale_encoding(image, target)
    if target.dtype is None and target.low_counts and source_encoding.dtype.kind != "f":
        if "float32" in supported_dtypes:
            return _make_unscaled_encoding(source_encoding, "float32"), [
                "written as float32: rounding would lose low counts"
            ]
        if "scale" in target.format.features:
            return _make_fine_encoding(image), [
                "written with a scale factor: rounding would lose low counts"
            ]
        if not target.allow_loss:
            raise DenoiseError(
                f"counts are too low to round, and {target.format.name} can't hold float32; "
                f"write .tif with `output`, or round anyway with `dtype='{source_encoding.dtype}'`"
            )
    unscaled_dtype = None if source_encoding.is_scaled else source_encoding.dtype.name
    if not target.is_conversion and target.dtype in (None, unscaled_dtype):
        return source_encoding, []
    if (
        target.dtype is None
        and target.format.holds_bit_depth(source_encoding.peak)
        and image.plane_count == 1
    ):
        return source_encoding, []
    if target.dtype is not None and target.dtype not in supported_dtypes:
        raise DenoiseError(
            f"{target.format.name} can't hold {target.dtype} samples; "
            "write .tif or .fits with `output`"
        )
    source_dtype = (
        source_encoding.value_dtype if source_encoding.is_scaled else source_encoding.dtype
    )
    lossless_dtypes = [
        dtype_name
        for dtype_name in (source_dtype.name, *supported_dtypes)
        if dtype_name in supported_dtypes and np.can_cast(source_dtype, dtype_name)
    ]
    dtype_name = target.dtype or (lossless_dtypes[0] if lossless_dtypes else supported_dtypes[-1])
    notes = [] if dtype_name == source_dtype.name else [f"{source_dtype} written as {dtype_name}"]
    if dtype_name not in lossless_dtypes and target.dtype is None:
        notes.append(target.report_loss(f"the depth and range of {source_dtype} samples"))
    needs_full_range = dtype_name == source_dtype.name and (
        target.fill_range or dtype_name == "uint8"
    )
    # A format with a scale factor states the units, so its viewers need no fixed white.
    if (
        target.is_photograph
        and "scale" not in target.format.features
        and (encoding := _make_photograph_encoding(image, np.dtype(dtype_name), target, notes))
    ):
        return encoding, notes
    if needs_full_range and source_encoding.maximum and "maximum" not in target.format.features:
        # Without scaling, a PGM with maxval 15 or a 10-bit photograph in uint16 would display as
        # black.
        return _make_full_range_encoding(np.dtype(dtype_name), source_encoding.limits, notes), notes
    if dtype_name in lossless_dtypes or dtype_name.startswith("float"):
        return _make_unscaled_encoding(source_encoding, dtype_name), notes
    return _fit_integer_encoding(image, np.dtype(dtype_name), target, notes)


def _choose_fixed_scale_encoding(
    image: Image, target: OutputTarget
) -> tuple[SampleEncoding, list[str]]:
    """Return an encoding with the scale and zero of `image`, or raise if its samples don't fit."""
    source_encoding, reason = image.encoding, image.fixed_scale_reason
    dtype = np.dtype(target.dtype or source_encoding.dtype)
    if target.dtype is None and target.low_counts and dtype.kind != "f":
        if "float32" not in target.format.dtypes:
            return source_encoding, [
                f"low counts are rounded, since rescaling would invalidate {reason}; "
                "a .tif would hold float32"
            ]
        dtype = np.dtype("float32")
    if dtype == source_encoding.dtype:
        return source_encoding, []
    no_data = source_encoding.no_data
    encoding = replace(source_encoding, dtype=dtype, maximum=None)
    if dtype.kind == "f":
        if no_data is not None:
            encoding = replace(
                encoding, no_data=np.clip(no_data, *encoding.limits).astype(dtype).item()
            )
    elif source_encoding.dtype.kind == "f" or not _fits_limits(image, *encoding.limits):
        raise DenoiseError(
            f"{dtype} can't hold the samples without rescaling, which would invalidate {reason}; "
            "leave out `dtype`, or write .tif with `output`"
        )
    return encoding, [f"{source_encoding.dtype} written as {dtype}"]


def _fits_limits(image: Image, low: float, high: float) -> bool:
    """Return whether every sample of `image`, and its no-data sample, is from `low` to `high`."""
    return low <= (image.encoding.no_data or 0) <= high and all(
        low <= plane.min() and plane.max() <= high
        for plane in map(image.read, range(image.plane_count))
    )


def _make_photograph_encoding(
    image: Image, dtype: np.dtype, target: OutputTarget, notes: list[str]
) -> SampleEncoding | None:
    """Return the encoding that maps white to the white of `dtype`; None if the general rules do."""
    white = image.encoding.peak
    if white is None:
        if dtype.kind == "f":
            return None
        _, max_value, is_finite = _measure_value_range(image)
        if not is_finite or max_value <= 1 + MAX_OVERSHOOT:
            return None
        white = max_value  # high dynamic range
    elif dtype == image.encoding.dtype and (
        image.encoding.maximum is None or "maximum" in target.format.features
    ):
        return None
    return _make_full_range_encoding(dtype, (0, white), notes)


def _make_fine_encoding(image: Image) -> SampleEncoding:
    """Return the 16-bit encoding with the smallest step that covers the range plus overshoot."""
    source_encoding = image.encoding
    min_value, max_value, _ = _measure_value_range(image)
    encoding = SampleEncoding(np.dtype("int16" if source_encoding.dtype.kind == "i" else "uint16"))
    max_magnitude = (1 + MAX_OVERSHOOT) * max(
        abs(min_value - source_encoding.zero),
        abs(max_value - source_encoding.zero),
        source_encoding.scale,
    )
    step = 2.0 ** np.ceil(np.log2(max_magnitude / abs(source_encoding.scale) / encoding.limits[1]))
    scale = source_encoding.scale * float(np.clip(step, MIN_QUANTIZATION_STEP, 1))
    return _copy_no_data(replace(encoding, scale=scale, zero=source_encoding.zero), source_encoding)


def _make_unscaled_encoding(source_encoding: SampleEncoding, dtype_name: str) -> SampleEncoding:
    """Return an encoding that stores the same values in `dtype_name`, without scale or offset."""
    if source_encoding.dtype == dtype_name and not source_encoding.is_scaled:
        return source_encoding
    return _copy_no_data(SampleEncoding(np.dtype(dtype_name)), source_encoding)


def _copy_no_data(encoding: SampleEncoding, source_encoding: SampleEncoding) -> SampleEncoding:
    """Return `encoding` with the no-data value of `source_encoding`, re-encoded."""
    if source_encoding.no_data is None:
        return encoding
    no_data_value = source_encoding.decode(
        np.array([source_encoding.no_data], source_encoding.dtype)
    )
    return replace(encoding, no_data=encoding.encode(no_data_value).item())


def _fit_integer_encoding(
    image: Image, dtype: np.dtype, target: OutputTarget, notes: list[str]
) -> tuple[SampleEncoding, list[str]]:
    """Return an encoding in the integer `dtype`: unscaled if the values fit, and else scaled."""
    source_encoding, encoding = image.encoding, SampleEncoding(dtype)
    dtype_min, dtype_max = encoding.limits
    min_value, max_value, is_finite = _measure_value_range(image)
    if not is_finite:
        notes.append(target.report_loss(f"NaN or infinity in {dtype}", alternative="floats"))
    tolerance = (
        MAX_OVERSHOOT * (dtype_max - dtype_min)
        if target.dtype and source_encoding.dtype.kind == "f"
        else 0
    )
    value_range: tuple[float, float] | None
    if source_encoding.peak is not None and source_encoding.dtype.itemsize <= 2:
        value_range = (
            None
            if source_encoding.peak <= dtype_max or (target.dtype and max_value <= dtype_max)
            else (0, source_encoding.peak)
        )
    elif (
        source_encoding.dtype.kind == "f"
        and min_value >= -MAX_OVERSHOOT
        and max_value <= 1 + MAX_OVERSHOOT
    ):
        value_range = (0, 1)
    else:
        value_range = (
            None
            if dtype_min - tolerance <= min_value and max_value <= dtype_max + tolerance
            else (min_value, max_value)
        )
    has_fractions = source_encoding.scale % 1 or source_encoding.zero % 1
    if (value_range is not None or has_fractions) and "scale" in target.format.features:
        return _make_scaled_encoding(source_encoding, dtype, (min_value, max_value), notes), notes
    if value_range is not None:
        encoding = _make_full_range_encoding(dtype, value_range, notes)
    low, high = value_range or (dtype_min, dtype_max)
    if min_value < low or max_value > high:
        notes.append(f"values outside {low} to {high} are clipped")
    return _copy_no_data(encoding, source_encoding), notes


def _make_scaled_encoding(
    source_encoding: SampleEncoding,
    dtype: np.dtype,
    value_range: tuple[float, float],
    notes: list[str],
) -> SampleEncoding:
    """Return an encoding of `value_range` that keeps units through a stored scale and offset."""
    (min_value, max_value), (dtype_min, dtype_max) = value_range, SampleEncoding(dtype).limits
    no_data = None if source_encoding.no_data is None else dtype_min
    dtype_min += no_data is not None
    scale = (max_value - min_value) / (dtype_max - dtype_min) or 1
    notes.append(
        f"values from {min_value:g} to {max_value:g} are stored with a scale factor of {scale:g}"
    )
    return SampleEncoding(dtype, scale=scale, zero=min_value - dtype_min * scale, no_data=no_data)


def _make_full_range_encoding(
    dtype: np.dtype, value_range: tuple[float, float], notes: list[str]
) -> SampleEncoding:
    """Return an encoding that maps `value_range` to 0 to the maximum of `dtype`; 1 for floats."""
    (min_value, max_value), dtype_max = value_range, 1 if dtype.kind == "f" else np.iinfo(dtype).max
    notes.append(f"values from {min_value:g} to {max_value:g} are scaled to 0 to {dtype_max}")
    return SampleEncoding(dtype, scale=(max_value - min_value) / dtype_max or 1, zero=min_value)


def _measure_value_range(image: Image) -> tuple[float, float, bool]:
    """Return the minimum and maximum valid value, and whether every value is finite."""
    value_range, is_finite = ValueRange(), True
    for group in split_channel_groups(image):
        for frame in map(group.read_frame, range(group.plane_count)):
            value_range.include(frame)
            is_finite = is_finite and bool(np.isfinite(frame.extrema).all())
    return (
        (value_range.low, value_range.high, is_finite)
        if value_range.low <= value_range.high
        else (0, 0, is_finite)
    )
