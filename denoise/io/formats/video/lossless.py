"""Detect whether a video is lossless. The modern codecs state that only in their bitstream."""

from collections.abc import Iterator
from typing import Any

import av

from denoise.io.formats import av1
from denoise.io.formats.video.decoding import open_container
from denoise.io.model import Source

H264_BYPASS_PROFILES = ("High 4:4:4 Predictive", "High 4:4:4 Intra", "CAVLC 4:4:4")
HEVC_PICTURE_PARAMETER_SET = 34
START_CODE = b"\0\0\1"


def is_lossless(source: Source) -> bool:
    """Return whether the video of `source` is lossless, or may be, as in JPEG 2000."""
    container, stream = open_container(source)
    context = stream.codec_context
    context.options = {"export_side_data": "venc_params"}
    encoding_parameters = (
        frame.side_data.get("VIDEO_ENC_PARAMS") for frame in container.decode(stream)
    )
    packets = (packet for packet in container.demux(stream) if packet.is_keyframe)
    with container:
        match context.codec.canonical_name:
            case "h264":
                return context.profile in H264_BYPASS_PROFILES and not any(
                    parameters and parameters.qp + parameters.block_params(0).delta_qp
                    for parameters in encoding_parameters
                )
            case "vp9":
                return not any(parameters and parameters.qp for parameters in encoding_parameters)
            case "hevc":
                return any(map(_enables_hevc_bypass, _iter_hevc_parameter_sets(stream, packets)))
            case "av1":
                return all(av1.is_lossless(bytes(packet)) for packet in packets)
            case "mjpeg":
                return context.profile == "Lossless"
            case _:
                return context.codec.lossless


def _iter_hevc_parameter_sets(stream: Any, packets: Iterator[Any]) -> Iterator[bytes]:
    """Yield the payload of each picture parameter set that precedes the first of `packets`."""
    annex_b_filter = av.BitStreamFilterContext("hevc_mp4toannexb", stream)
    extradata = stream.codec_context.extradata or b""
    bitstream = extradata if extradata.startswith(b"\0\0") else b""
    bitstream += b"".join(map(bytes, annex_b_filter.filter(next(packets, None))))
    for unit in bitstream.split(START_CODE)[1:]:
        if unit[0] >> 1 == HEVC_PICTURE_PARAMETER_SET:
            yield unit[2:].replace(b"\0\0\3", b"\0\0")


def _enables_hevc_bypass(parameter_set: bytes) -> bool:
    """Return `transquant_bypass_enabled_flag` of `parameter_set` (ITU-T H.265, 7.3.2.3.1)."""
    bits = "".join(f"{byte:08b}" for byte in parameter_set)

    def skip_fields(position: int, *, bit_count: int, code_count: int) -> int:
        """Skip `bit_count` bits and then `code_count` Exp-Golomb codes."""
        position += bit_count
        for _ in range(code_count):
            position += 2 * (bits.index("1", position) - position) + 1
        return position

    position = skip_fields(0, bit_count=0, code_count=2)  # the IDs
    position = skip_fields(position, bit_count=7, code_count=3)  # through init_qp_minus26
    has_qp_delta_depth = bits[position + 2] == "1"  # cu_qp_delta_enabled_flag
    position = skip_fields(position, bit_count=3, code_count=2 + has_qp_delta_depth)
    return bits[position + 3] == "1"
