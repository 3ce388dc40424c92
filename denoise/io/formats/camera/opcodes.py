"""Parse DNG opcode lists, the corrections that a raw editor applies (DNG 1.7, chapter 7).

List 1 acts on the stored samples. Lists 2 and 3 act on values normalised to [0, 1], so they remain
valid when the samples are scaled together with their black and white levels.
"""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FIX_BAD_PIXELS_CONSTANT, FIX_BAD_PIXELS_LIST, TRIM_BOUNDS, MAP_POLYNOMIAL = 4, 5, 6, 8
MAX_OPCODE_ID_IN_DNG_1_4 = 13
_HEADER = struct.Struct(">4I")  # opcode ID, version, flags and length
_POLYNOMIAL_HEADER = struct.Struct(">9I")  # area (4), first plane, count, pitches (2), degree


class Opcode(NamedTuple):
    opcode_id: int
    parameters: bytes


def parse_opcodes(data: bytes) -> list[Opcode]:
    opcodes, offset = [], 4
    for _ in range(int.from_bytes(data[:4])):
        opcode_id, _, _, length = _HEADER.unpack_from(data, offset)
        offset += _HEADER.size + length
        opcodes.append(Opcode(opcode_id, data[offset - length : offset]))
    return opcodes


def find_bad_pixel_value(data: bytes) -> int | None:
    """Return the constant of the first FixBadPixelsConstant opcode in `data`, if any."""
    constants = (
        int.from_bytes(opcode.parameters[:4])
        for opcode in parse_opcodes(data)
        if opcode.opcode_id == FIX_BAD_PIXELS_CONSTANT
    )
    return next(constants, None)


def has_value_dependent_opcodes(data: bytes) -> bool:
    """Return whether scaling the samples would invalidate the OpcodeList1 in `data`."""
    other_ids = {opcode.opcode_id for opcode in parse_opcodes(data)} - {
        FIX_BAD_PIXELS_CONSTANT,
        FIX_BAD_PIXELS_LIST,
        TRIM_BOUNDS,
    }
    return bool(other_ids or find_bad_pixel_value(data))


def extract_polynomials(data: bytes, shape: tuple[int, ...]) -> list[NDArray] | None:
    """Return each plane's MapPolynomial coefficients for an image of `shape`.

    Return None unless the list in `data` only maps each whole plane once, as in a lossy DNG.
    """
    coefficients: dict[int, NDArray] = {}
    for opcode in parse_opcodes(data):
        if opcode.opcode_id != MAP_POLYNOMIAL:
            return None
        top, left, bottom, right, first_plane, plane_count, *pitch, _ = (
            _POLYNOMIAL_HEADER.unpack_from(opcode.parameters)
        )
        plane_indices = range(shape[2])[first_plane : first_plane + plane_count]
        is_partial = top or left or bottom < shape[0] or right < shape[1] or pitch != [1, 1]
        if is_partial or coefficients.keys() & plane_indices:
            return None
        coefficients |= dict.fromkeys(
            plane_indices, np.frombuffer(opcode.parameters[_POLYNOMIAL_HEADER.size :], ">f8")
        )
    return (
        [coefficients[plane_index] for plane_index in range(shape[2])]
        if len(coefficients) == shape[2]
        else None
    )
