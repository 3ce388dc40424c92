"""Image file I/O: read a file's images, and write results with all other content preserved.

    with open_file("cells.tif") as file:
        output = plan_output(file, "clean.tif")
        results = [denoise_image(*pair) for pair in zip(file.images, output.encodings)]
        write_output(output, results, history="denoised")

The path "-" is standard input or output. Error messages omit the input's name, which the caller
adds.
"""

from denoise.io.atomic import check_destination, open_atomic_file
from denoise.io.formats import DTYPES
from denoise.io.identification import is_image, split_name
from denoise.io.naming import get_default_output_name, has_image_suffix
from denoise.io.output_plan import OutputPlan
from denoise.io.planning import plan_auxiliary_output, plan_output
from denoise.io.reading import OpenFile, open_file
from denoise.io.writing import stage_output, write_output

__all__ = [
    "DTYPES",
    "OpenFile",
    "OutputPlan",
    "check_destination",
    "get_default_output_name",
    "has_image_suffix",
    "is_image",
    "open_atomic_file",
    "open_file",
    "plan_auxiliary_output",
    "plan_output",
    "split_name",
    "stage_output",
    "write_output",
]
