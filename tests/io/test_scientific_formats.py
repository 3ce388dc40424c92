"""Scientific formats, verified with their reference libraries."""

import tracemalloc
from io import StringIO

import imagecodecs
import mrcfile
import nibabel
import numpy as np
import OpenEXR
import pydicom
import pytest
import scipy.io
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from spectral.io import envi

from denoise import DenoiseError, io
from denoise.io.formats import chunked


def add_offset(values):
    return values + 20


@pytest.mark.parametrize(
    ("image_class", "name"),
    [
        (nibabel.Nifti1Image, "a.nii.gz"),
        (nibabel.Nifti2Image, "a.nii"),
        (nibabel.Nifti1Pair, "a.img"),
    ],
)
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_nifti_preserves_geometry_scale_and_b_values(
    tmp_path, make_random_samples, rewrite_file, image_class, name, dtype
):
    affine = np.array([[0, 2, 0, 9], [-3, 0, 0, 8], [0, 0, 4, 7], [0, 0, 0, 1]])
    input_image = image_class(
        make_random_samples(7, 6, 4, 5, dtype="int16"),
        affine,
        image_class.header_class(endianness=">"),
        dtype="int16",
    )
    input_image.header.set_slope_inter(0.5, 100)
    input_image.to_filename(tmp_path / name)
    (tmp_path / "a.bval").write_text("0 1 1 1 1")
    output = rewrite_file(tmp_path / name, change=add_offset, dtype=dtype)
    output_image = nibabel.load(output.destination)
    assert output.file.images[0].axes == (("I", 5), ("Z", 4))
    assert output_image.get_data_dtype().name == (dtype or "int16")
    assert_array_equal(output_image.affine, affine)
    assert_array_equal(output_image.get_fdata(), nibabel.load(tmp_path / name).get_fdata() + 20)
    assert (tmp_path / "a_denoised.bval").read_text() == "0 1 1 1 1"


def test_analyze_converts_to_nifti(tmp_path, make_random_samples, rewrite_file):
    nibabel.AnalyzeImage(make_random_samples(7, 6, 4), np.diag([2, 3, 4, 1])).to_filename(
        tmp_path / "a.hdr"
    )
    input_image, output_image = map(
        nibabel.load, (tmp_path / "a.hdr", rewrite_file(tmp_path / "a.hdr").destination)
    )
    assert_array_equal(output_image.get_fdata(), input_image.get_fdata())
    assert_array_equal(output_image.affine, input_image.affine)


@pytest.mark.parametrize(("name", "axis"), [("a.mrc", "Z"), ("a.mrcs", "I"), ("a.map.gz", "Z")])
def test_mrc_stays_valid_and_preserves_header(
    tmp_path, make_random_samples, rewrite_file, name, axis
):
    pixels = make_random_samples(3, 6, 7, dtype="int16")
    with mrcfile.new(
        tmp_path / name, pixels, "gzip" if name.endswith("gz") else None
    ) as input_file:
        input_file.voxel_size, input_file.header.exttyp = (1, 2, 3), b"CCP4"
        input_file.set_extended_header(np.frombuffer(b"x" * 80, "V1"))
    output = rewrite_file(tmp_path / name, change=add_offset, dtype="float32")
    assert output.file.images[0].axes == ((axis, 3),)
    assert mrcfile.validate(output.destination, StringIO())
    with mrcfile.open(output.destination) as output_file:
        assert_array_equal(output_file.data, pixels + 20)
        assert (output_file.voxel_size.item(), output_file.extended_header.tobytes()) == (
            (1, 2, 3),
            b"x" * 80,
        )


