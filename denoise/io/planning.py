"""Selection of an output's format and sample encodings, validated before denoising starts."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError, UsageError
from denoise.core.image import Image
from denoise.io.atomic import ProtectedInput, check_destination, is_stream
from denoise.io.dtype_conversion import OutputTarget, choose_output_encoding
from denoise.io.formats import (
    CODESTREAM_SUFFIXES,
    DICOM,
    DNG,
    DTYPES,
    PREVIEW_DROPPED_NOTE,
)
from denoise.io.identification import get_format_by_suffix, get_suffix
from denoise.io.model import CameraRawInfo
from denoise.io.naming import choose_output_format, resolve_data_destination
from denoise.io.output_plan import OutputPlan
from denoise.io.passthrough import COPY_NOTE, can_copy_file
from denoise.io.photographs import is_photograph
from denoise.io.reading import OpenFile
from denoise.io.sidecar_planning import plan_sidecars


def plan_output(
    file: OpenFile,
    destination: Path | str,
    *,
    dtype: str | None = None,
    quality: int | None = None,
    allow_loss: bool = False,
    low_counts: bool = False,
    keep_units: bool = False,
    is_unchanged: bool = False,
    copy_destination: Path | None = None,
    force: bool = False,
    inputs: Iterable[ProtectedInput] = (),
) -> OutputPlan:
    """Plan an output in the format that the suffix of `destination` denotes, or else the input's.

    `allow_loss` permits a conversion that loses bit depth, range, alpha or pages. `low_counts`
    means that rounding to integers would degrade the result. `force` permits replacing an existing
    output. `inputs` are additional files that must not be overwritten. `keep_units` prevents
    the scaling of a photograph to `dtype`.

    If `is_unchanged`, the result equals the input. A lossy file is then copied where the options
    allow that, to `copy_destination` if it is given.
    """
    if dtype is not None and dtype not in DTYPES:
        raise UsageError(f"`dtype` must be one of {', '.join(DTYPES)}, not {dtype}")
    if quality is not None and not 1 <= quality <= 100:
        raise UsageError(f"`quality` must be from 1 to 100, not {quality}")
    input_encodings = [image.encoding for image in file.images]
    output = OutputPlan(
        file=file,
        destination=copy_destination or destination,
        target=OutputTarget(format=file.format, is_conversion=False),
        encodings=input_encodings,
        notes=[],
        quality=quality,
        is_unchanged=is_unchanged,
        force=force,
        inputs=(*file.inputs, *inputs),
    )
    if (
        is_unchanged
        and quality is None
        and all(dtype in (None, encoding.value_dtype.name) for encoding in input_encodings)
        and can_copy_file(file, output.destination)
    ):
        return _plan_copy(output)
    target = _make_target(file, destination)
    target = replace(target, dtype=dtype, allow_loss=allow_loss, low_counts=low_counts)
    if target.format.has_separate_header:
        destination = resolve_data_destination(file, destination)
    return _plan_encoding(replace(output, destination=destination, target=target), keep_units)


def _plan_copy(output: OutputPlan) -> OutputPlan:
    """Complete `output` as a copy of the input's bytes."""
    output, notes = replace(output, is_copy=True), [COPY_NOTE]
    check_destination(output.destination, force=output.force, inputs=output.inputs)
    _check_destination_type(output)
    return replace(output, sidecars=plan_sidecars(output, notes), notes=notes)


def _plan_encoding(output: OutputPlan, keep_units: bool) -> OutputPlan:
    """Complete `output` with the encodings, sidecars and notes for its target."""
    file, target = output.file, output.target
    check_destination(output.destination, force=output.force, inputs=output.inputs)
    notes = _describe_format_changes(output)
    encodings = [_choose_encoding(output, image, keep_units, notes) for image in file.images]
    _check_destination_type(output)
    output = replace(output, encodings=encodings)
    output = replace(output, sidecars=plan_sidecars(output, notes))
    if file.describe_output_changes and not target.is_conversion:
        notes += file.describe_output_changes(output.build_options())
    encoded_images = [
        image.with_encoding(encoding, image.read)
        for image, encoding in zip(file.images, encodings, strict=True)
    ]
    _, conversion_notes = output.build_contents(encoded_images)
    return replace(output, notes=list(dict.fromkeys(notes + conversion_notes)))


def _describe_format_changes(output: OutputPlan) -> list[str]:
    """Return the notes that follow from the input's and the output's formats."""
    file, is_conversion = output.file, output.target.is_conversion
    notes = [*file.change_notes, *([] if is_conversion else file.native_change_notes)]
    if file.metadata.is_preview_dropped:
        notes.append(PREVIEW_DROPPED_NOTE)
    if output.format.name != file.format.name and (
        file.substitute_suffix or file.format.substitute_suffix
    ):
        notes.append(f"{file.format.name} written as {output.format.name}")
    if output.quality is not None and not output.format.lossy:
        notes.append(f"`quality` has no effect, since {output.format.name} is written losslessly")
    if (
        not is_conversion
        and get_suffix(output.destination) in CODESTREAM_SUFFIXES
        and get_suffix(file.source.name) not in CODESTREAM_SUFFIXES
    ):
        notes.append("not kept in a bare codestream: the colour space and any other metadata")
    return notes


