"""MRC and CCP4 maps. mrcfile interprets the header; sections are streamed as raw planes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from mrcfile import utils
from mrcfile.dtypes import HEADER_DTYPE
from numpy.typing import NDArray

from denoise.core.axes import DEPTH, UNLABELED
from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.image import build_photo_image
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import COMPLEX_ERROR_MESSAGE, units
from denoise.io.formats.raw import create_plane_reader, write_raw_planes
from denoise.io.gzip_streams import decompress_source, open_gzip_writer
from denoise.io.identification import get_suffix
from denoise.io.model import ImageFile, Metadata, Source, WriteOptions

GZIP_LEVEL = 1
STACK_SUFFIXES = (".mrcs", ".st", ".ali")  # particles and tilt series, regardless of `ispg`
MRC_2014_VERSION = 20140  # the standard that made mode 0 signed
RGB_MODE, PACKED_MODE = 16, 101  # three bytes per pixel; two 4-bit samples per byte
COMPLEX_MODES = (3, 4)
MAX_PACKED_SAMPLE = 15
# IMOD stamps the header's spare bytes, and stores flags after the stamp.
IMOD_STAMP, IMOD_OFFSET = 1146047817, 152
IMOD_SIGNED_FLAG, IMOD_PACKED_FLAG = 1, 16


@dataclass(frozen=True)
class _Native:
    header: Any
    extended_header: bytes
    dtype: np.dtype


def read_file(source: Source) -> ImageFile[_Native]:
    source = decompress_source(source)
    header = _read_header(source)
    stored_dtype = _get_stored_dtype(header)
    outer_shape = [int(header.nz)]
    if (
        utils.spacegroup_is_volume_stack(header.ispg)
        and header.mz > 0
        and not header.nz % header.mz
    ):
        outer_shape = [int(header.nz // header.mz), int(header.mz)]
    is_stack = get_suffix(source.name) in STACK_SUFFIXES or (header.ispg == 0 and header.mz <= 1)
    axis_letters = (UNLABELED, UNLABELED if is_stack else DEPTH)[2 - len(outer_shape) :]
    shape = (int(header.ny), int(header.nx), 3 if header.mode == RGB_MODE else 1)
    image = build_photo_image(
        shape,
        SampleEncoding(stored_dtype.newbyteorder("=")),
        _create_section_reader(source, header, stored_dtype, shape),
        plane_axes=tuple(
            axis for axis in zip(axis_letters, outer_shape, strict=True) if axis[1] > 1
        ),
        spacing=units.convert_spacing(
            _compute_voxel_size(header, "XY" if is_stack else "XYZ"), "angstrom"
        ),
    )
    extended_header = source.read_array(
        header.nbytes, np.dtype("uint8"), (int(header.nsymbt),)
    ).tobytes()
    fields = ("origin", "nxstart", "nystart", "nzstart", "cellb", "mapc", "mapr", "maps", "ispg")
    return ImageFile(
        images=[image],
        metadata=Metadata(header={field: str(header[field]) for field in fields}),
        native=_Native(header, extended_header, image.encoding.dtype),
        native_only_metadata=["the rest of the MRC header"],
    )


def write_file(file: BinaryIO, contents: ImageFile[_Native], options: WriteOptions) -> None:
    (image,), native = contents.images, contents.require_native()
    header = native.header.copy()
    if image.encoding.dtype != native.dtype:
        if header.mode == RGB_MODE:
            raise DenoiseError("MRC holds colour in 8 bits only; write .tif")
        header.mode = utils.mode_from_dtype(image.encoding.dtype)
    if header.map != b"MAP ":
        header.map = b"MAP "
        header.machst = utils.machine_stamp_from_byte_order(header.mode.dtype.byteorder)
    if 0 <= header.nlabl < len(header.label):
        header.label[header.nlabl] = options.history.encode()[:80]
        header.nlabl += 1
    statistics, is_packed = [], header.mode == PACKED_MODE
    height, width, _ = image.plane_shape
    plane_bytes = height * ((width + 1) // 2) if is_packed else image.plane_bytes

    def iter_planes() -> Iterator[NDArray]:
        for plane in map(image.read, range(image.plane_count)):
            if is_packed:
                plane = np.minimum(plane, MAX_PACKED_SAMPLE)
            values = plane.astype(np.float32, copy=False)
            with np.errstate(invalid="ignore", over="ignore"):
                statistics.append((values.min(), values.max(), values.mean(), values.var()))
            yield _pack_samples(plane) if is_packed else plane

    stored_dtype = image.encoding.dtype.newbyteorder(header.mode.dtype.byteorder)
    with open_gzip_writer(file, options.name, compression_level=GZIP_LEVEL) as stream:
        stream.write(header.tobytes() + native.extended_header)
        write_raw_planes(
            stream, iter_planes(), stored_dtype, byte_count=image.plane_count * plane_bytes
        )
        minima, maxima, means, variances = np.array(statistics, float).T
        header.dmin, header.dmax, header.dmean = minima.min(), maxima.max(), means.mean()
        header.rms = np.sqrt(variances.mean() + means.var())
        stream.seek(0)
        stream.write(header.tobytes())


def _read_header(source: Source) -> Any:
    """Read the header in the byte order that gives valid fields; many programs omit `machst`."""
    data = source.read_array(0, np.dtype("uint8"), (HEADER_DTYPE.itemsize,))
    for byte_order in "<>":
        header = data.view(HEADER_DTYPE.newbyteorder(byte_order)).reshape(()).view(np.recarray)
        sizes = (header.nx, header.ny, header.nz)
        if (
            0 <= header.mode <= PACKED_MODE
            and min(*sizes, header.nsymbt + 1) > 0
            and np.prod(sizes, dtype=float) / 2 <= source.path.stat().st_size
        ):
            return header
    raise EOFError("the header has an invalid mode, or nx × ny × nz exceeds the file size")


def _get_stored_dtype(header: Any) -> np.dtype:
    if header.mode in COMPLEX_MODES:
        raise DenoiseError(COMPLEX_ERROR_MESSAGE)
    if header.mode in (RGB_MODE, PACKED_MODE) or (header.mode == 0 and _has_unsigned_bytes(header)):
        return np.dtype("uint8")
    return utils.data_dtype_from_header(header)


def _has_unsigned_bytes(header: Any) -> bool:
    """Return whether mode 0 is unsigned, from IMOD's flag or else, as IMOD does, the statistics."""
    stamp, flags = np.frombuffer(header.tobytes(), header.mode.dtype, 2, IMOD_OFFSET)
    if stamp == IMOD_STAMP:
        if flags & IMOD_PACKED_FLAG:
            raise NotImplementedError("4-bit samples packed in mode 0; convert it to mode 101")
        return not flags & IMOD_SIGNED_FLAG
    if header.dmax >= 128:
        return bool(header.dmax - 128 >= -header.dmin)
    is_mrc_2014 = header.nversion // 10 == MRC_2014_VERSION // 10
    return bool(0 <= header.dmin <= header.dmax and not is_mrc_2014)


