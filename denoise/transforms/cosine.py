"""The discrete cosine transform, as a matrix."""

import numpy as np
from numpy.typing import NDArray


def build_dct_matrix(size: int) -> NDArray[np.float64]:
    """Return the orthonormal (size, size) DCT-II matrix, with one basis function per row."""
    rows = np.cos(np.pi * np.outer(np.arange(size), np.arange(size) + 0.5) / size)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)
