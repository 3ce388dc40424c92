"""GDAL's external mask: a TIFF file named NAME.EXT.msk, which is 0 where the image has no data."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from denoise.core.errors import DenoiseError
from denoise.core.image import Image

SUFFIX = ".msk"


def apply_external_mask(image: Image, mask_path: Path) -> Image:
    """Return `image` with the pixels that the file at `mask_path` excludes masked in each plane."""
    import tifffile

    with tifffile.TiffFile(mask_path) as tiff:
        page = tiff.pages.first
        mask_shape = (page.imagelength, page.imagewidth, page.samplesperpixel)
        height, width, _ = image.plane_shape
        if mask_shape not in (image.plane_shape, (height, width, 1)):
            raise DenoiseError(
                f"the mask {mask_path.name} has shape {mask_shape}, but the image has shape "
                f"{image.plane_shape}; move the mask away if it belongs to another image"
            )
        is_masked = np.dstack(list(page.asarray(squeeze=False)[:, 0])) == 0

    def read_mask(plane_index: int) -> NDArray[np.bool_]:
        internal_mask = image.read_mask(plane_index) if image.read_mask else None
        return is_masked if internal_mask is None else is_masked | internal_mask

    return replace(image, read_mask=read_mask)
