"""HDF5, NeXus and NetCDF-4, through h5py. The file is copied, and one dataset is replaced."""

from denoise.io.adapter import FormatAdapter
from denoise.io.formats.hdf5.reader import Selection, read_file
from denoise.io.formats.hdf5.writer import write_file

ADAPTER = FormatAdapter[Selection](read_file=read_file, write_file=write_file)
