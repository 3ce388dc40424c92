"""Black levels that vary by site, row and column, in generated DNG files."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from denoise import DenoiseError, io

SHAPE = (48, 64)
DELTA_TAGS = (50716, 50715)  # by row, and by column
GENERATORS = st.integers(0, 2**32).map(np.random.default_rng)
# The fixtures change directory and capture output, which examples can share.
EXAMPLE_SETTINGS = settings(
    max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def save_patterned_dng(raw_helpers, rng, signal, *, base_level=256):
    """Save `signal` plus a random pattern of black levels, and return the samples."""
    site_levels = base_level + rng.integers(0, 5, (2, 2))
    step = rng.choice([1, 0.25])
    deltas = [step * rng.integers(-6, 7, length) * (rng.random() < 0.8) for length in SHAPE]
    tags = {50713: ("H", 2, (2, 2)), 50714: raw_helpers.make_rational_tag(site_levels)}
    for tag, values in zip(DELTA_TAGS, deltas, strict=True):
        tags[tag] = raw_helpers.make_rational_tag(values, "2i")
    black_levels = np.tile(site_levels, np.array(SHAPE) // 2) + np.add.outer(*deltas)
    samples = np.floor(signal + black_levels + rng.random(SHAPE)).clip(0, 4095).astype("uint16")
    options = rng.choice([{}, {"tile": (16, 16)}, {"compression": "zlib"}, {"byteorder": ">"}])
    return raw_helpers.save_dng("a.dng", samples, tags=tags, **options)


@EXAMPLE_SETTINGS
@given(rng=GENERATORS)
def test_smooth_result_has_no_pattern_above_its_black_levels(raw_helpers, rng):
    save_patterned_dng(raw_helpers, rng, 100)
    with io.open_file(Path("a.dng")) as file:
        output = io.plan_output(file, Path("b.dng"), force=True)
        (image,), (encoding,) = file.images, output.encodings
        assert np.abs(image.read(0) - image.sensor.black_level - 100).max() < 1
        result = encoding.encode(np.full(image.plane_shape, image.sensor.black_level + 100))
        io.write_output(output, [image.with_encoding(encoding, lambda _: result)], history="")
    samples, tags = raw_helpers.load_dng("b.dng")
    deltas = [np.divide(tags[tag][::2], tags[tag][1::2]) for tag in DELTA_TAGS]
    black_levels = np.tile(np.reshape(tags[50714], (2, 2)), np.array(SHAPE) // 2)
    assert_array_equal(samples - black_levels - np.add.outer(*deltas), 16 * 100)


@EXAMPLE_SETTINGS
@given(rng=GENERATORS, base_level=st.sampled_from([0, 256]))
def test_samples_are_exact_at_strength_zero(raw_helpers, run_command, rng, base_level):
    signal = rng.choice([-256, 0, 1000, 3835, 4090], SHAPE) + rng.normal(0, 4, SHAPE)
    samples = save_patterned_dng(raw_helpers, rng, signal, base_level=base_level)
    run_command("a.dng -o b.dng -f --sigma 3 --strength 0")
    assert_array_equal(raw_helpers.load_dng("b.dng")[0], 16 * samples)


@EXAMPLE_SETTINGS
@given(rng=GENERATORS)
def test_truncation_at_any_offset_is_refused(raw_helpers, rng):
    save_patterned_dng(raw_helpers, rng, 100)
    data = Path("a.dng").read_bytes()
    for size in (*rng.integers(len(data), size=4), len(data) - 1):
        Path("a.dng").write_bytes(data[:size])
        with pytest.raises(DenoiseError):
            io.open_file(Path("a.dng"))


@pytest.mark.parametrize("options", [{}, {"bitspersample": 12}, {"compression": "zlib"}])
def test_strip_shorter_than_the_declared_size_is_refused(raw_helpers, options):
    raw_helpers.save_dng("a.dng", raw_helpers.make_flat_mosaic(), rowsperstrip=144, **options)
    with tifffile.TiffFile("a.dng", mode="r+") as tiff:
        for name in ("ImageLength", "RowsPerStrip"):
            tiff.pages[0].tags[name].overwrite(200)
    with pytest.raises(DenoiseError, match="truncated or damaged"):
        io.open_file(Path("a.dng"))


def test_wrong_delta_count_is_refused(raw_helpers):
    tags = {50716: raw_helpers.make_rational_tag([1, 2], "2i")}
    raw_helpers.save_dng("a.dng", raw_helpers.make_flat_mosaic(), tags=tags)
    with pytest.raises(DenoiseError, match="BlackLevelDeltaV"):
        io.open_file(Path("a.dng"))
