"""Netpbm formats: sample values, headers and row order."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from denoise import DenoiseError


@pytest.mark.parametrize(
    ("input_bytes", "expected_tail"),
    [
        (
            b"P5 #a\n2 1 4095\n\x00\x01\x0f\xfa",
            b"2 1\n4095\n\x00\x15\x0f\xff",
        ),
        (b"P3\n1 1\n# b\n99\n1 2\n\t90\n", b"P3\n# b\n# test history\n1 1\n99\n21\n22\n99\n"),
        (b"P6 1 1 65535 \x01\x00\x02\x00\x03\x00", b"65535\n\x01\x14\x02\x14\x03\x14"),
        (b"P5 1 1 255\n\nP5 1 1 255\n#", b"255\n\x1eP5\n# test history\n1 1\n255\n7"),
        (
            b"P7\nWIDTH 1\nHEIGHT 1\nDEPTH 2\nMAXVAL 255\n"
            b"TUPLTYPE GRAYSCALE_ALPHA\nENDHDR\n\x01\x02",
            b"TUPLTYPE GRAYSCALE_ALPHA\nENDHDR\n\x15\x02",
        ),
    ],
)
def test_values_are_never_rescaled(tmp_path, rewrite_file, input_bytes, expected_tail):
    (tmp_path / "a").write_bytes(input_bytes)
    output_path = rewrite_file(tmp_path / "a", change=lambda values: values + 20).destination
    assert output_path.read_bytes().endswith(expected_tail)


@pytest.mark.parametrize("sample", [b"300", b"-1"])
def test_out_of_range_ascii_sample_is_rejected(tmp_path, read_channel_groups, sample):
    (tmp_path / "a.pgm").write_bytes(b"P2 2 1 255 7 " + sample)
    with pytest.raises(DenoiseError, match="outside 0 to 255"):
        read_channel_groups(tmp_path / "a.pgm")


def test_pfm_rows_are_read_bottom_up(tmp_path, read_channel_groups):
    (tmp_path / "a.pfm").write_bytes(b"Pf\n1 2\n1.0\n" + np.array([1, 2], ">f4").tobytes())
    assert_array_equal(read_channel_groups(tmp_path / "a.pfm")[0].ravel(), [2, 1])
