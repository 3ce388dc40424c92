"""Selection of the TIFF tags to preserve, and conversion between tags and `Metadata`."""

from tifffile import TIFF, TiffPage

from denoise.io.formats import PREVIEW_DROPPED_NOTE, SIGNATURE_DROPPED_NOTE, exif
from denoise.io.formats.exif import RESOLUTION_TAGS, UNITS_PER_INCH
from denoise.io.formats.ifd import ASCII, EXIF, GPS, UNDEFINED, Directory, Entry
from denoise.io.formats.tiff.segments import GDAL_NODATA
from denoise.io.model import Metadata
from denoise.io.sidecars import strip_gdal_statistics

DESCRIPTION, ORIENTATION, SOFTWARE = 270, 274, 305
COLOR_MAP, HISTORY = 320, 37395
XMP, IPTC, PHOTOSHOP, ICC, GDAL_METADATA = 700, 33723, 34377, 34675, 42112
SAMPLE_RANGE = (280, 281, 340, 341)
YCBCR = (529, 531, 532)
# Tags that describe the pixels' layout and compression, which tifffile regenerates.
STRUCTURE_TAGS = (TIFF.TAG_FILTERED - {EXIF, GPS}) | {
    *(288, 289, 292, 293, 347, 530, 50674),
    *range(512, 522),
    *RESOLUTION_TAGS,
}
POINTER_TYPES = (13, 18)
# Tags that contain offsets into the input file or its noisy pixels, with names for the report.
NON_RELOCATABLE_TAGS = {
    52545: SIGNATURE_DROPPED_NOTE.removeprefix("dropped: "),
    37724: "Photoshop's layers",
    34412: "the Zeiss LSM block (its main values are in the description)",
    **dict.fromkeys(
        range(33628, 33632), "MetaMorph's tags (their main values are in the description)"
    ),
    33560: "the Olympus SIS block, which holds the pixel size",
    34361: "the FluoView header",
    **dict.fromkeys(range(65420, 65459), "Hamamatsu's tags"),
}
# Camera, orientation, software, date, artist and copyright, which EXIF shares with TIFF.
SHARED_WITH_EXIF = (271, 272, ORIENTATION, SOFTWARE, 306, 315, 33432, EXIF, GPS)
GEO = (33550, 33922, 34264, 34735, 34736, 34737, GDAL_METADATA, 50844)
IMAGEJ = (50838, 50839)
# Tags that a conversion drops without a note, such as subfile type, page number and ink set.
SILENTLY_DROPPED_TAGS = (
    254,
    255,
    297,
    332,
    COLOR_MAP,
    GDAL_NODATA,
    HISTORY,
    *SAMPLE_RANGE,
    *YCBCR,
)
_PREVIEW_STRIPPERS = {XMP: exif.strip_xmp_preview, PHOTOSHOP: exif.strip_photoshop_preview}


def remove_stale_tags(directory: Directory) -> Directory:
    """Return the tags that remain valid for new pixel values of the same format."""
    kept_tags = select_relocatable_tags(directory)
    for tag, clean_data in (*_PREVIEW_STRIPPERS.items(), (GDAL_METADATA, strip_gdal_statistics)):
        if (
            isinstance(entry := kept_tags.get(tag), Entry)
            and (data := clean_data(entry.data)) != entry.data
        ):
            kept_tags[tag] = Entry(
                entry.type if entry.count == len(entry.data) else UNDEFINED, data
            )
    return kept_tags


def select_relocatable_tags(directory: Directory) -> Directory:
    """Return the tags that don't depend on the offsets or the encoding of the pixel data."""
    return {
        tag: entry
        for tag, entry in directory.items()
        if tag not in STRUCTURE_TAGS
        and tag not in NON_RELOCATABLE_TAGS
        and not (isinstance(entry, Entry) and entry.type in POINTER_TYPES)
    }


