"""Distinguishes photographs, whose samples are fractions of white, from measurements."""

from denoise.core.image import Image
from denoise.io.formats import TIFF
from denoise.io.reading import OpenFile


def is_photograph(file: OpenFile, image: Image) -> bool:
    """Return whether `image` keeps its brightness, and not its values, in another dtype.

    Only the header of `file` decides, so every file of a series gets the same scale.
    """
    encoding, metadata = image.encoding, file.metadata
    has_units = (
        file.is_calibrated
        or encoding.is_scaled
        or encoding.no_data is not None
        or image.extra_sample_count > 0
        or bool(image.mosaic)
    )
    sample_kinds = "u" if file.format is TIFF else "uf"
    if has_units or not file.format.holds_photographs or encoding.dtype.kind not in sample_kinds:
        return False
    if image.color_space != "grey" or metadata.icc or metadata.cicp:
        return True
    # Instruments store grey in TIFF, or with more than 8 bits.
    return file.format is not TIFF and encoding.dtype.itemsize == 1
