"""Read and write animation frames through Pillow, which composites them onto the canvas."""

from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image as PillowImage

from denoise.core.encoding import SampleEncoding
from denoise.core.image import Image, build_photo_image
from denoise.io.formats.palette import is_gray
from denoise.io.limits import check_plane_size
from denoise.io.model import Animation, ImageFile


def read_frames(
    pillow_image: PillowImage.Image,
    *,
    mode: str,
    play_count: int,
    first_index: int = 0,
    is_indexed: bool = False,
) -> tuple[Image, Animation | None]:
    """Decode all frames at once, since each depends on the preceding ones.

    The frames have Pillow's `mode`, plus alpha if any pixel is not opaque. Frames before
    `first_index` are skipped. With `is_indexed` (a palette file), an entirely grey animation gets
    one channel. `play_count` is 0 for an infinite loop. A single frame has no `Animation`.
    """
    frame_count = getattr(pillow_image, "n_frames", 1) - first_index
    check_plane_size(
        pillow_image.height,
        pillow_image.width,
        4 * pillow_image.height * pillow_image.width * frame_count,
    )
    frames: list[NDArray] = []
    durations = []
    for frame_index in range(frame_count):
        pillow_image.seek(first_index + frame_index)
        frames.append(np.asarray(pillow_image.convert(mode.removesuffix("A") + "A")))
        durations.append(pillow_image.info.get("duration", 0))
    has_transparency = any((frame[..., -1] < 255).any() for frame in frames)
    if is_indexed and mode.startswith("RGB") and all(is_gray(frame[..., :3]) for frame in frames):
        frames, mode = [frame[..., 2:] for frame in frames], mode.replace("RGB", "L")
    sample_count = frames[0].shape[2] if has_transparency else len(mode)
    image = build_photo_image(
        (pillow_image.height, pillow_image.width, sample_count),
        SampleEncoding(np.dtype("uint8")),
        lambda frame_index: frames[frame_index][..., :sample_count],
        plane_axes=(("T", frame_count),) if frame_count > 1 else (),
    )
    return image, Animation(tuple(durations), play_count) if frame_count > 1 else None


def save_frames(
    file: BinaryIO, contents: ImageFile, pillow_format: str, **save_options: Any
) -> None:
    """Write an 8-bit image or animation through Pillow, with its EXIF, ICC profile and XMP."""
    (image,), metadata = contents.images, contents.metadata
    planes = map(image.read, range(image.plane_count))
    first_frame, *other_frames = (
        PillowImage.fromarray(plane[..., 0] if plane.shape[2] == 1 else plane) for plane in planes
    )
    if metadata.animation:
        durations = [round(duration) for duration in metadata.animation.durations]
        save_options |= {"save_all": True, "append_images": other_frames, "duration": durations}
        save_options["loop"] = metadata.animation.loop_count
    first_frame.save(
        file,
        pillow_format,
        exif=metadata.exif or b"",
        icc_profile=metadata.icc or b"",
        xmp=metadata.xmp or b"",
        **save_options,
    )
