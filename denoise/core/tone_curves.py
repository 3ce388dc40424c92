"""Tone curves: the linear light of equally spaced values, with black at 0 and white at 1."""

import numpy as np

CURVE_INPUTS = np.linspace(0, 1, 1024, dtype=np.float32)
SRGB_CURVE = np.where(  # IEC 61966-2-1
    CURVE_INPUTS <= 0.04045, CURVE_INPUTS / 12.92, ((CURVE_INPUTS + 0.055) / 1.055) ** 2.4
)
