"""A pydicom decoder plugin based on `imagecodecs`, since the usual lossless JPEG one is GPL."""

from functools import cache
from typing import Any

import imagecodecs
from pydicom import uid
from pydicom.pixels import get_decoder

_DECODER_NAMES = {
    **dict.fromkeys((uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1), "jpeg_decode"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys((uid.JPEG2000, uid.JPEG2000Lossless), "jpeg2k_decode"),
    **dict.fromkeys((uid.HTJ2K, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL), "jpeg2k_decode"),
}
END_MARKER = b"\xff\xd9"  # in JPEG, JPEG-LS and JPEG 2000
DECODER_DEPENDENCIES = dict.fromkeys(_DECODER_NAMES, ("imagecodecs",))


@cache
def register_decoders() -> None:
    for transfer_syntax in _DECODER_NAMES:
        get_decoder(transfer_syntax).add_plugin("priorfree-denoise", (__name__, "decode_frame"))


def is_available(transfer_syntax: str) -> bool:
    """Return whether `transfer_syntax` is supported. pydicom requires this function name."""
    return transfer_syntax in _DECODER_NAMES


def decode_frame(frame: bytes, runner: Any) -> bytearray:
    decoder_name, options = _DECODER_NAMES[runner.transfer_syntax], {}
    if decoder_name == "jpeg_decode" and runner.samples_per_pixel == 3:
        options = {"colorspace": "RGB", "outcolorspace": "RGB"}  # pydicom converts the colours
    if END_MARKER not in frame:  # libjpeg would fill in the remainder
        raise EOFError("a compressed frame is incomplete")
    samples = getattr(imagecodecs, decoder_name)(frame, **options)
    runner.set_option("planar_configuration", 0)
    return bytearray(samples.astype(f"<{samples.dtype.kind}{runner.bits_allocated // 8}").data)
