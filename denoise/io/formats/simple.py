"""Simple, less common formats that imageio reads without loss, such as TGA, PCX and QOI."""

import re
from typing import Any, BinaryIO

import imageio.v3 as imageio
import numpy as np

from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.image import build_photo_image
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import BILEVEL_ERROR_MESSAGE
from denoise.io.formats.palette import format_palette_note, is_gray
from denoise.io.limits import check_plane_size
from denoise.io.model import ImageFile, Metadata, Source, WriteOptions

SUPPORTED_MODES = ("L", "LA", "P", "PA", "RGB", "RGBA", "I", "I;16", "F")
PRESERVED_PILLOW_OPTIONS = ("compression", "dpi", "id_section", "orientation", "colorspace")
# Version 5, with one plane of 8 bits.
INDEXED_PCX_HEADER = re.compile(rb"\x0a\x05\x01\x08.{61}\x01", re.DOTALL)
PCX_HEADER_BYTES, PCX_PALETTE_BYTES, PCX_PALETTE_MARKER = 128, 769, b"\x0c"
type _PillowOptions = dict[str, Any]


def read_file(source: Source) -> ImageFile[_PillowOptions]:
    _check_pcx_palette(source)
    # Without `plugin`, imageio would try plugins that lose bit depth, or that read other files.
    with imageio.imopen(source.open(), "r", plugin="pillow") as reader:
        height, width = reader.properties(index=0).shape[:2]
        check_plane_size(height, width, 4 * height * width)
        info = reader.metadata(index=0)
        if info["mode"] == "1":
            raise DenoiseError(BILEVEL_ERROR_MESSAGE)
        if info["mode"] not in SUPPORTED_MODES or reader.properties(index=...).n_images != 1:
            raise NotImplementedError(
                f"several images, or an unsupported mode: mode={info['mode']}"
            )
        is_indexed = info["mode"] in ("P", "PA")
        plane = np.atleast_3d(reader.read(index=0, mode="RGBA" if is_indexed else None))
    if is_indexed:
        start_channel, stop_channel = (
            2 * is_gray(plane[..., :3]),
            3 + bool((plane[..., 3] < 255).any()),
        )
        plane = plane[..., start_channel:stop_channel]
    image = build_photo_image(plane.shape, SampleEncoding(plane.dtype), lambda _: plane)
    changes = [format_palette_note(image.color_space)] if is_indexed else []
    if len(info.get("sizes", ())) > 1:
        changes.append("the icon's smaller sizes are dropped")
    dpi = info.get("dpi", (0, 0))
    return ImageFile(
        images=[image],
        metadata=Metadata(resolution=dpi if min(dpi) > 0 else None),
        native={key: info[key] for key in PRESERVED_PILLOW_OPTIONS if key in info},
        change_notes=changes,
    )


def _check_pcx_palette(source: Source) -> None:
    """Raise if an indexed PCX file does not end in its palette, where Pillow assumes grey."""
    file = source.open()
    if INDEXED_PCX_HEADER.match(file.read(PCX_HEADER_BYTES)):
        file.seek(max(0, source.path.stat().st_size - PCX_PALETTE_BYTES))
        if file.read(1) != PCX_PALETTE_MARKER:
            raise EOFError("the palette is missing")


def write_file(file: BinaryIO, contents: ImageFile[_PillowOptions], options: WriteOptions) -> None:
    plane = contents.images[0].read(0)
    pixels = plane[..., 0] if plane.shape[2] == 1 else plane
    write_options = contents.require_native() | {"plugin": "pillow", "extension": options.suffix}
    file.write(imageio.imwrite("<bytes>", pixels, is_batch=False, **write_options))


ADAPTER = FormatAdapter[_PillowOptions](read_file=read_file, write_file=write_file)
