"""Format detection from a file's content, or from its suffix where the content is insufficient."""

import gzip
import re
import zlib
from pathlib import Path

from denoise.core.errors import DenoiseError
from denoise.io.formats import CAMERA_RAW, DICOM, DNG, FORMATS, TIFF, ZARR, FileFormat
from denoise.io.gzip_streams import GZIP_MAGIC
from denoise.io.header_pairs import HEADER_SUFFIX, find_header_pair
from denoise.io.raw_tiff import detect_raw_format

HEAD_BYTES = 1024  # every format's signature lies within this prefix
ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")
_FORMATS_BY_SUFFIX = {
    suffix: file_format for file_format in reversed(FORMATS) for suffix in file_format.suffixes
}

_BLANK_DICOM_PREAMBLE = bytes(128) + b"DIC"
_PHOTOSHOP_MAGIC = rb"8BPS\0"
# MPEG program and transport streams (also with AVCHD's 4-byte prefix), ASF, FLV and MXF.
_UNSUPPORTED_VIDEO_MAGIC = (
    rb"\0\0\x01[\xba\xb3]|(G.{187}){4}|(.{4}G.{187}){4}"
    rb"|\x30\x26\xb2\x75\x8e\x66|FLV\x01|\x06\x0e\x2b\x34\x02\x05"
)
_UNSUPPORTED_FORMAT_MESSAGES = {
    _PHOTOSHOP_MAGIC: "Photoshop files are not supported; export it as TIFF or PNG",
    rb"CDF[\x01\x02\x05]": "classic NetCDF is not supported; convert it with nccopy -k nc4",
    rb"\x0e\x03\x13\x01": "HDF4 is not supported; convert it with h4toh5",
    _UNSUPPORTED_VIDEO_MAGIC: "this video container is not supported; "
    "copy its streams with ffmpeg -fflags +genpts -i INPUT -c copy OUTPUT.mkv",
}


def identify_format(path: Path, name: str) -> FileFormat:
    """Return the format of the file or directory `path`, whose user-visible name is `name`."""
    if path.is_dir():
        file_format = _detect_directory_format(path)
        if file_format is None:
            raise DenoiseError("this directory is neither a Zarr store nor a DICOM series")
        return file_format
    head = _read_head(path)
    file_format = _detect_file_format(path, name, head)
    if not head:
        raise DenoiseError("the file is empty")
    if file_format:
        return file_format
    for magic, message in _UNSUPPORTED_FORMAT_MESSAGES.items():
        if _has_magic(magic, head):
            raise DenoiseError(message)
    raise DenoiseError("not an image in a supported format, such as PNG, JPEG, TIFF or FITS")


def detect_format(path: Path) -> FileFormat | None:
    """Return the format of `path`, or None if it is unreadable or of no known format."""
    try:
        if path.is_dir():
            return _detect_directory_format(path)
        return _detect_file_format(path, path.name, _read_head(path)) if path.is_file() else None
    except OSError:
        return None


def is_image(path: Path) -> bool:
    """Return whether a regular file is recognised as an image, even if it is unsupported."""
    try:
        head = _read_head(path)
        is_photoshop = _has_magic(_PHOTOSHOP_MAGIC, head)
        return is_photoshop or _detect_file_format(path, path.name, head) is not None
    except OSError:
        return False


def has_signature(path: Path) -> bool:
    try:
        return _match_signature(_read_head(path)) is not None
    except OSError:
        return False


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ZARR_MARKERS)


def _detect_directory_format(directory: Path) -> FileFormat | None:
    return ZARR if is_zarr(directory) else DICOM if list_dicom_files(directory) else None


def list_dicom_files(directory: Path) -> list[Path]:
    visible_paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    return [path for path in visible_paths if path.is_file() and detect_format(path) is DICOM]


def split_name(name: str) -> tuple[str, str]:
    """Return a file name's (stem, suffix). `.ome.tif` and `.fits.gz` each count as one suffix."""
    dot_indices = (match.start() for match in re.finditer(r"\.", name))
    stem_length = next(
        (index for index in dot_indices if name[index:].lower() in _FORMATS_BY_SUFFIX),
        len(name) - len(Path(name).suffix),
    )
    return name[:stem_length], name[stem_length:]


def get_suffix(path: Path | str) -> str:
    return split_name(Path(path).name)[1].lower()


def get_format_by_suffix(path: Path | str) -> FileFormat | None:
    """Return the format that the suffix of `path` denotes, or None."""
    return _FORMATS_BY_SUFFIX.get(get_suffix(path))


def _detect_file_format(path: Path, name: str, head: bytes) -> FileFormat | None:
    file_format, suffix_format = _match_signature(head), get_format_by_suffix(name)
    if (
        (file_format is None or file_format is not suffix_format)
        and (pair := find_header_pair(path))
        and pair.data_path == path
    ):
        # Raw samples can match any signature, so the pair's header takes precedence.
        header_format = _match_signature(_read_head(pair.header_path))
        if header_format and header_format.has_separate_header:
            return header_format
    if file_format is TIFF:
        file_format = detect_raw_format(path) or (
            suffix_format if suffix_format in (CAMERA_RAW, DNG) else TIFF
        )
    if file_format and file_format.has_separate_header and get_suffix(name) != HEADER_SUFFIX:
        file_format = None
    if file_format is None and _is_truncated_slice(path, head):
        return DICOM
    # Every header without a signature has a zero byte, unlike text such as a linker's .map file.
    if file_format is None and suffix_format and suffix_format.identified_by_suffix:
        return suffix_format if 0 in head else None
    return file_format


def _is_truncated_slice(path: Path, head: bytes) -> bool:
    """Return whether a file ends inside a DICOM preamble and is numbered like a DICOM sibling."""
    if not _BLANK_DICOM_PREAMBLE.startswith(head) or not re.search(r"\d", path.name):
        return False
    pattern = re.sub(r"\d+", r"\\d+", re.escape(path.name))
    siblings = (sibling for sibling in path.parent.iterdir() if re.fullmatch(pattern, sibling.name))
    return any(
        sibling.is_file() and _match_signature(_read_head(sibling)) is DICOM for sibling in siblings
    )


def _read_head(path: Path) -> bytes:
    """Return the first HEAD_BYTES of a file, decompressed if its format supports gzip."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    if not head.startswith(GZIP_MAGIC):
        return head
    try:
        with gzip.open(path) as gzip_stream:
            decompressed_head = gzip_stream.read(HEAD_BYTES)
    except OSError, EOFError, zlib.error:
        return head
    file_format = _match_signature(decompressed_head)
    return decompressed_head if file_format and file_format.supports_gzip else head


def _has_magic(magic: bytes | None, head: bytes) -> bool:
    return magic is not None and re.match(magic, head, re.DOTALL) is not None


def _match_signature(head: bytes) -> FileFormat | None:
    return next(
        (file_format for file_format in FORMATS if _has_magic(file_format.magic, head)), None
    )
