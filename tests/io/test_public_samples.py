"""Round trips of the public sample files, with metadata verified by ExifTool."""

import re
import shutil

import numpy as np

from denoise import DenoiseError

# Tags that describe the encoding or a preview, and so may change with the pixels.
VOLATILE_TAG_PATTERN = re.compile(
    r"SourceFile|^(Composite|ExifTool|ZIP|GIF|Adobe|MPImage\d|IFD[1-9]\d*):|Strip|Tile|Preview"
    r"|Thumbnail|Layer|Transparency|Palette|ColorMap|ColorType|Bit|Sample|Photometric|Compression"
    r"|Predictor|FillOrder|Planar|Interlace|JPEGTables|ReferenceBlack|SubSampling"
    r"|Checksum|Datasum|FITS:History|PNG:ModifyDate"
)


def test_sample_files_preserve_pixels_and_metadata(
    find_public_data, tmp_path, rewrite_file, read_channel_groups, run_exiftool
):
    sample_paths = [path for path in find_public_data("formats").iterdir() if path.suffix != ".md"]
    path_pairs, error_messages = [], []
    for sample_path in sorted(path for path in sample_paths if path.stat().st_size < 200_000):
        source = shutil.copyfile(sample_path, tmp_path / sample_path.name)
        try:
            output = rewrite_file(source)
        except DenoiseError as error:
            error_messages.append(str(error))
            continue
        for input_group, output_group in zip(
            read_channel_groups(source), read_channel_groups(output.destination), strict=True
        ):
            if output.file.lossy:  # a flipped image would differ by tens of sample units
                assert np.nanmean(np.abs(output_group - input_group.astype(float))) < 2.5, (
                    sample_path.name
                )
            else:
                np.testing.assert_array_equal(output_group, input_group, err_msg=sample_path.name)
        if sample_path.suffix not in (".gif", ".ppm"):  # GIF changes format; PPM's comment changes
            path_pairs.append((source, output.destination))
    assert len(error_messages) == 2
    assert all("1-bit" in message for message in error_messages)
    for input_tags, output_tags in zip(
        *(run_exiftool(*paths) for paths in zip(*path_pairs, strict=True)), strict=True
    ):
        expected_tags = {
            tag: value for tag, value in input_tags.items() if not VOLATILE_TAG_PATTERN.search(tag)
        }
        assert {tag: output_tags.get(tag) for tag in expected_tags} == expected_tags, input_tags[
            "SourceFile"
        ]
