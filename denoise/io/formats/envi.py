"""ENVI: a raw data file and a text header. Spectral Python parses the header, which is copied."""

import re
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from spectral.io import envi

from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import COMPLEX_ERROR_MESSAGE, chunked
from denoise.io.header_pairs import (
    HEADER_SUFFIX,
    HeaderPair,
    find_header_pair,
    make_pair_sidecars,
)
from denoise.io.identification import split_name
from denoise.io.model import ImageFile, Metadata, Sidecar, Source, WriteOptions

AXES_BY_INTERLEAVE = {"bsq": "EYX", "bil": "YEX", "bip": "YXE"}
MAX_SLAB_BYTES = 2**24
NO_DATA_KEY = "data ignore value"
GAIN_KEY, OFFSET_KEY = "data gain values", "data offset values"
# Fields that convert stored samples to radiance or reflectance.
CALIBRATION_KEYS = (
    *(GAIN_KEY, OFFSET_KEY, "reflectance scale factor"),
    *("data reflectance gain values", "data reflectance offset values"),
)


@dataclass(frozen=True)
class _RawArray:
    """A file-backed array, accessed one slab at a time. A memory map would crash on a full disk."""

    file: BinaryIO
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]

    def __getitem__(self, window: tuple[slice, ...]) -> NDArray:
        parts = [
            self._read_slab(*bounds)[:, *window[1:]].copy()
            for bounds in self._split_into_slabs(window[0])
        ]
        return np.concatenate(parts) if parts[1:] else parts[0]

    def __setitem__(self, window: tuple[slice, ...], values: NDArray) -> None:
        window_start = window[0].start or 0
        for start, stop in self._split_into_slabs(window[0]):
            slab = values[start - window_start : stop - window_start]
            if slab.shape[1:] != self.shape[1:]:
                part, slab = slab, self._read_slab(start, stop)
                slab[:, *window[1:]] = part
            self.file.seek(self.offset + start * self._stride)
            self.file.write(np.ascontiguousarray(slab, self.dtype).data)

    @property
    def _stride(self) -> int:
        return prod(self.shape[1:]) * self.dtype.itemsize

    def _split_into_slabs(self, first_axis_slice: slice) -> list[tuple[int, int]]:
        start, stop, _ = first_axis_slice.indices(self.shape[0])
        step = max(1, MAX_SLAB_BYTES // self._stride)
        return [
            (slab_start, min(slab_start + step, stop)) for slab_start in range(start, stop, step)
        ]

    def _read_slab(self, start: int, stop: int) -> NDArray:
        slab = np.zeros((stop - start, *self.shape[1:]), self.dtype)
        self.file.seek(self.offset + start * self._stride)
        self.file.readinto(slab.data)  # type: ignore[attr-defined]
        return slab


@dataclass(frozen=True)
class _Native:
    array: _RawArray
    axis_letters: str


def read_file(source: Source) -> ImageFile[_Native]:
    pair = find_header_pair(source.path)
    if pair is None:
        raise DenoiseError("this ENVI header has no data file of the same name beside it")
    fields = envi.read_envi_header(str(pair.header_path))
    if re.search("classification|library", fields.get("file type", ""), re.IGNORECASE):
        raise DenoiseError(f"ENVI file type {fields['file type']} is not an intensity image")
    if fields.get("file compression", "0") != "0":
        raise NotImplementedError(f"file compression = {fields['file compression']}")
    try:
        envi.check_compatibility({"byte order": "0"} | fields)
    except envi.EnviFeatureNotSupported as error:
        raise NotImplementedError(str(error)) from error
    layout = envi.gen_params({"byte order": "0"} | fields)  # the default is little-endian
    if min(layout.nbands, layout.offset + 1) < 1:
        raise ValueError(f"bands = {layout.nbands}, header offset = {layout.offset}")
    dtype, axis_letters = np.dtype(layout.dtype), AXES_BY_INTERLEAVE[fields["interleave"].lower()]
    if dtype.kind == "c":
        raise DenoiseError(COMPLEX_ERROR_MESSAGE)
    lengths = {"E": layout.nbands, "Y": layout.nrows, "X": layout.ncols}
    data_source = replace(source, path=pair.data_path)
    array = _RawArray(
        data_source.open(), layout.offset, dtype, tuple(lengths[letter] for letter in axis_letters)
    )
    data_source.require_size(layout.offset + prod(array.shape) * dtype.itemsize)
    image = chunked.ChunkedArray(array, axis_letters, None).to_image()
    no_data_value = float(fields.get(NO_DATA_KEY, "nan"))
    no_data_sample = image.encoding.encode(np.array([no_data_value])).item()
    has_no_data = np.isfinite(no_data_value) and (
        dtype.kind == "f" or no_data_sample == no_data_value
    )
    encoding = replace(image.encoding, no_data=no_data_sample if has_no_data else None)
    header_sidecar = Sidecar(
        pair.header_path,
        partial(_derive_header_name, pair),
        partial(_build_header, pair, encoding, layout.nbands),
        survives_conversion=False,
    )
    text_fields = {
        key: value if isinstance(value, str) else ", ".join(value) for key, value in fields.items()
    }
    calibration_key = next((f"the header's {key}" for key in CALIBRATION_KEYS if key in fields), "")
    return ImageFile(
        images=[replace(image, encoding=encoding, fixed_scale_reason=calibration_key)],
        metadata=Metadata(header=text_fields),
        native=_Native(array, axis_letters),
        sidecars=[header_sidecar, *make_pair_sidecars(pair)],
        native_only_metadata=["the georeferencing, but as text"] if "map info" in fields else [],
    )


def write_file(file: BinaryIO, contents: ImageFile[_Native], options: WriteOptions) -> None:
    (image,), native = contents.images, contents.require_native()
    input_array = native.array
    input_array.file.seek(0)
    file.write(input_array.file.read(input_array.offset))
    byte_order: Any = ">" if input_array.dtype.str[0] == ">" else "<"
    array = replace(input_array, file=file, dtype=image.encoding.dtype.newbyteorder(byte_order))
    chunked.ChunkedArray(array, native.axis_letters, None).write_image(image)


def _derive_header_name(pair: HeaderPair, output_name: str) -> str:
    is_suffix_appended = (
        pair.header_path.name.lower() == pair.data_path.name.lower() + HEADER_SUFFIX
    )
    return (output_name if is_suffix_appended else split_name(output_name)[0]) + HEADER_SUFFIX


def _build_header(
    pair: HeaderPair,
    input_encoding: SampleEncoding,
    band_count: int,
    encodings: list[SampleEncoding],
) -> bytes:
    """Return the header text, updated for the output's sample type, no-data value and scale."""
    text, (output_encoding,) = pair.header_path.read_bytes(), encodings
    updated_fields: dict[str, object] = {}
    if output_encoding.dtype != input_encoding.dtype:
        type_codes = {
            np.dtype(sample_type): code for code, sample_type in envi.envi_to_dtype.items()
        }
        updated_fields["data type"] = type_codes[output_encoding.dtype]
        updated_fields |= {"byte order": 0} if input_encoding.dtype.itemsize == 1 else {}
        updated_fields |= (
            {} if output_encoding.no_data is None else {NO_DATA_KEY: output_encoding.no_data}
        )
    for key, value in updated_fields.items():
        text = re.sub(rb"(?im)^(\s*%s\s*=)[^\r\n]*" % key.encode(), rf"\1 {value}".encode(), text)
    if not re.search(rb"(?im)^\s*byte order\s*=", text):
        text = text.rstrip() + b"\nbyte order = 0\n"
    if output_encoding.is_scaled:
        for key, value in ((GAIN_KEY, output_encoding.scale), (OFFSET_KEY, output_encoding.zero)):
            text = (
                text.rstrip() + f"\n{key} = {{{', '.join([str(value)] * band_count)}}}\n".encode()
            )
    return text


ADAPTER = FormatAdapter[_Native](read_file=read_file, write_file=write_file)
