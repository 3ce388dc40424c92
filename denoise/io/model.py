"""Types that format adapters read and write: a file's images and its metadata."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding
from denoise.core.image import Image
from denoise.core.tiling import Window

OUTPUT_STEM_SUFFIX = "_denoised"  # appended to the stem of a default output name
METERS_PER_INCH = 0.0254


def to_pixels_per_meter(resolution: tuple[float, float]) -> list[int]:
    """Convert `resolution` from pixels per inch, clamped to the 31 bits that PNG and BMP allow."""
    return [min(round(dpi / METERS_PER_INCH), 2**31 - 1) for dpi in resolution]


def make_integer_encoding(bit_depth: int, *, signed: bool = False) -> SampleEncoding:
    """Return the encoding of samples with `bit_depth` significant bits, in the narrowest dtype."""
    item_size = next(item_size for item_size in (1, 2, 4) if bit_depth <= 8 * item_size)
    maximum = None if bit_depth == 8 * item_size else 2 ** (bit_depth - signed) - 1
    return SampleEncoding(np.dtype(f"{'i' if signed else 'u'}{item_size}"), maximum=maximum)


@dataclass(frozen=True)
class Animation:
    durations: tuple[float, ...]  # of each frame, in milliseconds
    loop_count: int  # 0 repeats indefinitely


class Cicp(NamedTuple):
    """A colour space, identified by its ITU-T H.273 code points."""

    primaries: int
    transfer: int


SRGB = Cicp(1, 13)
UNSPECIFIED_CODE_POINT = 2


def parse_cicp(primaries: int, transfer: int) -> Cicp | None:
    """Return the colour space, or None for sRGB, which unspecified code points default to."""
    cicp = Cicp(
        SRGB.primaries if primaries == UNSPECIFIED_CODE_POINT else int(primaries),
        SRGB.transfer if transfer == UNSPECIFIED_CODE_POINT else int(transfer),
    )
    return None if cicp == SRGB else cicp


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """The metadata that is preserved in a conversion, if the output format supports it."""

    exif: bytes | None = None  # a TIFF structure, without a thumbnail
    icc: bytes | None = None
    cicp: Cicp | None = None
    xmp: bytes | None = None
    iptc: bytes | None = None
    resolution: tuple[float, float] | None = None  # pixels per inch: horizontal, vertical
    comment: str | None = None
    animation: Animation | None = None
    header: Mapping[str, str] | None = None  # instrument-specific metadata, as text
    min_is_white: bool = False  # low values are displayed as bright
    is_preview_dropped: bool = False  # the input's EXIF or XMP had a thumbnail


@dataclass(frozen=True, kw_only=True)
class MapMetadata:
    """The metadata that a viewer needs to apply a photograph's gain map, depth map or matte."""

    auxiliary_type: str = ""  # a URN
    xmp: bytes | None = None
    iso_gain_map: bytes | None = None  # the GainMapMetadata structure of ISO 21496-1
    # The colour space and light levels of the rendition that the gain map produces.
    alternate_icc: bytes | None = None
    alternate_properties: tuple[tuple[bytes, bytes], ...] = ()  # as HEIF boxes

    @property
    def is_gain_map(self) -> bool:
        return self.iso_gain_map is not None or self.auxiliary_type.endswith("hdrgainmap")


@dataclass(frozen=True)
class Sidecar:
    """A file that accompanies the input image and must also be written next to the output."""

    path: Path
    # Maps the output's name to the sidecar's, or to None if that output needs no sidecar.
    get_output_name: Callable[[str], str | None]
    build_content: Callable[[list[SampleEncoding]], bytes]  # given the output encodings
    survives_conversion: bool = True  # also written for an output in another format


class CameraRawInfo(NamedTuple):
    """The output encoding of a camera raw file, and the functions that develop it to sRGB."""

    encoding: SampleEncoding  # with a smaller quantisation step than the sensor's
    develop: Callable[..., Image]  # returns an sRGB image; see `RawDeveloper.develop_image`
    # Maps (plane, its encoding, window, linear exposure gain) to sRGB values from 0 to 1.
    develop_window: Callable[[NDArray, SampleEncoding, Window, float], NDArray]
    visible_window: Window  # the part of the plane that is displayed
    aspect_scale: tuple[float, ...]  # height and width factors that make the pixels square


