import doctest
from pathlib import Path

import pytest


@pytest.mark.parametrize("file_name", ["raphan-simoncelli.md", "hirakawa.md"])
def test_paper_documentation_doctests_pass(file_name):
    page_path = Path(__file__).parents[2] / "docs" / file_name
    failure_count, example_count = doctest.testfile(
        str(page_path), module_relative=False, encoding="utf-8"
    )
    assert example_count > 10
    assert failure_count == 0
