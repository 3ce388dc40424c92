"""Array validation for the wrappers of compiled kernels, which do not check bounds."""

import numpy as np
from numpy.typing import DTypeLike, NDArray

from denoise.core.errors import DenoiseError


def check_arrays(shape: tuple[int, ...], dtype: DTypeLike = np.float32, **arrays: NDArray) -> None:
    """Raise unless each array is C-contiguous, of this shape and dtype. `out` must be writable."""
    for name, array in arrays.items():
        if array.shape != shape or array.dtype != dtype:
            expected = f"{np.dtype(dtype)} of shape {shape}"
            raise DenoiseError(
                f"{name} is {array.dtype} of shape {array.shape}; expected {expected}"
            )
        if not array.flags.c_contiguous or (name == "out" and not array.flags.writeable):
            raise DenoiseError(
                f"{name} is strided or read-only; expected a contiguous, writable array"
            )
