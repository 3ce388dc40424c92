"""Generated scientific files keep their values and geometry, and are refused if truncated."""

from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import mrcfile
import nibabel
import numpy as np
import OpenEXR
import pydicom
import pytest
import xarray
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import Dataset, uid
from spectral.io import envi

from denoise import DenoiseError
from denoise.io.formats import DTYPES
from denoise_cli.main import invoke_cli

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning",
    "ignore::DeprecationWarning",
    "ignore:Failed to open Zarr store with consolidated",
)
SHAPE = (3, 9, 11)


def make_samples(rng, dtype):
    """Return samples in a random part of the range of `dtype`, and never below -99 or 1."""
    dtype = np.dtype(dtype)
    low = -99 if dtype.kind != "u" and rng.random() < 0.5 else 1
    high = min(rng.choice([100, 250, 30_000]), 10**6 if dtype.kind == "f" else np.iinfo(dtype).max)
    return rng.uniform(low, high, SHAPE).astype(dtype)


def choose_item(rng, *items):
    return items[rng.integers(len(items))]


def write_nifti(directory, rng):
    samples = make_samples(rng, choose_item(rng, "u1", "i1", "i2", "u2", "i4", "f4", "f8"))
    image_class = choose_item(rng, nibabel.Nifti1Image, nibabel.Nifti2Image)
    header = image_class.header_class(endianness=choose_item(rng, "<", ">"))
    affine = nibabel.affines.from_matvec(np.diag([-2.0, 3, 4])[rng.permutation(3)], [5, 6, 7])
    image = image_class(samples.T, affine, header, dtype=samples.dtype)
    image.header.set_slope_inter(*choose_item(rng, (1, 0), (0.25, -100), (-3, 2)))
    image.to_filename(path := directory / choose_item(rng, "a.nii", "a.nii.gz"))
    return path


def read_nifti(path):
    image = nibabel.load(path)
    return image.get_fdata(), image.affine.tolist()


def write_mrc(directory, rng):
    samples = make_samples(rng, choose_item(rng, "i1", "<i2", ">i2", "u2", "f2", "<f4", ">f4"))
    compression = choose_item(rng, None, "gzip")
    path = directory / ("a.mrc.gz" if compression else "a.mrc")
    with mrcfile.new(path, samples, compression) as file:
        file.voxel_size, file.header.origin = (1, 2, 3), (4, 5, 6)
        file.header.mapc, file.header.mapr, file.header.maps = rng.permutation(3) + 1
        file.set_extended_header(np.zeros(choose_item(rng, 0, 80), "V1"))
    return path


def read_mrc(path):
    with mrcfile.open(path) as file:
        fields = ("cella", "origin", "mapc", "mapr", "maps", "mx", "my", "mz")
        return file.data.astype(float), [file.header[field].item() for field in fields]


def write_envi(directory, rng):
    samples = make_samples(rng, choose_item(rng, "u1", "i2", "u2", "i4", "f4", "f8"))
    metadata = {"wavelength": [400, 500, 600]} | choose_item(
        rng, {}, {"data gain values": [0.5, 2, 3]}, {"reflectance scale factor": 10_000}
    )
    if rng.random() < 0.5:
        samples[:, 0] = metadata["data ignore value"] = choose_item(rng, 0, 255)
    envi.save_image(
        str(directory / "a.hdr"),
        samples.transpose(1, 2, 0),
        interleave=choose_item(rng, "bsq", "bil", "bip"),
        byteorder=choose_item(rng, 0, 1),
        metadata=metadata,
    )
    return directory / "a.img"


def read_envi(path):
    image = envi.open(path.with_suffix(".hdr"))
    samples, fields = np.array(image.open_memmap(), float), image.metadata
    samples[samples == float(fields.get("data ignore value", "nan"))] = np.nan
    values = samples * np.array(fields.get("data gain values", 1), float)
    values += np.array(fields.get("data offset values", 0), float)
    return values / image.scale_factor, (fields["interleave"], image.bands.centers)


def write_exr(directory, rng):
    samples = make_samples(rng, choose_item(rng, "f2", "f4"))
    channels = dict(zip("RGB", samples, strict=True)) | {"Z": samples[0].astype("f4")}
    compression = choose_item(rng, "NO", "RLE", "ZIP", "ZIPS", "PIZ", "PXR24", "DWAA")
    header = {"compression": getattr(OpenEXR, f"{compression}_COMPRESSION")}
    header["dataWindow"] = tuple(np.array([[-2, 3], [8, 11]], "int32"))
    if rng.random() < 0.5:
        header |= {"type": OpenEXR.tiledimage, "tiles": OpenEXR.TileDescription()}
    OpenEXR.File(header, channels).write(str(directory / "a.exr"))
    return directory / "a.exr"


def read_exr(path):
    file = OpenEXR.File(str(path), separate_channels=True)
    values = np.array([file.channels()[name].pixels for name in "RGBZ"], float)
    return values, np.array(file.header()["dataWindow"]).tolist()


