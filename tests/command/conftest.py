import json
import sys
from pathlib import Path
from types import SimpleNamespace

import imagecodecs
import numpy as np
import pytest
import tifffile

from denoise_cli.main import invoke_cli


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_cli(capsys):
    """Run the command in this process. A string is split at spaces; a list is used unchanged."""

    def run_command(arguments):
        status = invoke_cli(arguments.split() if isinstance(arguments, str) else arguments)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run_command


@pytest.fixture
def run_json(run_cli):
    """Run the command with --json, check its exit status, and parse its lines strictly."""

    def run_and_parse(arguments, status=0):
        result = run_cli(
            [*(arguments.split() if isinstance(arguments, str) else arguments), "--json"]
        )
        assert result.status == status, result.err
        return [json.loads(line, parse_constant=pytest.fail) for line in result.out.splitlines()]

    return run_and_parse


@pytest.fixture(scope="session")
def program_argv():
    """The argument list that starts the command as a subprocess."""
    return [sys.executable, "-c", "from denoise_cli.main import main; main()"]


@pytest.fixture(scope="session")
def images():
    """Functions that make, save and load test images, independently of the package's I/O."""

    def make_scene(height=64, width=80):
        y, x = np.mgrid[:height, :width]
        return 110 + 40 * np.sin(x / 15) * np.cos(y / 11) + 50.0 * (x // 32 % 2)

    def save_image(path, pixels, **options):
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".png":
            path.write_bytes(imagecodecs.png_encode(pixels))
        else:
            tifffile.imwrite(path, pixels, **options)
        return pixels

    def save_noisy(path, seed=0, shape=(64, 80)):
        """Save the scene in 8 bits, with noise of σ = 10."""
        noise = 10 * np.random.default_rng(seed).standard_normal(shape)
        return save_image(path, np.rint(make_scene(*shape) + noise).clip(0, 255).astype(np.uint8))

    def save_clean(path, shape=(64, 80)):
        return save_image(path, np.rint(make_scene(*shape)).astype(np.uint8))

    def load_image(path):
        if str(path).endswith(".tif"):
            return tifffile.imread(path)
        return imagecodecs.imread(Path(path).read_bytes())

    return SimpleNamespace(
        make_scene=make_scene,
        save=save_image,
        save_noisy=save_noisy,
        save_clean=save_clean,
        load=load_image,
    )


@pytest.fixture
def snapshot_files(tmp_path):
    """Return the content of every file under the working directory, by relative path."""
    return lambda: {
        path.relative_to(tmp_path).as_posix(): path.read_bytes()
        for path in tmp_path.rglob("*")
        if path.is_file()
    }
