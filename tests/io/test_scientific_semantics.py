"""Metadata that refers to stored samples, non-image data, and valid but unusual layouts."""

import json
import struct

import mrcfile
import nibabel
import numcodecs
import numpy as np
import OpenEXR
import pydicom
import pytest
import tifffile
import xarray
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import Dataset, uid

from denoise import DenoiseError, io
from denoise_cli.main import invoke_cli

COUNTS = np.array([[0, 1, 3, 6]], "uint16")


def make_dataset(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def add_offset(values):
    return values + 20


@pytest.fixture
def h5py():
    return pytest.importorskip("h5py")


@pytest.mark.parametrize("is_in_group", [False, True])
def test_real_world_mapping_follows_a_finer_slope(tmp_path, make_dicom, rewrite_file, is_in_group):
    mapping = make_dataset(
        RealWorldValueSlope=2.0,
        RealWorldValueIntercept=5.0,
        RealWorldValueFirstValueMapped=0,
        RealWorldValueLastValueMapped=6,
    )
    attributes = {"RealWorldValueMappingSequence": [mapping]}
    if is_in_group:
        attributes = {"SharedFunctionalGroupsSequence": [make_dataset(**attributes)]}
    make_dicom(tmp_path / "a.dcm", COUNTS, **attributes)
    output = rewrite_file(tmp_path / "a.dcm", low_counts=True, change=lambda values: values / 4)
    dataset = pydicom.dcmread(output.destination)
    parent = dataset.SharedFunctionalGroupsSequence[0] if is_in_group else dataset
    (mapping,) = parent.RealWorldValueMappingSequence
    values = dataset.pixel_array * mapping.RealWorldValueSlope + mapping.RealWorldValueIntercept
    assert_allclose(values, COUNTS / 2 + 5)
    assert 6 <= mapping.RealWorldValueLastValueMapped * dataset.RescaleSlope < 6.5


@pytest.mark.parametrize(
    "attributes",
    [
        {0x70531000: pydicom.DataElement(0x70531000, "DS", 0.5)},
        {"ModalityLUTSequence": [make_dataset(ModalityLUTType="US")]},
        {"RealWorldValueMappingSequence": [make_dataset(RealWorldValueLUTData=[1.0, 4.0])]},
        {"ZeroVelocityPixelValue": 3},
    ],
)
def test_dicom_is_not_rescaled_under_a_fixed_reference(
    tmp_path, make_dicom, rewrite_file, attributes
):
    dataset = make_dicom(tmp_path / "a.dcm", 100 * COUNTS)
    dataset.update(attributes)
    dataset.save_as(tmp_path / "a.dcm")
    output = rewrite_file(tmp_path / "a.dcm", low_counts=True)
    assert_array_equal(pydicom.dcmread(output.destination).pixel_array, 100 * COUNTS)
    assert any("low counts are rounded" in note for note in output.notes)
    with pytest.raises(DenoiseError, match="would invalidate"):
        rewrite_file(tmp_path / "a.dcm", "b.dcm", dtype="uint8")


@pytest.mark.parametrize("bounds", [(0, 50), (50, 0)])
@pytest.mark.parametrize("dtype", [None, "int16"])
def test_dicom_padding_range_marks_the_same_pixels(
    tmp_path, make_dicom, rewrite_file, bounds, dtype
):
    attributes = dict(zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), bounds, strict=True))
    make_dicom(tmp_path / "a.dcm", np.array([[0, 25, 50, 55, 90]], "uint16"), **attributes)
    output = rewrite_file(tmp_path / "a.dcm", change=lambda values: values - 20, dtype=dtype)
    dataset = pydicom.dcmread(output.destination)
    assert dataset.pixel_array.tolist() == [[0, 25, 50, 51, 70]]
    assert (dataset.PixelPaddingValue, dataset.PixelPaddingRangeLimit) == bounds


def test_dicom_series_with_a_padding_range_in_one_slice(tmp_path, make_dicom, read_channel_groups):
    pixels = np.array([[0, 25, 50, 55, 90]], "uint16")
    padding = {"PixelPaddingValue": 0, "PixelPaddingRangeLimit": 50}
    make_dicom(tmp_path / "ct/1.dcm", pixels, InstanceNumber=1, **padding)
    make_dicom(tmp_path / "ct/2.dcm", pixels, InstanceNumber=2)
    (frames,) = read_channel_groups(tmp_path / "ct")
    assert np.isnan(frames).sum(axis=(1, 2, 3)).tolist() == [3, 0]


