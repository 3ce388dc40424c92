"""The parts of a file that `crop`, `noise_region` and `frame_range` select."""

import math
from dataclasses import replace
from functools import partial

from denoise.core.errors import DenoiseError
from denoise.core.frame_range import find_frame_axis, select_frames
from denoise.core.image import Image
from denoise.core.options import AnalysisHints
from denoise.core.tiling import Window
from denoise.io import OpenFile
from denoise.io.formats import exif
from denoise.io.layout import INVERSE_ORIENTATIONS, orient_window
from denoise.pipeline.analysis import AnalyzedImage


def get_stored_orientation(file: OpenFile) -> int:
    """Return the Exif orientation in which the planes of `file` are displayed."""
    return exif.parse_orientation(file.metadata.exif or b"")


def map_to_stored_window(file: OpenFile, upright_window: Window, name: str = "crop") -> Window:
    """Convert `upright_window`, in displayed coordinates, to a window of the stored pixels.

    The window is clipped to the image. The conversion undoes the Exif orientation and, for camera
    raw, the pixel aspect correction and the offset of the active area. `name` is the keyword that
    gave the window.
    """
    sizes = {image.plane_shape[:2] for image in file.images}
    if name == "crop" and len(sizes) > 1 and not file.crop_native:
        raise DenoiseError("`crop` needs images of one size, but this file has several")
    orientation, size = get_stored_orientation(file), get_frame_size(file.images[0])
    active_area, stretch = (
        (file.camera.visible_window, file.camera.aspect_scale) if file.camera else (None, (1, 1))
    )
    if active_area:
        size = (
            round((active_area[0].stop - active_area[0].start) * stretch[0]),
            round((active_area[1].stop - active_area[1].start) * stretch[1]),
        )
    height, width = orient_window(upright_window, size, orientation)[1]
    if upright_window[0].start >= height or upright_window[1].start >= width:
        raise DenoiseError(f"`{name}` lies outside the image, which is {width}×{height}")
    upright_window = (
        slice(upright_window[0].start, min(upright_window[0].stop, height)),
        slice(upright_window[1].start, min(upright_window[1].stop, width)),
    )
    window = orient_window(
        upright_window, (height, width), INVERSE_ORIENTATIONS.get(orientation, orientation)
    )[0]
    if not active_area:
        return window
    rows, columns = (
        slice(
            active_slice.start + int(window_slice.start / factor),
            active_slice.start + math.ceil(window_slice.stop / factor),
        )
        for window_slice, active_slice, factor in zip(window, active_area, stretch, strict=True)
    )
    return rows, columns


def map_hints(hints: AnalysisHints, file: OpenFile, image: Image) -> AnalysisHints:
    """Return the hints with their region in the stored pixels of `image`, one of `file`'s."""
    if not (region := hints.noise_region):
        return hints
    window = map_to_stored_window(file, region, "noise_region")
    sizes = zip(window, image.plane_shape, get_frame_size(file.images[0]), strict=False)
    rows, columns = (
        slice(bounds.start * side // full_side, bounds.stop * side // full_side)
        for bounds, side, full_side in sizes
    )
    return hints._replace(noise_region=(rows, columns))


def crop_analyses(
    file: OpenFile, analyses: list[AnalyzedImage], window: Window
) -> list[AnalyzedImage]:
    """Restrict each analysis to `window`, expanded to whole chroma samples and fields."""
    steps = [math.lcm(*(image.subsampling[axis] for image in file.images)) for axis in (0, 1)]
    rows, columns = (
        slice(span.start // step * step, min(-(-span.stop // step) * step, length))
        for span, step, length in zip(window, steps, get_frame_size(file.images[0]), strict=True)
    )
    return [
        analysis.crop(_subsample_window((rows, columns), analysis.source)) for analysis in analyses
    ]


def crop_file(file: OpenFile, windows: list[Window]) -> OpenFile:
    """Return `file` with each of its images cropped to its entry in `windows`."""
    images = [image.crop(window) for image, window in zip(file.images, windows, strict=True)]
    if file.crop_native is None:
        camera = file.camera
        return replace(
            _detach_metadata(file, "the crop omits metadata that depends on pixel coordinates"),
            images=images,
            camera=camera and camera._replace(develop=partial(camera.develop, uncropped=True)),
        )
    rows, columns = (
        slice(span.start * step, span.stop * step)
        for span, step in zip(windows[0], file.images[0].subsampling, strict=True)
    )
    cropped = file.crop_native((rows, columns))
    return replace(
        file,
        images=images,
        layers=[layer.crop((rows, columns)) for layer in file.layers],
        native=cropped.native,
        prepare_conversion=cropped.prepare_conversion,
        describe_output_changes=cropped.describe_output_changes,
        change_notes=cropped.change_notes,
        xmp_sidecars=(),
    )


def select_file_frames(file: OpenFile) -> OpenFile:
    """Return the frames of `file` in its source's `frame_range`, which a video has applied."""
    frame_range, animation = file.source.frame_range, file.metadata.animation
    if frame_range is None:
        return file
    if file.crop_native:
        return replace(file, xmp_sidecars=())
    if all(find_frame_axis(image) is None for image in file.images):
        raise DenoiseError("`frame_range` needs a stack or a video, but this image has one frame")
    file = _detach_metadata(file, "the frame range omits metadata that depends on frame numbers")
    images = [select_frames(image, frame_range) for image in file.images]
    if animation:
        animation = replace(animation, durations=animation.durations[frame_range])
        animation = animation if images[0].plane_count > 1 else None
    return replace(file, images=images, metadata=replace(file.metadata, animation=animation))


def _detach_metadata(file: OpenFile, note: str) -> OpenFile:
    """Return `file` as plain images, without WCS, georeferencing, layers or sidecars."""
    can_keep_format = file.format.written_from == "any"
    return replace(
        file,
        layers=[],
        sidecars=[],
        xmp_sidecars=(),
        metadata=replace(file.metadata, header=None),
        substitute_suffix=file.substitute_suffix
        or (file.format.suffixes[0] if can_keep_format else ".tif"),
        native_only_pixels=[],
        native_only_metadata=[],
        change_notes=[*file.change_notes, note],
    )


def get_frame_size(image: Image) -> tuple[int, int]:
    """Return the height and width in whole frames' pixels, rounded up to whole samples."""
    return image.plane_shape[0] * image.subsampling[0], image.plane_shape[1] * image.subsampling[1]


def _subsample_window(window: Window, image: Image) -> Window:
    rows, columns = (
        slice(span.start // step, -(-span.stop // step))
        for span, step in zip(window, image.subsampling, strict=True)
    )
    return rows, columns
