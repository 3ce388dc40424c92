"""Sidecar files, such as world files and b-values, which are copied under the output's name."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from denoise.core.errors import DenoiseError
from denoise.io import gdal_mask
from denoise.io.atomic import ProtectedInput, check_destination, open_atomic_file
from denoise.io.formats import FileFormat
from denoise.io.identification import split_name
from denoise.io.model import Sidecar

# Suffixes that replace the image's: georeferencing, satellite models, diffusion and tilt series.
_STEM_SUFFIXES = (
    *(".wld", ".prj", ".tab", ".rpb", "_rpc.txt", ".imd"),
    *(".bval", ".bvec", ".bvals", ".bvecs", ".tlt", ".rawtlt"),
)
_NAME_SUFFIXES = (".aux.xml", gdal_mask.SUFFIX, ".mdoc")  # appended to the image's full name
_BIDS_SUFFIX = ".json"  # too common to be treated as a sidecar for any format but NIfTI


def find_sidecars(path: Path, file_format: FileFormat) -> list[Sidecar]:
    """Return the sidecars of the image at `path`. Their suffixes may be lower or upper case."""
    stem, suffix = split_name(path.name)
    stem_suffixes = (
        (*_STEM_SUFFIXES, _BIDS_SUFFIX) if file_format.module == "nifti" else _STEM_SUFFIXES
    )
    candidates: list[tuple[str, str, Callable[[str], str]]]
    candidates = [
        (stem, sidecar_suffix, partial(_replace_suffix, sidecar_suffix))
        for sidecar_suffix in stem_suffixes
    ]
    candidates += [
        (path.name, sidecar_suffix, partial(_append_suffix, sidecar_suffix))
        for sidecar_suffix in _NAME_SUFFIXES
    ]
    if suffix[1:]:
        world_suffixes = (_make_world_file_suffix(suffix), suffix.lower() + "w")
        candidates += [
            (stem, sidecar_suffix, _make_world_file_name) for sidecar_suffix in world_suffixes
        ]
    sidecars = []
    for base_name, sidecar_suffix, get_output_name in candidates:
        candidate_paths = (
            path.with_name(base_name + cased_suffix)
            for cased_suffix in (sidecar_suffix, sidecar_suffix.upper())
        )
        if sidecar_path := next(filter(os.path.isfile, candidate_paths), None):
            sidecars.append(
                Sidecar(sidecar_path, get_output_name, partial(_read_content, sidecar_path))
            )
    return sidecars


def check_sidecar(
    destination: Path, content: bytes, *, force: bool, inputs: tuple[ProtectedInput, ...]
) -> None:
    if not _has_content(destination, content):
        check_destination(destination, force=force, inputs=inputs)


def write_sidecar(
    destination: Path, content: bytes, *, force: bool, inputs: tuple[ProtectedInput, ...]
) -> None:
    try:
        with open_atomic_file(destination, force=force, inputs=inputs) as file:
            file.write(content)
    except DenoiseError:
        if not _has_content(destination, content):
            raise


def strip_gdal_statistics(xml: bytes) -> bytes:
    """Remove statistics and histograms from GDAL metadata, since they describe the noisy pixels."""
    xml = re.sub(rb'\s*<(Item name|MDI key)="STATISTICS_[^>]*>[^<]*</(Item|MDI)>', b"", xml)
    return re.sub(rb"\s*<Histograms>.*?</Histograms>", b"", xml, flags=re.DOTALL)


def _has_content(destination: Path, content: bytes) -> bool:
    """Return whether `destination` already holds `content`.

    Several images may share one sidecar, as the files of an OME set do.
    """
    with suppress(OSError):
        return destination.is_file() and destination.read_bytes() == content
    return False


def _read_content(path: Path, *_: object) -> bytes:
    content = path.read_bytes()
    return strip_gdal_statistics(content) if path.name.lower().endswith(".aux.xml") else content


def _replace_suffix(sidecar_suffix: str, name: str) -> str:
    return split_name(name)[0] + sidecar_suffix


def _append_suffix(sidecar_suffix: str, name: str) -> str:
    return name + sidecar_suffix


def _make_world_file_name(name: str) -> str:
    stem, suffix = split_name(name)
    return stem + (_make_world_file_suffix(suffix) if suffix[1:] else ".wld")


def _make_world_file_suffix(suffix: str) -> str:
    """Return the first and last letters of `suffix` followed by "w": .tfw for .tif."""
    letters = suffix.rpartition(".")[2].lower()
    return f".{letters[:1]}{letters[-1:]}w"
