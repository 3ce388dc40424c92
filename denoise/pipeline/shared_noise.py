"""Joint denoising of frames that share noise, by a method that assumes that they share none."""

from collections.abc import Callable
from itertools import product

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import Axis
from denoise.methods.interface import MethodResult, Planes
from denoise.noise.model import NoiseModel

type JointMethod = Callable[[Planes, tuple[Axis, ...], NDArray | None], MethodResult]


def denoise_frames(
    method: JointMethod,
    planes: Planes,
    axes: tuple[Axis, ...],
    noise: NoiseModel,
    is_blank: NDArray[np.bool_],
    guide: NDArray | None = None,
) -> MethodResult:
    """Apply `method` to interleaved subsets of `planes`, within which the noise is independent.

    Frames that are `is_blank` hold only filler, so along a single axis they are left out. A motion
    `guide`, which needs a single axis, is divided like `planes`.
    """

    def select_guide(selection: NDArray | tuple[slice, ...]) -> NDArray | None:
        return None if guide is None else guide[selection]

    if len(axes) == 1 and is_blank.any():
        others = ((axes[0][0], int(np.count_nonzero(~is_blank))),)
        denoised = denoise_frames(
            method, planes[~is_blank], others, noise, is_blank[~is_blank], select_guide(~is_blank)
        )
        result = planes.copy()
        result[~is_blank] = denoised.planes
        return denoised._replace(planes=result)
    lengths = dict(noise.correlation_lengths)
    strides = [min(lengths.get(label, 1), length) for label, length in axes]
    if max(strides) == 1:
        return method(planes, axes, guide)
    stack = planes.reshape(*(length for _, length in axes), *planes.shape[1:])
    result, joint_axes = np.empty_like(stack), frozenset[str]()
    for starts in product(*map(range, strides)):
        selection = tuple(
            slice(start, None, stride) for start, stride in zip(starts, strides, strict=True)
        )
        subset = np.ascontiguousarray(stack[selection])
        subset_axes = tuple(zip((label for label, _ in axes), subset.shape, strict=False))
        denoised = method(
            subset.reshape(-1, *planes.shape[1:]), subset_axes, select_guide(selection)
        )
        result[selection] = denoised.planes.reshape(subset.shape)
        joint_axes |= denoised.joint_axes
    return MethodResult(result.reshape(planes.shape), joint_axes)
