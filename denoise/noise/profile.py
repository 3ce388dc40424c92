"""Noise profiles: a `NoiseModel` as versioned JSON. docs/noise-profile.md specifies the format."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from denoise.core.errors import DenoiseError
from denoise.noise.model import NoiseCurve, NoiseModel, ParametricNoiseCurve, TabulatedNoiseCurve
from denoise.noise.scale_map import NoiseScaleMap, SigmaMap

FORMAT_NAME, FORMAT_VERSION = "denoise-noise-profile", 1
MAX_FILE_BYTES = 1 << 28
MAX_COVARIANCE_SIDE = 65


def format_profile(noise: NoiseModel) -> str:
    """Return `noise` as the text of a profile."""
    groups = [_encode_group(model) for model in noise.group_models or (noise,)]
    return json.dumps({"format": FORMAT_NAME, "version": FORMAT_VERSION, "groups": groups}) + "\n"


def save_noise(noise: NoiseModel, path: str | os.PathLike[str]) -> None:
    """Write `noise` to `path`, which may replace a profile but no other file."""
    content, path = format_profile(noise), Path(path)
    try:
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                if FORMAT_NAME.encode() not in file.read(256):
                    raise DenoiseError(
                        f"{path} exists and is not a noise profile; name another file"
                    )
        path.write_text(content, encoding="utf-8")
    except OSError as error:
        raise DenoiseError(f"can't write {path}: {error.strerror}") from error


def load_noise(path: str | os.PathLike[str]) -> NoiseModel:
    """Read a noise profile.

    Parameters
    ----------
    path : path
        A JSON file from `NoiseModel.save` or from the command's `--save-noise`.

    Returns
    -------
    NoiseModel
        The stored model, in the units of the image that it was measured on.

    Raises
    ------
    DenoiseError
        If the file can't be read, is not a valid profile, or has a later format version.
    """
    if not isinstance(path, str | os.PathLike):
        raise DenoiseError(f"`path` has type {type(path).__name__}; give a path")
    try:
        with Path(path).open("rb") as file:
            profile = json.loads(file.read(MAX_FILE_BYTES))
        if profile["format"] != FORMAT_NAME:
            raise ValueError(f"its format is {profile['format']!r}")
        version = profile["version"]
        models = list(map(_decode_group, profile["groups"])) if version == FORMAT_VERSION else None
        if models is not None:
            return NoiseModel.from_channel_groups(models) if models[1:] else models[0]
    except OSError as error:
        raise DenoiseError(f"can't read the noise profile {path}: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks the key {error}" if isinstance(error, KeyError) else error
        raise DenoiseError(f"{path} is not a valid noise profile: {cause}") from error
    raise DenoiseError(
        f"{path} has profile version {version!r}, but this release reads up to version "
        f"{FORMAT_VERSION}; upgrade denoise"
    )


def _encode_group(noise: NoiseModel) -> dict[str, Any]:
    scale_map, factors = noise.scale_map, noise.frame_factors
    if isinstance(scale_map, SigmaMap):
        raise DenoiseError("a noise profile can't hold σ per pixel; keep the noise map instead")
    return {
        "curves": list(map(_encode_curve, noise.curves)),
        "covariance": noise.covariance.tolist(),
        "uncertainty": noise.uncertainty,
        "scale_map": scale_map and {"size": scale_map.size, "grid": scale_map.grid.tolist()},
        "frame_factors": None if factors is None else factors.tolist(),
        "banding_stds": list(map(float, noise.banding_stds)),
        "has_repeated_pixels": noise.has_repeated_pixels,
        "correlation_lengths": dict(noise.correlation_lengths),
        "fixed_pattern_fraction": noise.fixed_pattern_fraction,
    }


def _encode_curve(curve: NoiseCurve) -> dict[str, Any]:
    if isinstance(curve, ParametricNoiseCurve):
        return {name: float(value) for name, value in asdict(curve).items()}
    if isinstance(curve, TabulatedNoiseCurve):
        return {"intensities": curve.intensities.tolist(), "stds": curve.stds.tolist()}
    raise DenoiseError("a noise profile can't hold a Python function; use `sigma` and `gain`")


def _decode_group(group: dict[str, Any]) -> NoiseModel:
    curves_by_text = {json.dumps(entry): _decode_curve(entry) for entry in group["curves"]}
    curves = tuple(curves_by_text[json.dumps(entry)] for entry in group["curves"])
    covariance = _decode_array(group.get("covariance", [[[1]]]), "covariance", 3, signed=True)
    _, side, width = covariance.shape
    if not curves or side != width or side not in range(1, MAX_COVARIANCE_SIDE + 1, 2):
        raise ValueError("a group needs a curve, and a square covariance of odd size")
    if not (covariance[:, side // 2, side // 2] >= abs(covariance).max(axis=(1, 2))).all():
        raise ValueError("a covariance must be largest at its centre")
    scale_map, factors, uncertainty = map(group.get, ("scale_map", "frame_factors", "uncertainty"))
    if scale_map is not None:
        height, width = map(int, scale_map["size"])
        scale_map = NoiseScaleMap(_decode_array(scale_map["grid"], "grid", 2), (height, width))
    row_std, column_std = _decode_array(group.get("banding_stds", [0, 0]), "banding_stds", 1)
    lengths = tuple(group.get("correlation_lengths", {}).items())
    if not all(type(length) is int and length > 0 for _, length in lengths):
        raise ValueError("correlation_lengths needs positive integers")
    if not 0 <= (fraction := float(group.get("fixed_pattern_fraction", 0))) <= 1:
        raise ValueError("fixed_pattern_fraction needs a number from 0 to 1")
    return NoiseModel(
        curves,
        covariance,
        None if uncertainty is None else float(_decode_array(uncertainty, "uncertainty", 0)),
        scale_map,
        None if factors is None else _decode_array(factors, "frame_factors", 1),
        (float(row_std), float(column_std)),
        bool(group.get("has_repeated_pixels")),
        correlation_lengths=lengths,
        fixed_pattern_fraction=fraction,
    )


def _decode_curve(entry: dict[str, Any]) -> NoiseCurve:
    if "stds" not in entry:
        return ParametricNoiseCurve(**{name: float(value) for name, value in entry.items()})
    intensities = _decode_array(entry["intensities"], "intensities", 1, signed=True)
    stds = _decode_array(entry["stds"], "stds", 1)
    if intensities.shape != stds.shape or (np.diff(intensities) < 0).any():
        raise ValueError("a curve needs rising intensities, and one std for each")
    return TabulatedNoiseCurve(intensities, stds)


def _decode_array(value: Any, key: str, dimension_count: int, *, signed: bool = False) -> NDArray:
    array = np.array(value, np.float64)
    if array.ndim != dimension_count or not array.size or not np.isfinite(array).all():
        raise ValueError(f"{key} needs finite numbers in {dimension_count} dimensions")
    if not signed and (array < 0).any():
        raise ValueError(f"{key} has a negative value")
    return array
