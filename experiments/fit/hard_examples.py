"""Examples of the kinds that are rare among the ordinary ones, and that the network misjudges."""

import numpy as np
from numpy.typing import NDArray

from experiments.fit.examples import ExampleGenerator
from experiments.fit.exposures import NoisyImage
from experiments.simulation import noise_components
from experiments.simulation.choice import draw_choice
from experiments.simulation.scenes import blur_image, draw_log_uniform, draw_random_field

SHARP_TYPES = ("natural", "natural", "photograph", "texture", "binned", "binned")
FIELD_TYPES = ("fractal", "fractal", "fractal", "terrain", "grain", "stars", "sky", "fibres")
STACK_TYPES = ("photograph", "natural", "cells", "tissue", "smooth", "leaves")


class HardExampleGenerator(ExampleGenerator):
    part_name = "hard part"

    def draw_exposures(self, size: NDArray, is_large: bool) -> list[NoisyImage]:
        kinds = [*[self._draw_stack, self._draw_rough_surface] * 3, self._draw_grainy_shading]
        kinds += [self._draw_random_field] * 2 + [self._draw_uneven_noise] * 4
        kinds += [self._draw_added_grain] * 3
        draw_kind = draw_choice(self.rng, kinds)
        return [
            exposure._replace(noisy=exposure.noisy.astype("f4"), noise=exposure.noise.astype("f4"))
            for exposure in draw_kind(*size)
        ]

    def _draw_stack(self, height: int, width: int) -> list[NoisyImage]:
        """Frames or slices that predict each other poorly, and whose noise may be partly shared."""
        rng, shape = self.rng, (height, width, 1)
        scene, other_scene = (
            blur_image(self.draw_scene(height, width, name)[..., 1:2], rng.uniform(0, 1.2))
            for name in [draw_choice(rng, STACK_TYPES)] * 2
        )
        taps = draw_choice(rng, [np.ones((1, 1))] * 2 + [noise_components.draw_spatial_filter(rng)])
        sigma = draw_log_uniform(rng, 0.03, 1.5) * max(scene.std(), 0.03)
        shared_fraction = draw_choice(rng, [0, 0, 0, rng.uniform(0, 0.7)])
        motion, change = draw_choice(rng, [0.5, 2, 8]), draw_choice(rng, [0, 0, 0.3, 1])
        level_spread, pattern = draw_choice(rng, [0, 0.2]), rng.standard_normal(shape)
        exposures = []
        for _ in range(rng.integers(2, 6)):
            view = scene + change * rng.random() * (other_scene - scene)
            view = np.roll(view, rng.normal(0, motion, 2).round().astype(int), (0, 1))
            noise = (1 - shared_fraction) ** 0.5 * rng.standard_normal(shape)
            noise = noise_components.convolve_periodic(noise + shared_fraction**0.5 * pattern, taps)
            noise *= sigma * rng.lognormal(0, level_spread)
            exposures.append(NoisyImage(view + noise, noise, taps.size == 1))
        return exposures

    def _draw_rough_surface(self, height: int, width: int) -> list[NoisyImage]:
        """A sharp photograph with uneven fine texture, such as sand, and faint or no noise."""
        rng = self.rng
        scene = self.draw_scene(height, width, draw_choice(rng, SHARP_TYPES))[..., 1:2]
        if rng.random() < 0.75:
            sand = self.draw_scene(height, width, draw_choice(rng, ["sand", "grain"]))[..., 1:2]
            sand = sand - blur_image(sand, rng.uniform(1.5, 6))
            gaussian = blur_image(rng.standard_normal(scene.shape), rng.uniform(0.3, 0.7))
            grain = sand / sand.std() + rng.uniform(0, 2) * gaussian / gaussian.std()
            unevenness = draw_random_field(rng, max(height, width), rng.uniform(2, 4))
            grain *= np.exp(rng.uniform(0.1, 0.5) * unevenness[:height, :width, None])
            grain *= (scene.clip(0.05) / scene.clip(0.05).mean()) ** rng.uniform(0, 1)
            scene = scene + draw_log_uniform(rng, 0.012, 0.08) * grain / grain.std()
        if rng.random() < 0.6:
            scene = np.rint(255 * scene.clip(0, 1)) / 255
        sigma = draw_log_uniform(rng, 0.3, 3) / 255 * (rng.random() < 0.9)
        stds = sigma * draw_choice(rng, [1, 1, (2 * scene.clip(0.01)) ** 0.5])
        noise = stds * rng.standard_normal(scene.shape)
        return [NoisyImage(scene + noise, noise, sigma > 0)]

    def _draw_grainy_shading(self, height: int, width: int) -> list[NoisyImage]:
        """A blank or smoothly shaded frame under grain that may be coarse, or absent in a part."""
        rng, channel_count = self.rng, draw_choice(self.rng, [1, 3])
        scene = self.draw_scene(height, width, "smooth")[..., :channel_count]
        scene = 0.5 + draw_choice(rng, [0, 1, 1]) * (scene - scene.mean())
        layers = rng.standard_normal((height, width, 1 + channel_count))
        layers = blur_image(layers, rng.uniform(0.5, 1.7))
        noise = layers[..., :1] + draw_choice(rng, [0, rng.uniform(0, 2)]) * layers[..., 1:]
        white_amplitude = draw_choice(rng, [0, draw_log_uniform(rng, 0.05, 0.5)])
        noise = noise / noise.std() + white_amplitude * rng.standard_normal(scene.shape)
        noise *= draw_log_uniform(rng, 0.005, 0.1)
        if rng.random() < 0.4:  # a silhouette
            rows = slice(int(height * rng.uniform(0.5, 0.9)), None)
            scene[rows] = rng.uniform(0, 0.1, channel_count)
            noise[rows] *= draw_log_uniform(rng, 0.08, 0.8)
        if rng.random() < 0.4:
            noise = np.rint(255 * (scene + noise)) / 255 - scene
        return [NoisyImage(scene + noise, noise, False)]

    def _draw_added_grain(self, height: int, width: int) -> list[NoisyImage]:
        """A sharp photograph under even, correlated noise, which ignores the scene's outlines."""
        rng, channel_count = self.rng, draw_choice(self.rng, [1, 1, 1, 3])
        scene = self.draw_scene(height, width, draw_choice(rng, ["natural", "photograph"]))
        scene = scene[..., :channel_count]
        if rng.random() < 0.6:  # the original has faint noise of its own
            scene = np.rint(rng.normal(255 * scene, rng.uniform(0, 2))) / 255
        noise = rng.standard_normal(scene.shape)
        if rng.random() < 0.7:
            noise = blur_image(noise, draw_log_uniform(rng, 0.5, 1.5))
        else:
            taps = noise_components.draw_spatial_filter(rng)
            noise = noise_components.convolve_periodic(noise, taps)
        noise *= draw_log_uniform(rng, 6, 30) / 255 / noise.std()
        if rng.random() < 0.3:
            noise = np.rint(255 * (scene + noise).clip(0, 1)) / 255 - scene
        return [NoisyImage(scene + noise, noise, False)]

    def _draw_random_field(self, height: int, width: int) -> list[NoisyImage]:
        """Relief, cloud or a crowd of particles, which resembles grain, under weak white noise."""
        scene = self.draw_scene(height, width, draw_choice(self.rng, FIELD_TYPES))[..., 1:2]
        noise = self.rng.normal(0, draw_log_uniform(self.rng, 0.3, 8) / 255, scene.shape)
        return [NoisyImage(scene + noise, noise)]

    def _draw_uneven_noise(self, height: int, width: int) -> list[NoisyImage]:
        """A photograph whose white noise follows a tone curve, as uneven texture seems to."""
        rng = self.rng
        scene = self.draw_scene(
            height, width, draw_choice(rng, ["natural", "photograph", "photograph"])
        )
        scene = scene[..., : draw_choice(rng, [1, 1, 3])]
        intensities, factors = noise_components.draw_tone_curve_stds(rng, 1)
        peak_factors = np.exp(
            -(((intensities - rng.uniform(0.1, 0.6)) / rng.uniform(0.1, 0.25)) ** 2)
        )
        factors = draw_choice(rng, [factors, rng.uniform(0.1, 0.35) + peak_factors])
        stds = draw_log_uniform(rng, 6, 35) / 255 * np.interp(scene, intensities, factors)
        noise = rng.normal(0, stds)
        return [NoisyImage(scene + noise, noise)]
