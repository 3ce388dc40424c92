"""Discovery, writing and overwrite protection of images stored as directories or several files."""

import stat
from pathlib import Path

import numpy as np
import pydicom
import pytest
import tifffile
import zarr
from spectral.io import envi

from denoise import io

FAST_OPTIONS = "--sigma 10 --effort fast --no-estimate --threads 1"


@pytest.fixture
def stack():
    return np.random.default_rng(0).normal(500, 10, (3, 32, 32)).astype("uint16")


@pytest.fixture
def write_series(make_dicom, stack):
    def write_slices(directory, uid="1.2.3", prefix="I"):
        for z, plane in enumerate(stack):
            geometry = {
                "ImagePositionPatient": [0, 0, z],
                "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
            }
            make_dicom(f"{directory}/{prefix}{z}", plane, SeriesInstanceUID=uid, **geometry)

    return write_slices


def test_dicom_directory_is_one_job(run_json, write_series, stack):
    write_series("ct")
    Path("ct/notes.txt").write_text("not a slice")
    assert [record["output"] for record in run_json(f"ct {FAST_OPTIONS}")] == ["ct_denoised"]
    assert pydicom.dcmread("ct_denoised/I1").pixel_array.std() < stack[1].std() / 2
    run_json(f"ct {FAST_OPTIONS}", status=1)
    assert run_json(f"ct {FAST_OPTIONS} --skip-existing")[0]["status"] == "skipped"
    assert len(run_json(f". -r -f {FAST_OPTIONS}")) == 1
    run_json(f"ct/I0 ct/I1 ct/I2 -o ct.tif {FAST_OPTIONS}")
    assert tifffile.imread("ct.tif").shape == stack.shape


def test_each_dicom_series_gets_an_output_directory(run_json, write_series):
    write_series("study", "1.1", "A")
    write_series("study", "1.2", "B")
    outputs = [record["output"] for record in run_json(f"study -o out {FAST_OPTIONS}")]
    assert outputs == ["out/A0_denoised", "out/B0_denoised"]
    assert sorted(path.name for path in Path(outputs[1]).iterdir()) == ["B0", "B1", "B2"]


def test_force_never_deletes_directory_with_unrelated_files(run_cli, write_series, snapshot_files):
    write_series("ct")
    write_series("ct_denoised")
    Path("ct_denoised/report.txt").write_text("mine")
    before = snapshot_files()
    assert run_cli(f"ct -f {FAST_OPTIONS}").status == 1
    assert snapshot_files() == before


def test_search_finds_zarr_store_and_envi_pair_once(run_json, stack):
    zarr.create_array("in/a.zarr", data=stack)
    envi.save_image("in/b.hdr", stack.transpose(1, 2, 0))
    for _ in range(2):
        outputs = [record["output"] for record in run_json(f"in -r -f {FAST_OPTIONS}")]
        assert outputs == ["in/a_denoised.zarr", "in/b_denoised.img"]


@pytest.mark.parametrize(
    "output", ["a.zarr", "link.zarr", "a.zarr/c/b.zarr", "a.zarr/b.tif", "a.zarr/c/"]
)
def test_output_over_or_inside_input_store_is_rejected(run_cli, stack, snapshot_files, output):
    zarr.create_array("a.zarr", data=stack)
    Path("link.zarr").symlink_to("a.zarr")
    before = snapshot_files()
    result = run_cli(f"a.zarr -f -o {output} {FAST_OPTIONS}")
    assert result.status and "input" in result.err
    assert snapshot_files() == before


def test_zarr_store_is_replaced_atomically(run_cli, stack, snapshot_files):
    zarr.create_array("a.zarr", data=stack, chunks=(1, 32, 32))
    zarr.create_array("b.zarr", data=stack[0])
    Path("a.zarr").chmod(0o700)
    assert "use -f" in run_cli(f"a.zarr -o b.zarr {FAST_OPTIONS}").err
    before = snapshot_files()
    with (
        pytest.raises(KeyboardInterrupt),
        io.atomic.create_atomic_directory(Path("b.zarr"), force=True) as temporary_directory,
    ):
        (temporary_directory / "part").touch()
        raise KeyboardInterrupt
    assert snapshot_files() == before
    assert run_cli(f"a.zarr -f -o b.zarr/ {FAST_OPTIONS} --residual r.tif").status == 0
    assert zarr.open_array("b.zarr").shape == stack.shape
    assert sorted(map(str, Path().iterdir())) == ["a.zarr", "b.zarr", "r.tif"]
    assert stat.S_IMODE(Path("b.zarr").stat().st_mode) == 0o700


def test_dataset_option_selects_hdf5_array(run_cli, stack):
    h5py = pytest.importorskip("h5py")
    with h5py.File("a.h5", "w") as file:
        file["one"] = file["two"] = stack
    assert "--dataset" in run_cli(f"a.h5 {FAST_OPTIONS}").err
    assert run_cli(f"a.h5 --dataset two {FAST_OPTIONS}").status == 0
    with h5py.File("a_denoised.h5") as file:
        assert file["two"][:].std() < file["one"][:].std() / 2


def test_chroma_option_applies_to_video_cb_and_cr(run_json, make_video):
    make_video("a.mkv", "ffv1", frame_count=3)
    full_record, luma_record = (
        run_json(f"a.mkv --add-noise {FAST_OPTIONS} -f --chroma {chroma}")[0] for chroma in (1, 0)
    )
    assert luma_record["psnr"] < full_record["psnr"] - 3
    assert not any("no effect" in note for note in luma_record["notes"])


def test_video_is_denoised_and_scored(run_json, make_video):
    make_video("a.mp4", "libx264", audio_codec="aac", frame_count=3)
    (record,) = run_json(f"a.mp4 --add-noise {FAST_OPTIONS} --residual r.tif --html r.html")
    assert record["psnr"] > 35


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name_pattern", ["I{}0", "{}.dcm"])
@pytest.mark.parametrize("truncated_index", [0, 2])
def test_dicom_series_with_a_truncated_file_is_refused(
    run_cli, make_dicom, name_pattern, truncated_index
):
    paths = [Path("ct", name_pattern.format(index)) for index in range(3)]
    for index, path in enumerate(paths):
        pixels = np.random.default_rng(index).integers(0, 99, (8, 8), dtype="uint16")
        make_dicom(path, pixels, InstanceNumber=index, Modality="CT")
    data = paths[truncated_index].read_bytes()
    for size in (*range(0, len(data), 13), len(data) - 1):
        paths[truncated_index].write_bytes(data[:size])
        result = run_cli(f"ct {FAST_OPTIONS}")
        assert (result.status, result.err.count("\n")) == (1, 1), size
        assert paths[truncated_index].name in result.err
        assert [path.name for path in Path().iterdir()] == ["ct"]
        assert sorted(Path("ct").iterdir()) == paths


def test_truncated_dicom_file_does_not_block_another_series(run_json, make_dicom):
    pixels = np.random.default_rng(0).integers(0, 99, (8, 8), dtype="uint16")
    for name in ("a1", "a2", "b1", "b2"):
        make_dicom(
            f"study/{name}.dcm",
            pixels,
            Modality="CT" if "a" in name else "MR",
            SeriesInstanceUID=f"1.{ord(name[0])}",
        )
    data = Path("study/b2.dcm").read_bytes()
    Path("study/b2.dcm").write_bytes(data[: data.index(b"Doe^Jane")])
    assert [record["status"] for record in run_json(f"study {FAST_OPTIONS}", status=1)] == [
        "done",
        "failed",
    ]
