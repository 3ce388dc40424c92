"""The names and contents of an output's sidecar files."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from denoise.core.errors import DenoiseError
from denoise.io import sidecars, xmp_sidecars
from denoise.io.atomic import is_stream
from denoise.io.conversion import get_applied_orientation
from denoise.io.identification import split_name
from denoise.io.layout import UPRIGHT_ORIENTATION
from denoise.io.model import Sidecar
from denoise.io.output_plan import OutputPlan


def plan_sidecars(output: OutputPlan, notes: list[str]) -> dict[Path, bytes]:
    """Return the content of each sidecar by output path, and append notes on them to `notes`."""
    contents_by_path = {}
    for sidecar in (*output.file.sidecars, *_plan_xmp_sidecars(output, notes)):
        name = sidecar.get_output_name(Path(output.destination).name)
        if name is None or (output.target.is_conversion and not sidecar.survives_conversion):
            continue
        if is_stream(output.destination) or output.is_directory:
            notes.append(f"{sidecar.path.name} is not copied, since the output is not a file")
            continue
        path, content = (
            Path(output.destination).with_name(name),
            sidecar.build_content(output.encodings),
        )
        if path == Path(output.destination):
            raise DenoiseError(f"{name} is the name of a sidecar file; name the image file instead")
        sidecars.check_sidecar(path, content, force=output.force, inputs=output.inputs)
        contents_by_path[path] = content
        notes.append(f"{sidecar.path.name} follows as {name}")
    return contents_by_path


def _plan_xmp_sidecars(output: OutputPlan, notes: list[str]) -> Iterator[Sidecar]:
    """Yield the XMP sidecars as they apply to the output; append any loss to `notes`."""
    file, destination = output.file, Path(output.destination)
    orientation = max(
        get_applied_orientation(file, output.target),
        UPRIGHT_ORIENTATION if output.is_copy else file.decoded_orientation,
    )
    for path in file.xmp_sidecars:
        name, is_invalid_setting = destination.name + xmp_sidecars.SUFFIX, None
        is_for_raw_sibling = False
        if path.stem != file.source.name:
            # The outputs of a raw file and its JPEG would otherwise compete for one NAME.xmp.
            siblings = (
                set() if file.camera else xmp_sidecars.list_sibling_suffixes(file.source.path)
            )
            is_for_raw_sibling = xmp_sidecars.has_raw_suffix(siblings)
            stem_path = destination.with_name(split_name(destination.name)[0] + xmp_sidecars.SUFFIX)
            if not (siblings or (stem_path.exists() and stem_path.samefile(path))):
                name = stem_path.name
            elif len(file.xmp_sidecars) > 1:
                continue  # the file has a sidecar of its own
        is_developed = file.camera and output.target.is_conversion
        if is_developed or is_for_raw_sibling or orientation != UPRIGHT_ORIENTATION:
            is_invalid_setting = xmp_sidecars.is_editing_setting
        elif file.camera:  # darktable stores the sensor's levels, which the DNG rescales
            is_invalid_setting = xmp_sidecars.is_darktable_history
        content, lost_settings = xmp_sidecars.update_packet(
            path.read_bytes(), orientation=orientation, is_invalid_setting=is_invalid_setting
        )
        if lost_settings:
            notes.append(
                f"not kept in {name}: editing settings that do not fit the output's pixels"
            )
        yield Sidecar(path, partial(_get_constant, name), partial(_get_constant, content))


def _get_constant[Value](value: Value, _: object) -> Value:
    return value
