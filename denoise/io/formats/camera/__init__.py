"""Camera raw files. LibRaw decodes the vendor formats, and every result is written as a DNG."""

from denoise.io.adapter import FormatAdapter
from denoise.io.formats.camera.raw_image import RawImage
from denoise.io.formats.camera.reader import read_file
from denoise.io.formats.camera.writer import write_file

ADAPTER = FormatAdapter[RawImage](read_file=read_file, write_file=write_file)
