"""The TIFF, EXIF and DNG 1.7 tags that raw files use, with typed access to their values."""

from dataclasses import dataclass, field
from enum import IntEnum
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike, NDArray

from denoise.io.formats.ifd import ASCII, RATIONAL, Directory, Entry

BYTE, SIGNED_RATIONAL = 1, 10
UNCOMPRESSED, JPEG, DEFLATE, JPEG_XL = 1, 7, 8, 52546  # values of Compression
YCBCR, CFA, LINEAR_RAW = 6, 32803, 34892  # values of PhotometricInterpretation
FILTER_LETTERS = "RGBCMYW"  # indexed by CFAPlaneColor code
_FIELD_DTYPES = {
    **{1: "u1", 3: "u2", 4: "u4", 5: "u4", 6: "i1", 7: "u1", 8: "i2", 9: "i4", 10: "i4"},
    **{11: "f4", 12: "f8", 13: "u4", 16: "u8", 17: "i8", 18: "u8"},
}


class Tag(IntEnum):
    SUBFILE_TYPE = 254
    WIDTH = 256
    HEIGHT = 257
    BITS_PER_SAMPLE = 258
    COMPRESSION = 259
    PHOTOMETRIC = 262
    MAKE = 271
    MODEL = 272
    STRIP_OFFSETS = 273
    ORIENTATION = 274
    SAMPLES_PER_PIXEL = 277
    ROWS_PER_STRIP = 278
    STRIP_BYTE_COUNTS = 279
    PLANAR_CONFIGURATION = 284
    PREDICTOR = 317
    TILE_WIDTH = 322
    TILE_HEIGHT = 323
    TILE_OFFSETS = 324
    TILE_BYTE_COUNTS = 325
    SUB_IFDS = 330
    SAMPLE_FORMAT = 339
    SUBSAMPLING = 530
    XMP = 700
    CFA_REPEAT_PATTERN_DIM = 33421
    CFA_PATTERN = 33422
    EXPOSURE_TIME = 33434
    F_NUMBER = 33437
    ISO = 34855
    DATE_TIME_ORIGINAL = 36867
    FOCAL_LENGTH = 37386
    IMAGE_HISTORY = 37395
    LENS_MODEL = 42036
    DNG_VERSION = 50706
    DNG_BACKWARD_VERSION = 50707
    UNIQUE_CAMERA_MODEL = 50708
    CFA_PLANE_COLOR = 50710
    CFA_LAYOUT = 50711
    LINEARIZATION_TABLE = 50712
    BLACK_LEVEL_REPEAT_DIM = 50713
    BLACK_LEVEL = 50714
    BLACK_LEVEL_DELTA_H = 50715
    BLACK_LEVEL_DELTA_V = 50716
    WHITE_LEVEL = 50717
    DEFAULT_SCALE = 50718
    CROP_ORIGIN = 50719
    CROP_SIZE = 50720
    COLOR_MATRIX_1 = 50721
    COLOR_MATRIX_2 = 50722
    ANALOG_BALANCE = 50727
    AS_SHOT_NEUTRAL = 50728
    AS_SHOT_WHITE_XY = 50729
    BASELINE_EXPOSURE = 50730
    PRIVATE_DATA = 50740
    ILLUMINANT_1 = 50778
    ILLUMINANT_2 = 50779
    ORIGINAL_RAW_FILE_NAME = 50827
    ACTIVE_AREA = 50829
    PREVIEW_COLOR_SPACE = 50970
    ROW_INTERLEAVE = 50975
    OPCODE_LIST_1 = 51008
    OPCODE_LIST_2 = 51009
    OPCODE_LIST_3 = 51022
    NOISE_PROFILE = 51041
    COLUMN_INTERLEAVE = 52547


@dataclass(frozen=True)
class TagDirectory:
    """An image file directory (IFD) with its byte order."""

    byte_order: str = "<"
    entries: Directory = field(default_factory=dict)

    def __contains__(self, tag: int) -> bool:
        return tag in self.entries

    def copy_without(self, *tags: int) -> TagDirectory:
        """Return a copy without `tags`; with no arguments, a plain copy."""
        return TagDirectory(
            self.byte_order, {tag: entry for tag, entry in self.entries.items() if tag not in tags}
        )

    def get_subdirectory(self, tag: int) -> TagDirectory:
        """Return a copy of the IFD nested under `tag`, such as EXIF's; empty if there is none."""
        subdirectory = self.entries.get(tag)
        return TagDirectory(
            self.byte_order, dict(subdirectory) if isinstance(subdirectory, dict) else {}
        )

    def get_bytes(self, tag: int) -> bytes:
        entry = self.entries.get(tag)
        return entry.data if isinstance(entry, Entry) else b""

    def get_text(self, tag: int) -> str:
        return self.get_bytes(tag).partition(b"\0")[0].decode(errors="replace").strip()

    def get_floats(self, tag: int, default: ArrayLike = ()) -> NDArray[np.float64]:
        """Return the values of `tag`, or `default`. A zero denominator (unknown) gives 0."""
        entry = self.entries.get(tag)
        if not isinstance(entry, Entry) or entry.type not in _FIELD_DTYPES:
            return np.array(default, np.float64, ndmin=1)
        values = np.frombuffer(entry.data, self.byte_order + _FIELD_DTYPES[entry.type]).astype(
            np.float64
        )
        if entry.type not in (RATIONAL, SIGNED_RATIONAL):
            return values
        return values[::2] / np.where(values[1::2], values[1::2], np.inf)

    def get_integers(self, tag: int, default: ArrayLike = ()) -> list[int]:
        return np.rint(self.get_floats(tag, default)).astype(np.int64).tolist()

    def get_integer(self, tag: int, default: int = 0) -> int:
        return self.get_integers(tag, default)[0]

    def set_numbers(self, tag: int, field_type: int, values: ArrayLike) -> None:
        numbers = np.ravel(values)
        if field_type in (RATIONAL, SIGNED_RATIONAL):
            numbers = np.array([_approximate_rational(float(number)) for number in numbers])
        self.entries[tag] = Entry(
            field_type, numbers.astype(self.byte_order + _FIELD_DTYPES[field_type]).tobytes()
        )

    def set_text(self, tag: int, text: str) -> None:
        self.entries[tag] = Entry(ASCII, text.encode(errors="replace") + b"\0")


def _approximate_rational(number: float) -> tuple[int, int]:
    """Approximate `number` by a numerator and a denominator that each fit in 31 bits."""
    max_denominator = max(1, min(10**6, int(2**30 / (abs(number) + 1))))
    return Fraction(number).limit_denominator(max_denominator).as_integer_ratio()
