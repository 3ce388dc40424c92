"""Joint denoising of the frames of movies, volumes and spectral cubes; see docs/joint.md."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product

import numpy as np
from numpy.typing import NDArray

from denoise.core.axes import BANDS, DEPTH, Axis, is_temporal_axis
from denoise.core.tiling import FULL_WINDOW, Window
from denoise.kernels.thread_pool import ThreadPool
from denoise.methods.interface import Planes
from denoise.methods.patch import moving_objects, pyramid, recipes
from denoise.methods.patch.baselines import (
    DECAY_TIME_COURSE,
    compute_decay_evidence,
    compute_flash_evidence,
    is_still_scene,
)
from denoise.methods.patch.flow import estimate_flow
from denoise.methods.patch.flow_field import FlowField
from denoise.methods.patch.low_rank import LowRankDenoiser
from denoise.methods.patch.pyramid_level import Covariances
from denoise.methods.patch.scenes import find_scene_cuts
from denoise.methods.patch.smooth_scene import estimate_blend_weight, is_smooth_and_changing
from denoise.methods.patch.transients import TransientModel, restore_transients

DECAYING_TRANSIENT = TransientModel((3.8, 2.8, 1.9), compute_decay_evidence, DECAY_TIME_COURSE)
# The eigen-images of a long scene keep a transient's amplitude, unless their basis misses it.
MISSED_TRANSIENT = DECAYING_TRANSIENT._replace(min_missing_fraction=0.5)
FAST_TRANSIENT = DECAYING_TRANSIENT._replace(widths=(2.8,))
MIN_DECAY_FRAMES = 3 * len(DECAY_TIME_COURSE)  # a shorter scene has no baseline beside a transient
MIN_LONG_SCENE_FRAMES = 41  # in a shorter scene, `fast` skips eigen-images
TRAJECTORY_LENGTH = 8  # in frames; in a longer scene, trajectories can't average all frames
MIN_INDEPENDENT_WEIGHT = 0.2  # a smaller one gains too little for a second estimate's time
# Higher efforts refine the first estimate unless eigen-images replace all but this fraction of it.
MIN_REFINED_FRACTION = 0.03  # noise alone gives about half of this
MAX_LOW_RANK_SPEED = 0.7  # in pixels per frame
FLASH_WIDTHS, FAST_FLASH_WIDTHS = (3, 1.8, 1, 0), (2.1, 1, 0)


@dataclass(frozen=True)
class JointDenoiser:
    """Denoises the frames of one tile together."""

    effort: str
    covariances: Covariances
    thread_pool: ThreadPool
    core: Window
    # Denoises one frame independently.
    denoise_frame: Callable[[Planes, Covariances, Window], Planes]
    is_chroma: bool = False  # of a video, whose luma guides the motion
    # The label of each axis along which `denoise` has combined frames.
    joint_axes: set[str] = field(default_factory=set)

    def denoise(self, planes: Planes, axes: Sequence[Axis], guide: NDArray | None = None) -> Planes:
        """Denoise `planes`, whose frames span one or two `axes`.

        With two axes, time or bands is preferred as the outer one. With one, motion is measured
        on `guide` if that is given.
        """
        lengths = [length for _, length in axes]
        stack = planes.reshape(*lengths, *planes.shape[1:])
        if len(axes) == 1:
            result = self._denoise_along_axis(stack[:, None], axes[0][0], None, guide)
            return result.reshape(planes.shape)
        (outer_axis, _), (inner_axis, _) = axes
        if outer_axis == DEPTH or inner_axis == BANDS:
            transposed = np.ascontiguousarray(stack.swapaxes(0, 1))
            return (
                self._denoise_along_axis(transposed, inner_axis, outer_axis)
                .swapaxes(0, 1)
                .reshape(planes.shape)
            )
        return self._denoise_along_axis(stack, outer_axis, inner_axis).reshape(planes.shape)

    def _denoise_along_axis(
        self, stack: NDArray, axis: str, inner_axis: str | None, guide: NDArray | None = None
    ) -> NDArray:
        """Measure the motion in `stack`, split it at scene cuts, and denoise each scene.

        `stack` has shape (frames, inner frames, planes, height, width).
        """
        luma, flow = stack[:, stack.shape[1] // 2, 0], None
        if is_temporal_axis(axis) and len(stack) > 1:
            frames, covariance = (
                (luma, self.covariances[0]) if guide is None else (guide, np.ones((1, 1)))
            )
            flow = estimate_flow(frames, covariance, self.thread_pool)
        # Adjacent bands may be dissimilar yet predictable from the others, so bands have no cuts.
        cuts = set() if axis == BANDS else set(find_scene_cuts(luma, self.covariances[0], flow))
        # A frame that is unlike both neighbours, such as a mask, must not split their scene.
        isolated = sorted(index for index in cuts if index + 1 in cuts)
        if 0 < 3 * len(isolated) < len(stack):
            result, others = np.empty_like(stack), np.delete(np.arange(len(stack)), isolated)
            for selection in (others, *np.array(isolated)[:, None]):
                result[selection] = self._denoise_along_axis(
                    stack[selection], axis, inner_axis, None if guide is None else guide[selection]
                )
            return result
        scenes = [slice(*bounds) for bounds in pairwise([0, *sorted(cuts), len(stack)])]
        scene_results = self.thread_pool.map(
            lambda frames: self._denoise_scene(
                stack[frames], axis, inner_axis, flow and flow.select_frames(frames)
            ),
            scenes,
        )
        return np.concatenate(scene_results) if cuts else scene_results[0]

    def _denoise_scene(
        self, stack: NDArray, axis: str, inner_axis: str | None, flow: FlowField | None
    ) -> NDArray:
        """Denoise one scene. `flow` is given if `axis` is temporal."""
        if len(stack) == 1:
            return self._denoise_inner_frames(stack[0], inner_axis, self.covariances, self.core)[
                None
            ]
        self.joint_axes.add(axis)
        result, is_low_rank = self._estimate_scene(stack, axis, inner_axis, flow)
        self._restore_transients(stack, result, flow, is_low_rank=is_low_rank)
        if (
            flow
            and not self.is_chroma  # which is nearly always smooth
            and inner_axis is None
            and not is_low_rank
            and is_smooth_and_changing(result[:, 0, 0], flow, self.covariances[0].max())
        ):
            self._blend_independent_frames(stack[:, 0], result[:, 0], axis)
        return result

    def _estimate_scene(
        self, stack: NDArray, axis: str, inner_axis: str | None, flow: FlowField | None
    ) -> tuple[NDArray, bool]:
        """Return the estimate of a scene without its transients, and whether it has a low rank."""
        # Faint moving content, such as chroma, has a low rank too, but eigen-images would blur it.
        is_moving = flow is not None and np.median(flow.compute_net_speeds()) > MAX_LOW_RANK_SPEED
        may_be_low_rank, low_rank = axis != DEPTH and not is_moving, None
        denoiser = self._make_low_rank_denoiser(stack, inner_axis)
        if (
            flow
            and may_be_low_rank
            and not denoiser.allow_changes
            and len(stack) > TRAJECTORY_LENGTH
        ):
            low_rank, may_be_low_rank = denoiser.denoise_constant_scene(stack), False
        if low_rank is None or low_rank.fallback_weights.any():
            result = self._compute_initial_estimate(stack, axis, inner_axis, flow)
            if may_be_low_rank:
                low_rank = denoiser.denoise(stack, result, is_temporal=is_temporal_axis(axis))
        if low_rank and not low_rank.fallback_weights.any():
            return low_rank.estimate, True
        if self.effort != "fast" and not (
            low_rank and low_rank.fallback_weights.mean() < MIN_REFINED_FRACTION
        ):
            self._refine_estimate(stack, result, axis, flow, self.effort)
        if flow:
            for noisy, estimate in zip(stack.swapaxes(0, 1), result.swapaxes(0, 1), strict=True):
                moving_objects.restore_contrast(
                    noisy[:, 0], estimate[:, 0], self.covariances[0].max()
                )
        if low_rank:
            result -= low_rank.estimate
            result *= low_rank.fallback_weights
            result += low_rank.estimate
        return result, bool(low_rank)

    def _blend_independent_frames(self, planes: Planes, result: Planes, axis: str) -> None:
        """Move `result` in place towards the frame-by-frame estimate, as far as that is better."""

        def denoise_frames(frames: Planes, core: Window = FULL_WINDOW) -> Planes:
            return np.concatenate(
                self.thread_pool.map(
                    lambda frame: self.denoise_frame(frame[None], self.covariances, core), frames
                )
            )

        def denoise_jointly(frames: Planes) -> Planes:
            flow = estimate_flow(frames[:, 0], self.covariances[0], self.thread_pool)
            denoiser = replace(self, core=FULL_WINDOW)
            return denoiser._estimate_scene(frames[:, None], axis, None, flow)[0][:, 0]

        weight = estimate_blend_weight(planes, self.covariances[0], denoise_jointly, denoise_frames)
        if weight > MIN_INDEPENDENT_WEIGHT:
            result += np.float32(weight) * (denoise_frames(planes, self.core) - result)

    def _restore_transients(
        self, stack: NDArray, result: NDArray, flow: FlowField | None, *, is_low_rank: bool
    ) -> None:
        evidence = functools.partial(compute_flash_evidence, flow=flow) if flow else np.subtract
        widths = FAST_FLASH_WIDTHS if self.effort == "fast" else FLASH_WIDTHS
        models = [TransientModel(widths, evidence)]
        if (
            flow is not None
            and len(stack) >= MIN_DECAY_FRAMES
            and is_still_scene(result[:, 0, 0], flow, self.covariances[0].max())
        ):
            if len(stack) >= MIN_LONG_SCENE_FRAMES:
                models.insert(0, MISSED_TRANSIENT if is_low_rank else DECAYING_TRANSIENT)
            else:
                models.insert(0, FAST_TRANSIENT if self.effort == "fast" else DECAYING_TRANSIENT)
        for model, inner_index in product(models, range(stack.shape[1])):
            noisy, estimate = stack[:, inner_index], result[:, inner_index]
            restore_transients(noisy, estimate, self.covariances, model, self.thread_pool)

    def _refine_estimate(
        self, stack: NDArray, result: NDArray, axis: str, flow: FlowField | None, effort: str
    ) -> None:
        """Refine `result` in place along the outer `axis`."""
        for inner_index in range(stack.shape[1]):
            result[:, inner_index] = self._run_recipe(
                stack[:, inner_index], axis, flow, result[:, inner_index], effort
            )

    def _compute_initial_estimate(
        self, stack: NDArray, axis: str, inner_axis: str | None, flow: FlowField | None
    ) -> NDArray:
        """Return the estimate of the `fast` recipe, from which every effort starts."""
        is_white = all(covariance.size == 1 for covariance in self.covariances)
        if inner_axis is None and (flow or is_white):
            return self._run_recipe(stack[:, 0], axis, flow, None, "fast")[:, None]
        # No first step supports a second axis, and that of volumes needs white noise.
        result = np.array(
            [
                self._denoise_inner_frames(planes, inner_axis, self.covariances, self.core)
                for planes in stack
            ]
        )
        if axis != BANDS or inner_axis is None:
            self._refine_estimate(stack, result, axis, flow, "fast")
        return result

    def _make_low_rank_denoiser(self, stack: NDArray, inner_axis: str | None) -> LowRankDenoiser:
        def denoise_images(planes: Planes, covariances: Covariances) -> Planes:
            return self._denoise_inner_frames(planes, inner_axis, covariances, FULL_WINDOW)

        allow_changes = self.effort != "fast" or len(stack) >= MIN_LONG_SCENE_FRAMES
        return LowRankDenoiser(self.covariances, denoise_images, self.thread_pool, allow_changes)

    def _denoise_inner_frames(
        self, planes: Planes, axis: str | None, covariances: Covariances, core: Window
    ) -> Planes:
        if axis is None:
            return self.denoise_frame(planes, covariances, core)
        return replace(self, covariances=covariances, core=core)._denoise_along_axis(
            planes[:, None], axis, None
        )[:, 0]

    def _run_recipe(
        self, planes: Planes, axis: str, flow: FlowField | None, pilot: Planes | None, effort: str
    ) -> Planes:
        """Return the estimate from blocks and patches that span several frames."""
        recipe_name = f"{effort}, {'movie' if is_temporal_axis(axis) else 'volume'}"
        # Chroma has the effort `fast` at `normal` too, so it keeps all trajectories.
        is_final = self.effort == "fast" and not self.is_chroma and pilot is None
        build_recipe = recipes.build_sparse_recipe if flow and is_final else recipes.build_recipe
        get_recipe = functools.partial(build_recipe, recipe_name, detail_ratio=1)
        planes = np.ascontiguousarray(planes)
        return pyramid.denoise_pyramid(
            planes,
            self.covariances,
            get_recipe,
            self.core,
            self.thread_pool,
            pilot=pilot,
            flow=flow,
        )[0]
