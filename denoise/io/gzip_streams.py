"""Gzipped files, accessed through an uncompressed temporary copy because adapters must seek."""

import gzip
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import BinaryIO, cast

from denoise.io.model import Source
from denoise.io.scratch import copy_to_scratch_file

GZIP_MAGIC = b"\x1f\x8b"


def is_gzipped(source: Source) -> bool:
    with source.path.open("rb") as file:
        return file.read(len(GZIP_MAGIC)) == GZIP_MAGIC


def decompress_source(source: Source) -> Source:
    """Return `source`, redirected to a decompressed temporary copy if it is gzipped.

    Decompressing the whole stream also verifies its checksum.
    """
    if not is_gzipped(source):
        return source
    with gzip.open(source.path) as stream:
        return replace(source, path=copy_to_scratch_file(stream, source.resources))


@contextmanager
def open_gzip_writer(file: BinaryIO, name: str, *, compression_level: int) -> Iterator[BinaryIO]:
    """Yield a seekable file whose content goes to `file`, gzipped if `name` ends in `.gz`."""
    if not name.lower().endswith(".gz"):
        yield file
        return
    with tempfile.TemporaryFile() as uncompressed_file:
        yield cast(BinaryIO, uncompressed_file)
        uncompressed_file.seek(0)
        with gzip.GzipFile("", "wb", compression_level, file, mtime=0) as gzip_stream:
            shutil.copyfileobj(uncompressed_file, gzip_stream)
