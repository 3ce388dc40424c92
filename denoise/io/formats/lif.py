"""Leica LIF, through liffile. A file holds many images; each mosaic tile is a separate image."""

from typing import Any
from xml.etree import ElementTree

import liffile
import numpy as np

from denoise.core.axes import BANDS
from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.image import Image, build_photo_image
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import microscopy, units
from denoise.io.model import ImageFile, Metadata, Source

AXIS_LETTERS = {"λ": BANDS, "Λ": BANDS}  # the wavelengths of emission and of excitation


def read_file(source: Source) -> ImageFile[None]:
    file = source.resources.enter_context(liffile.LifFile(source.open()))
    images, changes = [], []
    for lif_image in file.images:
        if lif_image.is_flim or len(lif_image.sizes.keys() - {"S", "C"}) < 2:
            changes.append(f"dropped: {lif_image.path}, which holds photon times or a single line")
            continue
        source.require_size(lif_image.memory_block.offset + lif_image.memory_block.size)
        images += _build_images(lif_image)
    if not images:
        raise DenoiseError("this LIF file has no 2-D intensity image")
    header = {"LIF": ElementTree.tostring(file.xml_element, "unicode")}
    return ImageFile(images=images, metadata=Metadata(header=header), change_notes=changes)


def _build_images(lif_image: Any) -> list[Image]:
    """Build images whose planes are the last two dimensions: Z and X in a vertical section."""
    sizes = dict(lif_image.sizes)
    sample_count = sizes.pop("S", 1)
    *outer_dimensions, row_dimension, column_dimension = sizes
    steps = {
        name: coordinates[1] - coordinates[0]
        for name, coordinates in lif_image.coords.items()
        if name in "XYZT" and len(coordinates) > 1
    }
    spatial_dimensions = {"X": column_dimension, "Y": row_dimension} | (
        {"Z": "Z"} if "Z" in outer_dimensions else {}
    )
    spacing = units.convert_spacing(
        {axis: steps.get(name) for axis, name in spatial_dimensions.items() if name != "T"}, "meter"
    )
    template = build_photo_image(
        (sizes[row_dimension], sizes[column_dimension], sample_count),
        SampleEncoding(lif_image.dtype),
        np.empty,
        name=lif_image.path,
        spacing=spacing
        + units.convert_spacing({"T": steps.get("T") if "T" in outer_dimensions else 0}, "second"),
        channel_names=tuple(map(str, lif_image.coords.get("C", ()))),
    )
    outer_sizes = {name: sizes[name] for name in outer_dimensions}
    return microscopy.build_images(
        template,
        outer_sizes,
        lambda position: lif_image.frame(**position),
        axis_letters=AXIS_LETTERS,
    )


ADAPTER = FormatAdapter[None](read_file=read_file)
