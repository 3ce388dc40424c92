"""Helpers for palette images, which are expanded to RGB or grey before denoising."""

from numpy.typing import NDArray


def is_gray(colors: NDArray) -> bool:
    """Return whether red, green and blue, on the last axis of `colors`, are equal everywhere."""
    return bool((colors == colors[..., :1]).all())


def format_palette_note(color_space: str) -> str:
    return f"palette written as {'grey levels' if color_space == 'grey' else 'true colour'}"
