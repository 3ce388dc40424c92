"""One DICOM file (an instance): its header, frame geometry and pixel data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import pixels, uid
from pydicom.encaps import generate_frames
from pydicom.pixels.utils import get_expected_length

from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.io.formats import BILEVEL_ERROR_MESSAGE, jpeg_pixels
from denoise.io.formats.dicom import decoders
from denoise.io.model import Source
from denoise.io.scratch import create_scratch_file

PALETTE_COLOR = "PALETTE COLOR"
NON_IMAGE_MODALITIES = ("SEG", "RTDOSE")  # these have pixel data but are not images
DEFER_SIZE_BYTES = 2**16  # larger elements, such as the pixel data, are read on demand
ITEM_HEADER_BYTES = 8  # precede each compressed frame
# The largest factors by which these transfer syntaxes can compress.
MAX_COMPRESSION_RATIOS = {uid.RLELossless: 64, uid.DeflatedExplicitVRLittleEndian: 1032}
UNDEFINED_LENGTH = 0xFFFFFFFF


def read_header(path: Path) -> tuple[Any, bool]:
    """Return the attributes before the pixel data, and whether the file is truncated among them.

    pydicom reads a truncated header without an error.
    """
    with path.open("rb") as file:
        header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        has_pixel_data = bool(file.read(1))
    file_meta = header.file_meta
    if "TransferSyntaxUID" not in file_meta:  # an old file without a preamble
        file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    sop_class = file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID")
    if not (len(header) and sop_class):
        return header, "Rows" not in header
    # A deflated dataset is read whole, and zlib detects its truncation.
    has_pixel_data |= file_meta.TransferSyntaxUID == uid.DeflatedExplicitVRLittleEndian
    return header, "Image Storage" in uid.UID(sop_class).name and not has_pixel_data


def is_image(header: Any) -> bool:
    return "Rows" in header and header.get("Modality") not in NON_IMAGE_MODALITIES


@contextmanager
def _prefix_errors_with_file_name(path: Path) -> Iterator[None]:
    """Prefix a decoding error with the file name, since a series has many files."""
    try:
        yield
    except DenoiseError, MemoryError, NotImplementedError, PermissionError:
        raise
    except Exception as error:
        raise ValueError(f"{path.name}: {error}") from error


class Instance:
    def __init__(self, source: Source, path: Path) -> None:
        self._source, self.path = source, path
        with _prefix_errors_with_file_name(path):
            header, is_truncated = read_header(path)
            if is_truncated:
                raise EOFError("the file ends before its pixel data")
        self.header = header
        if not is_image(header):
            raise DenoiseError(f"{path.name} is a DICOM file that contains no image")
        if header.BitsAllocated == 1:
            raise DenoiseError(BILEVEL_ERROR_MESSAGE)
        self.transfer_syntax = header.file_meta.TransferSyntaxUID
        self.frame_count = int(header.get("NumberOfFrames") or 1)
        self.has_palette = header.PhotometricInterpretation == PALETTE_COLOR
        self.shape = (
            header.Rows,
            header.Columns,
            3 if self.has_palette else header.SamplesPerPixel,
        )
        self.encoding = self._get_stored_encoding()
        self._decoded_source: Source | None = None
        with _prefix_errors_with_file_name(path):
            self._check_size()

    @property
    def padding_range(self) -> tuple[int, int] | None:
        """The lowest and highest sample that marks padding, if any does."""
        if self.encoding.no_data is None:
            return None
        limit = self._get_sample_attribute("PixelPaddingRangeLimit", self.encoding.dtype)
        bounds = (int(self.encoding.no_data), *([] if limit is None else [limit]))
        return min(bounds), max(bounds)

    def get_frame_attribute(self, frame_index: int, group: str, keyword: str) -> Any:
        """Return a frame's attribute `keyword`, from functional group `group` or the header.

        Only enhanced multi-frame files have functional groups.
        """
        per_frame_groups = self.header.get("PerFrameFunctionalGroupsSequence") or []
        shared_groups = self.header.get("SharedFunctionalGroupsSequence") or []
        for groups in (*per_frame_groups[frame_index : frame_index + 1], *shared_groups):
            for item in groups.get(group) or ():
                if keyword in item:
                    return item.get(keyword)
        return self.header.get(keyword)

    def read_frame(self, frame_index: int) -> NDArray:
        """Return a frame's samples. A multi-frame file is decoded once, to a temporary file."""
        if self.frame_count == 1:
            return next(self._iter_frames())
        if self._decoded_source is None:
            path = self._source.resources.enter_context(create_scratch_file())
            with path.open("wb") as file:
                file.writelines(plane.data for plane in self._iter_frames())
            self._decoded_source = replace(self._source, path=path)
        frame_bytes = int(np.prod(self.shape)) * self.encoding.dtype.itemsize
        return self._decoded_source.read_array(
            frame_index * frame_bytes, self.encoding.dtype, self.shape
        )

    def _check_size(self) -> None:
        """Raise if the file is too short for its declared frames, or for its last attribute."""
        syntax, file_size = self.transfer_syntax, self.path.stat().st_size
        if not syntax.is_transfer_syntax or syntax in uid.MPEGTransferSyntaxes:
            raise NotImplementedError(f"transfer syntax {syntax.name}")
        min_size = get_expected_length(self.header) // MAX_COMPRESSION_RATIOS.get(syntax, 1)
        if syntax.is_compressed and syntax not in MAX_COMPRESSION_RATIOS:
            min_size = self.frame_count * ITEM_HEADER_BYTES
        if self.frame_count < 1 or file_size < min_size:
            raise EOFError(
                f"{file_size:,} bytes can't hold {self.frame_count} frames "
                f"of {self.shape[1]}×{self.shape[0]}"
            )
        if syntax.is_deflated:
            return
        dataset: Any = pydicom.dcmread(self.path, defer_size=0, force=True)
        if "PixelData" not in dataset:
            raise EOFError("the pixel data are incomplete")
        element = dataset.get_item(max(dataset.keys()), keep_deferred=True)
        has_length = element.is_raw and element.length != UNDEFINED_LENGTH
        if has_length and element.value_tell + element.length > file_size:
            raise EOFError(f"{file_size:,} bytes of {element.value_tell + element.length:,}")

    def _get_sample_attribute(self, keyword: str, dtype: np.dtype) -> int | None:
        """Return the sample in attribute `keyword`, which is often stored with the wrong sign."""
        sample = self.header.get(keyword)
        return np.array(sample).astype(dtype).item() if isinstance(sample, int) else None

    def _iter_frames(self) -> Iterator[NDArray]:
        decoders.register_decoders()
        with _prefix_errors_with_file_name(self.path), self.path.open("rb") as file:
            yield from self._decode_frames(file)

    def _decode_frames(self, file: BinaryIO) -> Iterator[NDArray]:
        pixel_source: Any = file  # uncompressed frames are read one at a time
        if (
            self.transfer_syntax.is_deflated
            or self.transfer_syntax.is_compressed
            or not self.header.preamble
        ):
            pixel_source = pydicom.dcmread(file, force=True)
            pixel_source.file_meta = self.header.file_meta
        if self.transfer_syntax == uid.JPEGBaseline8Bit:
            for jpeg in generate_frames(pixel_source.PixelData, number_of_frames=self.frame_count):
                jpeg_pixels.validate_jpeg(jpeg, self.shape[2])
        for plane in (
            pixels.iter_pixels(pixel_source)
            if self.frame_count > 1
            else [pixels.pixel_array(pixel_source)]
        ):
            if self.has_palette:
                plane = pixels.apply_color_lut(plane, self.header)[..., :3]
                plane = plane >> 8 if plane.dtype.itemsize > 1 else plane
            yield np.ascontiguousarray(plane, self.encoding.dtype).reshape(self.shape)

    def _get_stored_encoding(self) -> SampleEncoding:
        header = self.header
        if self.has_palette:
            return SampleEncoding(np.dtype("uint8"))
        if "PixelRepresentation" not in header:
            raise NotImplementedError("floating-point pixel data")
        is_signed = header.PixelRepresentation == 1
        dtype = np.dtype(f"{'i' if is_signed else 'u'}{header.BitsAllocated // 8}")
        maximum = 2 ** (header.BitsStored - is_signed) - 1
        return SampleEncoding(
            dtype,
            maximum=None if maximum == np.iinfo(dtype).max else maximum,
            no_data=self._get_sample_attribute("PixelPaddingValue", dtype),
        )


@dataclass(frozen=True)
class Slice:
    """A frame of an instance."""

    instance: Instance
    frame_index: int

    @property
    def encoding(self) -> SampleEncoding:
        slope, intercept = (
            self.instance.get_frame_attribute(
                self.frame_index, "PixelValueTransformationSequence", keyword
            )
            for keyword in ("RescaleSlope", "RescaleIntercept")
        )
        return replace(self.instance.encoding, scale=float(slope or 1), zero=float(intercept or 0))

    @property
    def orientation(self) -> tuple[float, ...]:
        cosines = self.instance.get_frame_attribute(
            self.frame_index, "PlaneOrientationSequence", "ImageOrientationPatient"
        )
        return tuple(map(float, cosines or ()))

    @property
    def position(self) -> list[float]:
        coordinates = self.instance.get_frame_attribute(
            self.frame_index, "PlanePositionSequence", "ImagePositionPatient"
        )
        return list(map(float, coordinates or ()))

    @property
    def depth(self) -> float:
        """The position in mm along the slice's normal; 0 if the file has no geometry."""
        cosines, position = self.orientation, self.position
        if len(cosines) != 6 or len(position) != 3:
            return 0
        return float(np.cross(cosines[:3], cosines[3:]) @ position)
