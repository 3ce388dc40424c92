"""The version number, the pinned requirements and the libraries that Python 3.15 lacks."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image

from denoise import DenoiseError, __version__, io
from denoise_cli.main import invoke_cli

ROOT = Path(__file__).parents[2]


def test_version_is_in_the_json_and_the_history(tmp_path, capsys):
    pixels = np.random.default_rng(0).integers(90, 110, (32, 32), dtype="uint8")
    imagecodecs.imwrite(tmp_path / "a.png", pixels)
    assert invoke_cli([str(tmp_path / "a.png"), "--sigma", "5", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["version"] == __version__
    with Image.open(tmp_path / "a_denoised.png") as image:
        assert f"priorfree-denoise {__version__}:" in image.info["History"]


def test_citation_and_changelog_name_the_version():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text())
    assert citation["version"] == __version__
    assert f"\n## {__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_pins_satisfy_the_declared_requirements_and_have_no_urls():
    text = (ROOT / "requirements-dev.txt").read_text()
    assert "://" not in text
    pins = [Requirement(line) for line in text.splitlines() if not line.startswith("#")]
    versions = {pin.name: next(iter(pin.specifier)).version for pin in pins}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            if requirement.name != project["name"]:
                assert versions[canonicalize_name(requirement.name)] in requirement.specifier


@pytest.mark.parametrize(
    ("module", "adapter", "signature", "library"),
    [
        ("pi_heif", "heic", b"\0\0\0\x18ftypheic", "pi-heif"),
        ("h5py", "hdf5", b"\x89HDF\r\n\x1a\n", "h5py"),
    ],
)
def test_library_without_a_build_is_explained(
    tmp_path, monkeypatch, module, adapter, signature, library
):
    monkeypatch.setitem(sys.modules, module, None)
    for name in list(sys.modules):  # a cached submodule would not import the library again
        if f"{name}.".startswith(f"denoise.io.formats.{adapter}."):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "version_info", (3, 15, 0))
    (tmp_path / "a").write_bytes(signature)
    with pytest.raises(DenoiseError, match=f"needs {library}, .* with Python 3.14"):
        io.open_file(tmp_path / "a")


def test_other_formats_import_without_pi_heif_and_h5py():
    program = """
import sys
sys.modules.update(pi_heif=None, h5py=None)
from denoise.io.formats import FORMATS
print(len([entry.adapter for entry in FORMATS if entry.name not in ("HEIC", "HDF5")]))
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) > 30
