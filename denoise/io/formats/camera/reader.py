"""Read a raw file as one image: its active area, in sensor units."""

import numpy as np

from denoise.core.encoding import SampleEncoding
from denoise.core.image import Image
from denoise.io.formats import DNG, exif
from denoise.io.formats.camera.black_equalization import equalize_black_levels, get_equalized_dtype
from denoise.io.formats.camera.development import RawDeveloper
from denoise.io.formats.camera.dng import read_dng
from denoise.io.formats.camera.levels import build_sensor
from denoise.io.formats.camera.libraw import read_with_libraw
from denoise.io.formats.camera.raw_image import MAX_SAMPLE, RawImage
from denoise.io.formats.camera.tags import Tag
from denoise.io.formats.ifd import EXIF, MAKER_NOTE
from denoise.io.formats.tiff.tags import SHARED_WITH_EXIF
from denoise.io.identification import identify_format
from denoise.io.model import CameraRawInfo, ImageFile, Metadata, Source

_EXIF_CFA_PATTERN = 41730


def read_file(source: Source) -> ImageFile[RawImage]:
    is_dng = identify_format(source.path, source.name) is DNG
    raw_image = read_dng(source) if is_dng else read_with_libraw(source)
    shape = raw_image.samples[raw_image.active_area].shape
    if shape[2] not in (1, 3) or (shape[2] > 1 and raw_image.mosaic):
        raise NotImplementedError(f"{shape[2]} samples per pixel")
    white_level, gain, bad_pixel_value = (
        raw_image.white_level,
        raw_image.output_gain,
        raw_image.bad_pixel_value,
    )
    if (
        not raw_image.black_levels.max()
        < white_level
        <= (np.inf if raw_image.is_float else MAX_SAMPLE)
    ):
        raise ValueError(
            f"invalid levels: black {raw_image.black_levels.max():g}, white {white_level:g}"
        )
    if bad_pixel_value is not None and bad_pixel_value > white_level:
        raise NotImplementedError(
            f"bad pixel value {bad_pixel_value} exceeds white level {white_level:g}"
        )

    encoding = output_encoding = SampleEncoding(raw_image.samples.dtype)
    if not raw_image.is_float:
        encoding = SampleEncoding(encoding.dtype, maximum=int(white_level), no_data=bad_pixel_value)
        output_encoding = SampleEncoding(
            encoding.dtype, scale=1 / gain, maximum=int(white_level) * gain, no_data=bad_pixel_value
        )
        if (dtype := get_equalized_dtype(raw_image)) != encoding.dtype:
            encoding = SampleEncoding(dtype, no_data=bad_pixel_value)
    image = Image(
        plane_shape=(shape[0], shape[1], shape[2]),
        encoding=encoding,
        read=lambda _: equalize_black_levels(raw_image),
        color_space="rgb" if shape[2] == 3 else "grey",
        mosaic=raw_image.mosaic,
        sensor=build_sensor(raw_image),
    )
    developer = RawDeveloper(raw_image)
    gain_notes = (
        [f"values are multiplied by {gain}, to keep the precision gained"] if gain > 1 else []
    )
    return ImageFile(
        images=[image],
        metadata=_build_metadata(raw_image),
        native=raw_image,
        camera=CameraRawInfo(
            output_encoding,
            developer.develop_image,
            developer.develop_window,
            raw_image.crop_area,
            tuple(developer.stretch_factors),
        ),
        native_change_notes=[*gain_notes, *raw_image.notes],
        native_only_metadata=_list_dng_only_metadata(raw_image),
    )


def _build_metadata(raw_image: RawImage) -> Metadata:
    main_tags = raw_image.main_tags
    exif_entries = main_tags.copy_without(*main_tags.entries.keys() - SHARED_WITH_EXIF).entries
    if EXIF in exif_entries:  # a raw file's maker note is often too large for a JPEG
        exif_entries[EXIF] = (
            main_tags.get_subdirectory(EXIF).copy_without(MAKER_NOTE, _EXIF_CFA_PATTERN).entries
        )
    return Metadata(
        exif=exif.build_exif(exif_entries, main_tags.byte_order) if exif_entries else None,
        xmp=main_tags.get_bytes(Tag.XMP) or None,
    )


def _list_dng_only_metadata(raw_image: RawImage) -> list[str]:
    """Return the names of the metadata that only a DNG output preserves."""
    main_tags, opcode_tags = (
        raw_image.main_tags,
        (Tag.OPCODE_LIST_1, Tag.OPCODE_LIST_2, Tag.OPCODE_LIST_3),
    )
    presence = {
        "the maker notes": Tag.PRIVATE_DATA in main_tags
        or MAKER_NOTE in main_tags.get_subdirectory(EXIF),
        "the lens and shading corrections (not applied)": any(
            tag in raw_image.raw_tags for tag in opcode_tags
        ),
        "masks and depth maps": raw_image.auxiliary_images,
    }
    return [name for name, is_present in presence.items() if is_present]