def make_cf_variable(rng):
    """Return stored samples, and a random set of the CF attributes that refer to them."""
    samples = make_samples(rng, choose_item(rng, "u1", "i2", "u2", "i4", "f4"))
    attributes = choose_item(rng, {}, {"scale_factor": 0.25, "add_offset": 100.0})
    if rng.random() < 0.7:
        fill_value = choose_item(rng, 0, 255, np.nan if samples.dtype.kind == "f" else 254)
        samples[:, 0] = attributes["_FillValue"] = samples.dtype.type(fill_value)
    if samples.dtype.kind == "u" and rng.random() < 0.5:
        samples, attributes["_Unsigned"] = samples.view(f"i{samples.itemsize}"), "true"
        if "_FillValue" in attributes:
            attributes["_FillValue"] = samples[0, 0, 0]
    else:
        attributes |= choose_item(rng, {}, {}, {"valid_min": 20}, {"valid_range": [10, 90]})
    return samples, attributes


def decode_cf_variable(variable):
    """Decode with xarray, which leaves the valid range to its caller."""
    attributes = variable.attrs
    low, high = attributes.get("valid_range", (attributes.get("valid_min", -np.inf), np.inf))
    values = xarray.decode_cf(xarray.Dataset({"field": variable}))["field"].values
    return np.where((variable.values < low) | (variable.values > high), np.nan, values)


def write_hdf5(directory, rng):
    h5py, hdf5plugin = pytest.importorskip("h5py"), pytest.importorskip("hdf5plugin")
    samples, attributes = make_cf_variable(rng)
    plugins = (hdf5plugin.Bitshuffle(), hdf5plugin.Blosc(), hdf5plugin.LZ4(), hdf5plugin.Zstd())
    storage_options = choose_item(rng, {}, {"compression": "gzip", "fletcher32": True}, *plugins)
    with h5py.File(directory / "a.h5", "w") as file:
        stored_samples = samples.astype(samples.dtype.newbyteorder(choose_item(rng, "<", ">")))
        dataset = file.create_dataset("detector/field", data=stored_samples, **storage_options)
        dataset.attrs.update(attributes)
        file["x"] = np.arange(SHAPE[2]) / 2
        dataset.dims[2].attach_scale(file["x"])
        file["view"] = choose_item(rng, dataset, h5py.SoftLink("detector/field"))
    return directory / "a.h5"


def read_hdf5(path):
    with pytest.importorskip("h5py").File(path) as file:
        dataset = file["view"]
        assert dataset == file["detector/field"]
        attributes = {
            name: np.asarray(value).squeeze()[()] for name, value in dataset.attrs.items()
        }
        samples = dataset[:].astype(dataset.dtype.newbyteorder("="))
        values = decode_cf_variable(xarray.Variable(list("zyx"), samples, attributes))
        return values, (dataset.dims[2][0][:].tolist(), dataset.chunks, dataset.filter_ids)


def write_zarr(directory, rng):
    samples, attributes = make_cf_variable(rng)
    dataset = xarray.Dataset({"field": (list("zyx"), samples, attributes)}, {"x": range(SHAPE[2])})
    encoding = {} if "_FillValue" in attributes else {"_FillValue": None}
    encoding |= choose_item(rng, {}, {"compressors": None}) | {"chunks": (2, *SHAPE[1:])}
    dataset.to_zarr(
        directory / "a.zarr",
        zarr_format=choose_item(rng, 2, 3),
        consolidated=choose_item(rng, False, True),
        encoding={"field": encoding},
    )
    return directory / "a.zarr"


def read_zarr(path):
    dataset = xarray.open_zarr(path, decode_cf=False, chunks=None)
    geometry = (
        dataset["field"].dims,
        dataset["x"].values.tolist(),
        zarr.open(path)["field"].chunks,
    )
    return decode_cf_variable(dataset["field"].variable), geometry


def write_dicom(directory, rng):
    samples = make_samples(rng, choose_item(rng, "u1", "u2", "i2"))
    dataset, sample_vr = Dataset(), "SS" if samples.dtype.kind == "i" else "US"
    dataset.SOPClassUID, dataset.PixelSpacing = uid.MRImageStorage, [1, 2]
    dataset.set_pixel_data(samples, "MONOCHROME2", 8 * samples.itemsize)
    if rng.random() < 0.5:
        dataset.RescaleSlope, dataset.RescaleIntercept = choose_item(rng, (1, -1024), (0.25, 3))
    for keyword, sample in [("PixelPaddingValue", 30), ("PixelPaddingRangeLimit", 0)][
        : rng.integers(3)
    ]:
        dataset.add_new(keyword, sample_vr, sample)
    if rng.random() < 0.5:
        mapping = Dataset()
        mapping.RealWorldValueSlope, mapping.RealWorldValueIntercept = 2.0, -7.0
        mapping.add_new("RealWorldValueFirstValueMapped", sample_vr, int(samples.min()))
        mapping.add_new("RealWorldValueLastValueMapped", sample_vr, int(samples.max()))
        dataset.RealWorldValueMappingSequence = [mapping]
    if rng.random() < 0.3:
        dataset.private_block(0x2005, "Philips MR Imaging DD 001", create=True).add_new(
            0x0E, "FL", 0.5
        )
    syntax = choose_item(
        rng, uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.RLELossless
    )
    if syntax.is_compressed:
        dataset.compress(syntax)
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(directory / "a.dcm", enforce_file_format=True)
    return directory / "a.dcm"


