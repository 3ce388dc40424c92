"""Rewrite each instance with new pixel data and new UIDs, and mark it as derived."""

import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pydicom
from pydicom import Dataset, uid

from denoise.core.encoding import SampleEncoding
from denoise.core.errors import DenoiseError
from denoise.io.formats.dicom.instances import DEFER_SIZE_BYTES, Instance, Slice
from denoise.io.formats.dicom.reader import Volume
from denoise.io.formats.dicom.sample_references import (
    STALE_KEYWORDS,
    iter_elements,
    update_sample_references,
)
from denoise.io.formats.valid_samples import avoid_reserved_range
from denoise.io.model import ImageFile, WriteOptions

PALETTE_TAGS = slice(0x00281101, 0x00281224)
LOSSY_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless)
SERIES_NUMBER_OFFSET = 1000  # added to the series number, so that viewers list it separately
DESCRIPTION_SUFFIX = " denoised"
type OutputOpener = Callable[[Instance], AbstractContextManager[BinaryIO]]


def write_file(file: BinaryIO, contents: ImageFile[list[Volume]], options: WriteOptions) -> None:
    _write_series(lambda _: nullcontext(file), contents, options)


def write_directory(
    output_directory: Path, contents: ImageFile[list[Volume]], options: WriteOptions
) -> None:
    _write_series(
        lambda instance: (output_directory / instance.path.name).open("xb"), contents, options
    )


def _write_series(
    open_output: OutputOpener, contents: ImageFile[list[Volume]], options: WriteOptions
) -> None:
    output_uids: dict[str, str] = defaultdict(lambda: uid.generate_uid(None))
    for volume, image in zip(contents.require_native(), contents.images, strict=True):
        is_reencoded = image.encoding != volume.encoding
        with tempfile.TemporaryFile() as pixel_file:
            for plane_index, dicom_slice in enumerate(volume.slices):
                plane, instance = image.read(plane_index), dicom_slice.instance
                encoding = image.encoding if is_reencoded else dicom_slice.encoding
                if image.encoding != encoding:
                    plane = encoding.encode(plane)
                if encoding.dtype.kind == "i" and encoding.maximum:
                    plane = np.maximum(plane, -encoding.maximum - 1)
                if padding_range := _get_padding_range(dicom_slice, encoding):
                    is_padding = image.read_mask and image.read_mask(plane_index)
                    if is_padding is not None:
                        plane = avoid_reserved_range(plane, is_padding, padding_range, encoding)
                byte_order: Any = "<" if instance.transfer_syntax.is_little_endian else ">"
                pixel_file.seek(dicom_slice.frame_index * plane.nbytes)
                pixel_file.write(
                    np.ascontiguousarray(plane, plane.dtype.newbyteorder(byte_order)).data
                )
                if instance.frame_count > 1 and plane_index + 1 < image.plane_count:
                    continue  # a multi-frame file is written after its last frame
                pixel_file.seek(instance.frame_count * plane.nbytes)
                pixel_file.write(bytes(pixel_file.tell() % 2))  # DICOM values have an even length
                pixel_file.seek(0)
                dataset = _build_derived_dataset(instance, output_uids, options.history)
                _set_pixel_attributes(dataset, dicom_slice, encoding if is_reencoded else None)
                dataset.add_new("PixelData", "OB" if plane.itemsize == 1 else "OW", pixel_file)
                with open_output(instance) as file:
                    dataset.save_as(file, enforce_file_format=True)


def _build_derived_dataset(
    instance: Instance, output_uids: dict[str, str], history: str
) -> Dataset:
    """Return the dataset of `instance` without pixel data, as derived (PS3.3, C.7.6.1.1.2).

    `output_uids` maps each UID that input instances share to the one that the outputs share.
    """
    dataset = pydicom.dcmread(instance.path, defer_size=DEFER_SIZE_BYTES, force=True)
    for keyword in STALE_KEYWORDS:
        dataset.pop(keyword, None)
    list(dataset.iterall())  # decodes each element, in case the file misstates its encoding
    source_reference = Dataset()
    source_reference.ReferencedSOPClassUID = dataset.SOPClassUID
    source_reference.ReferencedSOPInstanceUID = dataset.SOPInstanceUID
    dataset.SourceImageSequence = [source_reference]
    dataset.DerivationDescription = history
    dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = uid.generate_uid(None)
    dataset.SeriesInstanceUID = output_uids[dataset.get("SeriesInstanceUID", "")]
    for keyword in ("ConcatenationUID", "SOPInstanceUIDOfConcatenationSource"):
        if dataset.get(keyword):
            dataset[keyword].value = output_uids[dataset[keyword].value]
    dataset.SeriesNumber = (int(dataset.get("SeriesNumber") or 0) + SERIES_NUMBER_OFFSET) % 2**31
    description = str(dataset.get("SeriesDescription") or "")[: 64 - len(DESCRIPTION_SUFFIX)]
    dataset.SeriesDescription = (description + DESCRIPTION_SUFFIX).strip()
    dataset.ImageType = dataset.get("ImageType") or ["DERIVED", "SECONDARY"]
    for element in (dataset["ImageType"], *iter_elements(dataset, "FrameType")):
        element.value = ["DERIVED", *(element.value[1:] if element.VM > 1 else ["SECONDARY"])]
    if instance.transfer_syntax in LOSSY_SYNTAXES:
        dataset.LossyImageCompression = "01"
    is_uncompressed = not (
        instance.transfer_syntax.is_compressed or instance.transfer_syntax.is_deflated
    )
    dataset.file_meta.TransferSyntaxUID = (
        instance.transfer_syntax if is_uncompressed else uid.ExplicitVRLittleEndian
    )
    dataset.preamble = bytes(128)  # the input's may be a TIFF header with pixel offsets
    return dataset


def _get_padding_range(dicom_slice: Slice, encoding: SampleEncoding) -> tuple[int, int] | None:
    """Return the padding range of `dicom_slice`, or None if `encoding` has another scale."""
    old_encoding = dicom_slice.encoding
    is_scale_kept = (encoding.scale, encoding.zero) == (old_encoding.scale, old_encoding.zero)
    return dicom_slice.instance.padding_range if is_scale_kept else None


def _set_pixel_attributes(
    dataset: Dataset, dicom_slice: Slice, encoding: SampleEncoding | None
) -> None:
    """Set the pixel attributes of `dataset`: RGB for colour, and `encoding` unless None."""
    instance = dicom_slice.instance
    if instance.shape[2] == 3:
        dataset.PhotometricInterpretation, dataset.PlanarConfiguration = "RGB", 0
        dataset.SamplesPerPixel = 3
        if encoding is not None:
            raise DenoiseError("can't change the sample type of colour DICOM; write .tif")
    if instance.has_palette:
        del dataset[PALETTE_TAGS]
        encoding = instance.encoding
    if encoding is None:
        return
    if "ModalityLUTSequence" in dataset and encoding.is_scaled:
        raise DenoiseError("can't rescale samples that have a ModalityLUTSequence; write .tif")
    dataset.BitsAllocated = dataset.BitsStored = 8 * encoding.dtype.itemsize
    dataset.HighBit = dataset.BitsStored - 1
    dataset.PixelRepresentation = int(encoding.dtype.kind == "i")
    update_sample_references(
        dataset, dicom_slice.encoding, encoding, _get_padding_range(dicom_slice, encoding)
    )
