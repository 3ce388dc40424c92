"""Convert lengths and times to the units of `Spacing`: micrometres and seconds."""

from collections.abc import Mapping
from math import isfinite

from denoise.core.image import Spacing

# Micrometres or seconds per unit, by the unit names in NIfTI and OME-Zarr.
UNIT_FACTORS = {
    **{"meter": 1e6, "centimeter": 1e4, "millimeter": 1e3, "mm": 1e3, "micrometer": 1, "micron": 1},
    **{"nanometer": 1e-3, "angstrom": 1e-4},
    **{"hour": 3600, "minute": 60, "second": 1, "sec": 1, "millisecond": 1e-3, "msec": 1e-3},
    **{"microsecond": 1e-6, "usec": 1e-6},
}


def convert_spacing(steps: Mapping[str, float | None], unit: str | None) -> tuple[Spacing, ...]:
    """Convert `steps` in `unit` to `Spacing`, omitting axes with an unknown step or unit."""
    distances = {
        axis: abs(float(step or 0)) * UNIT_FACTORS.get(unit or "", 0)
        for axis, step in steps.items()
    }
    known_axes = (axis for axis in "XYZT" if distances.get(axis) and isfinite(distances[axis]))
    return tuple(Spacing(axis, distances[axis]) for axis in known_axes)
