"""Properties shared by all formats that are read through an additional library."""

import os
import resource
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose

from denoise import DenoiseError, io

FIXTURE_DIRECTORY = Path(__file__).parent / "data"
WRITABLE_SUFFIXES = [
    *(".avif", ".jxl", ".jp2", ".tga", ".pcx", ".qoi", ".nii", ".nii.gz", ".mrc", ".img", ".exr"),
    *(".h5", ".zarr", ".dcm", ".mp4", ".mkv", ".avi", ".y4m"),
]
READABLE_SUFFIXES = [*WRITABLE_SUFFIXES, ".sgi", ".ico", ".dds"]


def add_offset(values):
    return values + 20


def find_largest_file(path):
    return max([path] if path.is_file() else path.rglob("c/*/*/*"), key=os.path.getsize)


@pytest.mark.parametrize("suffix", READABLE_SUFFIXES)
def test_output_contains_the_modified_values(
    tmp_path, make_sample_file, rewrite_file, read_channel_groups, suffix
):
    source = make_sample_file(tmp_path / f"a{suffix}")
    output = rewrite_file(source, change=add_offset)
    assert output.destination.name == "a_denoised" + (
        suffix if suffix in WRITABLE_SUFFIXES else ".png"
    )
    for input_group, output_group in zip(
        read_channel_groups(source), read_channel_groups(output.destination), strict=True
    ):
        assert input_group.dtype == output_group.dtype
        assert np.abs(output_group - (input_group + 20.0)).mean() <= (
            3 if suffix in (".avif", ".mp4") else 0
        )


@pytest.mark.parametrize("suffix", READABLE_SUFFIXES)
def test_every_format_converts_to_tiff(
    tmp_path, make_sample_file, rewrite_file, read_channel_groups, suffix
):
    source = make_sample_file(tmp_path / f"a{suffix}")
    output = rewrite_file(source, "b.tif")
    converted = tifffile.imread(output.destination)
    if output.format.module == "tiff" and output.file.format.module == "video":
        assert_allclose(converted[5, 10, 20], (65, 80, 150), atol=5)
    else:
        assert_allclose(converted, read_channel_groups(source)[0].squeeze(), atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", READABLE_SUFFIXES)
def test_truncated_file_is_rejected_without_console_output(
    tmp_path, make_sample_file, rewrite_file, suffix, capfd
):
    source = make_sample_file(tmp_path / f"a{suffix}")
    os.truncate(find_largest_file(source), find_largest_file(source).stat().st_size * 7 // 10)
    initial_paths = set(tmp_path.iterdir())
    capfd.readouterr()
    with pytest.raises(DenoiseError, match=r"^the [\w ]+ file is truncated or damaged [^\n]*$"):
        rewrite_file(source)
    assert set(tmp_path.iterdir()) == initial_paths
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("suffix", WRITABLE_SUFFIXES)
def test_full_disk_leaves_no_partial_output(tmp_path, make_sample_file, rewrite_file, suffix):
    source = make_sample_file(tmp_path / f"a{suffix}")
    size = find_largest_file(rewrite_file(source, f"b{suffix}").destination).stat().st_size
    initial_paths, original_limits = (
        set(tmp_path.iterdir()),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    # A video encoder's output size may vary between runs.
    for size_limit in (size // 2, size - (300 if suffix == ".mp4" else 20)):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, original_limits[1]))
        try:
            with pytest.raises(DenoiseError, match=r"can't write|too large"):
                rewrite_file(source, f"c{suffix}")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        assert set(tmp_path.iterdir()) == initial_paths


@pytest.mark.parametrize(
    "suffix", sorted(set(READABLE_SUFFIXES) - {".zarr", ".img", ".tga", ".ico"})
)
def test_stdin_format_is_identified_by_content(tmp_path, make_sample_file, monkeypatch, suffix):
    source = make_sample_file(tmp_path / f"a{suffix}")
    with source.open() as stream, io.open_file(source) as path_file:
        monkeypatch.setattr(sys, "stdin", stream)
        with io.open_file("-") as stdin_file:
            assert_allclose(stdin_file.images[0].read(0), path_file.images[0].read(0), atol=0)


def test_missing_extra_error_gives_the_install_command(tmp_path, make_sample_file, monkeypatch):
    source = make_sample_file(tmp_path / "a.nii")
    monkeypatch.setitem(sys.modules, "nibabel", None)
    monkeypatch.delitem(sys.modules, "denoise.io.formats.nifti", raising=False)
    with pytest.raises(DenoiseError, match=r'pip install "priorfree-denoise\[science\]"$'):
        io.open_file(source)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "axes", "spacing"),
    [
        ("czi/cell_division_tzc_zstd.czi", "TZCYX", None),
        ("nd2/cluster_tzc.nd2", "TZCYX", 0.1678),
        ("lif/wavelength_sweeps_3images.lif", "TZEYX", 0.1048),
    ],
)
def test_microscopy_file_converts_to_ome_tiff(
    find_public_data, tmp_path, rewrite_file, name, axes, spacing
):
    sample_path = find_public_data("more-formats") / name
    (tmp_path / sample_path.name).symlink_to(sample_path)
    output = rewrite_file(tmp_path / sample_path.name)
    assert output.destination.name.endswith("_denoised.ome.tif")
    if sample_path.suffix == ".nd2":
        expected = pytest.importorskip("nd2").imread(sample_path)
    elif sample_path.suffix == ".lif":
        expected = pytest.importorskip("liffile").imread(sample_path, image=2).swapaxes(1, 2)
    else:
        expected = pytest.importorskip("czifile").imread(sample_path, T=None, Z=None, C=None)
    with tifffile.TiffFile(output.destination) as tiff:
        assert (tiff.series[-1].kind, tiff.series[-1].axes) == ("ome", axes)
        assert_allclose(tiff.series[-1].asarray(), expected, atol=0)
        assert (f'PhysicalSizeX="{spacing}' in tiff.ome_metadata) == bool(spacing)


def test_czi_color_is_rgb(tmp_path, rewrite_file):
    source = (FIXTURE_DIRECTORY / "color.czi").copy_into(tmp_path)
    assert_allclose(
        tifffile.imread(rewrite_file(source).destination), np.arange(126).reshape(6, 7, 3)
    )


def test_truncated_czi_is_rejected(tmp_path, rewrite_file):
    data = (FIXTURE_DIRECTORY / "tiled_scenes.czi").read_bytes()
    for size in range(20, len(data) - 32, 97):  # segments are padded to 32 bytes
        (tmp_path / "a.czi").write_bytes(data[:size])
        with pytest.raises(DenoiseError, match="truncated"):
            rewrite_file(tmp_path / "a.czi")


def test_czi_preserves_tiled_scenes_channels_and_scale(tmp_path, rewrite_file):
    pixels = np.arange(1, 337).reshape(2, 2, 6, 14)
    (FIXTURE_DIRECTORY / "tiled_scenes.czi").copy(tmp_path / "a.czi")
    with tifffile.TiffFile(rewrite_file(tmp_path / "a.czi", change=add_offset).destination) as tiff:
        assert_allclose([series.asarray() for series in tiff.series], pixels + 20)
        ome_pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"][1]["Pixels"]
        assert [channel["Name"] for channel in ome_pixels["Channel"]] == ["DAPI", "A&B"]
        assert ome_pixels["PhysicalSizeX"] == pytest.approx(0.5)
