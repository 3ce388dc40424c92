"""PGM, PPM, PAM and PFM. The parser is custom, since Pillow rescales or truncates samples."""

import re
from dataclasses import dataclass, replace
from math import prod
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import make_page_axes
from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.image import Image
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import BILEVEL_ERROR_MESSAGE
from denoise.io.formats.raw import write_raw_planes
from denoise.io.limits import check_plane_size
from denoise.io.model import ImageFile, Metadata, Source, WriteOptions

MAX_HEADER_BYTES = 2**16
ASCII_MAGICS = (b"P2", b"P3")
SAMPLE_COUNTS = {b"P2": 1, b"P5": 1, b"Pf": 1, b"P3": 3, b"P6": 3, b"PF": 3}
ASCII_SAMPLES_PER_LINE = 11  # the format limits a line to 70 characters
_COMMENT = rb"#[^\r\n]*"
_FIELD = rb"(?:\s|%s)++([-+.\deE]+)" % _COMMENT
_HEADER = re.compile(rb"(P.)%s(?:%s)?\s" % (3 * _FIELD, _COMMENT))
_PAM_HEADER = re.compile(rb"P7\n.*?^ENDHDR\n", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class _Header:
    magic: bytes
    shape: tuple[int, int, int]
    maximum: float  # PFM: its scale, negative if little-endian
    tuple_type: str = ""  # PAM only

    @property
    def dtype(self) -> np.dtype:
        if self.magic in (b"Pf", b"PF"):
            return np.dtype("<f4" if self.maximum < 0 else ">f4")
        return np.dtype("u1" if self.maximum < 256 else ">u2")

    @property
    def byte_count(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


def read_file(source: Source) -> ImageFile[list[_Header]]:
    runs: list[tuple[_Header, list[int]]] = []  # consecutive images with equal headers
    comments: list[bytes] = []
    with source.path.open("rb") as file:
        position = 0
        while (leading_bytes := file.read(MAX_HEADER_BYTES)).lstrip()[:1] == b"P":
            header, header_text = _parse_header(leading_bytes.lstrip())
            check_plane_size(*header.shape[:2], header.byte_count)
            start = position + leading_bytes.index(header_text) + len(header_text)
            if not runs or runs[-1][0] != header:
                runs.append((header, []))
            runs[-1][1].append(start)
            comments += re.findall(_COMMENT, header_text) if position == 0 else []
            if header.magic in ASCII_MAGICS:
                break
            source.require_size(position := file.seek(start + header.byte_count))
    comment = "\n".join(line[1:].decode(errors="replace").removeprefix(" ") for line in comments)
    return ImageFile(
        images=[_build_image(source, header, plane_offsets) for header, plane_offsets in runs],
        metadata=Metadata(comment=comment or None),
        native=[header for header, _ in runs],
    )


def write_file(file: BinaryIO, contents: ImageFile[list[_Header]], options: WriteOptions) -> None:
    lines = [*(contents.metadata.comment or "").splitlines(), options.history]
    comments = "".join(f"# {line}\n" for line in lines).encode()
    for index, image in enumerate(contents.images):
        header = contents.native[index] if contents.native else _create_header(image, options.name)
        if image.encoding.dtype.kind != "f":
            header = replace(header, maximum=image.encoding.limits[1])
        for plane_index in range(image.plane_count):
            file.write(_format_header(header, comments))
            plane = np.broadcast_to(image.read(plane_index), header.shape)
            if header.magic in ASCII_MAGICS:
                _write_ascii_samples(file, plane.ravel())
            else:
                rows = plane[::-1] if header.dtype.kind == "f" else plane
                write_raw_planes(file, [rows], header.dtype, byte_count=header.byte_count)


def _parse_header(leading_bytes: bytes) -> tuple[_Header, bytes]:
    if leading_bytes.startswith((b"P1", b"P4")):
        raise DenoiseError(BILEVEL_ERROR_MESSAGE)
    if match := _PAM_HEADER.match(leading_bytes):
        fields = dict(re.findall(r"(?m)^([A-Z]+)[ \t]+(.*\S)", match[0].decode("latin-1")))
        height, width, depth, maximum = (
            int(fields[key]) for key in ("HEIGHT", "WIDTH", "DEPTH", "MAXVAL")
        )
        header = _Header(b"P7", (height, width, depth), maximum, fields.get("TUPLTYPE", ""))
    elif match := _HEADER.match(leading_bytes):
        shape = (int(match[3]), int(match[2]), SAMPLE_COUNTS[match[1]])
        header = _Header(match[1], shape, float(match[4]))
    else:
        raise ValueError("the header is incomplete")
    if header.dtype.kind != "f" and not 1 <= header.maximum < 2**16:
        raise ValueError(f"the maximum value is {header.maximum:g}, outside 1 to 65535")
    if header.dtype.kind != "f" and header.maximum == 1 and header.shape[2] == 1:
        raise DenoiseError(BILEVEL_ERROR_MESSAGE)
    return header, match[0]


def _build_image(source: Source, header: _Header, plane_offsets: list[int]) -> Image:
    dtype = header.dtype.newbyteorder("=")

    def read_plane(plane_index: int) -> NDArray:
        if header.magic not in ASCII_MAGICS:
            plane = source.read_array(plane_offsets[plane_index], header.dtype, header.shape)
            return plane[::-1] if dtype.kind == "f" else plane  # PFM stores the bottom row first
        text = re.sub(_COMMENT, b"", source.path.read_bytes()[plane_offsets[plane_index] :])
        samples = np.fromstring(text, np.int64, sep=" ")
        plane = samples.astype(dtype)
        if (plane != samples).any():
            raise ValueError(f"samples are outside 0 to {header.maximum:g}")
        return plane.reshape(header.shape)

    sample_count = header.shape[2]
    is_color = header.tuple_type.startswith("RGB") if header.magic == b"P7" else True
    color_space = "cmyk" if header.tuple_type.startswith("CMYK") and sample_count > 3 else "grey"
    has_custom_maximum = dtype.kind != "f" and header.maximum != np.iinfo(dtype).max
    return Image(
        plane_shape=header.shape,
        encoding=SampleEncoding(dtype, maximum=int(header.maximum) if has_custom_maximum else None),
        read=read_plane,
        plane_axes=make_page_axes(len(plane_offsets)),
        color_space="rgb" if is_color and sample_count >= 3 else color_space,
        alpha_index=sample_count - 1
        if header.tuple_type.endswith("_ALPHA") and sample_count > 1
        else None,
    )


def _create_header(image: Image, output_name: str) -> _Header:
    height, width, sample_count = image.plane_shape
    if image.encoding.dtype.kind == "f":
        return _Header(b"PF" if sample_count == 3 else b"Pf", image.plane_shape, -1)
    if output_name.lower().endswith(".pam"):
        tuple_type = (
            ""
            if image.extra_sample_count
            else {"grey": "GRAYSCALE", "rgb": "RGB"}[image.color_space]
        )
        return _Header(
            b"P7",
            image.plane_shape,
            0,
            tuple_type + "_ALPHA" * (image.alpha_index == sample_count - 1),
        )
    is_color = sample_count == 3 or output_name.lower().endswith(".ppm")
    return _Header(b"P6" if is_color else b"P5", (height, width, 3 if is_color else 1), 0)


def _format_header(header: _Header, comments: bytes) -> bytes:
    height, width, depth = header.shape
    if header.dtype.kind == "f":  # PFM allows no comment
        return b"%s\n%d %d\n%r\n" % (header.magic, width, height, float(header.maximum))
    if header.magic != b"P7":
        return b"%s\n%s%d %d\n%d\n" % (header.magic, comments, width, height, header.maximum)
    fields = f"WIDTH {width}\nHEIGHT {height}\nDEPTH {depth}\nMAXVAL {header.maximum}\n"
    tuple_type_line = f"TUPLTYPE {header.tuple_type}\n" if header.tuple_type else ""
    return b"P7\n" + comments + f"{fields}{tuple_type_line}ENDHDR\n".encode("latin-1")


def _write_ascii_samples(file: BinaryIO, samples: NDArray) -> None:
    split_index = len(samples) - len(samples) % ASCII_SAMPLES_PER_LINE
    for lines in (
        samples[:split_index].reshape(-1, ASCII_SAMPLES_PER_LINE),
        samples[split_index:].reshape(-1, 1),
    ):
        np.savetxt(file, lines, "%d")


ADAPTER = FormatAdapter[list[_Header]](read_file=read_file, write_file=write_file)