def extract_metadata(page: TiffPage, directory: Directory) -> tuple[Metadata, list[str]]:
    """Return a page's metadata, and the names of the metadata that only TIFF can hold."""
    directory = remove_stale_tags(directory)
    variants = {"ImageJ": page.is_imagej, "OME": page.is_ome}
    native_names = [f"{name} metadata" for name, is_present in variants.items() if is_present]
    has_structured_description = bool(native_names) or page.is_shaped
    exif_tags = {tag: directory[tag] for tag in SHARED_WITH_EXIF if tag in directory}
    is_upright = page.tags.valueof(ORIENTATION, 1) == 1
    needs_exif = exif_tags.keys() - {SOFTWARE, ORIENTATION} or not is_upright
    units_per_inch = UNITS_PER_INCH.get(page.resolutionunit)
    density = [
        numerator / denominator
        for numerator, denominator in get_resolution(page) or ()
        if numerator
    ]
    metadata = Metadata(
        exif=exif.build_exif(exif_tags, page.parent.byteorder) if needs_exif else None,
        icc=get_tag_bytes(directory, ICC),
        xmp=get_tag_bytes(directory, XMP),
        iptc=get_tag_bytes(directory, IPTC)
        or exif.extract_iptc(get_tag_bytes(directory, PHOTOSHOP) or b""),
        resolution=(density[0] * units_per_inch, density[1] * units_per_inch)
        if units_per_inch and density[1:]
        else None,
        comment=None if has_structured_description else page.description or None,
    )
    if directory.keys() & GEO:
        native_names.append("geo tags")
    known_tags = {
        DESCRIPTION,
        ICC,
        XMP,
        IPTC,
        *IMAGEJ,
        *SHARED_WITH_EXIF,
        *GEO,
        *SILENTLY_DROPPED_TAGS,
    }
    if other_tags := sorted(directory.keys() - known_tags):
        native_names.append(
            f"TIFF tags ({' '.join(TIFF.TAGS.get(tag, str(tag)) for tag in other_tags)})"
        )
    return metadata, native_names


def describe_dropped_tags(page: TiffPage) -> list[str]:
    """Return notes on the tags of `page` that no output keeps."""
    dropped_names = [name for tag, name in NON_RELOCATABLE_TAGS.items() if tag in page.tags]
    if '"STATISTICS_' in str(page.tags.valueof("GDAL_METADATA")):
        dropped_names.append("GDAL's statistics of the noisy pixels")
    notes = [f"dropped: {name}" for name in dropped_names]
    for tag, strip_preview in _PREVIEW_STRIPPERS.items():
        if tag in page.tags and (data := page.tags[tag].astuple()[3]) != strip_preview(data):
            notes.append(PREVIEW_DROPPED_NOTE)
    return notes


def get_resolution(page: TiffPage) -> tuple[tuple[int, int], tuple[int, int]] | None:
    """Return (horizontal, vertical) pixels per unit as (numerator, denominator) pairs, or None."""
    horizontal = page.tags.valueof(RESOLUTION_TAGS[0])
    vertical = page.tags.valueof(RESOLUTION_TAGS[1], horizontal)
    is_valid = all(
        isinstance(fraction, tuple) and len(fraction) == 2 and fraction[1]
        for fraction in (horizontal, vertical)
    )
    return (horizontal, vertical) if is_valid else None


def build_tags(metadata: Metadata) -> tuple[Directory, str]:
    """Return the first page's tags for a conversion to TIFF, and their byte order."""
    directory, layout = exif.parse_exif(metadata.exif or b"")
    directory = {
        tag: entry for tag, entry in select_relocatable_tags(directory).items() if tag not in YCBCR
    }
    for tag, field_type, value in (
        (ICC, UNDEFINED, metadata.icc),
        (XMP, 1, metadata.xmp),
        (IPTC, UNDEFINED, metadata.iptc),
        (DESCRIPTION, ASCII, metadata.comment and metadata.comment.encode()),
    ):
        if value:
            directory[tag] = Entry(field_type, value)
    return directory, layout.order


def add_history(directory: Directory, line: str) -> None:
    """Add `line` to an unused baseline tag if possible; libtiff warns on TIFF/EP's ImageHistory."""
    tag = next((tag for tag in (SOFTWARE, DESCRIPTION) if tag not in directory), HISTORY)
    existing_text = (get_tag_bytes(directory, tag) or b"").rstrip(b"\0")
    directory[tag] = Entry(ASCII, b"\n".join(filter(None, [existing_text, line.encode()])))


def get_tag_bytes(directory: Directory, tag: int) -> bytes | None:
    entry = directory.get(tag)
    return entry.data if isinstance(entry, Entry) else None
