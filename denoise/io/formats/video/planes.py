"""Access the planes of a video frame as arrays.

Y, Cb and Cr are denoised as stored, each at its own resolution, which avoids a lossy conversion.
They are converted to RGB only for output in another format.
"""

from dataclasses import replace
from typing import Any

import av
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.image import Image

# Kr and Kb by ITU-T H.273 matrix code. Other codes are treated as BT.601.
LUMA_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}
BT601_LUMA_WEIGHTS = (0.299, 0.114)
FULL_RANGE = 2
BILINEAR = PIL.Image.Resampling.BILINEAR
UNSUPPORTED_MATRICES = {8: "YCgCo", 10: "BT.2020 constant luminance", 14: "ICtCp"}
# By the factors by which chroma is subsampled: horizontal, vertical.
SUBSAMPLING_NAMES = {(1, 1): 444, (2, 1): 422, (2, 2): 420, (4, 1): 411, (1, 2): 440, (4, 4): 410}
# By FFmpeg's AVChromaLocation: the position among the luma samples covered, from 0 to 1.
CHROMA_POSITIONS = {1: (0, 0.5), 3: (0, 0), 4: (0.5, 0), 5: (0, 1), 6: (0.5, 1)}
CENTERED = (0.5, 0.5)


def select_working_format(stored_format: Any, *, has_transparent_palette: bool = False) -> Any:
    """Return the planar pixel format in which frames of `stored_format` are denoised."""
    if stored_format.is_bayer:
        return av.VideoFormat("gray16le" if "16" in stored_format.name else "gray")
    if has_transparent_palette:
        return av.VideoFormat("gbrap")
    bit_depth = max(component.bits for component in stored_format.components)
    if stored_format.has_palette or (stored_format.is_rgb and bit_depth < 8):
        return av.VideoFormat("gbrp")
    if name := get_planar_equivalent(stored_format):
        return av.VideoFormat(name)
    raise NotImplementedError(f"pixel format {stored_format.name}")


def get_planar_equivalent(pixel_format: Any) -> str | None:
    """Return the name of the planar format with the same integer samples, if there is one."""
    name, component_count = pixel_format.name, len(pixel_format.components)
    bit_depths = {component.bits for component in pixel_format.components}
    is_indirect = pixel_format.is_bayer or pixel_format.has_palette
    if is_indirect or len(bit_depths) != 1 or "f" in name or name.startswith(("ya", "xyz")):
        return None
    if name.startswith("yuvj"):
        return name
    bit_depth, alpha = bit_depths.pop(), "a" * (component_count == 4)
    if not 8 <= bit_depth <= 16:
        return None
    depth_suffix = f"{bit_depth}le" * (bit_depth > 8)
    if component_count == 1:
        return f"gray{depth_suffix}"
    if pixel_format.is_rgb:
        return f"gbr{alpha}p{depth_suffix}"
    return f"yuv{alpha}{SUBSAMPLING_NAMES[get_subsampling(pixel_format)]}p{depth_suffix}"


def get_subsampling(pixel_format: Any) -> tuple[int, int]:
    """Return the factors by which chroma is subsampled: horizontal, vertical."""
    return 4 // pixel_format.chroma_width(4), 4 // pixel_format.chroma_height(4)


def has_transparent_palette(frame: Any) -> bool:
    return frame.format.has_palette and bool(frame.to_ndarray(format="rgba")[..., 3].min() < 255)


def get_plane_views(frame: Any, working_format: Any) -> list[NDArray]:
    """Return 2-D views of the planes of `frame` in `working_format`, in FFmpeg's plane order."""
    dtype = np.dtype("uint16" if working_format.components[0].bits > 8 else "uint8")
    if frame.format.is_bayer:
        dtype = dtype.newbyteorder(">" if frame.format.is_big_endian else "<")
    elif frame.format.name != working_format.name:
        if frame.format.is_rgb and frame.format.components[0].bits < 8:
            frame = frame.reformat(format="rgb24")  # planar output would pad with zero bits
        frame = frame.reformat(format=working_format.name)
    views = []
    for plane in frame.planes:
        if plane.line_size < 0:  # bottom-up RGB was converted above
            raise NotImplementedError("planes stored bottom-up")
        views.append(np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width])
    return views


def convert_to_rgb(
    images: list[Image], *, source_encoding: SampleEncoding, frame: Any, working_format: Any
) -> list[Image]:
    """Convert the Y, Cb and Cr `images` to a list of one RGB image.

    Their values are in the units of `source_encoding`. `frame` provides the matrix, the chroma
    siting and the range: unless that is full, 8-bit luma spans 16 to 235 and chroma 16 to 240.
    """
    matrix_code = frame.colorspace
    if matrix_code in UNSUPPORTED_MATRICES:
        raise DenoiseError(
            f"can't convert {UNSUPPORTED_MATRICES[matrix_code]} to RGB; write a video format"
        )
    full_range = frame.color_range == FULL_RANGE or working_format.name.startswith("yuvj")
    luma, white_level = images[0], source_encoding.limits[1]
    height, width, _ = luma.plane_shape
    red_weight, blue_weight = LUMA_WEIGHTS.get(matrix_code, BT601_LUMA_WEIGHTS)
    code_step = (white_level + 1) / 256  # one 8-bit code value
    black_level, luma_range, chroma_range = (
        (0, white_level, white_level)
        if full_range
        else (16 * code_step, 219 * code_step, 224 * code_step)
    )

    factors = np.array(get_subsampling(working_format))
    position = np.array(CHROMA_POSITIONS.get(frame.chroma_location, CENTERED))
    # The frame's corner, in the coordinates of a chroma plane that is padded by one sample.
    origin = 1 + (0.5 - position) * (factors - 1) / factors
    chroma_box = (*origin, *(origin + np.array([width, height]) / factors))

    def read_plane(image: Image, frame_index: int) -> NDArray:
        return image.encoding.decode(image.read(frame_index))[..., 0].astype(np.float32)

    def upsample_chroma(plane: NDArray) -> NDArray:
        padded_image = PIL.Image.fromarray(np.pad(plane, 1, mode="edge"))
        return np.asarray(padded_image.resize((width, height), BILINEAR, chroma_box))

    def read_rgb_frame(frame_index: int) -> NDArray:
        y = (read_plane(luma, frame_index) - black_level) / luma_range
        cb, cr = (
            (upsample_chroma(read_plane(image, frame_index)) - 128 * code_step) / chroma_range
            for image in images[1:]
        )
        r, b = y + 2 * (1 - red_weight) * cr, y + 2 * (1 - blue_weight) * cb
        g = (y - red_weight * r - blue_weight * b) / (1 - red_weight - blue_weight)
        return luma.encoding.encode(np.dstack([r, g, b]) * np.float32(white_level))

    return [
        replace(
            luma, plane_shape=(height, width, 3), read=read_rgb_frame, color_space="rgb", name=""
        )
    ]
