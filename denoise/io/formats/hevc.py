"""Detect damaged HEVC images, which libheif decodes to green or scrambled pixels without an error.

The libde265 that pi-heif links reports the damage, but libheif discards its warnings, so this
module calls that decoder directly. Section numbers are those of ISO/IEC 14496-15.
"""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from io import BytesIO
from typing import Any

# From de265.h: a slice ends prematurely, continues outside the image, or lacks an end-of-row bit.
DAMAGE_WARNINGS = {1002, 1004, 1017}
LENGTH_SIZE_OFFSET, ARRAY_COUNT_OFFSET = 21, 22  # in HEVCDecoderConfigurationRecord (8.3.3.1)
FIRST_NON_SLICE_TYPE = 32
PROBE_BYTES = 64  # at the end of a slice, inverted to test whether the decoder reads them


def validate_image(configuration: bytes, data: bytes) -> None:
    """Raise `ValueError` if the item `data`, with the `hvcC` `configuration`, is damaged."""
    stream = BytesIO(configuration[ARRAY_COUNT_OFFSET + 1 :])
    units = [
        stream.read(int.from_bytes(stream.read(2)))
        for _ in range(configuration[ARRAY_COUNT_OFFSET])
        for _ in range(int.from_bytes(stream.read(3)[1:]))
    ]
    units += _split_units(data, length_size=configuration[LENGTH_SIZE_OFFSET] % 4 + 1)
    if _load_decoder() is None:
        return
    planes = _decode_planes(units)
    if planes is None:
        raise ValueError("an HEVC tile does not decode")
    if len(planes) == 1 or any(plane[-1] for plane in planes):
        return
    # Samples that were never decoded are zero in Y, Cb and Cr, but so is the padding of some
    # cameras. A slice that damage has ended early does not depend on its last bytes.
    index = max(index for index, unit in enumerate(units) if unit[0] >> 1 < FIRST_NON_SLICE_TYPE)
    last_slice = units[index].rstrip(b"\0\3")  # without cabac_zero_words
    if len(last_slice) > 2 * PROBE_BYTES:
        inverted_tail = bytes(byte ^ 0xFF for byte in last_slice[-PROBE_BYTES:])
        units[index] = last_slice[:-PROBE_BYTES] + inverted_tail
        if _decode_planes(units) == planes:
            raise ValueError("an HEVC tile ends before its data do")


def _split_units(data: bytes, *, length_size: int) -> Iterator[bytes]:
    """Yield the non-empty NAL units of `data`, each of which follows its length."""
    stream = BytesIO(data)
    while prefix := stream.read(length_size):
        length = int.from_bytes(prefix)
        if length > len(data) - stream.tell():
            raise ValueError(f"an HEVC unit of {length:,} bytes exceeds its tile")
        if length:
            yield stream.read(length)


@cache
def _load_decoder() -> Any:
    """Return libde265, or None if the dynamic loader does not expose it through pi-heif."""
    library = ctypes.CDLL(import_module("_pi_heif").__file__)
    if not hasattr(library, "de265_new_decoder"):
        return None
    for name in ("de265_new_decoder", "de265_get_next_picture", "de265_get_image_plane"):
        getattr(library, name).restype = ctypes.c_void_p
    return library


def _decode_planes(units: list[bytes]) -> list[bytes] | None:
    """Return the planes of the first picture, or None if `units` are damaged."""
    library = _load_decoder()
    with ExitStack() as resources:
        decoder = ctypes.c_void_p(library.de265_new_decoder())
        resources.callback(library.de265_free_decoder, decoder)
        for unit in units:
            library.de265_push_NAL(decoder, unit, len(unit), ctypes.c_int64(0), None)
        library.de265_flush_data(decoder)
        has_more, error_code, planes = ctypes.c_int(1), 0, None
        while has_more.value and not error_code:
            error_code = library.de265_decode(decoder, ctypes.byref(has_more))
            if picture := library.de265_get_next_picture(decoder):
                planes = planes or _copy_planes(ctypes.c_void_p(picture))
        warnings = set(iter(lambda: library.de265_get_warning(decoder), 0))
    return None if warnings & DAMAGE_WARNINGS else planes


def _copy_planes(picture: ctypes.c_void_p) -> list[bytes]:
    """Return the samples of each plane, without the padding of its rows."""
    library, planes = _load_decoder(), []
    for channel in range(3 if library.de265_get_chroma_format(picture) else 1):
        stride = ctypes.c_int()
        address = library.de265_get_image_plane(picture, channel, ctypes.byref(stride))
        sample_size = -(-library.de265_get_bits_per_pixel(picture, channel) // 8)
        row_size = library.de265_get_image_width(picture, channel) * sample_size
        rows = range(library.de265_get_image_height(picture, channel))
        planes.append(
            b"".join(ctypes.string_at(address + row * stride.value, row_size) for row in rows)
        )
    return planes