def read_dicom(path):
    """Return the values through the rescale, the real-world mapping and Philips's slope."""
    dataset = pydicom.dcmread(path)
    samples = dataset.pixel_array.astype(float)
    if (padding := dataset.get("PixelPaddingValue")) is not None:
        low, high = sorted([padding, dataset.get("PixelPaddingRangeLimit", padding)])
        samples[(low <= samples) & (samples <= high)] = np.nan
    values = [samples * dataset.get("RescaleSlope", 1) + dataset.get("RescaleIntercept", 0)]
    for mapping in dataset.get("RealWorldValueMappingSequence", ()):
        assert mapping.RealWorldValueFirstValueMapped <= np.nanmin(samples)
        assert mapping.RealWorldValueLastValueMapped >= np.nanmax(samples)
        values.append(samples * mapping.RealWorldValueSlope + mapping.RealWorldValueIntercept)
    values += [samples / 0.5] * (0x2005100E in dataset)
    return np.array(values), list(dataset.PixelSpacing)


FAMILIES = {
    write.__name__.removeprefix("write_"): SimpleNamespace(write=write, read=read)
    for write, read in [
        *((write_nifti, read_nifti), (write_mrc, read_mrc), (write_envi, read_envi)),
        *((write_exr, read_exr), (write_hdf5, read_hdf5), (write_zarr, read_zarr)),
        (write_dicom, read_dicom),
    ]
}
EXAMPLE_COUNT = 4  # per family; each example runs the command once for each dtype


def run_unchanged(source, output, *options):
    """Run the command without removing noise, and return its exit status and console output."""
    with redirect_stdout(console := StringIO()), redirect_stderr(console):
        arguments = [source, "-o", output, "--sigma", 3, "--strength", 0, *options]
        status = invoke_cli([*map(str, arguments), "--effort", "fast"])
    return status, " ".join(console.getvalue().split())


@pytest.mark.parametrize("family_name", FAMILIES)
@settings(max_examples=EXAMPLE_COUNT)
@given(rng=st.integers(0, 2**32).map(np.random.default_rng))
def test_every_dtype_keeps_values_and_geometry(tmp_path_factory, family_name, rng):
    family, directory = FAMILIES[family_name], tmp_path_factory.mktemp(family_name)
    source = family.write(directory, rng)
    expected_values, expected_geometry = family.read(source)
    for dtype in (None, *DTYPES):
        output = source.with_name(f"{dtype}_{source.name}")
        status, text = run_unchanged(source, output, *(["--dtype", dtype] if dtype else []))
        if status:
            assert dtype and "can't hold" in text and not output.exists(), text
            continue
        values, geometry = family.read(output)
        assert geometry == expected_geometry
        if dtype is None:
            assert_array_equal(values, expected_values)
        elif dtype.startswith("float"):
            assert_allclose(values, expected_values, rtol=1e-6, atol=1e-9, err_msg=dtype)
        elif "clipped" not in text and not (family_name == "mrc" and "scaled to" in text):
            value_range = np.nanmax(expected_values) - np.nanmin(expected_values)
            step = max(1, value_range / (2 ** (8 * np.dtype(dtype).itemsize) - 2))
            assert_allclose(values, expected_values, atol=step, err_msg=f"{dtype}: {text}")


@pytest.mark.parametrize("family_name", FAMILIES)
@settings(max_examples=EXAMPLE_COUNT)
@given(rng=st.integers(0, 2**32).map(np.random.default_rng))
def test_truncation_at_any_offset_is_refused(tmp_path_factory, rewrite_file, family_name, rng):
    directory = tmp_path_factory.mktemp(family_name)
    source = FAMILIES[family_name].write(directory, rng)
    chunk_paths = sorted(filter(Path.is_file, source.glob("field/**/0*")))
    path = chunk_paths[0] if chunk_paths else source
    data, initial_paths = path.read_bytes(), set(directory.iterdir())
    # The last 4 bytes of compressed DICOM are the constant length of a delimiter.
    max_size = len(data) - (5 if family_name == "dicom" else 1)
    for size in (*rng.integers(max_size, size=5), max_size):
        path.write_bytes(data[:size])
        with pytest.raises(DenoiseError):
            rewrite_file(source)
        assert set(directory.iterdir()) == initial_paths
