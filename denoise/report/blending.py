"""The results between which the page's luma and chroma sliders blend.

Up to a strength of 1 the result is linear in both, so the input and one denoised image determine
it. A run at a lower strength has not kept that image, so its crops are denoised again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from denoise.core.color import OPPONENT_BASIS
from denoise.core.image import Image
from denoise.core.mosaic import (
    compute_chroma_projector,
    get_pattern_period,
    pack_sites,
    unpack_sites,
)
from denoise.core.options import Options
from denoise.core.tiling import Window, shift_window
from denoise.kernels.thread_pool import ThreadPool
from denoise.pipeline.analysis import AnalyzedImage
from denoise.pipeline.runner import DenoiseTask, denoise_images


def get_strengths(options: Options, group: Image | None = None) -> dict[str, float]:
    """Return the total strength for "luma" and "chroma", or for those that `group` has."""
    names = ["luma", "chroma"]
    if group and not group.mosaic and (group.plane_shape[2] == 1 or group.has_independent_colors):
        names = ["chroma" if group.is_chroma else "luma"]
    return {name: options.strength * getattr(options, name) for name in names}


def plan_variants(
    options: Options | None, group: Image, can_denoise: bool
) -> tuple[dict[str, float], dict[str, Options]]:
    """Return the strengths of a crop's "after" layer, and the options of each layer to compute.

    The layer "base" is the result at zero luma and chroma, where that differs from the input.
    """
    strengths = get_strengths(options, group) if options else {}
    if not (options and can_denoise):
        return strengths, {}
    variants = {"base": replace(options, luma=0, chroma=0)} if options.hot_pixels else {}
    if min(strengths.values()) < 1:
        strength = max(options.strength, 1)
        luma, chroma = (max(value, 1) / strength for value in get_strengths(options).values())
        variants["after"] = replace(options, strength=strength, luma=luma, chroma=chroma)
    return {name: max(value, 1) for name, value in strengths.items()}, variants


def denoise_window(
    analysis: AnalyzedImage,
    window: Window,
    frame_indices: Sequence[int],
    options: Options,
    thread_pool: ThreadPool,
) -> list[NDArray]:
    """Return the denoised `window` of `analysis.image` in the planes `frame_indices`, which ascend.

    `window` must start on a period of any mosaic.
    """
    window = shift_window(window, *(span.start or 0 for span in analysis.window))

    def read_frames(images: list[Image]) -> list[NDArray]:
        planes = enumerate(map(images[0].read, range(images[0].plane_count)))
        return [plane for index, plane in planes if index in frame_indices]

    task = DenoiseTask(analysis.crop(window))
    return denoise_images([task], options, thread_pool, read_frames)[0]


def split_components(layers: Mapping[str, NDArray], mosaic: str) -> dict[str, NDArray]:
    """Return the values with only the luma, and with only the chroma, of the change to "after"."""
    base, after = layers.get("base", layers["before"]), layers["after"]
    change = np.nan_to_num(after - base)
    if mosaic:
        sites = pack_sites(change, get_pattern_period(mosaic))
        chroma_change = unpack_sites(sites @ compute_chroma_projector(mosaic), change.shape[:2])
    else:
        chroma_change = change @ (OPPONENT_BASIS[1:].T @ OPPONENT_BASIS[1:])
    return {"luma": after - chroma_change, "chroma": base + chroma_change}