@dataclass(frozen=True, kw_only=True)
class ImageFile[Native = object]:
    """The contents of a file. The `list[str]` fields hold phrases for the report."""

    images: list[Image]  # to be denoised
    layers: list[Image] = field(default_factory=list)  # copied unchanged: labels, depth, etc.
    map_metadata: Mapping[str, MapMetadata] = field(default_factory=dict)  # by layer name
    metadata: Metadata = Metadata()
    decoded_orientation: int = 1  # the EXIF orientation that the decoder applied to the pixels
    # Adapter state for rewriting in the same format; None after a conversion.
    native: Native | None = None
    sidecars: list[Sidecar] = field(default_factory=list)
    lossy: bool = False
    refers_to_other_files: bool = False  # by name, so a copy under a new name would be wrong
    is_calibrated: bool = False  # the header marks the samples as measurements, as GeoTIFF's does
    # The default output's suffix, if the adapter can't rewrite this file completely.
    substitute_suffix: str | None = None
    # Maps `images` to the images for another format, such as a video's YCbCr planes to RGB.
    prepare_conversion: Callable[[list[Image]], list[Image]] | None = None
    # Returns the file with the `native` state and the functions for a window of its frames, if the
    # format can store one. The caller crops the images.
    crop_native: Callable[[Window], ImageFile] | None = None
    camera: CameraRawInfo | None = None  # set for camera raw files
    change_notes: list[str] = field(default_factory=list)  # apply to every output
    native_change_notes: list[str] = field(default_factory=list)  # same-format outputs only
    # Returns further notes on a same-format output, if they depend on its container or codec.
    describe_output_changes: Callable[[WriteOptions], list[str]] | None = None
    native_only_metadata: list[str] = field(default_factory=list)  # dropped by a conversion
    native_only_pixels: list[str] = field(default_factory=list)  # dropped only with --allow-loss

    def require_native(self) -> Native:
        """Return `native`, for the writer of a format that is never the target of a conversion."""
        assert self.native is not None, "native is None, but the writer requires the input's state"
        return self.native


@dataclass(frozen=True)
class Source:
    """The input of a format adapter's `read_file`."""

    path: Path  # a regular file or a directory; a pipe is first copied to a temporary file
    name: str  # the user-visible file name
    axes: str | None
    resources: ExitStack  # closed together with the `OpenFile`
    dataset: str | None = None  # which array to denoise, in a file that has several
    member_paths: tuple[Path, ...] = ()  # the files of a DICOM series
    is_mask: bool = False  # it selects pixels, so it may hold labels or booleans
    frame_range: slice | None = None  # the frames to read; only the video adapter applies it
    thread_count: int | None = None  # that a decoder may use; None leaves it to the library

    def open(self) -> BinaryIO:
        """Open the file until `resources` is closed. Some libraries can't open a scratch path."""
        return self.resources.enter_context(self.path.open("rb"))

    def read_array(self, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> NDArray:
        """Read uncompressed samples at byte `offset` into native byte order, without mmap."""
        samples = np.empty(shape, dtype)
        with self.path.open("rb") as file:
            file.seek(offset)
            if file.readinto(samples.data) < samples.nbytes:
                raise EOFError("the pixel data are incomplete")
        if dtype.isnative:
            return samples
        return samples.byteswap(inplace=True).view(dtype.newbyteorder())

    def require_size(self, min_size: int) -> None:
        """Raise EOFError if the file is shorter than `min_size` bytes, to fail before denoising."""
        file_size = self.path.stat().st_size
        if file_size < min_size:
            raise EOFError(f"{file_size:,} bytes of {min_size:,}")


@dataclass(frozen=True, kw_only=True)
class WriteOptions:
    """The options of a format adapter's `write_file`."""

    name: str  # the output's file name
    suffix: str  # one of the format's suffixes; also set for a stream
    history: str  # one ASCII line that describes the processing
    quality: int | None = None
    thread_count: int = 1  # the maximum for the encoder
    is_unchanged: bool = False  # nothing is removed, so the samples equal the input's
