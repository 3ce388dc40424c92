"""Consistency of the `FORMATS` table with the adapters that its rows name."""

import subprocess
import sys

import pytest

from denoise.io.adapter import FormatAdapter
from denoise.io.formats import DICOM, FORMATS, ZARR

DIRECTORY_FORMATS = (DICOM, ZARR)  # the formats for which `open_file` accepts a directory
PYTHON_314_MODULES = {"heic": "pi_heif", "hdf5": "h5py"}  # library by adapter module


@pytest.mark.parametrize("file_format", FORMATS, ids=lambda file_format: file_format.name)
def test_adapter_has_the_functions_that_its_row_requires(file_format):
    if library := PYTHON_314_MODULES.get(file_format.module):
        pytest.importorskip(library)
    adapter = file_format.adapter
    assert isinstance(adapter, FormatAdapter)
    assert callable(adapter.read_file)
    assert callable(adapter.write_directory) == (file_format in DIRECTORY_FORMATS)
    # A read-only row may share its adapter with a writable one, as Analyze does with NIfTI.
    is_module_writable = any(
        row.written_from != "none" for row in FORMATS if row.module == file_format.module
    )
    assert callable(adapter.write_file) == (is_module_writable and file_format is not ZARR)


def test_adapters_are_imported_lazily():
    program = "import sys, denoise.io, denoise.io.series; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {f"denoise.io.formats.{row.module}" for row in FORMATS} & set(module_names)
