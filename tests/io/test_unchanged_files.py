"""A file from which nothing is removed keeps its pixels exactly."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from denoise_cli.main import invoke_cli

NO_REMOVAL = "--sigma 3 --strength 0"


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(arguments):
    return invoke_cli([*arguments.split(), "--no-estimate", "--method", "threshold"])


@pytest.fixture
def heic_path(gradient_image, run_tool):
    pytest.importorskip("pi_heif")
    imagecodecs.imwrite("a.png", gradient_image)
    run_tool("heif-enc", "a.png", "-o", "a.heic")
    Path("a.png").unlink()
    return Path("a.heic")


@pytest.mark.parametrize("suffix", [".jpg", ".webp", ".avif", ".mp4"])
def test_lossy_file_is_copied_at_strength_0(make_sample_file, capsys, suffix):
    path = make_sample_file(Path("a" + suffix))
    assert run_command(f"{path} {NO_REMOVAL}") == 0
    assert Path("a_denoised" + suffix).read_bytes() == path.read_bytes()
    assert "copied byte for byte" in capsys.readouterr().out


def test_jpeg_without_noise_is_copied_and_can_be_replaced():
    Image.new("RGB", (96, 64), (90, 120, 30)).save("a.jpg")
    assert run_command("a.jpg --residual r.tif") == 0
    assert Path("a_denoised.jpg").read_bytes() == Path("a.jpg").read_bytes()
    assert not tifffile.imread("r.tif").any()
    assert run_command("a.jpg a_denoised.jpg -f") == 0


@pytest.mark.parametrize(
    "options", ["--sigma 3", f"{NO_REMOVAL} --quality 50", f"{NO_REMOVAL} --crop 8x8"]
)
def test_jpeg_is_encoded_if_the_options_change_it(make_sample_file, options):
    assert run_command(f"{make_sample_file(Path('a.jpg'))} -o b.jpg {options}") == 0
    assert b"Denoised by" in Path("b.jpg").read_bytes()


def test_history_of_lossless_file_states_that_nothing_was_removed(make_sample_file):
    assert run_command(f"{make_sample_file(Path('a.png'))} {NO_REMOVAL}") == 0
    with Image.open("a_denoised.png") as image:
        assert "nothing removed" in image.info["History"]


def test_unchanged_heic_stays_heic_and_is_skipped_on_resume(heic_path, capsys):
    assert run_command(f"{heic_path} {NO_REMOVAL}") == 0
    assert "a_denoised.heic" in capsys.readouterr().out
    assert run_command(f"{heic_path} --sigma 3 --skip-existing") == 0
    assert sorted(path.name for path in Path().iterdir()) == ["a.heic", "a_denoised.heic"]
    assert Path("a_denoised.heic").read_bytes() == heic_path.read_bytes()
    assert run_command(f"{heic_path} {NO_REMOVAL} -o b.jpg") == 0
    assert imagecodecs.jpeg8_check(Path("b.jpg").read_bytes())


def test_damaged_jpeg_is_not_copied(make_sample_file):
    path = make_sample_file(Path("a.jpg"))
    path.write_bytes(path.read_bytes()[:-400] + b"\xff\xd9")
    assert run_command(f"{path} {NO_REMOVAL}") != 0
    assert list(Path().iterdir()) == [path]


def test_photograph_is_scaled_and_its_residual_keeps_units(make_sample_file):
    pixels = imagecodecs.imread(make_sample_file(Path("a.png")))
    assert run_command("a.png -o b.tif --dtype uint16 --sigma 20 --residual r.tif") == 0
    np.testing.assert_allclose(
        tifffile.imread("b.tif") / 257 + tifffile.imread("r.tif"), pixels, atol=1e-3
    )


@pytest.mark.parametrize("suffix", [".png", ".tif", ".bmp"])
def test_class_map_keeps_its_palette_indices(suffix):
    classes = np.kron(np.arange(12, dtype="uint8").reshape(3, 4), np.ones((16, 16), "uint8"))
    image = Image.fromarray(classes)
    image.putpalette(np.random.default_rng(0).bytes(768))
    image.save("a" + suffix)
    assert run_command("a" + suffix) == 0
    with Image.open("a_denoised" + suffix) as result:
        np.testing.assert_array_equal(result, classes)
