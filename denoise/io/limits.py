"""Size limits, checked against a file's header before any pixel is decoded."""

from denoise.core.errors import DenoiseError
from denoise.kernels.resources import get_total_memory

MAX_PLANE_PIXELS = 50 * 10**9  # whole-slide scans reach 10 to 20 gigapixels
# The input plane, the output plane and an encoded part of one of them are in memory at once.
PLANE_COPY_COUNT = 2.5
MAX_UNCHECKED_BYTES = 2**27  # smaller planes skip the memory check, to avoid importing psutil


def check_plane_size(height: int, width: int, plane_bytes: int) -> None:
    """Raise if a plane is empty, exceeds MAX_PLANE_PIXELS, or would not fit in memory."""
    if height < 1 or width < 1 or plane_bytes < 1:
        raise DenoiseError(f"the image is {width}×{height}, and has no pixels")
    if height * width > MAX_PLANE_PIXELS:
        raise DenoiseError(
            f"the header declares {width}×{height} pixels, above the limit of "
            f"{MAX_PLANE_PIXELS // 10**9} gigapixels; "
            "if that is correct, split the image into tiles"
        )
    required_bytes = PLANE_COPY_COUNT * plane_bytes
    if plane_bytes > MAX_UNCHECKED_BYTES and required_bytes > (memory_bytes := get_total_memory()):
        raise DenoiseError(
            f"{width}×{height} pixels need {required_bytes / 1e9:.1f} GB of memory, "
            f"and this run may use {memory_bytes / 1e9:.1f} GB; "
            "split the image into tiles, or use a larger machine"
        )
