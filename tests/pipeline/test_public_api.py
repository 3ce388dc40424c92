"""Reports, warnings, progress, files and validation in the Python API."""

import ast
import inspect
import json
import warnings
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import denoise as package
from denoise import (
    DenoiseError,
    DenoiseWarning,
    denoise,
    denoise_file,
    denoise_files,
    denoise_with_report,
)
from denoise.api.keywords import ArrayKeywords, FileKeywords
from denoise_cli.main import invoke_cli
from denoise_cli.options import ALL_OPTIONS


@pytest.fixture
def noisy(photograph):
    return np.random.default_rng(0).normal(photograph, 10).round().clip(0, 255).astype("uint8")


@pytest.fixture
def noisy_path(noisy, tmp_path):
    imagecodecs.imwrite(tmp_path / "a.png", noisy)
    return tmp_path / "a.png"


def test_report_describes_the_same_result_as_denoise(noisy, photograph):
    image, report = denoise_with_report(noisy, sigma=10)
    assert_array_equal(image, denoise(noisy, sigma=10))
    exact = denoise_with_report(noisy, sigma=10, reference=photograph).report
    assert exact.psnr == pytest.approx(10 * np.log10(255**2 / np.mean((image - photograph) ** 2)))
    assert report.psnr_interval[0] < exact.psnr < report.psnr_interval[1]
    assert (report.sigma, report.noise_source, report.method) == (10, "stated", "patch")
    assert "sigma 10 (stated)" in str(report)


def test_file_report_has_the_json_keys_as_attributes(noisy_path, capsys):
    report = denoise_file(noisy_path, noisy_path.with_name("b.png"), sigma=10)
    assert invoke_cli([str(noisy_path), "--sigma", "10", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert Path(record.pop("output")).read_bytes() == Path(report.output).read_bytes()
    del record["seconds"]
    assert json.loads(json.dumps({name: getattr(report, name) for name in record})) == record


@pytest.mark.parametrize(("sigma", "message"), [(100, "much less noise"), (1, "much more noise")])
def test_wrong_sigma_warns_at_the_call(noisy, sigma, message):
    with pytest.warns(DenoiseWarning, match=message) as caught:
        denoise(noisy, sigma=sigma)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("keywords", [{}, {"sigma": 10}])
def test_correct_call_does_not_warn(noisy, keywords):
    with warnings.catch_warnings(record=True, action="always") as caught:
        denoise(noisy, **keywords)
    assert caught == []


def test_failed_file_raises_alone_and_is_reported_in_a_batch(noisy_path, tmp_path):
    (tmp_path / "b.png").write_text("not an image")
    with pytest.raises(DenoiseError, match=r"b\.png"):
        denoise_file(tmp_path / "b.png")
    reports = denoise_files(sorted(tmp_path.glob("*.png")), tmp_path / "out", sigma=10)
    assert [report.status for report in reports] == ["done", "failed"]
    with pytest.raises(DenoiseError, match="`force=True`"):
        denoise_file(noisy_path, tmp_path / "out" / "a_denoised.png")


def test_progress_rises_to_one(noisy, noisy_path):
    array_fractions, file_fractions = [], []
    denoise(np.stack([noisy] * 3), axes="CYX", sigma=10, progress=array_fractions.append)
    denoise_file(noisy_path, sigma=10, progress=file_fractions.append)
    assert array_fractions[:3] == pytest.approx([1 / 3, 2 / 3, 1])
    assert array_fractions[-1] == file_fractions[-1] == 1


@pytest.mark.parametrize(
    "keywords",
    [
        {"sigma": "ten"}, {"sigma": [[1, 2], [3]]}, {"gain": "1"}, {"strength": "high"},
        {"strength": None}, {"threads": 1.5}, {"axes": 3}, {"method": ["patch"]}, {"mosaic": 4},
        {"hot_pixels": "no"}, {"channel_axis": "last"}, {"noise": 3}, {"progress": 1},
        {"colour": "yes"}, {"oracle": "clean.png"}, {"order": "two"},
    ],
)  # fmt: skip
def test_wrong_type_names_the_parameter(noisy, noisy_path, keywords):
    with pytest.raises(DenoiseError, match=next(iter(keywords))):
        denoise(noisy, **keywords)
    with pytest.raises(DenoiseError, match=next(iter(keywords))):
        denoise_files(noisy_path, **keywords)


@pytest.mark.parametrize("image", ["a.png", None, {}, [[1, 2], [3]], 5])
def test_image_of_a_wrong_type_is_refused(image):
    with pytest.raises(DenoiseError, match="image"):
        denoise(image)


def test_mosaic_detection_can_be_turned_off(photograph):
    mosaic = np.random.default_rng(0).normal(
        photograph * np.tile([[0.5, 1], [1, 0.3]], (96, 96)), 5
    )
    has_note = [
        "mosaic" in str(denoise_with_report(mosaic, sigma=5, mosaic=value).report)
        for value in (None, False, "none")
    ]
    assert has_note == [True, False, False]


def test_keyword_tables_match_the_signature_and_the_command():
    assert set(inspect.signature(denoise).parameters) - {"image"} == ArrayKeywords.__optional_keys__
    console_options = {"json", "quiet", "debug", "output"}
    assert {
        option.name for option in ALL_OPTIONS
    } - console_options <= FileKeywords.__optional_keys__


def test_command_imports_only_the_public_api():
    imports = [
        node
        for path in Path(inspect.getfile(invoke_cli)).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "denoise"
    ]
    assert {node.module for node in imports} == {"denoise"}
    assert {name.name for node in imports for name in node.names} <= set(dir(package))


def test_error_in_progress_callback_reaches_the_caller(tmp_path):
    np.save(tmp_path / "noisy.npy", np.random.default_rng(0).normal(100, 5, (32, 32)))
    with (
        denoise_files(tmp_path / "noisy.npy", progress=lambda _: 1 / 0) as reports,
        pytest.raises(ZeroDivisionError),
    ):
        list(reports)
