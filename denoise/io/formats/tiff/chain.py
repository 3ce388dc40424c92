"""The linked list of a TIFF file's pages (IFDs).

Most pages of an uncompressed stack have the same tags as an earlier page. tifffile never parses
those, since that would take longer than reading their pixels.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from tifffile import TIFF, TiffFile, TiffPage

from denoise.io.formats.ifd import UNDEFINED, ByteLayout, Directory, Entry, read_directory
from denoise.io.formats.tiff import ome, segments
from denoise.io.model import Source

STRIP_OFFSETS = 273
TVIPS = 37706  # the offset of an electron microscope's header, which holds no further offsets
TVIPS_HEADER_BYTES = (
    np.dtype(TIFF.TVIPS_HEADER_V1).itemsize + np.dtype(TIFF.TVIPS_HEADER_V2).itemsize
)
PAGE_CACHE_SIZE = 64  # each page is accessed once for reading and again for writing


@dataclass(frozen=True)
class RepeatedPage:
    """An uncompressed page with the same tags as a template page, except for its data offset."""

    template_index: int
    data_offset: int


def _open_tiff(source: Source, ome_xml: str | None = None) -> TiffFile:
    """Open `source`, disabling variants that index other files or data that are not copied."""
    file = source.open()
    tiff = TiffFile(file, omexml=ome_xml, is_mmstack=False, is_ndtiff=False, is_scanimage=False)
    return source.resources.enter_context(tiff)


class PageChain:
    """An open TIFF file, with access to its pages by index."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.tiff, self.membership = _open_tiff(source), None
        if (first_page := self.tiff.pages.first).is_ome:
            # Give tifffile XML that describes only this file, so that it opens no other.
            self.membership = ome.find_set_membership(source, first_page.description)
            xml = ome.strip_file_references(first_page.description)
            self.tiff = _open_tiff(
                source, self.membership.standalone_xml if self.membership else xml
            )
        self.tiff.filehandle.set_lock(True)
        self.layout = ByteLayout(self.tiff.byteorder, self.tiff.is_bigtiff)
        self.get_page = lru_cache(PAGE_CACHE_SIZE)(self._parse_page)
        self.repeated_pages: dict[int, RepeatedPage] = {}
        with source.path.open("rb") as file:
            self._offsets = list(self._iter_page_offsets(file))
            self._find_repeated_pages(file)

    def __len__(self) -> int:
        return len(self._offsets)

    def get_template(self, page_index: int) -> TiffPage:
        """Return the page at `page_index`, or its template page if it is a repeated page."""
        return self.get_page(
            self.repeated_pages[page_index].template_index
            if page_index in self.repeated_pages
            else page_index
        )

    def read_tags(self, page_index: int) -> Directory:
        with self.source.path.open("rb") as file:
            directory = read_directory(file, self._offsets[page_index], self.layout)
            if isinstance(pointer := directory.get(TVIPS), Entry) and pointer.count == 1:
                file.seek(self.layout.decode_integer(pointer.data))
                directory[TVIPS] = Entry(UNDEFINED, file.read(TVIPS_HEADER_BYTES), is_indirect=True)
        return directory

    def decode_page(self, page_index: int) -> NDArray:
        """Return stored samples as (separate samples, 1, height, width, contiguous samples)."""
        if page_index in self.repeated_pages:
            return self.read_raw(
                self.get_template(page_index), self.repeated_pages[page_index].data_offset
            )
        return segments.decode_page(self.get_page(page_index))

    def read_raw(self, template: TiffPage, offset: int) -> NDArray:
        """Read uncompressed samples at byte `offset`, with the shape and dtype of `template`."""
        stored_dtype = np.dtype(template.dtype).newbyteorder(self.tiff.byteorder)
        return self.source.read_array(offset, stored_dtype, template.shaped)

    def _parse_page(self, page_index: int) -> TiffPage:
        with self.tiff.filehandle.lock:
            return self.tiff.pages.get(page_index).aspage()

    def _iter_page_offsets(self, file: BinaryIO) -> Iterator[int]:
        """Yield each page's IFD offset. Unlike tifffile, raise EOFError on a truncated chain."""
        layout = self.layout
        visited_offsets: set[int] = set()
        file.seek(layout.offset_struct.size)  # the header's preceding fields total this size
        while True:
            pointer_bytes = file.read(layout.offset_struct.size)
            if len(pointer_bytes) < layout.offset_struct.size or not (
                any(pointer_bytes) or visited_offsets
            ):
                raise EOFError(f"page {max(1, len(visited_offsets))} is missing")
            offset = layout.decode_integer(pointer_bytes)
            if not offset or offset in visited_offsets:
                return
            visited_offsets.add(offset)
            yield offset
            file.seek(offset)
            file.seek(
                layout.decode_integer(file.read(layout.count_struct.size))
                * layout.entry_struct.size,
                1,
            )

    def _find_repeated_pages(self, file: BinaryIO) -> None:
        """Fill `repeated_pages`. Reading every page's tags also detects truncated IFDs."""
        template_index, template_tags, template_offsets = 0, None, []
        can_repeat = len(self) > 2 and not self.tiff.is_lsm  # LSM's offsets wrap around
        for page_index, offset in enumerate(self._offsets):
            tags = read_directory(file, offset, self.layout, strict=True)
            if not can_repeat:
                continue
            entry = tags.pop(STRIP_OFFSETS, None)
            strip_offsets = self.layout.decode_integers(entry) if isinstance(entry, Entry) else [0]
            relative_offsets = [strip_offset - strip_offsets[0] for strip_offset in strip_offsets]
            if tags == template_tags and relative_offsets == template_offsets and strip_offsets[0]:
                self.repeated_pages[page_index] = RepeatedPage(template_index, strip_offsets[0])
                continue
            page = self.get_page(page_index)
            can_repeat = page.is_final and not page.is_tiled
            template_index, template_tags, template_offsets = page_index, tags, relative_offsets
