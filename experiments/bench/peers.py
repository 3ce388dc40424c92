"""Run one peer (a third-party denoiser) on images or stacks, in the peers' environment.

python -m experiments.bench.peers NAME SIGMA THREADS IMAGES.npz RESULTS.npz
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from experiments.bench.timing import time_image_set

# A copy of `denoise.core.color`'s, since the peers' environment lacks that package.
OPPONENT_BASIS = np.float32([[1, 1, 1], [1, 0, -1], [1, -2, 1]] / np.sqrt([[3], [2], [6]]))


def _create_clip(frames: NDArray) -> Any:
    """Return a VapourSynth clip of `frames` (frames, planes, height, width), valued 0 to 255."""
    import vapoursynth

    # VapourSynth passes the frame index and the frame by the keywords `n` and `f`.
    def fill_frame(n: int, f: vapoursynth.VideoFrame) -> vapoursynth.VideoFrame:
        frame = f.copy()
        for index, plane in enumerate(frames[n]):
            np.divide(plane, 255, out=np.asarray(frame[index]))
        return frame

    frame_count, plane_count, height, width = frames.shape
    pixel_format = vapoursynth.GRAYS if plane_count == 1 else vapoursynth.YUV444PS
    blank_clip = vapoursynth.core.std.BlankClip(
        width=width, height=height, format=pixel_format, length=frame_count
    )
    return blank_clip.std.ModifyFrame(blank_clip, fill_frame)


def run_avx2_bm3d(
    noisy: NDArray,
    sigma: float,
    *,
    block_steps: tuple[int, int],
    search_radius: int,
    sigma_scale: float,
) -> NDArray:
    """Run both stages of vapoursynth-bm3dcpu. `sigma_scale` is its best-scoring multiple of σ.

    Colour images use its chroma mode, on orthonormal opponent planes.
    """
    is_color = noisy.ndim == 3
    planes = np.einsum("pc,yxc->pyx", OPPONENT_BASIS, noisy) if is_color else noisy[None]
    run_stage = partial(
        _create_clip(planes[None]).bm3dcpu.BM3D,
        sigma=sigma * sigma_scale,
        bm_range=search_radius,
        chroma=is_color,
    )
    frame = run_stage(
        ref=run_stage(block_step=block_steps[0]), block_step=block_steps[1]
    ).get_frame(0)
    if not is_color:
        return np.asarray(frame[0]) * 255
    return np.einsum("pc,pyx->yxc", 255 * OPPONENT_BASIS, [frame[index] for index in range(3)])


def run_avx2_vbm3d(noisy: NDArray, sigma: float) -> NDArray:
    """Run both stages of vapoursynth-bm3dcpu's V-BM3D, with its best-scoring parameters."""
    import vapoursynth

    vapoursynth.core.num_threads = 1
    run_stage = partial(
        _create_clip(noisy[:, None]).bm3dcpu.BM3Dv2, sigma=1.8 * sigma, radius=3, block_step=4
    )
    return np.array([np.asarray(frame[0]) * 255 for frame in run_stage(ref=run_stage()).frames()])


def run_reference_bm4d(noisy: NDArray, sigma: float) -> NDArray:
    import bm4d

    profile = bm4d.BM4DProfile()
    profile.num_threads = 1
    return bm4d.bm4d(noisy / 255, sigma / 255, profile) * 255


def run_dipy_mppca(noisy: NDArray, sigma: float) -> NDArray:
    """Run MP-PCA on (X, Y, Z, repeats), in windows of 5×5×5. It measures the noise itself."""
    from dipy.denoise.localpca import mppca

    return mppca(noisy, patch_radius=2)


def run_reference_bm3d(noisy: NDArray, sigma: float) -> NDArray:
    import bm3d

    profile = bm3d.BM3DProfile()
    profile.num_threads = 1
    return bm3d.bm3d(noisy / 255, sigma / 255, profile) * 255


def run_opencv_nl_means(noisy: NDArray, sigma: float) -> NDArray:
    import cv2

    cv2.setNumThreads(1)
    return cv2.fastNlMeansDenoising(np.clip(noisy.round(), 0, 255).astype(np.uint8), h=sigma)


def run_skimage_wavelet(noisy: NDArray, sigma: float) -> NDArray:
    from skimage.restoration import denoise_wavelet

    return denoise_wavelet(noisy, sigma)


def run_skimage_total_variation(noisy: NDArray, sigma: float) -> NDArray:
    from skimage.restoration import denoise_tv_chambolle

    return denoise_tv_chambolle(noisy, weight=0.8 * sigma)


def run_skimage_nl_means(noisy: NDArray, sigma: float) -> NDArray:
    from skimage.restoration import denoise_nl_means

    return denoise_nl_means(noisy, 5, 6, h=0.6 * sigma, sigma=sigma)


REFERENCE_PEER = "Reference BM3D"
PEERS: dict[str, Callable[[NDArray, float], NDArray]] = {
    "AVX2 BM3D, default": partial(
        run_avx2_bm3d, block_steps=(8, 7), search_radius=9, sigma_scale=1.5
    ),
    "AVX2 BM3D, thorough": partial(
        run_avx2_bm3d, block_steps=(4, 3), search_radius=16, sigma_scale=1.33
    ),
    # The fastest of thirteen settings that comes within 0.03 dB of our `fast`.
    "AVX2 BM3D, matched": partial(
        run_avx2_bm3d, block_steps=(6, 5), search_radius=9, sigma_scale=1.45
    ),
    REFERENCE_PEER: run_reference_bm3d,
    "OpenCV non-local means": run_opencv_nl_means,
    "scikit-image wavelet": run_skimage_wavelet,
    "scikit-image total variation": run_skimage_total_variation,
    "scikit-image non-local means": run_skimage_nl_means,
}
COLOR_PEERS = list(PEERS)[:2]
VIDEO_PEER, VOLUME_PEER = "AVX2 V-BM3D", "BM4D"
SERIES_PEER = "DIPY's MP-PCA"
STACK_PEERS = {
    VIDEO_PEER: run_avx2_vbm3d,
    VOLUME_PEER: run_reference_bm4d,
    SERIES_PEER: run_dipy_mppca,
}


def main(peer_name: str, sigma: str, thread_count: str, input_path: str, output_path: str) -> None:
    """Denoise the arrays in `input_path`, and save the results and the time in `output_path`."""
    images = list(np.load(input_path).values())
    run_denoiser = (PEERS | STACK_PEERS)[peer_name]
    # Warm up on a crop, so that imports are not timed.
    run_denoiser(
        images[0][:16, :16, :16] if peer_name in STACK_PEERS else images[0][:64, :64], float(sigma)
    )
    timed_run = time_image_set(
        lambda image: run_denoiser(image, float(sigma)), images, int(thread_count)
    )
    np.savez(output_path, *timed_run.result, seconds=timed_run.seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
