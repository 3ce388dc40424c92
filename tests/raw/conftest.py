"""Helpers that write and read small raw files with tifffile, independently of the product."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile

from denoise_cli.main import invoke_cli

XYZ_TO_SRGB = (3.2406, -1.5372, -0.4986, -0.9689, 1.8758, 0.0415, 0.0557, -0.2040, 1.0570)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_command(capsys):
    """Run the command, check its exit status, and return each file's record."""

    def invoke_command(arguments, status=0):
        assert invoke_cli([*arguments.split(), "--json", "--effort", "fast"]) == status
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return invoke_command


def make_rational_tag(values, field_type="2I"):
    """Return a tifffile tag tuple (type, count, terms) that stores `values` as rationals."""
    terms = [term for value in np.ravel(values) for term in (round(value * 10_000), 10_000)]
    return field_type, len(terms) // 2, terms


def make_flat_mosaic(mosaic="RGGB", shape=(144, 192), levels=None, black_level=256):
    """Return a uniform 12-bit mosaic. `levels` maps filter letters to fractions of the range.

    With the white balance of `save_dng`, the default is linear RGB (0.4, 0.2, 0.1).
    """
    levels = levels or {"R": 0.2, "G": 0.2, "B": 0.0625}
    period = int(len(mosaic) ** 0.5)
    cell = np.reshape(
        [black_level + levels[letter] * (4095 - black_level) for letter in mosaic], (period, period)
    )
    return np.rint(np.tile(cell, shape)[: shape[0], : shape[1]]).astype(np.uint16)


def make_noisy_mosaic(mosaic="RGGB", shape=(144, 192), seed=0):
    """Return the default flat mosaic plus Gaussian noise with σ = 20."""
    noise = np.random.default_rng(seed).normal(0, 20, shape)
    return np.rint(make_flat_mosaic(mosaic, shape) + noise).astype(np.uint16)


def save_dng(path, samples, mosaic="RGGB", tags=None, **options):
    """Save a DNG with sRGB primaries. `tags` override the defaults; None removes a tag."""
    default_tags = {
        271: ("s", 0, "Maker"),
        272: ("s", 0, "Model 1"),
        50706: ("B", 4, (1, 4, 0, 0)),
        50708: ("s", 0, "Maker Model 1"),
        50714: ("I", 1, 256),
        50717: ("I", 1, 4095),
    }
    if mosaic:
        period = int(len(mosaic) ** 0.5)
        default_tags[33421] = ("H", 2, (period, period))
        default_tags[33422] = ("B", len(mosaic), [*map("RGBCMY".index, mosaic)])
    if mosaic or samples.ndim == 3:
        default_tags |= {
            50721: make_rational_tag(XYZ_TO_SRGB, "2i"),
            50728: make_rational_tag((0.5, 1, 0.625)),
        }
    if samples.ndim == 3:
        default_tags |= {50714: ("I", 3, [256] * 3), 50717: ("I", 3, [4095] * 3)}
        options["planarconfig"] = "contig"
    extratags = [(tag, *value) for tag, value in (default_tags | (tags or {})).items() if value]
    photometric = "cfa" if mosaic else "linear_raw" if samples.ndim == 3 else "minisblack"
    tifffile.imwrite(
        path, samples, photometric=photometric, extratags=extratags, metadata=None, **options
    )
    if photometric == "minisblack":  # tifffile assumes that linear raw has three samples
        with tifffile.TiffFile(path, mode="r+") as tiff:
            tiff.pages[0].tags[262].overwrite(34892)
    return samples


def save_vendor_raw(path, samples):
    """Save a non-DNG raw file in the plain TIFF layout that some cameras use."""
    removed_tags = dict.fromkeys((50706, 50708, 50714, 50717, 50721, 50728))
    camera_tags = {
        271: ("s", 0, "NIKON CORPORATION"),
        272: ("s", 0, "NIKON D700"),
        274: ("H", 1, 6),
    }
    return save_dng(path, samples, tags=removed_tags | camera_tags)


def load_dng(path):
    """Return a DNG's raw samples, and the tags of its raw IFD and IFD 0 by tag code."""
    with tifffile.TiffFile(path) as tiff:
        main_page = tiff.pages[0]
        raw_page = main_page.pages[0]
        tags = {tag.code: tag.value for page in (main_page, raw_page) for tag in page.tags}
        return raw_page.asarray(), tags


@pytest.fixture(scope="session")
def raw_helpers():
    return SimpleNamespace(
        **{
            helper.__name__: helper
            for helper in (
                make_rational_tag,
                make_flat_mosaic,
                make_noisy_mosaic,
                save_dng,
                save_vendor_raw,
                load_dng,
            )
        },
    )
