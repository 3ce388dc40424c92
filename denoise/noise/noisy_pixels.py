"""A window of several frames, with the mask and the noise scale factor of each pixel."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoise.core.frame import Frame, gather_windows
from denoise.core.missing import interpolate_missing
from denoise.core.tiling import Window
from denoise.noise.model import NoiseModel
from denoise.noise.simulate import draw_noise

# A smaller fraction of missing samples is filled from 3×3 neighbourhoods, without noise.
MAX_SPARSE_FRACTION = 0.002
MIN_SCALE_FACTOR = 1e-3  # smaller noise scale factors are raised to this


class NoisyPixels(NamedTuple):
    """Pixels and their noise, as arrays that broadcast to (frames, height, width, channels)."""

    pixels: NDArray  # in the image's units and dtype
    missing: NDArray[np.bool_] | None = None
    scale_factors: NDArray[np.float32] | None = None  # on the noise curve's standard deviation

    @classmethod
    def from_frames(
        cls,
        frames: Sequence[Frame],
        frame_indices: Sequence[int],
        window: Window,
        noise: NoiseModel,
        on_frame_done: Callable[[], None] = lambda: None,
    ) -> NoisyPixels:
        """Gather `window` from each of `frames`.

        Pixels whose specified noise is zero or unknown are marked missing, so they are not
        denoised.
        """
        pixels, missing = gather_windows(frames, window, on_frame_done)
        factors_by_frame = [
            noise.compute_scale_factors(frame_index, window, frame_pixels)
            for frame_index, frame_pixels in zip(frame_indices, pixels, strict=True)
        ]
        if factors_by_frame[0] is None:
            return cls(pixels, missing)
        factors = np.array(factors_by_frame)[..., : pixels.shape[3]]
        if (is_excluded := ~((factors > 0) & (factors < np.inf))).any():
            missing = np.broadcast_to(is_excluded, pixels.shape) | (missing is not None and missing)
        return cls(pixels, missing, np.where(is_excluded, 1, np.maximum(factors, MIN_SCALE_FACTOR)))

    def map_arrays(self, transform: Callable[[NDArray], NDArray]) -> NoisyPixels:
        """Apply `transform`, such as a crop, to each array after broadcasting it to full size."""

        def broadcast_array(array: NDArray) -> NDArray:
            return np.broadcast_to(array, (*self.pixels.shape[:3], array.shape[3]))

        return NoisyPixels(
            *(None if array is None else transform(broadcast_array(array)) for array in self)  # type: ignore[arg-type]
        )

    def fill_missing(self, noise: NoiseModel) -> NDArray:
        """Return the pixels with missing samples interpolated, so they do not bias neighbours.

        Simulated noise is added unless the missing samples are sparse, because a denoising method
        would treat a smooth region as signal.
        """
        pixels, missing = self.pixels, self.missing
        if missing is None:
            return pixels
        if np.count_nonzero(missing) < MAX_SPARSE_FRACTION * missing.size:
            frame, row, column, channel = (index[:, None] for index in np.nonzero(missing))
            row_offsets, column_offsets = np.indices((3, 3)).reshape(2, -1) - 1
            rows, columns = (
                (row + row_offsets).clip(0, pixels.shape[1] - 1),
                (column + column_offsets).clip(0, pixels.shape[2] - 1),
            )
            valid = ~missing[frame, rows, columns, channel]
            if valid.any(axis=1).all():
                values = pixels.astype(np.result_type(pixels, np.float32))
                values[missing] = values[frame, rows, columns, channel].mean(axis=1, where=valid)
                return values
        values = np.moveaxis(
            interpolate_missing(np.moveaxis(pixels, 3, 1), np.moveaxis(missing, 3, 1)), 1, 3
        )
        simulated_noise = draw_noise(values, noise, np.random.default_rng(2**32)) * (
            1 if self.scale_factors is None else self.scale_factors
        )
        return np.add(values, simulated_noise, out=values, where=missing)
