"""TIFF and its variants: ImageJ, OME, BigTIFF and GeoTIFF. tifffile encodes and decodes pixels.

Each page is rewritten with its original tags, which preserves a variant's metadata without parsing
it.
"""

from denoise.io.adapter import FormatAdapter
from denoise.io.formats.tiff.reader import NativeTiff, read_file
from denoise.io.formats.tiff.writer import write_file

ADAPTER = FormatAdapter[NativeTiff](read_file=read_file, write_file=write_file)
