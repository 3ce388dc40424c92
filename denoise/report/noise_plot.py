"""Plot a noise model: its standard deviation against intensity, and its power spectrum."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from denoise.noise.model import NoiseModel, compute_power_spectrum

_CHANNEL_COLORS = {"red": "tab:red", "green": "tab:green", "blue": "tab:blue"}
_PLANE_COLORS = {"luma": "black", "red − blue": "tab:orange", "green − magenta": "tab:purple"}
_FACTOR_LABEL = "factor on the standard deviation"
_POINT_COUNT = 200
_DECADE_COUNT = 4  # of power shown below the spectrum's peak


def plot_noise_model(noise: NoiseModel, intensity_range: tuple[float, float]) -> Figure:
    """Plot the curves over `intensity_range`, the spectra, and any scale map or frame factors."""
    panel_count = 2 + (noise.scale_map is not None) + (noise.frame_factors is not None)
    fig = Figure(figsize=(5 * panel_count, 4), layout="constrained")
    curve_axes, spectrum_axes, *extra_axes = fig.subplots(1, panel_count)
    _draw_curves(curve_axes, noise, np.linspace(*intensity_range, _POINT_COUNT))
    _draw_spectra(spectrum_axes, noise)
    if noise.scale_map is not None:
        height, width = noise.scale_map.size
        fig.colorbar(
            extra_axes[0].imshow(noise.scale_map.get_preview(), extent=(0, width, height, 0)),
            label=_FACTOR_LABEL,
        )
        extra_axes[0].set(title="Noise across the frame", xlabel="column", ylabel="row")
    if noise.frame_factors is not None:
        extra_axes[-1].plot(noise.frame_factors, color="black")
        extra_axes[-1].set(
            title="Noise by frame", xlabel="frame", ylabel=_FACTOR_LABEL, ylim=(0, None)
        )
    return fig


def _get_line_styles(line_count: int, colors_by_label: dict[str, str]) -> list[tuple[str, str]]:
    """Return a (label, colour) pair for each of `line_count` lines."""
    if line_count == len(colors_by_label):
        return list(colors_by_label.items())
    return [
        ("all" if line_count == 1 else f"channel {index}", f"C{index}")
        for index in range(line_count)
    ]


def _draw_curves(axes: Axes, noise: NoiseModel, intensities: np.ndarray) -> None:
    for channel, (name, color) in enumerate(_get_line_styles(len(noise.curves), _CHANNEL_COLORS)):
        std = noise.std(intensities, channel)
        axes.plot(intensities, std, color=color, label=name)
        if noise.uncertainty:
            standard_error = noise.uncertainty * std
            axes.fill_between(
                intensities,
                std - standard_error,
                std + standard_error,
                color=color,
                alpha=0.15,
                lw=0,
            )
    axes.set(title="Noise against intensity", xlabel="pixel value", ylabel="standard deviation")
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.grid(alpha=0.3)
    if len(noise.curves) > 1:
        axes.legend()


def _draw_spectra(axes: Axes, noise: NoiseModel) -> None:
    frequencies, zero = np.linspace(0, 0.5, _POINT_COUNT), np.zeros(1)
    styles = _get_line_styles(len(noise.covariance), _PLANE_COLORS)
    peak = 1.0
    for covariance, (name, color) in zip(noise.covariance, styles, strict=True):
        horizontal_power = compute_power_spectrum(covariance, zero, 2 * np.pi * frequencies)
        vertical_power = compute_power_spectrum(covariance, 2 * np.pi * frequencies, zero)
        prefix = f"{name}, " if len(styles) > 1 else ""
        axes.plot(frequencies, horizontal_power.ravel(), color=color, label=f"{prefix}along rows")
        axes.plot(
            frequencies, vertical_power.ravel(), "--", color=color, label=f"{prefix}along columns"
        )
        peak = max(peak, horizontal_power.max(), vertical_power.max())
    axes.set(title="Noise spectrum", xlabel="cycles per pixel", ylabel="power (white noise: 1)")
    axes.set(yscale="log", ylim=(peak / 10**_DECADE_COUNT, 3 * peak))
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
