"""Images stored as a `.hdr` file and a data file (ENVI, Analyze). Either path selects the pair."""

import os
from pathlib import Path
from typing import NamedTuple

from denoise.io.model import Sidecar

HEADER_SUFFIX = ".hdr"
DATA_SUFFIXES = (".img", ".dat", ".raw", ".bil", ".bip", ".bsq", ".bin", ".cube", ".hyspex", "")


class HeaderPair(NamedTuple):
    header_path: Path
    data_path: Path


def find_header_pair(path: Path) -> HeaderPair | None:
    """Return the pair that `path` belongs to, based on the names of its sibling files, or None."""
    if path.suffix.lower() == HEADER_SUFFIX:
        data_path = _find_sibling_file(
            path, [path.stem + suffix for suffix in _add_uppercase_variants(*DATA_SUFFIXES)]
        )
        return HeaderPair(path, data_path) if data_path else None
    stems = [path.name, path.stem] if path.suffix.lower() in DATA_SUFFIXES else [path.name]
    header_path = _find_sibling_file(
        path, [stem + suffix for stem in stems for suffix in _add_uppercase_variants(HEADER_SUFFIX)]
    )
    return HeaderPair(header_path, path) if header_path else None


def make_pair_sidecars(pair: HeaderPair | None) -> list[Sidecar]:
    """Return both files of `pair` as sidecars that are never written, to prevent overwriting."""
    return [Sidecar(path, lambda name: None, lambda encodings: b"") for path in pair or ()]


def _add_uppercase_variants(*suffixes: str) -> list[str]:
    return [*suffixes, *(suffix.upper() for suffix in suffixes)]


def _find_sibling_file(path: Path, names: list[str]) -> Path | None:
    return next(filter(os.path.isfile, (path.parent / name for name in names)), None)
