"""Read AV1's coded size and whether it is lossless, which no decoder library reports.

Section numbers and field names are those of the AV1 Bitstream & Decoding Process Specification.
"""

from collections.abc import Iterator
from dataclasses import dataclass

OBU_SEQUENCE_HEADER, OBU_FRAME_HEADER, OBU_FRAME = 1, 3, 6
SELECT_PER_FRAME = 2  # a sequence-level flag whose value is in each frame header
MAX_TILE_WIDTH, MAX_TILE_AREA, MAX_TILE_COUNT = 4096, 4096 * 2304, 64


class _BitReader:
    """Reads fields from the most significant bit first."""

    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def read(self, bit_count: int = 1) -> int:
        value = 0
        for position in range(self._position, self._position + bit_count):
            value = value << 1 | self._data[position >> 3] >> (7 - position % 8) & 1
        self._position += bit_count
        return value

    def read_non_symmetric(self, value_count: int) -> int:
        """Read a value below `value_count`, coded as ns(n) (4.10.7)."""
        width = value_count.bit_length()
        short_code_count = (1 << width) - value_count
        value = self.read(width - 1)
        return value if value < short_code_count else 2 * value - short_code_count + self.read()


@dataclass
class _SequenceHeader:
    """The fields that determine the layout of a key frame's header."""

    is_reduced: bool
    size_bits: tuple[int, int] = (0, 0)
    max_size: tuple[int, int] = (0, 0)  # width, height
    frame_id_bits: int = 0
    order_hint_bits: int = 0
    superblock_size: int = 64
    screen_content_tools: int = SELECT_PER_FRAME
    integer_motion_vectors: int = SELECT_PER_FRAME
    has_superres: bool = False


def is_lossless(bitstream: bytes) -> bool:
    """Return whether the first frame is a shown key frame whose `base_q_idx` is 0.

    A stream with a decoder model, which still-image encoders do not write, counts as lossy.
    """
    sequence = None
    for obu_type, payload in _iter_obus(bitstream):
        if obu_type == OBU_SEQUENCE_HEADER:
            sequence = _parse_sequence_header(_BitReader(payload))
        elif sequence and obu_type in (OBU_FRAME_HEADER, OBU_FRAME):
            return _read_quantizer_index(_BitReader(payload), sequence) == 0
    return False


def get_max_size(bitstream: bytes) -> tuple[int, int] | None:
    """Return the largest (width, height) of a frame, or None if the stream does not state it."""
    for obu_type, payload in _iter_obus(bitstream):
        if obu_type == OBU_SEQUENCE_HEADER:
            sequence = _parse_sequence_header(_BitReader(payload))
            return sequence.max_size if sequence else None
    return None