def _create_section_reader(
    source: Source, header: Any, dtype: np.dtype, shape: tuple[int, int, int]
) -> Callable[[int], NDArray]:
    (height, width, _), is_packed = shape, header.mode == PACKED_MODE
    read_stored_plane = create_plane_reader(
        source,
        header.nbytes + int(header.nsymbt),
        dtype,
        (height, (width + 1) // 2, 1) if is_packed else shape,
        plane_count=int(header.nz),
    )

    def read_packed_plane(plane_index: int) -> NDArray:
        pairs = read_stored_plane(plane_index)
        samples = np.dstack([pairs & MAX_PACKED_SAMPLE, pairs >> 4]).reshape(height, -1, 1)
        return np.ascontiguousarray(samples[:, :width])

    return read_packed_plane if is_packed else read_stored_plane


def _pack_samples(plane: NDArray) -> NDArray:
    """Pack each pair of 4-bit samples into a byte, low bits first. Rows end on a byte boundary."""
    pairs = plane[:, ::2].copy()
    pairs[:, : plane.shape[1] // 2] |= plane[:, 1::2] << 4
    return pairs


def _compute_voxel_size(header: Any, axes: str) -> dict[str, float]:
    """Return the column, row and section spacing in ångströms, mapped from the cell axes."""
    cell = zip(header.cella.item(), (header.mx, header.my, header.mz), strict=True)
    steps = [length / sample_count if sample_count else 0 for length, sample_count in cell]
    axis_order = [int(header.mapc), int(header.mapr), int(header.maps)]
    axis_order = axis_order if sorted(axis_order) == [1, 2, 3] else [1, 2, 3]
    return {axis: steps[cell_axis - 1] for axis, cell_axis in zip(axes, axis_order, strict=False)}


ADAPTER = FormatAdapter[_Native](read_file=read_file, write_file=write_file)
