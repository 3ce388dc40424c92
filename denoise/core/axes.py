"""Axis letters, as in tifffile, and the matching of user-specified letters to an image's axes."""

import re
from collections.abc import Sequence
from math import prod

from denoise.core.errors import DenoiseError, UsageError

type Axis = tuple[str, int]  # a letter and a length
TIME, DEPTH, BANDS, CHANNEL, COLOR, UNLABELED = "T", "Z", "E", "C", "S", "I"
_StatedAxis = tuple[str, int | None]  # a letter, with its length if that was given


def is_temporal_axis(letter: str) -> bool:
    """Return whether frames along the axis `letter` may show one scene at different times."""
    return letter not in (DEPTH, BANDS)


def make_page_axes(page_count: int) -> tuple[Axis, ...]:
    """Return the axes for `page_count` planes that the source does not label."""
    return ((UNLABELED, page_count),) if page_count > 1 else ()


def list_mask_axes(letters: Sequence[str]) -> list[list[int]]:
    """Return the subsets of the axes `letters` that a mask may have, in order of preference.

    A mask applies to every index of an axis that it lacks, as a brain mask does to all repeats.
    """
    spatial_letters = f"{DEPTH}YX"
    channel_letters = (CHANNEL, COLOR)
    return [
        list(range(len(letters))),
        [axis for axis, letter in enumerate(letters) if letter in spatial_letters],
        [axis for axis, letter in enumerate(letters) if letter not in channel_letters],
        [axis for axis, letter in enumerate(letters) if letter in "YX"],
    ]


def parse_axes(text: str) -> list[_StatedAxis]:
    """Parse `text` such as `T4Z3C2YX` into (letter, length or None) pairs."""
    matches = re.findall(r"([A-Z])([1-9][0-9]*)?", text.upper())
    letters = "".join(letter for letter, _ in matches)
    is_full_match = "".join(map("".join, matches)) == text.upper()
    if not is_full_match or "YX" not in letters or len(set(letters)) < len(letters):
        raise UsageError(
            f"`axes` needs different letters with YX among them, like ZYX or T4Z3C2YX, not {text!r}"
        )
    return [(letter, int(length) if length else None) for letter, length in matches]


def fit_axes(
    text: str, source_axes: Sequence[Axis], sample_axis: Axis, size: tuple[int, int]
) -> tuple[Axis, ...]:
    """Return the axes that `text` specifies, with their lengths, omitting Y and X.

    `source_axes` are the image's current axes, which end in `sample_axis`. `size` is (height,
    width).
    """
    stated_axes = [axis for axis in parse_axes(text) if axis[0] not in "YX"]
    plane_axes = None
    if (
        sample_axis[1] > 1
        and len(stated_axes) != len(source_axes)
        and sample_axis[0] not in dict(stated_axes)
    ):
        # The letters describe the planes alone.
        plane_axes = _resolve_lengths(stated_axes, source_axes[:-1])
    axes = (
        _resolve_lengths(stated_axes, source_axes)
        if plane_axes is None
        else [*plane_axes, sample_axis]
    )
    if axes is None:
        shape = "×".join(str(length) for _, length in source_axes) or "1"
        raise DenoiseError(
            f"`axes={text!r}` doesn't fit {shape} planes of {size[1]}×{size[0]}; "
            "give one letter per dimension, or lengths with the same product, like T4Z3C2YX"
        )
    color_lengths = [length for letter, length in axes if letter == COLOR]
    if color_lengths and (len(color_lengths) > 1 or color_lengths[0] < 3):
        raise DenoiseError("in `axes`, S needs one axis of red, green and blue; use C for channels")
    return tuple(axes)


def _resolve_lengths(
    stated_axes: list[_StatedAxis], source_axes: Sequence[Axis]
) -> list[Axis] | None:
    """Return `stated_axes` with every length filled in, or None if they do not match."""
    total_length = prod(length for _, length in source_axes)
    lengths = [length for _, length in stated_axes if length]
    if not lengths and len(stated_axes) == len(source_axes):
        return [
            (letter, length)
            for (letter, _), (_, length) in zip(stated_axes, source_axes, strict=True)
        ]
    source_letters = {letter for letter, _ in source_axes}
    if (
        not lengths
        and UNLABELED not in source_letters
        and source_letters <= dict(stated_axes).keys()
    ):
        return list(source_axes)  # the other letters name axes of length 1
    inferred_length, remainder = divmod(total_length, prod(lengths))
    unknown_length_count = len(stated_axes) - len(lengths)
    if remainder or unknown_length_count > 1 or (inferred_length > 1 and not unknown_length_count):
        return None
    return [(letter, length or inferred_length) for letter, length in stated_axes]
