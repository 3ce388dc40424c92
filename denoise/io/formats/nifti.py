"""NIfTI-1, NIfTI-2 and Analyze. nibabel handles the header; slices are streamed as raw planes."""

import re
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import nibabel
import numpy as np
from nibabel.nifti1 import Nifti1Extension
from numpy.typing import NDArray

from denoise.core.axes import BANDS, CHANNEL, DEPTH, TIME, UNLABELED
from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.core.image import Image, build_photo_image
from denoise.io.adapter import FormatAdapter
from denoise.io.formats import units
from denoise.io.formats.raw import create_plane_reader, write_raw_planes
from denoise.io.gzip_streams import decompress_source, open_gzip_writer
from denoise.io.header_pairs import find_header_pair, make_pair_sidecars
from denoise.io.identification import split_name
from denoise.io.model import ImageFile, Metadata, Source, WriteOptions

GZIP_LEVEL = 1  # nibabel's default; a higher level gains little on noisy data
# Labels, displacements, mesh points and triangles, node indices, and FSL's warp fields.
NON_IMAGE_INTENTS = (1002, 1003, 1006, 1008, 1009, 2002, *range(2006, 2010))
BIDS_LABEL_PATTERN = r"(sub|tpl)-.*_(dseg|mask)"
CIFTI_INTENTS = range(3000, 3100)
PAIR_HEADER_CLASSES = {  # the .hdr header class for each .nii header class
    nibabel.Nifti1Header: nibabel.nifti1.Nifti1PairHeader,
    nibabel.Nifti2Header: nibabel.nifti2.Nifti2PairHeader,
}
SPECTRAL_UNITS = ("hz", "ppm", "rads")


@dataclass(frozen=True)
class _Native:
    header: Any
    encoding: SampleEncoding


def read_file(source: Source) -> ImageFile[_Native]:
    pair = find_header_pair(source.path)
    data_source = replace(source, path=pair.data_path) if pair else decompress_source(source)
    header, offset = _read_header(
        replace(source, path=pair.header_path) if pair else data_source, is_pair=bool(pair)
    )
    stored_dtype = header.get_data_dtype()
    if stored_dtype.itemsize > 16:
        raise NotImplementedError(f"samples of type {stored_dtype}")
    is_bids_label = re.fullmatch(BIDS_LABEL_PATTERN, split_name(source.name)[0])
    has_other_intent = header["intent_code"] in (*NON_IMAGE_INTENTS, *CIFTI_INTENTS)
    if (is_bids_label or has_other_intent) and not source.is_mask:
        raise DenoiseError(
            "this NIfTI file holds labels, displacements or surface data, not an intensity image"
        )
    if min(header.get_data_shape()) < 1:
        raise ValueError(f"the header declares the shape {header.get_data_shape()}")
    width, height, *outer_shape = (*header.get_data_shape(), 1)[: max(2, header["dim"][0])]
    shape = (height, width, len(stored_dtype.names or "."))  # RGB is a structured dtype
    stored_dtype = stored_dtype[0] if stored_dtype.names else stored_dtype
    slope, intercept = header.get_slope_inter() if shape[2] == 1 else (None, None)
    encoding = SampleEncoding(stored_dtype.newbyteorder("="), slope or 1, intercept or 0)
    if is_complex := stored_dtype.kind == "c":
        shape, stored_dtype = (height, width, 2), np.empty(0, stored_dtype).real.dtype
        encoding = SampleEncoding(stored_dtype.newbyteorder("="))
    length_unit, time_unit = header.get_xyzt_units()
    fourth_axis = BANDS if time_unit in SPECTRAL_UNITS else TIME
    if source.path.with_name(split_name(source.name)[0] + ".bval").is_file():
        fourth_axis = UNLABELED  # diffusion directions
    axis_letters = (DEPTH, fourth_axis, CHANNEL, UNLABELED, UNLABELED)
    steps = dict(zip("XYZT", header.get_zooms(), strict=False))
    time_steps = {fourth_axis: steps.pop(TIME, None)}
    image = build_photo_image(
        shape,
        encoding,
        create_plane_reader(
            data_source, offset, stored_dtype, shape, plane_count=prod(outer_shape)
        ),
        plane_axes=tuple(
            axis for axis in zip(axis_letters, outer_shape, strict=False) if axis[1] > 1
        )[::-1],
        is_scan=True,
        spacing=units.convert_spacing(steps, "mm" if length_unit == "unknown" else length_unit)
        + units.convert_spacing(time_steps, time_unit),
    )
    if is_complex:
        image = _apply_complex_scaling(replace(image, alpha_index=None, is_complex=True), header)
    return ImageFile(
        images=[image],
        metadata=Metadata(header={"affine": str(header.get_best_affine().tolist())}),
        native=_Native(header, encoding),
        sidecars=make_pair_sidecars(pair),
        native_only_metadata=["the rest of the NIfTI header"],
    )


