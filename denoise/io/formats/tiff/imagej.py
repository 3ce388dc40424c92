"""ImageJ's description, whose calibration and display range depend on the sample type."""

import re
from dataclasses import replace
from typing import Any

from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError

LINEAR_CALIBRATION = 0  # calibration function c0 + c1·sample, also used to store signed data
_CALIBRATION_KEY_PATTERN = re.compile(r"cf|c\d|zeroclip")


def apply_calibration(encoding: SampleEncoding, fields: dict[str, Any]) -> SampleEncoding:
    """Return `encoding` with the linear calibration in `fields`, so that values match ImageJ's."""
    if fields.get("cf") != LINEAR_CALIBRATION or encoding.dtype.kind != "u" or not fields.get("c1"):
        return encoding
    return replace(encoding, scale=float(fields["c1"]), zero=float(fields.get("c0", 0)))


def update_sample_type(
    description: bytes,
    old_encoding: SampleEncoding,
    new_encoding: SampleEncoding,
    *,
    color_count: int,
) -> bytes:
    """Return `description` updated for `new_encoding`, with `color_count` planes per old plane."""
    lines = description.rstrip(b"\0").decode("latin-1").splitlines()
    fields = {key: value for key, _, value in (line.partition("=") for line in lines)}
    if "cf" in fields and int(fields["cf"]) != LINEAR_CALIBRATION:
        raise DenoiseError("ImageJ's calibration curve suits only this sample type; drop `dtype`")
    fields = {
        key: value for key, value in fields.items() if not _CALIBRATION_KEY_PATTERN.fullmatch(key)
    }
    for key in fields.keys() & {"min", "max"}:  # the display range is in stored samples
        fields[key] = str(
            (old_encoding.zero + old_encoding.scale * float(fields[key]) - new_encoding.zero)
            / new_encoding.scale
        )
    if color_count > 1:
        for key in ("images", "channels"):
            fields[key] = str(int(fields.get(key, 1)) * color_count)
        fields |= {"hyperstack": "true", "mode": "composite"}
    return "".join(f"{key}={value}\n" for key, value in fields.items()).encode("latin-1")
