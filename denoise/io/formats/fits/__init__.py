"""FITS: extensions, cubes, scaled and tile-compressed images, and gzipped files.

astropy parses the headers and decompresses tiles. Images and their errors are streamed one plane
at a time, and every other header-data unit (HDU) is copied byte for byte.
"""

from denoise.io.adapter import FormatAdapter
from denoise.io.formats.fits.reader import NativeFits, read_file
from denoise.io.formats.fits.writer import write_file

ADAPTER = FormatAdapter[NativeFits](read_file=read_file, write_file=write_file)