def _iter_obus(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the type and payload of each open bitstream unit (5.3)."""
    offset = 0
    while offset < len(data):
        header = data[offset]
        offset += 2 if header & 4 else 1  # obu_extension_flag
        size = len(data) - offset
        if header & 2:  # obu_has_size_field; the size is in LEB128
            size = 0
            for shift in range(0, 56, 7):
                size |= (data[offset] & 0x7F) << shift
                offset += 1
                if data[offset - 1] < 0x80:
                    break
        yield header >> 3 & 15, data[offset : offset + size]
        offset += size


def _parse_sequence_header(bits: _BitReader) -> _SequenceHeader | None:
    """Parse 5.5.1. Return None if the stream has a decoder model."""
    bits.read(4)  # seq_profile, still_picture
    sequence = _SequenceHeader(is_reduced=bool(bits.read()))
    if sequence.is_reduced:
        bits.read(5)  # seq_level_idx
    elif not _skip_operating_points(bits):
        return None
    sequence.size_bits = width_bits, height_bits = bits.read(4) + 1, bits.read(4) + 1
    sequence.max_size = bits.read(width_bits) + 1, bits.read(height_bits) + 1
    if not sequence.is_reduced and bits.read():  # frame_id_numbers_present_flag
        sequence.frame_id_bits = bits.read(4) + bits.read(3) + 3
    sequence.superblock_size = 128 if bits.read() else 64
    bits.read(2)  # intra tools
    if not sequence.is_reduced:
        bits.read(4)  # inter tools
        has_order_hint = bits.read()
        bits.read(2 * has_order_hint)
        sequence.screen_content_tools = SELECT_PER_FRAME if bits.read() else bits.read()
        if sequence.screen_content_tools:
            sequence.integer_motion_vectors = SELECT_PER_FRAME if bits.read() else bits.read()
        sequence.order_hint_bits = bits.read(3) + 1 if has_order_hint else 0
    sequence.has_superres = bool(bits.read())
    return sequence


def _skip_operating_points(bits: _BitReader) -> bool:
    """Skip the timing information and operating points. Return False at a decoder model."""
    if bits.read():  # timing_info_present_flag
        bits.read(64)
        if bits.read():  # equal_picture_interval, then a variable-length code
            zero_count = 0
            while not bits.read():
                zero_count += 1
            bits.read(zero_count)
        if bits.read():  # decoder_model_info_present_flag
            return False
    has_display_delay = bits.read()
    for _ in range(bits.read(5) + 1):
        bits.read(12)  # operating_point_idc
        if bits.read(5) > 7:  # seq_level_idx
            bits.read()  # seq_tier
        if has_display_delay and bits.read():
            bits.read(4)
    return True


def _read_quantizer_index(bits: _BitReader, sequence: _SequenceHeader) -> int | None:
    """Return `base_q_idx` of a shown key frame (5.9.2), or None for any other frame."""
    if not sequence.is_reduced and bits.read(4) != 1:  # show_existing_frame, frame_type, show_frame
        return None
    disables_cdf_update = bits.read()
    screen_content_tools = sequence.screen_content_tools
    if screen_content_tools == SELECT_PER_FRAME:
        screen_content_tools = bits.read()
    if screen_content_tools and sequence.integer_motion_vectors == SELECT_PER_FRAME:
        bits.read()
    bits.read(sequence.frame_id_bits)
    overrides_size = not sequence.is_reduced and bits.read()
    bits.read(sequence.order_hint_bits)
    width, height = sequence.max_size
    if overrides_size:
        width, height = (bits.read(bit_count) + 1 for bit_count in sequence.size_bits)
    if sequence.has_superres and bits.read():  # an upscaled frame is never lossless
        return None
    if bits.read():  # render_and_frame_size_different
        bits.read(32)
    bits.read(screen_content_tools)  # allow_intrabc
    if not (sequence.is_reduced or disables_cdf_update):
        bits.read()  # disable_frame_end_update_cdf
    _skip_tile_info(bits, width, height, sequence.superblock_size)
    return bits.read(8)


def _skip_tile_info(bits: _BitReader, width: int, height: int, superblock_size: int) -> None:
    """Skip 5.9.15. Sizes in its body are in superblocks."""
    column_count, row_count = -(-width // superblock_size), -(-height // superblock_size)
    area, max_width = column_count * row_count, MAX_TILE_WIDTH // superblock_size
    min_columns_log2 = _compute_log2_ceiling(column_count, max_width)
    max_area = MAX_TILE_AREA // superblock_size**2
    min_tiles_log2 = max(min_columns_log2, _compute_log2_ceiling(area, max_area))

    def read_uniform_log2(count_log2: int, length: int) -> int:
        while count_log2 < _compute_log2_ceiling(min(length, MAX_TILE_COUNT)) and bits.read():
            count_log2 += 1
        return count_log2

    def read_tile_sizes(length: int, max_size: int) -> list[int]:
        sizes: list[int] = []
        while remaining := length - sum(sizes):
            sizes.append(bits.read_non_symmetric(min(remaining, max_size)) + 1)
        return sizes

    if bits.read():  # uniform_tile_spacing_flag
        columns_log2 = read_uniform_log2(min_columns_log2, column_count)
        rows_log2 = read_uniform_log2(max(min_tiles_log2 - columns_log2, 0), row_count)
    else:
        widths = read_tile_sizes(column_count, max_width)
        max_area = area >> (min_tiles_log2 + 1) if min_tiles_log2 else area
        heights = read_tile_sizes(row_count, max(max_area // max(widths), 1))
        columns_log2, rows_log2 = (_compute_log2_ceiling(len(sizes)) for sizes in (widths, heights))
    if columns_log2 or rows_log2:
        bits.read(columns_log2 + rows_log2 + 2)  # context_update_tile_id, tile_size_bytes_minus_1


def _compute_log2_ceiling(target: int, block_size: int = 1) -> int:
    """Return the smallest k for which `block_size << k` is at least `target`."""
    return (-(-target // block_size) - 1).bit_length()
