"""GIF, which is read-only. The default output is PNG."""

from PIL import GifImagePlugin

from denoise.io.adapter import FormatAdapter
from denoise.io.formats.animation import read_frames
from denoise.io.formats.palette import format_palette_note
from denoise.io.model import ImageFile, Metadata, Source


def read_file(source: Source) -> ImageFile[None]:
    with GifImagePlugin.GifImageFile(source.path) as pillow_image:
        comment = pillow_image.info.get("comment")
        repeat_count = pillow_image.info.get("loop")  # None: play once; 0: infinite loop
        play_count = 1 if repeat_count is None else repeat_count and repeat_count + 1
        image, animation = read_frames(
            pillow_image, mode="RGB", play_count=play_count, is_indexed=True
        )
    return ImageFile(
        images=[image],
        metadata=Metadata(comment=comment and comment.decode("latin-1"), animation=animation),
        change_notes=[format_palette_note(image.color_space)],
    )


ADAPTER = FormatAdapter[None](read_file=read_file)
