"""Streaming FITS checksums (Standard 4.0, section 4.4.2.7); astropy's load all data at once."""

from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np

from denoise.io.formats.fits.cards import HeaderCards

VALID_CHECKSUM = 2**32 - 1  # the sum over an intact HDU
READ_BYTES = 2**22
PLACEHOLDERS = {"CHECKSUM": "0" * 16, "DATASUM": "0"}


def compute_checksum(path: Path, start_offset: int, end_offset: int, *, initial: int = 0) -> int:
    """Return `initial` plus the 32-bit words between two byte offsets, in ones' complement."""
    with path.open("rb") as file:
        return _sum_words(file, start_offset, end_offset, initial)


def update_checksum_cards(
    header: HeaderCards, file: BinaryIO, data_offset: int, end_offset: int
) -> None:
    """Replace the PLACEHOLDERS in `header`, whose data are between two byte offsets of `file`."""
    data_sum = _sum_words(file, data_offset, end_offset, 0)
    header.update({"DATASUM": str(data_sum)})
    header_bytes = bytes(header)
    hdu_sum = _sum_words(BytesIO(header_bytes), 0, len(header_bytes), data_sum)
    header.update({"CHECKSUM": _encode_checksum(VALID_CHECKSUM - hdu_sum)})


def _sum_words(file: BinaryIO, start_offset: int, end_offset: int, total: int) -> int:
    file.seek(start_offset)
    for position in range(start_offset, end_offset, READ_BYTES):
        size = min(READ_BYTES, end_offset - position)
        words = np.frombuffer(file.read(size).ljust(size, b"\0"), ">u4")
        total += int(words.sum(dtype=np.uint64))
    return total and (total - 1) % VALID_CHECKSUM + 1


def _encode_checksum(value: int) -> str:
    """Return 16 alphanumeric characters that add `value` to the placeholder's sum (appendix J)."""
    columns = []
    for byte in value.to_bytes(4):
        quotient, remainder = divmod(byte, 4)
        codes = [ord("0") + quotient] * 4
        codes[0] += remainder
        for index in (0, 2):
            while not bytes(codes[index : index + 2]).isalnum():
                codes[index], codes[index + 1] = codes[index] + 1, codes[index + 1] - 1
        columns.append(bytes(codes).decode())
    text = "".join(map("".join, zip(*columns, strict=True)))
    return text[-1] + text[:-1]  # the value starts at the card's byte 11, one before a word
