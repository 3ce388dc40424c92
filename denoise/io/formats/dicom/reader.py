"""Sort the frames of a DICOM series into volumes."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import DEPTH, TIME, UNLABELED, Axis
from denoise.core.encoding import SampleEncoding
from denoise.core.image import Image, Spacing, build_photo_image
from denoise.io.formats import units
from denoise.io.formats.dicom.instances import Instance, Slice
from denoise.io.formats.dicom.sample_references import (
    MAPPING_KEYWORD,
    find_fixed_reference,
    iter_elements,
)
from denoise.io.model import ImageFile, Metadata, Source

GEOMETRY_DECIMALS = 2  # precision for comparing positions in mm and direction cosines
MAX_POSITION_ERROR = 0.05  # as a fraction of the slice spacing; files round their positions


@dataclass(frozen=True)
class Volume:
    """The slices of an image, in the order of its planes."""

    slices: list[Slice]
    encoding: SampleEncoding  # as read; float32 if the slices' encodings differ


def read_file(source: Source) -> ImageFile[list[Volume]]:
    paths = source.member_paths or [source.path]
    instances = [Instance(source, path) for path in paths]
    groups: dict[object, list[Slice]] = defaultdict(list)
    for instance in sorted(
        instances, key=lambda instance: int(instance.header.get("InstanceNumber") or 0)
    ):
        slices = [Slice(instance, frame_index) for frame_index in range(instance.frame_count)]
        header = instance.header
        series_key = (header.get("SeriesInstanceUID"), instance.shape, instance.encoding.dtype)
        orientation = tuple(np.round(slices[0].orientation, GEOMETRY_DECIMALS))
        # Magnitude and phase, or a localiser and its scan, may share a series.
        content_key = (str(header.get("ImageType")), header.PhotometricInterpretation)
        groups[instance.path if slices[1:] else (series_key, orientation, content_key)] += slices
    images, volumes = zip(*map(_build_volume, groups.values()), strict=True)
    irregular_descriptions = [
        "the slice positions, which are unevenly spaced or tilted"
        for image, volume in zip(images, volumes, strict=True)
        if not _is_regular_grid(volume.slices, dict(image.plane_axes).get(DEPTH, 1))
    ]
    has_value_mapping = any(
        "ModalityLUTSequence" in instance.header or _has_real_world_mapping(instance)
        for instance in instances
    )
    return ImageFile(
        images=list(images),
        metadata=Metadata(
            header=_describe_geometry(volumes) or None,
            min_is_white=volumes[0].slices[0].instance.header.PhotometricInterpretation
            == "MONOCHROME1",
        ),
        native=list(volumes),
        change_notes=["palette colours written as 8-bit RGB"]
        * any(instance.has_palette for instance in instances),
        native_change_notes=_list_native_changes(instances),
        native_only_metadata=[
            *["the mapping to real-world values (not applied)"] * has_value_mapping,
            "the other DICOM attributes",
        ],
        native_only_pixels=irregular_descriptions[:1],
    )


def _list_native_changes(instances: list[Instance]) -> list[str]:
    notes = ["a new series, marked as derived"]
    for instance in instances:
        notes += ["written uncompressed"] * instance.transfer_syntax.is_compressed
        notes += ["YBR written as RGB"] * instance.header.PhotometricInterpretation.startswith(
            "YBR"
        )
        notes += [
            f"dropped: {description}"
            for keyword, description in (
                ("IconImageSequence", "the icon"),
                ("HistogramSequence", "the histogram"),
                ("MACParametersSequence", "the digital signature"),
            )
            if keyword in instance.header
        ]
    return list(dict.fromkeys(notes))


def _describe_geometry(volumes: tuple[Volume, ...]) -> dict[str, str]:
    """Return each volume's orientation, origin and slice positions in mm, as text."""
    header: dict[str, str] = {}
    for volume_index, volume in enumerate(volumes):
        positions = [dicom_slice.position for dicom_slice in volume.slices]
        geometry = {
            "ImageOrientationPatient": list(volume.slices[0].orientation),
            "ImagePositionPatient": positions[0],
            "PlanePositions": positions if positions[1:] and any(positions) else [],
        }
        suffix = f" {volume_index + 1}" if volume_index else ""
        header |= {key + suffix: str(value) for key, value in geometry.items() if value}
    return header


def _has_real_world_mapping(instance: Instance) -> bool:
    return any(iter_elements(instance.header, MAPPING_KEYWORD))


def _is_regular_grid(slices: list[Slice], depth_count: int) -> bool:
    """Return whether the first `depth_count` slices are evenly spaced along their normal."""
    slices = slices[:depth_count]
    depth_range, cosines = slices[-1].depth - slices[0].depth, slices[0].orientation
    if not depth_range or len(cosines) != 6 or any(len(item.position) != 3 for item in slices):
        return True
    positions = np.array([dicom_slice.position for dicom_slice in slices])
    offsets = np.outer(np.linspace(0, depth_range, depth_count), np.cross(cosines[:3], cosines[3:]))
    max_error = np.abs(positions - positions[0] - offsets).max()
    return max_error <= MAX_POSITION_ERROR * depth_range / (depth_count - 1)