@pytest.mark.parametrize("interleave", ["bsq", "bil", "bip"])
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_envi_preserves_interleave_and_wavelengths(
    tmp_path, make_random_samples, rewrite_file, monkeypatch, interleave, dtype
):
    monkeypatch.setattr(chunked, "MAX_BLOCK_BYTES", 200)
    cube, metadata = (
        make_random_samples(6, 7, 5, dtype="int16"),
        {"wavelength": [1, 2, 3, 4, 5], "data ignore value": -1},
    )
    cube[0] = -1
    envi.save_image(
        str(tmp_path / "a.hdr"), cube, interleave=interleave, byteorder=1, metadata=metadata
    )
    output = rewrite_file(tmp_path / "a.hdr", "b.hdr", change=add_offset, dtype=dtype)
    output_image = envi.open(tmp_path / "b.hdr")
    assert output.file.images[0].axes == (("E", 5),)
    assert (output_image.metadata["interleave"], output_image.bands.centers) == (
        interleave,
        [1, 2, 3, 4, 5],
    )
    assert_array_equal(output_image.open_memmap(), np.where(cube < 0, cube, cube + 20))
    with pytest.raises(DenoiseError, match="is an input"):
        rewrite_file(tmp_path / "a.hdr", "a.img", force=True)


def test_openexr_copies_non_color_channels(tmp_path, make_random_samples, rewrite_file):
    names = [
        "R",
        "G",
        "B",
        "A",
        "Z",
        *(f"{layer}.{channel}" for layer in ("diffuse", "normal") for channel in "RGB"),
    ]
    input_channels = dict(
        zip(names, make_random_samples(len(names), 6, 7, dtype="float16"), strict=True)
    )
    OpenEXR.File({"owner": "me"}, dict(input_channels)).write(str(tmp_path / "a.exr"))
    output_path = rewrite_file(tmp_path / "a.exr", change=add_offset).destination
    output_file = OpenEXR.File(str(output_path), separate_channels=True)
    assert output_file.header()["owner"] == "me"
    for name, pixels in input_channels.items():
        is_color = name in "RGB" or name.startswith("diffuse")
        assert_array_equal(output_file.channels()[name].pixels, pixels + 20 * is_color, strict=True)


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_hdf5_modifies_only_the_selected_dataset(
    tmp_path, make_random_samples, rewrite_file, dtype
):
    pixels = make_random_samples(6, 7, 5, dtype="int16")
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["labels"], file["dark"], file["wavelength"] = pixels, pixels, np.arange(5)
        cube = file.create_dataset("scan/cube", data=pixels, chunks=(3, 7, 2), compression="gzip")
        cube.attrs.update(units="K", scale_factor=0.5)
        cube.dims[2].attach_scale(file["wavelength"])
    with pytest.raises(DenoiseError, match=r"`dataset` from dark, scan/cube$"):
        io.open_file(tmp_path / "a.h5")
    output = rewrite_file(tmp_path / "a.h5", dataset="/scan/cube", change=add_offset, dtype=dtype)
    assert output.file.images[0].axes == (("E", 5),)
    with h5py.File(output.destination) as file:
        cube = file["scan/cube"]
        assert_array_equal(cube[:] * cube.attrs.get("scale_factor", 1), pixels / 2 + 20)
        assert_array_equal([file["labels"], file["dark"]], [pixels, pixels])
        assert (cube.attrs["units"], cube.chunks, cube.dims[2][0].name) == (
            "K",
            (3, 7, 2),
            "/wavelength",
        )


def test_hdf5_external_storage_is_rejected(tmp_path, make_random_samples):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset(
            "raw", data=make_random_samples(6, 7), external=str(tmp_path / "pixels")
        )
    with pytest.raises(DenoiseError, match="in other files"):
        io.open_file(tmp_path / "a.h5")


