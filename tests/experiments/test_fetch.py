import shutil
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from experiments import fetch

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")


@pytest.fixture
def run_fetch(tmp_path, monkeypatch):
    """Return a function that runs the command on a local repository with the set `classic`."""
    repository = tmp_path / "owner" / "images"
    (repository / "set").mkdir(parents=True)
    checksums = "set,file,sha256\n"
    for seed, name in enumerate(["a.png", "b.pgm", "c.bmp"]):
        path = repository / "set" / f"upstream-{name}"
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (9, 7), np.uint8)).save(path)
        checksums += f"classic,{name[0]}.png,{fetch.compute_checksum(path)}\n"
    (repository / "set" / "notes.txt").write_text("not an image")
    for command in ("init", "add .", "-c user.name=t -c user.email=t@example.org commit -m set"):
        subprocess.run(["git", *command.split()], cwd=repository, check=True, capture_output=True)
    (tmp_path / "checksums.csv").write_text(checksums)
    (tmp_path / "sources.csv").write_text("set,repository,patterns\nclassic,owner/images,/set/\n")
    monkeypatch.setattr(fetch, "_MANIFEST_DIRECTORY", tmp_path)
    arguments = [str(tmp_path / "data"), "--host", f"{tmp_path.as_uri()}/"]
    return lambda: CliRunner().invoke(fetch.main, arguments)


def test_images_are_installed_as_png_with_manifest_names(run_fetch, tmp_path):
    assert run_fetch().exit_code == 0
    set_directory = tmp_path / "data" / "classic"
    assert sorted(path.name for path in set_directory.iterdir()) == ["a.png", "b.png", "c.png"]
    with Image.open(set_directory / "b.png") as image:
        assert image.format == "PNG"
        assert np.array_equal(image, np.random.default_rng(1).integers(0, 256, (9, 7), np.uint8))


def test_second_run_fetches_only_corrupted_images(run_fetch, tmp_path):
    run_fetch()
    assert "fetching" not in run_fetch().output
    corrupted_path = tmp_path / "data" / "classic" / "a.png"
    original_bytes = corrupted_path.read_bytes()
    corrupted_path.write_bytes(original_bytes[:60])
    assert run_fetch().exit_code == 0
    assert corrupted_path.read_bytes() == original_bytes


def test_image_with_checksum_mismatch_is_not_installed(run_fetch, tmp_path):
    with (tmp_path / "checksums.csv").open("a") as file:
        file.write(f"classic,d.png,{'0' * 64}\n")
    result = run_fetch()
    assert result.exit_code == 1
    assert "1 of 4 images" in result.output
    assert len(list((tmp_path / "data" / "classic").iterdir())) == 3


def test_missing_repository_is_reported_and_next_source_is_tried(run_fetch, tmp_path):
    sources = "set,repository,patterns\nclassic,owner/missing,*\nclassic,owner/images,*.png\n"
    (tmp_path / "sources.csv").write_text(sources)
    result = run_fetch()
    assert result.exit_code == 1
    assert "git failed" in result.output
    assert [path.name for path in (tmp_path / "data" / "classic").iterdir()] == ["a.png"]


def test_checksums_match_benchmark_images(find_public_data):
    for row in list(fetch._read_csv_rows("checksums.csv"))[::10]:
        assert fetch.compute_checksum(find_public_data(row["set"]) / row["file"]) == row["sha256"]
