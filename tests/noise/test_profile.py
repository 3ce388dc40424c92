"""Noise profiles are saved and loaded whole, and every released format version opens."""

import json
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from denoise import DenoiseError, denoise, denoise_file, estimate_noise, load_noise
from denoise_cli.main import invoke_cli

VERSION_1_PATH = Path(__file__).parent / "data" / "profile_v1.json"


def test_version_1_opens_whole():
    first, second = load_noise(VERSION_1_PATH).group_models
    assert first.std(132, at=(1, 0, 59)) == pytest.approx(5 * 2 * 1.5)
    assert (first.covariance[0, 1, 2], first.uncertainty) == (0.25, 0.02)
    assert first.banding_stds == (0.75, 0)
    assert (second.std(100), second.has_repeated_pixels) == (4, True)


@pytest.mark.parametrize("axes", ["YXS", "YXC", "YXT"])
def test_saved_model_gives_the_same_result(tmp_path, photograph, axes):
    sigma = np.linspace(4, 25, 192)[:, None, None] * [1, 2, 1]
    noisy = np.random.default_rng(0).normal(photograph[..., None] * [1, 0.8, 0.6], sigma)
    estimate_noise(noisy, axes=axes).save(tmp_path / "a.json")
    result = denoise(noisy, axes=axes, noise=load_noise(tmp_path / "a.json"), effort="fast")
    assert_array_equal(result, denoise(noisy, axes=axes, effort="fast"))


def test_command_reuses_a_profile_and_never_replaces_it(tmp_path, photograph, monkeypatch):
    monkeypatch.chdir(tmp_path)
    imagecodecs.imwrite("a.tif", np.random.default_rng(0).poisson(photograph).astype("uint16"))
    assert invoke_cli(["a.tif", "--save-noise", "a.json"]) == 0
    assert invoke_cli(["a.tif", "--noise", "a.json", "-o", "b.tif"]) == 0
    assert_array_equal(imagecodecs.imread("b.tif"), imagecodecs.imread("a_denoised.tif"))
    assert invoke_cli(["a.tif", "--noise", "a.json", "-f", "--csv", "a.json"]) == 2
    assert invoke_cli(["a.tif", "--noise-only", "--save-noise", "a.json"]) == 1


def test_video_profile_has_one_group_per_plane(tmp_path, make_video):
    video_path, profile_path = make_video(tmp_path / "a.mkv", "ffv1"), tmp_path / "a.json"
    groups = [{"curves": [{"sigma": sigma}]} for sigma in (1, 2, 3)]
    profile_path.write_text(json.dumps(json.loads(VERSION_1_PATH.read_text()) | {"groups": groups}))
    report = denoise_file(video_path, noise=profile_path, effort="fast")
    assert [entry["sigma"] for entry in report.noise] == [1, 2, 3]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 99', "version 99.*upgrade"),
        ('"groups"', '"other"', "lacks the key 'groups'"),
        ('"sigma": 3.0', '"sigma": -3', "sigma"),
        ("[0.5, 1.5]", "[NaN]", "frame_factors"),
        ("[2.0, 6.0]", "[2.0]", "one std for each"),
        ("{", "", "not a valid noise profile"),
    ],
)
def test_invalid_profile_names_the_cause(tmp_path, old, new, message):
    (tmp_path / "a.json").write_text(VERSION_1_PATH.read_text().replace(old, new))
    with pytest.raises(DenoiseError, match=message):
        load_noise(tmp_path / "a.json")


def test_save_replaces_only_a_profile(tmp_path):
    noise = load_noise(VERSION_1_PATH)
    noise.save(tmp_path / "a.json")
    noise.save(tmp_path / "a.json")
    (tmp_path / "b.json").write_text("precious")
    with pytest.raises(DenoiseError, match="not a noise profile"):
        noise.save(tmp_path / "b.json")
    assert (tmp_path / "b.json").read_text() == "precious"
