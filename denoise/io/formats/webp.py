"""WebP, still or animated, through Pillow. A lossless file stays lossless."""

import struct
from dataclasses import replace
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import WebPImagePlugin

from denoise.core.encoding import SampleEncoding
from denoise.core.image import build_photo_image
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import SIGNATURE_DROPPED_NOTE
from denoise.io.formats.animation import read_frames, save_frames
from denoise.io.formats.exif import build_photo_metadata
from denoise.io.model import ImageFile, Source, WriteOptions

DEFAULT_QUALITY = 98  # for lossy input; 8-bit YUV then adds more error than quantisation
LOSSLESS_EFFORT = 25  # of 100; more takes several times as long to save a few percent
FRAME_HEADER_BYTES = 16
STANDARD_CHUNKS = (b"VP8 ", b"VP8L", b"VP8X", b"ALPH", b"ANIM", b"ANMF", b"ICCP", b"EXIF", b"XMP ")


def read_file(source: Source) -> ImageFile[None]:
    webp = source.path.read_bytes()
    source.require_size(8 + int.from_bytes(webp[4:8], "little"))
    with WebPImagePlugin.WebPImageFile(source.path) as pillow_image:
        info, mode, animation = dict(pillow_image.info), pillow_image.mode, None

        def read_plane(_: int) -> NDArray:
            with WebPImagePlugin.WebPImageFile(source.path) as still_image:
                return np.asarray(still_image)

        shape = (pillow_image.height, pillow_image.width, len(mode))
        image = build_photo_image(shape, SampleEncoding(np.dtype("uint8")), read_plane)
        if pillow_image.n_frames > 1:
            image, animation = read_frames(pillow_image, mode=mode, play_count=info["loop"])
    metadata = build_photo_metadata(
        exif=info.get("exif"), icc=info.get("icc_profile"), xmp=info.get("xmp")
    )
    metadata = replace(metadata, animation=animation)
    chunk_names = _list_chunk_names(webp)
    notes = [
        SIGNATURE_DROPPED_NOTE
        if name == b"C2PA"
        else f"dropped: the {name.decode('latin-1')} chunk"
        for name in chunk_names
        if name not in STANDARD_CHUNKS
    ]
    return ImageFile(
        images=[image], metadata=metadata, lossy=b"VP8L" not in chunk_names, change_notes=notes
    )


def write_file(file: BinaryIO, contents: ImageFile[None], options: WriteOptions) -> None:
    lossless = not contents.lossy and options.quality is None
    quality = LOSSLESS_EFFORT if lossless else options.quality or DEFAULT_QUALITY
    # `exact` keeps the colour under full transparency.
    save_frames(file, contents, "WEBP", lossless=lossless, quality=quality, exact=True)


def _list_chunk_names(webp: bytes) -> list[bytes]:
    """Return the distinct chunk names, including those inside frames."""
    position, names = 12, []
    while position + 8 <= min(len(webp), 8 + int.from_bytes(webp[4:8], "little")):
        name, length = struct.unpack_from("<4sI", webp, position)
        names.append(name)
        position += 8 + (FRAME_HEADER_BYTES if name == b"ANMF" else length + length % 2)
    return list(dict.fromkeys(names))


ADAPTER = FormatAdapter[None](read_file=read_file, write_file=write_file)