def _apply_complex_scaling(image: Image, header: Any) -> Image:
    """Return `image` in physical units. NIfTI's slope and intercept apply to each part."""
    slope, intercept = header.get_slope_inter()
    if (slope or 1, intercept or 0) == (1, 0):
        return image
    return replace(image, read=lambda plane_index: image.read(plane_index) * slope + intercept)


def write_file(file: BinaryIO, contents: ImageFile[_Native], options: WriteOptions) -> None:
    (image,), native = contents.images, contents.require_native()
    header = native.header.copy()
    if image.encoding != native.encoding:
        if image.plane_shape[2] > 1 and not image.is_complex:
            raise DenoiseError("NIfTI holds colour in 8 bits only; write .tif")
        header.set_data_dtype(
            np.result_type(image.encoding.dtype, *[np.complex64] * image.is_complex)
        )
    header.set_slope_inter(image.encoding.scale, image.encoding.zero)
    header.extensions.append(Nifti1Extension("comment", options.history.encode()))
    header["magic"], header["vox_offset"] = header.single_magic, 0  # `write_to` computes it
    stored_dtype = image.encoding.dtype.newbyteorder(header.endianness)
    with open_gzip_writer(file, options.name, compression_level=GZIP_LEVEL) as stream:
        header.write_to(stream)
        stream.seek(header.get_data_offset())
        planes = map(image.read, range(image.plane_count))
        write_raw_planes(
            stream, planes, stored_dtype, byte_count=image.plane_count * image.plane_bytes
        )


def _read_header(source: Source, *, is_pair: bool) -> tuple[Any, int]:
    """Return the header as a single-file NIfTI header, and the byte offset of the pixels."""
    with source.path.open("rb") as file:
        leading_bytes = file.read(nibabel.Nifti2Header.sizeof_hdr)
        file.seek(0)
        for header_class in PAIR_HEADER_CLASSES:
            if header_class.may_contain_header(leading_bytes):
                header = (
                    PAIR_HEADER_CLASSES[header_class] if is_pair else header_class
                ).from_fileobj(file)
                single_file_header = header_class(
                    header.binaryblock, header.endianness, False, header.extensions
                )
                return single_file_header, header.get_data_offset()
        analyze_header = nibabel.Spm2AnalyzeHeader.from_fileobj(file)
    header = nibabel.Nifti1Header.from_header(analyze_header)
    header.set_slope_inter(*analyze_header.get_slope_inter())
    header.set_sform(_read_analyze_affine(source.path, analyze_header), "aligned")
    return header, analyze_header.get_data_offset()


def _read_analyze_affine(header_path: Path, header: Any) -> NDArray:
    """Return the voxel-to-world affine, which SPM's .mat file overrides if there is one."""
    matrix_path = _find_spm_matrix(header_path)
    if matrix_path is None:
        return header.get_best_affine()
    image_class = nibabel.Spm2AnalyzeImage
    paths = {"header": header_path, "image": header_path, "mat": matrix_path}  # no pixel is read
    file_map = image_class.make_file_map({role: str(path) for role, path in paths.items()})
    try:
        return image_class.from_file_map(file_map).affine
    except Exception as error:  # SciPy raises many types for a file that is not MATLAB's
        raise DenoiseError(
            f"{matrix_path.name} should hold the image's orientation, but is not an SPM matrix "
            "file; restore it, or remove it to use the header's orientation"
        ) from error


def _find_spm_matrix(path: Path) -> Path | None:
    return next(filter(Path.is_file, map(path.with_suffix, (".mat", ".MAT"))), None)


ADAPTER = FormatAdapter[_Native](read_file=read_file, write_file=write_file)
