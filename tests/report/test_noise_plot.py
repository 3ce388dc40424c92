import io

import numpy as np
from numpy.testing import assert_allclose

from denoise.noise.model import NoiseModel, ParametricNoiseCurve
from denoise.report.noise_plot import plot_noise_model


def test_plot_shows_each_curve_and_both_spectrum_directions():
    row_covariance = np.array([[[0, 0, 0], [0.5, 1, 0.5], [0, 0, 0]]])
    noise = NoiseModel(
        (ParametricNoiseCurve(1), ParametricNoiseCurve(2), ParametricNoiseCurve(gain=1)),
        row_covariance,
        0.1,
    )
    curve_axes, spectrum_axes = plot_noise_model(noise, (0, 100)).axes
    assert_allclose([line.get_ydata()[-1] for line in curve_axes.lines], [1, 2, 10])
    horizontal_power, vertical_power = (line.get_ydata() for line in spectrum_axes.lines)
    assert_allclose(horizontal_power[[0, -1]], [2, 0], atol=1e-9)
    assert_allclose(vertical_power, 2)


def test_plot_handles_zero_noise_and_empty_intensity_range():
    file = io.BytesIO()
    plot_noise_model(NoiseModel((ParametricNoiseCurve(),), uncertainty=1.0), (7, 7)).savefig(
        file, format="png"
    )
    assert file.getvalue().startswith(b"\x89PNG")