def _choose_encoding(
    output: OutputPlan, image: Image, keep_units: bool, notes: list[str]
) -> SampleEncoding:
    """Return the output encoding of `image`, and append its changes and losses to `notes`."""
    file, target = output.file, output.target
    if file.camera:
        encoding = _choose_raw_encoding(file.camera, target)
    else:
        encoding, encoding_notes = choose_output_encoding(
            image, replace(target, is_photograph=not keep_units and is_photograph(file, image))
        )
        notes += encoding_notes
    if target.is_conversion and "alpha" not in target.format.features and _has_transparency(image):
        notes.append(target.report_loss("transparency", alternative=".png or .tif"))
    return encoding


def plan_auxiliary_output(
    file: OpenFile,
    destination: Path | str,
    *,
    signed: bool,
    force: bool = False,
    inputs: Iterable[ProtectedInput] = (),
) -> OutputPlan:
    """Plan an output with the input's layout: a noisy copy or, if `signed`, the residual.

    The dtype is floating-point if the format supports that. Otherwise a signed image is offset so
    that zero is mid-grey.
    """
    # Colour conversion doesn't apply to a residual.
    file = replace(file, prepare_conversion=None) if signed else file
    file = replace(file, xmp_sidecars=())
    file_format = _make_target(file, destination).format
    if file.camera and file_format is not DNG:
        file = replace(file, camera=None)  # write undeveloped sensor values
    elif file.camera and signed:
        raise DenoiseError("a DNG can't hold a residual, which is signed; write .tif")
    needs_float64 = any(image.encoding.value_dtype == np.float64 for image in file.images)
    float_dtypes = [
        name for name in ("float32", "float64")[: 1 + needs_float64] if name in file_format.dtypes
    ]
    dtype = float_dtypes[-1] if float_dtypes else None
    output = plan_output(
        file, destination, dtype=dtype, force=force, inputs=inputs, allow_loss=True, keep_units=True
    )
    if float_dtypes:
        encodings = (
            [SampleEncoding(encoding.dtype) for encoding in output.encodings]
            if signed
            else output.encodings
        )
        return replace(output, encodings=encodings, notes=[])
    name = Path(destination).name
    loss_notes = [f"{name}: {note}" for note in output.notes]
    if not signed:
        return replace(
            output, notes=[f"{name} is rounded and clipped; a .tif would not be", *loss_notes]
        )
    encodings = [
        replace(
            encoding,
            zero=-encoding.scale * ((encoding.limits[1] + 1) // 2),
            no_data=None,
            color_key=None,
        )
        for encoding in output.encodings
    ]
    note = f"{name} is rounded, with zero at mid-grey; a .tif would be signed"
    return replace(output, encodings=encodings, notes=[note, *loss_notes])


def _make_target(file: OpenFile, destination: Path | str) -> OutputTarget:
    file_format = choose_output_format(file, destination)
    if file_format.written_from == "native":
        is_conversion = False
    else:
        is_conversion = file_format is not file.format or file.substitute_suffix is not None
    fill_range = is_conversion and file.format.white_is_maximum
    return OutputTarget(format=file_format, is_conversion=is_conversion, fill_range=fill_range)


def _choose_raw_encoding(camera: CameraRawInfo, target: OutputTarget) -> SampleEncoding:
    """Return a raw file's output encoding, which is the same whether or not it is developed."""
    supported_dtypes = (
        target.format.dtypes if target.is_conversion else (camera.encoding.dtype.name,)
    )
    if target.dtype not in (None, *supported_dtypes):
        raise DenoiseError(
            f"this {target.format.name} can't hold {target.dtype} samples; "
            "leave out `dtype`, or develop the image with `output='NAME.tif'`"
        )
    return camera.encoding


def _check_destination_type(output: OutputPlan) -> None:
    destination, format_name = output.destination, output.format.name
    has_multiple_files = output.is_directory or output.format.has_separate_header
    if has_multiple_files and is_stream(destination):
        raise DenoiseError(f"this {format_name} image is several files, so it can't go to a stream")
    if output.is_directory and output.format is DICOM and get_format_by_suffix(destination):
        raise DenoiseError(
            f"a {format_name} series is written as a directory; give `output` a directory, or .tif"
        )
    if not output.is_directory and isinstance(destination, Path) and destination.is_dir():
        raise DenoiseError(f"{destination} is a directory; name a file in it")


def _has_transparency(image: Image) -> bool:
    return image.alpha_index is not None and any(
        (image.read(plane_index)[..., image.alpha_index] != image.full_alpha).any()
        for plane_index in range(image.plane_count)
    )
