"""The opponent colour space, in which a photograph's channels are nearly uncorrelated."""

import numpy as np

# Rows: luma, red against blue, green against both. Orthonormal, so white noise stays white.
OPPONENT_BASIS = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])
