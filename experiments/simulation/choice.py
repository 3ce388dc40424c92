"""A random choice that keeps the type of its options."""

from collections.abc import Sequence

import numpy as np


def draw_choice[Option](rng: np.random.Generator, options: Sequence[Option]) -> Option:
    """Draw the same element as `rng.choice(options)`, without converting it to a NumPy scalar."""
    return options[rng.choice(len(options))]
