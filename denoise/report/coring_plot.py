"""Plot a subband method's fitted coring functions, as in Raphan and Simoncelli's Figure 6."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from denoise.methods.subband import CoredBand, SubbandCoring
from denoise.transforms.pyramid_filters import LEVEL_COUNT

_PANEL_INCHES = 2.6
_AXIS_LIMIT = 8  # in standard deviations of the noise; coring is nearly linear beyond
_BAR_EDGES = np.linspace(-_AXIS_LIMIT, _AXIS_LIMIT, 65) + 1 / 32  # each bar holds four whole knots
_MAX_LABELS = 10


def plot_coring_functions(denoiser: SubbandCoring) -> Figure:
    """Draw one panel for each band, with each channel's coring function over its histogram."""
    highpass, *oriented_bands = zip(*denoiser.channels, strict=True)
    column_count = len(oriented_bands) // LEVEL_COUNT
    figure_size = (_PANEL_INCHES * column_count, _PANEL_INCHES * (LEVEL_COUNT + 1))
    fig = Figure(figsize=figure_size, layout="constrained")
    top_row, *rows = fig.subplots(LEVEL_COUNT + 1, column_count)
    for axes, channels in zip(
        [top_row[0], *np.ravel(rows)], [highpass, *oriented_bands], strict=True
    ):
        _draw_band(axes, channels)
    for axes in top_row[1:]:
        axes.set_axis_off()
    handles, labels = top_row[0].get_legend_handles_labels()
    top_row[1].legend(handles[:_MAX_LABELS], labels[:_MAX_LABELS], loc="center", frameon=False)
    fig.supxlabel("noisy coefficient, in standard deviations of the band's noise")
    fig.supylabel("estimate, in the same units")
    return fig


def _draw_band(axes: Axes, channels: Sequence[CoredBand]) -> None:
    limits = (-_AXIS_LIMIT, _AXIS_LIMIT)
    axes.plot(limits, limits, ":", color="grey", label="identity")
    values = np.linspace(*limits, 257)
    for index, cored_band in enumerate(channels):
        label = f"channel {index}" if len(channels) > 1 else "coring function"
        (line,) = axes.plot(values, values + cored_band.correction(values), label=label)
        heights = np.log1p(np.histogram(cored_band.knots, _BAR_EDGES, weights=cored_band.counts)[0])
        axes.stairs(
            0.9 * heights / max(heights.max(), 1),
            _BAR_EDGES,
            transform=axes.get_xaxis_transform(),
            fill=True,
            color=line.get_color(),
            alpha=0.15,
            label=None if index else "histogram, log scale",
        )
    axes.set(title=str(channels[0].band), xlim=limits, ylim=limits)
