"""Writing of tile-compressed images (FITS Standard 4.0, section 10), one plane at a time.

astropy would need the whole cube in memory. Each row is one tile, and samples are not quantised.
Integers of up to 32 bits are Rice-coded, and other samples are gzipped.
"""

from collections.abc import Iterable
from typing import BinaryIO

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from denoise.core.image import Image
from denoise.io.formats.fits.cards import CardValue, HeaderCards

RICE_BLOCK_SIZE = 32
STALE_KEYWORD_PATTERN = (
    r"(TTYPE|TFORM|TUNIT|TDIM|TNULL|TSCAL|TZERO|ZNAME|ZVAL|ZTILE)\d+"
    r"|THEAP|ZQUANTIZ|ZDITHER0|ZSCALE|ZZERO|ZMASKCMP"
)


def prepare_table_header(header: HeaderCards, image: Image) -> None:
    """Update the input's `header` to describe the new table. `write_tiles` sets the heap size."""
    height, width, _ = image.plane_shape
    dtype = image.encoding.dtype
    compression_type = header.get("ZCMPTYPE")
    if compression_type not in ("GZIP_1", "GZIP_2"):
        compression_type = "RICE_1" if dtype.kind != "f" and dtype.itemsize <= 4 else "GZIP_2"
    header.remove(STALE_KEYWORD_PATTERN)
    row_bytes = 2 * _choose_descriptor_dtype(image).itemsize
    header.update({"NAXIS1": row_bytes, "NAXIS2": image.plane_count * height, "TFIELDS": 1})
    header.update(
        {"TTYPE1": "COMPRESSED_DATA", "TFORM1": "", "ZCMPTYPE": compression_type}, after="TFIELDS"
    )
    cards: dict[str, CardValue] = {f"ZTILE{axis + 1}": 1 for axis in range(header.get("ZNAXIS"))}
    cards["ZTILE1"] = width
    if compression_type == "RICE_1":
        cards |= {"ZNAME1": "BLOCKSIZE", "ZVAL1": RICE_BLOCK_SIZE}
        cards |= {"ZNAME2": "BYTEPIX", "ZVAL2": dtype.itemsize}
    if dtype.kind == "f":
        cards["ZQUANTIZ"] = "NONE"
        header.remove("ZBLANK")
    header.update(cards, after="ZCMPTYPE")


def write_tiles(
    file: BinaryIO, header: HeaderCards, image: Image, bands: Iterable[NDArray]
) -> None:
    """Write the table and heap from `bands` of stored rows; record their size in `header`."""
    table_offset = file.tell()
    file.seek(table_offset + header.get("NAXIS1") * header.get("NAXIS2"))
    compression_type = header.get("ZCMPTYPE")
    tile_sizes = np.array(
        [file.write(_compress_row(row, compression_type)) for band in bands for row in band]
    )
    end_offset = file.tell()
    file.seek(table_offset)
    file.write(
        np.stack([tile_sizes, tile_sizes.cumsum() - tile_sizes], 1)
        .astype(_choose_descriptor_dtype(image))
        .data
    )
    file.seek(end_offset)
    descriptor_code = "P" if _choose_descriptor_dtype(image).itemsize == 4 else "Q"
    header.update(
        {"PCOUNT": int(tile_sizes.sum()), "TFORM1": f"1{descriptor_code}B({tile_sizes.max()})"}
    )


def _choose_descriptor_dtype(image: Image) -> np.dtype:
    return np.dtype(">i4" if image.plane_count * image.plane_bytes < 2**30 else ">i8")


def _compress_row(row: NDArray, compression_type: str) -> bytes | bytearray | memoryview:
    if compression_type == "RICE_1":
        return imagecodecs.rcomp_encode(
            row.astype(row.dtype.newbyteorder("=")), nblock=RICE_BLOCK_SIZE
        )
    shuffled_bytes = row.view(np.uint8).reshape(len(row), -1).T
    return imagecodecs.gzip_encode(
        (shuffled_bytes if compression_type == "GZIP_2" else row).tobytes()
    )
