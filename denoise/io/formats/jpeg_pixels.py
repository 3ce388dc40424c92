"""JPEG coding through libjpeg-turbo: decoding that detects damage, and size-limited encoding."""

import re
from bisect import bisect_left
from functools import cache

import imagecodecs
import numpy as np
import simplejpeg
from numpy.typing import NDArray

DEFAULT_QUALITY = 95  # a higher quality does not reduce the error of denoised photographs
MIN_FULL_CHROMA_QUALITY = 90  # below it, file size has priority, so chroma is subsampled
MIN_QUALITY = 20
THUMBNAIL_SIDE, THUMBNAIL_QUALITY = 160, 85
# libjpeg's warnings (jerror.h) that indicate lost data, which it would fill with grey.
_DAMAGE_WARNING = re.compile(
    r"premature end|bad (Huffman|arithmetic) code|instead of RST|Inconsistent progression", re.I
)
_EXTRANEOUS_BYTES_WARNING = re.compile(r"(\d+) extraneous bytes before marker 0xd[0-79]")
MAX_EXTRANEOUS_BYTES = 16  # some cameras leave a few after the last block


def decode_jpeg_strict(jpeg: bytes, color_space: str, *, reduced: bool = False) -> NDArray | None:
    """Decode 8-bit JPEG, and raise `ValueError` if it is damaged. `reduced` decodes at 1/8 scale.

    Return None if only `imagecodecs` can decode it. That library hides libjpeg's warnings, whereas
    `simplejpeg` raises even on harmless ones.
    """
    scale_options = {"min_height": 1, "min_width": 1, "min_factor": 8} if reduced else {}
    try:
        return simplejpeg.decode_jpeg(jpeg, color_space, strict=True, **scale_options)
    except ValueError as warning:
        extraneous_match = _EXTRANEOUS_BYTES_WARNING.search(str(warning))
        extraneous_count = int(extraneous_match[1]) if extraneous_match else 0
        is_padding = not jpeg[-2 - extraneous_count // 2 : -2].strip(b"\0\xff")
        if _DAMAGE_WARNING.search(str(warning)) or (
            extraneous_count > MAX_EXTRANEOUS_BYTES and not is_padding
        ):
            raise
        return None


def validate_jpeg(jpeg: bytes, sample_count: int) -> None:
    """Raise `ValueError` if the stream is damaged."""
    decode_jpeg_strict(jpeg, "CMYK" if sample_count == 4 else "GRAY", reduced=True)


def encode_jpeg(
    plane: NDArray, *, bits: int = 8, quality: int, subsampling: str | None = None
) -> bytes:
    """Encode a grey, CMYK or RGB `plane`. RGB is stored as standard YCbCr."""
    is_cmyk = plane.shape[2] == 4
    return bytes(
        imagecodecs.jpeg8_encode(
            np.ascontiguousarray(plane),
            level=quality,
            bitspersample=bits,
            colorspace="CMYK" if is_cmyk else None,
            outcolorspace="CMYK" if is_cmyk else None,
            subsampling=subsampling
            or ("444" if is_cmyk or quality >= MIN_FULL_CHROMA_QUALITY else "420"),
        )
    )


def encode_lossless_jpeg(plane: NDArray, *, bits: int) -> bytes:
    """Encode `plane` as lossless JPEG, without the conversion to YCbCr, which would round."""
    color_space = {3: "RGB", 4: "CMYK"}.get(plane.shape[2])
    return bytes(
        imagecodecs.jpeg8_encode(
            np.ascontiguousarray(plane),
            lossless=True,
            bitspersample=bits,
            colorspace=color_space,
            outcolorspace=color_space,
            subsampling="444",
        )
    )


def encode_with_size_limit(
    plane: NDArray,
    max_bytes: float,
    *,
    bits: int = 8,
    subsampling: str,
    max_quality: int = DEFAULT_QUALITY,
) -> bytes:
    """Encode at the highest quality up to `max_quality` that fits in `max_bytes`.

    `subsampling` applies only if `max_quality` with the default subsampling does not fit. If no
    quality fits, the result has `MIN_QUALITY`.
    """
    if len(encoded := encode_jpeg(plane, bits=bits, quality=max_quality)) <= max_bytes:
        return encoded
    encode_at_quality = cache(
        lambda quality: encode_jpeg(plane, bits=bits, quality=quality, subsampling=subsampling)
    )
    qualities = range(max_quality, MIN_QUALITY, -1)
    return encode_at_quality(
        max_quality
        - bisect_left(
            qualities, True, key=lambda quality: len(encode_at_quality(quality)) <= max_bytes
        )
    )


def encode_thumbnail(plane: NDArray, max_bytes: int, *, peak: float) -> bytes:
    """Encode an EXIF thumbnail of `plane`, within `max_bytes` if possible. `peak` is white."""
    from PIL import Image

    stride = max(1, max(plane.shape) // (4 * THUMBNAIL_SIDE))
    decimated_plane = np.rint(plane[::stride, ::stride] * (255 / peak)).astype(np.uint8)
    mode = {1: "L", 3: "RGB", 4: "CMYK"}[plane.shape[2]]
    pillow_image = Image.frombytes(
        mode, decimated_plane.shape[1::-1], decimated_plane.tobytes()
    ).convert("RGB")
    pillow_image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return encode_with_size_limit(
        np.asarray(pillow_image), max_bytes, subsampling="420", max_quality=THUMBNAIL_QUALITY
    )