def _find_fixed_scale_reason(slices: list[Slice], *, has_uniform_encoding: bool) -> str:
    for instance in dict.fromkeys(dicom_slice.instance for dicom_slice in slices):
        if name := find_fixed_reference(instance.header):
            return name
        if not has_uniform_encoding and _has_real_world_mapping(instance):
            return MAPPING_KEYWORD
        if not has_uniform_encoding and instance.padding_range:
            return "PixelPaddingValue"
    return ""


def _build_volume(slices: list[Slice]) -> tuple[Image, Volume]:
    """Build the image of `slices`, and the `Volume` that the writer needs."""
    slices, axes = _sort_slices(slices)
    encodings = [dicom_slice.encoding for dicom_slice in slices]
    has_uniform_encoding = len(set(encodings)) == 1
    encoding = encodings[0] if has_uniform_encoding else SampleEncoding(np.dtype("float32"))

    def read_plane(plane_index: int) -> NDArray:
        samples = slices[plane_index].instance.read_frame(slices[plane_index].frame_index)
        return (
            samples
            if has_uniform_encoding
            else encodings[plane_index].decode(samples).astype(np.float32)
        )

    def read_padding_mask(plane_index: int) -> NDArray:
        instance = slices[plane_index].instance
        if not (padding_range := instance.padding_range):
            return np.zeros(instance.shape, bool)
        samples = instance.read_frame(slices[plane_index].frame_index)
        return (padding_range[0] <= samples) & (samples <= padding_range[1])

    needs_padding_mask = any(
        dicom_slice.instance.padding_range not in (None, (encoding.no_data,) * 2)
        for dicom_slice in slices
    )
    image = build_photo_image(
        slices[0].instance.shape,
        encoding,
        read_plane,
        plane_axes=axes,
        read_mask=read_padding_mask if needs_padding_mask else None,
        is_scan=_is_repeated_scan(slices, axes),
        spacing=_compute_spacing(slices, dict(axes).get(DEPTH, 1)),
        fixed_scale_reason=_find_fixed_scale_reason(
            slices, has_uniform_encoding=has_uniform_encoding
        ),
    )
    return image, Volume(slices, encoding)


def _is_repeated_scan(slices: list[Slice], axes: tuple[Axis, ...]) -> bool | None:
    """Return whether the repeats are magnetic resonance scans, or None if the data must decide."""
    if slices[0].instance.header.get("Modality") != "MR":
        return None
    # Siemens and United Imaging tile all slices of a volume in one frame.
    if {"MOSAIC", "VFRAME"} & set(slices[0].instance.header.get("ImageType") or ()):
        return True
    # A single axis holds repeats only if all frames state one position.
    positions = {tuple(dicom_slice.position) for dicom_slice in slices}
    return len(axes) > 1 or (len(positions) == 1 and bool(slices[0].position))


def _sort_slices(slices: list[Slice]) -> tuple[list[Slice], tuple[Axis, ...]]:
    """Sort `slices` by depth, and return them with their axes.

    If every depth has the same number of slices, the repetitions form an outer axis.
    """
    slices_by_depth = defaultdict(list)
    for dicom_slice in slices:
        slices_by_depth[round(dicom_slice.depth, GEOMETRY_DECIMALS)].append(dicom_slice)
    depth_groups = [slices_by_depth[depth] for depth in sorted(slices_by_depth)]
    if len(set(map(len, depth_groups))) > 1:
        return slices, ((UNLABELED, len(slices)),)
    headers = [dicom_slice.instance.header for dicom_slice in depth_groups[0]]
    is_time_series = any(
        keyword in headers[0] for keyword in ("FrameTime", "FrameTimeVector", "CineRate")
    )
    time_keywords = ("TemporalPositionIdentifier", "TriggerTime", "AcquisitionTime")
    is_time_series |= (
        len({tuple(str(header.get(keyword)) for keyword in time_keywords) for header in headers})
        > 1
    )
    echo_count = len({str(header.get("EchoTime")) for header in headers})
    repeat_axis = TIME if is_time_series and echo_count == 1 else UNLABELED
    if not is_time_series and len(depth_groups) == 1 and headers[0].get("SpacingBetweenSlices"):
        repeat_axis = (
            DEPTH if slices[0].instance.frame_count > 1 and not slices[0].position else repeat_axis
        )
    axes = ((repeat_axis, len(headers)), (DEPTH, len(depth_groups)))
    sorted_slices = [
        dicom_slice for repetition in zip(*depth_groups, strict=True) for dicom_slice in repetition
    ]
    return sorted_slices, tuple(axis for axis in axes if axis[1] > 1)


def _compute_spacing(slices: list[Slice], depth_count: int) -> tuple[Spacing, ...]:
    first_slice = slices[0]
    header = first_slice.instance.header
    pixel_spacing = first_slice.instance.get_frame_attribute(
        first_slice.frame_index, "PixelMeasuresSequence", "PixelSpacing"
    )
    steps = dict(zip("YX", pixel_spacing or header.get("ImagerPixelSpacing") or (), strict=False))
    if depth_count > 1 and _is_regular_grid(slices, depth_count):
        slice_spacing = (slices[depth_count - 1].depth - first_slice.depth) / (depth_count - 1)
        steps[DEPTH] = slice_spacing or header.get("SpacingBetweenSlices")
    return units.convert_spacing(steps, "mm") + units.convert_spacing(
        {TIME: header.get("FrameTime")}, "msec"
    )