def test_sequential_read_decodes_each_chunk_once(make_random_samples):
    class ReadCountingArray(np.ndarray):
        read_count = 0

        def __getitem__(self, window):
            ReadCountingArray.read_count += 1
            return np.asarray(self)[window]

    pixels = make_random_samples(8, 3, 6, 7)
    image = chunked.ChunkedArray(pixels.view(ReadCountingArray), "TCYX", (4, 1, 6, 7)).to_image()
    assert_array_equal(
        [image.read(plane_index) for plane_index in range(24)], pixels.reshape(24, 6, 7, 1)
    )
    assert ReadCountingArray.read_count == 6


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_ome_zarr_rebuilds_pyramid_and_preserves_labels(
    tmp_path, make_random_samples, rewrite_file, version, dtype
):
    pixels = make_random_samples(2, 4, 8, 8, dtype="uint16") * 8
    root = zarr.open_group(tmp_path / "a.ome.zarr", zarr_format=version)
    axes = [
        {"name": "c", "type": "channel"},
        *({"name": axis_name, "unit": "nanometer"} for axis_name in "zyx"),
    ]
    for group in (root, root.create_group("labels").create_group("cells")):
        pyramid_levels = []
        for path, step in (("0", 1), ("1", 2)):
            group.create_array(path, data=pixels[:, ::step, ::step, ::step], chunks=(1, 2, 4, 4))
            scale = {"type": "scale", "scale": [1, *[500 * step] * 3]}
            pyramid_levels.append({"path": path, "coordinateTransformations": [scale]})
        attributes = {"multiscales": [{"axes": axes, "datasets": pyramid_levels}]}
        group.attrs.update(attributes if version == 2 else {"ome": attributes})
    output = rewrite_file(tmp_path / "a.ome.zarr", change=add_offset, dtype=dtype)
    output_root = zarr.open_group(output.destination, mode="r")
    assert dict(output.file.images[0].spacing) == {"X": 0.5, "Y": 0.5, "Z": 0.5}
    assert (dict(output_root.attrs), output_root["0"].dtype) == (
        dict(root.attrs),
        dtype or "uint16",
    )
    assert_array_equal(output_root["0"], pixels + 20)
    assert_array_equal(
        output_root["1"], pixels.reshape(2, 2, 2, 4, 2, 4, 2).mean(axis=(2, 4, 6)) + 20
    )
    assert_array_equal(output_root["labels/cells/0"], pixels)


