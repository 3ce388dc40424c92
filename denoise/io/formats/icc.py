"""Build and convert ICC profiles, so that a format conversion preserves an image's appearance."""

from contextlib import suppress
from typing import Any

import imagecodecs  # which loads each codec only when it is used
import numpy as np
from numpy.typing import NDArray

from denoise.core.tone_curves import CURVE_INPUTS, SRGB_CURVE
from denoise.io.model import Cicp, Metadata

type Chromaticities = tuple[float, ...]  # x and y of white, red, green and blue
D65 = (0.3127, 0.3290)
SRGB_CHROMATICITIES = (*D65, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
# By code point in ITU-T H.273: BT.709, BT.2020 and Display P3.
PRIMARIES = {
    1: SRGB_CHROMATICITIES,
    9: (*D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    12: (*D65, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),
}
GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0}
SRGB_LIKE_TRANSFERS = (
    1,
    2,
    6,
    13,
    14,
    15,
)  # transfer functions that viewers show with sRGB's curve
COLOR_SPACE_FIELD = slice(16, 20)  # of a profile's header


def build_profile(
    chromaticities: Chromaticities = SRGB_CHROMATICITIES, gamma: float | None = None
) -> bytes:
    """Return an RGB profile with exponent `gamma`, or with the sRGB curve if `gamma` is None."""
    return _encode_profile(
        "rgb", chromaticities, SRGB_CURVE if gamma is None else CURVE_INPUTS**gamma
    )


def build_cicp_profile(cicp: Cicp) -> bytes | None:
    """Return the profile for `cicp`, or None for HDR transfer functions and rare primaries."""
    if cicp.primaries not in PRIMARIES or cicp.transfer not in (*GAMMAS, *SRGB_LIKE_TRANSFERS):
        return None
    return build_profile(PRIMARIES[cicp.primaries], GAMMAS.get(cicp.transfer))


def match_color_space(profile: bytes, color_space: str) -> bytes:
    """Convert `profile` between grey and RGB to match `color_space`, keeping its tone curve.

    Viewers ignore a profile whose colour space differs from the image's.
    """
    profile_space = {b"GRAY": "gray", b"RGB ": "rgb"}.get(profile[COLOR_SPACE_FIELD])
    target_space = {"grey": "gray", "rgb": "rgb"}.get(color_space)
    if profile_space and target_space and profile_space != target_space:
        with suppress(imagecodecs.CmsError):  # a damaged profile is copied unchanged
            return _encode_profile(
                target_space, SRGB_CHROMATICITIES, _measure_tone_curve(profile, profile_space)
            )
    return profile


def read_tone_curve(metadata: Metadata) -> NDArray | None:
    """Return the tone curve that `metadata` declares for RGB, or None if there is no usable one."""
    if metadata.cicp and metadata.cicp.transfer in GAMMAS:
        return CURVE_INPUTS ** GAMMAS[metadata.cicp.transfer]
    if metadata.icc and metadata.icc[COLOR_SPACE_FIELD] == b"RGB ":
        with suppress(imagecodecs.CmsError):
            curve = np.maximum.accumulate(_measure_tone_curve(metadata.icc, "rgb"))
            if 0 < np.ptp(curve) < np.inf:
                return (curve - curve[0]) / np.ptp(curve)
    return None


def _measure_tone_curve(profile: bytes, color_space: str) -> NDArray:
    """Return the luminance that `profile` assigns to each neutral value in `CURVE_INPUTS`."""
    ramp = np.dstack([CURVE_INPUTS] * 3) if color_space == "rgb" else CURVE_INPUTS[None]
    xyz = imagecodecs.cms_transform(
        ramp, profile, imagecodecs.cms_profile("xyz"), colorspace=color_space, outcolorspace="xyz"
    )
    return xyz[0, :, 1]


def _encode_profile(color_space: Any, chromaticities: Chromaticities, curve: NDArray) -> bytes:
    x_and_y = np.reshape(chromaticities, (4, 2))
    white, *primaries = np.column_stack([x_and_y, np.ones(4)]).tolist()
    return imagecodecs.cms_profile(
        color_space,
        whitepoint=white,
        primaries=np.ravel(primaries).tolist() if color_space == "rgb" else None,
        transferfunction=np.rint(np.clip(curve, 0, 1) * 65535).astype(np.uint16),
    )