def test_scaled_dicom_keeps_its_fractions_or_is_refused(tmp_path, make_dicom, rewrite_file):
    make_dicom(tmp_path / "a.dcm", COUNTS, RescaleSlope=0.1, RescaleIntercept=0)
    dataset = pydicom.dcmread(rewrite_file(tmp_path / "a.dcm", dtype="int16").destination)
    assert_allclose(
        pydicom.pixels.apply_rescale(dataset.pixel_array, dataset), COUNTS / 10, atol=1e-4
    )
    with pytest.raises(DenoiseError, match="can't hold float32"):
        rewrite_file(tmp_path / "a.dcm", "b.dcm", dtype="float32")


def test_dicom_concatenation_gets_new_shared_uids(tmp_path, make_dicom, rewrite_file):
    uids = {"ConcatenationUID": "1.2.9", "SOPInstanceUIDOfConcatenationSource": "1.2.10"}
    for name in ("1.dcm", "2.dcm"):
        make_dicom(tmp_path / "mr" / name, np.stack([COUNTS] * 2), **uids)
    first, second = map(pydicom.dcmread, rewrite_file(tmp_path / "mr").destination.iterdir())
    for keyword, input_uid in uids.items():
        assert first.get(keyword) == second.get(keyword) != input_uid


@pytest.mark.parametrize(
    ("rows", "depths"), [((0, 0, 0, 0), (0, 2, 4, 10)), ((0, 1, 2, 3), (0, 2, 4, 6))]
)
def test_irregular_dicom_positions_do_not_become_a_spacing(
    tmp_path, make_dicom, rewrite_file, rows, depths
):
    positions = [[0.0, float(y), float(z)] for y, z in zip(rows, depths, strict=True)]
    for index, position in enumerate(positions):
        geometry = {"ImagePositionPatient": position, "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
        make_dicom(tmp_path / "ct" / f"{index}.dcm", COUNTS, **geometry)
    with pytest.raises(DenoiseError, match="unevenly spaced or tilted"):
        rewrite_file(tmp_path / "ct", "b.tif")
    with tifffile.TiffFile(
        rewrite_file(tmp_path / "ct", "b.tif", allow_loss=True).destination
    ) as tiff:
        description = tiff.pages[0].description
    assert "PhysicalSizeZ" not in description
    assert str(positions) in description


@pytest.mark.parametrize(
    "syntax", ["ExplicitVRLittleEndian", "DeflatedExplicitVRLittleEndian", "JPEGLSLossless"]
)
def test_impossible_dicom_frame_count_is_refused(tmp_path, make_dicom, syntax):
    dataset = make_dicom(tmp_path / "a.dcm", COUNTS, NumberOfFrames=10**6)
    dataset.file_meta.TransferSyntaxUID = getattr(uid, syntax)
    if syntax.startswith("JPEG"):
        dataset.PixelData = pydicom.encaps.encapsulate([bytes(8)])
    dataset.save_as(tmp_path / "a.dcm")
    with pytest.raises(DenoiseError, match="can't hold 1000000 frames"):
        io.open_file(tmp_path / "a.dcm")


def test_dicom_truncated_after_its_pixels_is_refused(tmp_path, make_dicom):
    dataset = make_dicom(tmp_path / "a.dcm", COUNTS)
    dataset.private_block(0x7FE1, "Maker", create=True).add_new(1, "OB", bytes(100))
    dataset.save_as(tmp_path / "a.dcm")
    (tmp_path / "a.dcm").write_bytes((tmp_path / "a.dcm").read_bytes()[:-50])
    with pytest.raises(DenoiseError, match="truncated"):
        io.open_file(tmp_path / "a.dcm")


@pytest.mark.parametrize(
    ("statistics", "version", "expected"),
    [
        ((65, 197), 0, 197),
        ((0, 0), 0, 197),
        ((-59, 65), 0, -59),
        ((0, 0), 20140, -59),
        ((0, -1), 0, -59),
    ],
)
def test_mrc_byte_signedness_is_inferred(tmp_path, rewrite_file, statistics, version, expected):
    with mrcfile.new(tmp_path / "a.mrc", np.array([[65, -59]], "int8")) as file:
        (file.header.dmin, file.header.dmax), file.header.nversion = statistics, version
    output = rewrite_file(tmp_path / "a.mrc", dtype="float32")
    assert mrcfile.read(output.destination).tolist() == [[65, expected]]


def write_mrc_bytes(path, data, *, width, mode):
    """Write two rows of `data` under a header that mrcfile can't produce."""
    mrcfile.write(path, np.zeros((2, width), "int8"))
    header = bytearray(path.read_bytes()[:1024])
    struct.pack_into("=i", header, 12, mode)
    path.write_bytes(header + data)


def test_mrc_mode_101_is_unpacked_and_repacked(tmp_path, rewrite_file):
    write_mrc_bytes(tmp_path / "a.mrc", bytes.fromhex("2103 f40e"), width=3, mode=101)
    output = rewrite_file(tmp_path / "a.mrc", "b.mrc", dtype="float32")
    assert mrcfile.read(output.destination).tolist() == [[1, 2, 3], [4, 15, 14]]
    output = rewrite_file(tmp_path / "a.mrc", change=lambda values: values + 1)
    assert output.destination.read_bytes()[1024:] == bytes.fromhex("3204 f50f")


def test_mrc_mode_16_is_rgb(tmp_path, rewrite_file):
    write_mrc_bytes(tmp_path / "a.mrc", bytes(range(12)), width=2, mode=16)
    output = rewrite_file(tmp_path / "a.mrc", change=add_offset)
    assert output.file.images[0].color_space == "rgb"
    assert output.destination.read_bytes()[1024:] == bytes(range(20, 32))


@pytest.mark.parametrize(
    ("name", "intent"), [("a.nii", 1002), ("a.nii", 1006), ("sub-1_dseg.nii", 0)]
)
def test_nifti_labels_and_displacements_are_refused(tmp_path, name, intent):
    image = nibabel.Nifti1Image(COUNTS, np.eye(4))
    image.header["intent_code"] = intent
    image.to_filename(tmp_path / name)
    with pytest.raises(DenoiseError, match="not an intensity image"):
        io.open_file(tmp_path / name)


def test_openexr_data_layers_are_copied(tmp_path, make_random_samples, rewrite_file):
    data_names = ("motionvector", "Pref", "worldnormal", "zdepth", "Ng", "objectid", "custom")
    radiance_names = ("diffuse", "specular_indirect", "RGBA_key", "emission", "sss", "lamp")
    channels = {
        f"{layer}.{role}": make_random_samples(6, 7, dtype="float32") - 55 * (layer == "custom")
        for layer in (*data_names, *radiance_names)
        for role in "RGB"
    }
    OpenEXR.File({}, dict(channels)).write(str(tmp_path / "a.exr"))
    output = rewrite_file(tmp_path / "a.exr", change=add_offset)
    for name, channel in OpenEXR.File(str(output.destination), True).channels().items():
        assert_array_equal(
            channel.pixels, channels[name] + 20 * (name[:-2] in radiance_names), name
        )
    assert all(name in " ".join(output.notes) for name in data_names)


@pytest.mark.parametrize("name", [None, "entry/hard", "/entry/soft", "alias/data"])
def test_every_hdf5_link_and_reference_reaches_the_result(
    tmp_path, make_random_samples, rewrite_file, h5py, name
):
    pixels = make_random_samples(6, 7)
    with h5py.File(tmp_path / "a.nxs", "w") as file:
        file["entry/hard"] = dataset = file.create_dataset("detector/data", data=pixels)
        file["entry/soft"], file["alias"] = h5py.SoftLink("/detector/data"), file["detector"]
        file.attrs["signal"], dataset.attrs["MATLAB_class"] = dataset.ref, "uint8"
        file.create_dataset("regions", data=[dataset.regionref[:2]], dtype=h5py.regionref_dtype)
    output = rewrite_file(tmp_path / "a.nxs", dataset=name, change=add_offset, dtype="float32")
    with h5py.File(output.destination) as file:
        region = file["regions"][0]
        for key in ("entry/hard", "entry/soft", "detector/data", file.attrs["signal"], region):
            assert_array_equal(file[key], pixels + 20)
        assert_array_equal(file[region][region], pixels[:2] + 20)
        assert file["entry/hard"].attrs["MATLAB_class"] == b"single"


@pytest.mark.parametrize("name", [None, "entry/data", "soft"])
def test_hdf5_external_link_error_names_the_file(tmp_path, h5py, name):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["flatfield"], file["soft"] = np.ones((6, 7)), h5py.SoftLink("/entry/data")
        file["entry/data"] = h5py.ExternalLink("frames_1.h5", "/flatfield")
    with pytest.raises(DenoiseError, match=r"in frames_1\.h5"):
        io.open_file(tmp_path / "a.h5", dataset=name)


def test_unknown_hdf5_filter_is_not_called_damage(tmp_path, h5py):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", (6, 7), "u2", compression=300, allow_unknown_filter=True)
    with pytest.raises(DenoiseError, match=r"not supported .* filter 300"):
        io.open_file(tmp_path / "a.h5")


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_lossy_filter_is_not_applied_to_the_result(
    tmp_path, rewrite_file, read_channel_groups, name
):
    pixels = np.ones((6, 7), "float32")
    if name == "a.h5":
        with pytest.importorskip("h5py").File(tmp_path / name, "w") as file:
            file.create_dataset("raw", data=pixels, scaleoffset=1)
    else:
        filters = [numcodecs.Quantize(1, "<f4")]
        zarr.create_array(tmp_path / name, data=pixels, filters=filters, zarr_format=2)
    ramp = np.arange(7, dtype="float32")[:, None] / 1024
    output = rewrite_file(tmp_path / name, change=lambda values: values + ramp)
    assert_array_equal(read_channel_groups(output.destination)[0][0], pixels[..., None] + ramp)
    assert "lossy compression replaced" in " ".join(output.notes)


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_cf_valid_samples_stay_valid(tmp_path, rewrite_file, h5py, dtype):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file["field"] = np.tile(np.array([-9, 30, 31, 10, 40, 95, 200], "int16"), (6, 1))
        file["field"].attrs.update(_FillValue=-9, missing_value=[30, 31], valid_range=[0, 100])
    with h5py.File(
        rewrite_file(tmp_path / "a.nc", change=add_offset, dtype=dtype).destination
    ) as file:
        row, attributes = file["field"][0], file["field"].attrs
        assert_allclose(row, [-9, 30, 31, 30 if dtype else 29, 60, 100, 200], rtol=1e-6)
        assert row[3] not in attributes["missing_value"]
        assert attributes["valid_range"].tolist() == [0, 100]


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_impossible_array_size_is_refused(tmp_path, name):
    options = {"shape": (2**40, 64, 64), "chunks": (1, 64, 64), "dtype": "uint16"}
    if name == "a.h5":
        with pytest.importorskip("h5py").File(tmp_path / name, "w") as file:
            file.create_dataset("raw", **options)
    else:
        zarr.create_array(tmp_path / name, **options)
    with pytest.raises(DenoiseError, match=f"declares {2**40}×64×64"):
        io.open_file(tmp_path / name)


@pytest.mark.parametrize("version", [2, 3])
def test_unknown_zarr_codec_is_not_called_damage(tmp_path, version):
    zarr.create_array(tmp_path / "a.zarr", data=COUNTS, zarr_format=version)
    path = tmp_path / "a.zarr" / (".zarray" if version == 2 else "zarr.json")
    path.write_text(path.read_text().replace("zstd", "unheard"))
    with pytest.raises(DenoiseError, match="not supported"):
        io.open_file(tmp_path / "a.zarr")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_xarray_masks_the_same_samples_after_a_change_of_dtype(tmp_path, rewrite_file):
    values = np.where(np.eye(6), np.nan, 100.25)
    encoding = {"dtype": "int16", "_FillValue": -9999, "scale_factor": 0.01, "add_offset": 100}
    xarray.Dataset({"field": (("y", "x"), values)}).to_zarr(
        tmp_path / "a.zarr", zarr_format=2, encoding={"field": encoding}
    )
    output = rewrite_file(tmp_path / "a.zarr", change=add_offset, dtype="float32")
    assert_allclose(xarray.open_zarr(output.destination)["field"], values + 20)


def write_multiscale(group, pixels, **attributes):
    group.create_array("0", data=pixels)
    multiscale = {"axes": ["y", "x"], "datasets": [{"path": "0"}]}
    group.attrs["ome"] = {"multiscales": [multiscale], **attributes}


@pytest.mark.parametrize(
    ("path", "dataset"),
    [("", "labels/cells"), ("labels", None), ("labels/cells", None), ("labels/cells/0", None)],
)
def test_ome_zarr_labels_are_refused_by_any_path(tmp_path, path, dataset):
    root = zarr.open_group(tmp_path / "a.zarr")
    write_multiscale(root, COUNTS)
    labels = root.create_group("labels", attributes={"ome": {"labels": ["cells"]}})
    write_multiscale(labels.create_group("cells"), COUNTS)
    with pytest.raises(DenoiseError, match="holds labels"):
        io.open_file(tmp_path / "a.zarr" / path, dataset=dataset)


def test_residual_is_not_limited_to_the_valid_range(tmp_path, h5py):
    pixels = np.random.default_rng(0).normal(50, 3, (32, 32)).astype("float32")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("field", data=pixels).attrs["valid_min"] = 0
    options = ["--sigma", "3", "--effort", "fast", "--residual", str(tmp_path / "r.h5")]
    assert invoke_cli([str(tmp_path / "a.h5"), *options]) == 0
    with h5py.File(tmp_path / "r.h5") as file:
        assert file["field"][:].min() < -3
        assert "valid_min" not in file["field"].attrs


def test_hdf5_flags_are_refused(tmp_path, h5py):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("landcover", (6, 7), "u1").attrs["flag_values"] = [0, 1]
    with pytest.raises(DenoiseError, match="holds labels"):
        io.open_file(tmp_path / "a.nc", dataset="landcover")
    with pytest.raises(DenoiseError, match="landcover, hold labels"):
        io.open_file(tmp_path / "a.nc")


@pytest.mark.parametrize("dtype", [None, "uint16", "float32"])
@pytest.mark.parametrize(
    ("owner", "attributes", "expected"),
    [
        ("scan/data1/what", {"nodata": 255.0, "undetect": 0.0, "gain": 0.5}, [0, 60, 255]),
        ("scan/what", {"nodata": 255.0, "undetect": 255.0}, [20, 60, 255]),
        ("scan/data1/data", {"NoDataValue": 255, "_FillValue": np.uint8(0)}, [0, 60, 255]),
        ("scan/data1/data", {"Fill Value": 255}, [20, 60, 255]),
    ],
)
def test_missing_values_of_other_conventions_are_unchanged(
    tmp_path, h5py, rewrite_file, owner, attributes, expected, dtype
):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["scan/data1/data"] = np.tile(np.uint8([0, 40, 255]), (5, 2))
        (file.get(owner) or file.create_group(owner)).attrs.update(attributes)
    output = rewrite_file(tmp_path / "a.h5", change=add_offset, dtype=dtype)
    with h5py.File(output.destination) as file:
        assert_array_equal(file["scan/data1/data"], np.tile(expected, (5, 2)))


@pytest.mark.parametrize("names", [("time", "range"), ("time", "depth"), ("y", "wavelength")])
def test_two_named_dimensions_are_rows_and_columns(tmp_path, h5py, names):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        dataset = file.create_dataset("backscatter", (6, 7), "f4")
        dataset.dims[0].label, dataset.dims[1].label = names
    with io.open_file(tmp_path / "a.nc") as file:
        assert file.images[0].plane_shape == (6, 7, 1)


def test_ome_zarr_display_window_follows_a_rescale(tmp_path, rewrite_file):
    omero = {"channels": [{"window": {"start": 0, "end": 3000}}]}
    write_multiscale(zarr.open_group(tmp_path / "a.zarr"), 1000 * COUNTS, omero=omero)
    output_path = rewrite_file(tmp_path / "a.zarr", dtype="uint8").destination
    attributes = json.loads((output_path / "zarr.json").read_text())["attributes"]
    window = attributes["ome"]["omero"]["channels"][0]["window"]
    assert window == {"start": 0, "end": zarr.open(output_path)["0"][0, 2]}