@pytest.mark.parametrize("name", ["a.nii", "a.mrc", "a.h5", "a.zarr", "a.dcm"])
def test_volume_is_streamed_in_bounded_memory(
    tmp_path, rewrite_file, make_sample_file, make_dicom, name
):
    rewrite_file(make_sample_file(tmp_path / f"warm_{name}"))  # imports are not counted
    pixels, path = np.ones((200, 256, 256), "uint16"), tmp_path / name
    if name == "a.h5":
        h5py = pytest.importorskip("h5py")
        with h5py.File(path, "w") as file:
            file.create_dataset("raw", data=pixels, chunks=(4, 64, 64))
    else:
        {
            "a.nii": lambda: nibabel.Nifti1Image(pixels.T, np.eye(4)).to_filename(path),
            "a.mrc": lambda: mrcfile.write(path, pixels),
            "a.zarr": lambda: zarr.create_array(path, data=pixels, chunks=(4, 256, 256)),
            "a.dcm": lambda: make_dicom(path, pixels),
        }[name]()
    tracemalloc.start()
    rewrite_file(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < pixels.nbytes / 4


def test_dicom_series_is_read_as_one_volume_and_written_as_derived(
    tmp_path, make_random_samples, rewrite_file, make_dicom
):
    pixels, names = make_random_samples(3, 6, 7, dtype="int16"), ["I90", "I100", "I8"]
    for z, name in enumerate(names):
        geometry = {
            "ImagePositionPatient": [0, 0, 2 * z],
            "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        }
        make_dicom(
            tmp_path / "ct" / name, pixels[z], RescaleSlope=2**z, RescaleIntercept=-9, **geometry
        )
    output = rewrite_file(tmp_path / "ct", change=add_offset)
    output_datasets = [pydicom.dcmread(output.destination / name) for name in names]
    for z, dataset in enumerate(output_datasets):
        input_dataset = pydicom.dcmread(tmp_path / "ct" / names[z])
        assert_array_equal(dataset.pixel_array, pixels[z] + 20 // 2**z)
        assert (dataset.ImageType[0], dataset.PatientName) == ("DERIVED", "Doe^Jane")
        assert dataset.SOPInstanceUID == dataset.file_meta.MediaStorageSOPInstanceUID
        assert (
            dataset.SourceImageSequence[0].ReferencedSOPInstanceUID == input_dataset.SOPInstanceUID
        )
        assert dataset.SOPInstanceUID != input_dataset.SOPInstanceUID
        assert (
            dataset.SeriesInstanceUID
            == output_datasets[0].SeriesInstanceUID
            != input_dataset.SeriesInstanceUID
        )
    with tifffile.TiffFile(rewrite_file(tmp_path / "ct", "b.tif").destination) as tiff:
        assert_array_equal(tiff.asarray(), pixels * np.array([1, 2, 4])[:, None, None] - 9)
        assert (tiff.series[0].axes, 'PhysicalSizeZ="2000' in tiff.ome_metadata) == ("ZYX", True)
    assert b"Jane" not in (tmp_path / "b.tif").read_bytes()


@pytest.mark.parametrize("syntax", ["JPEGLosslessSV1", "JPEGLSLossless", "JPEG2000Lossless"])
def test_compressed_dicom_decodes(tmp_path, make_random_samples, make_dicom, rewrite_file, syntax):
    pixels = make_random_samples(2, 33, 35, dtype="uint16") * 40
    encode_frame = {
        "JPEGLosslessSV1": lambda plane: imagecodecs.jpeg8_encode(
            plane, lossless=True, bitspersample=12
        ),
        "JPEGLSLossless": imagecodecs.jpegls_encode,
        "JPEG2000Lossless": lambda plane: imagecodecs.jpeg2k_encode(
            plane, codecformat="j2k", bitspersample=12
        ),
    }[syntax]
    dataset = make_dicom(tmp_path / "a.dcm", pixels)
    dataset.PixelData = pydicom.encaps.encapsulate([bytes(encode_frame(plane)) for plane in pixels])
    dataset.file_meta.TransferSyntaxUID = getattr(pydicom.uid, syntax)
    dataset.save_as(tmp_path / "a.dcm")
    assert_array_equal(
        pydicom.dcmread(rewrite_file(tmp_path / "a.dcm").destination).pixel_array, pixels
    )


def test_dicom_stores_low_counts_with_a_slope(tmp_path, make_dicom, rewrite_file):
    make_dicom(tmp_path / "a.dcm", np.array([[0, 1, 3]], "uint16"))
    output = rewrite_file(tmp_path / "a.dcm", low_counts=True, change=lambda values: values / 4)
    output_dataset = pydicom.dcmread(output.destination)
    assert_allclose(
        output_dataset.pixel_array * float(output_dataset.RescaleSlope), [[0, 0.25, 0.75]]
    )


def test_monochrome1_dicom_keeps_its_polarity_when_converted(tmp_path, make_dicom, rewrite_file):
    make_dicom(
        tmp_path / "a.dcm", np.array([[0, 4095]], "uint16"), PhotometricInterpretation="MONOCHROME1"
    )
    with tifffile.TiffFile(rewrite_file(tmp_path / "a.dcm", "b.tif").destination) as tiff:
        assert tiff.pages[0].photometric == tifffile.PHOTOMETRIC.MINISWHITE
    assert_array_equal(
        imagecodecs.imread(rewrite_file(tmp_path / "a.dcm", "b.png").destination), [[4095, 0]]
    )


@pytest.mark.parametrize("matrix_name", ["mat", "M"])
def test_analyze_orientation_comes_from_the_spm_matrix(
    tmp_path, make_random_samples, rewrite_file, matrix_name
):
    nibabel.save(
        nibabel.AnalyzeImage(make_random_samples(6, 7, 8, dtype="int16"), None), tmp_path / "a.hdr"
    )
    matrix = nibabel.affines.from_matvec(np.diag([2.0, 2.0, 3.0]), [-60, -70, 9])
    scipy.io.savemat(tmp_path / "a.mat", {matrix_name: matrix}, format="4")
    expected = nibabel.load(tmp_path / "a.hdr").affine
    assert nibabel.aff2axcodes(expected)[0] == {"mat": "R", "M": "L"}[matrix_name]
    assert_allclose(nibabel.load(rewrite_file(tmp_path / "a.img").destination).affine, expected)


def test_analyze_with_an_unreadable_spm_matrix_is_rejected(tmp_path, make_random_samples):
    nibabel.save(
        nibabel.AnalyzeImage(make_random_samples(6, 7, 8, dtype="int16"), None), tmp_path / "a.hdr"
    )
    (tmp_path / "a.mat").write_text("not a matrix")
    with pytest.raises(DenoiseError, match=r"a\.mat should hold"):
        io.open_file(tmp_path / "a.hdr")
