"""The table of file formats, with the signature, suffixes and capabilities of each.

Each row names a module in this package, which exports a `FormatAdapter` as `ADAPTER`.
"""

import shlex
import sys
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Literal

from denoise.core.errors import DenoiseError
from denoise.io.adapter import FormatAdapter

DTYPES = ("uint8", "uint16", "int16", "int32", "uint32", "float32", "float64")  # for --dtype
_NUMERIC_DTYPES = (
    *("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float32", "float64"),
)
_UNSIGNED_DTYPES = ("uint8", "uint16")
_PHOTO_METADATA = ("exif", "icc", "xmp")
# Distribution names by module name. pyproject.toml installs these on Python 3.14 only.
PYTHON_314_LIBRARIES = {"pi_heif": "pi-heif", "h5py": "h5py"}

BILEVEL_ERROR_MESSAGE = (
    "this is a 1-bit image, with no grey levels to denoise; scan or export it in grey, "
    "or remove specks with a median filter"
)
SIGNATURE_DROPPED_NOTE = "dropped: the C2PA signature, which would mark the result as tampered with"
PREVIEW_DROPPED_NOTE = "dropped: a preview of the noisy image"
CODESTREAM_SUFFIXES = (".j2k", ".j2c", ".jpc")  # JPEG 2000 without boxes, and so without metadata
COMPLEX_ERROR_MESSAGE = "only real samples can be denoised; save the magnitude, or each part"


@dataclass(frozen=True)
class FileFormat:
    """A file format.

    `dtypes`, `color_spaces`, `features` and `max_side` (in pixels) constrain conversions to the
    format and changes of dtype. A file that is written back in its input format keeps everything
    that was read.

    `features` lists the supported fields of `Metadata`, and any of these: "alpha", "premultiplied"
    alpha, extra "bands", several "pages", several "series", the gain and depth "maps" of a
    photograph, a "no_data" value, a "scale" factor, a declared "maximum", the pixel "spacing", and
    "complex" samples.
    """

    name: str
    module: str
    magic: bytes | None  # a regular expression for the start of a file
    suffixes: tuple[str, ...]  # the first is the default
    dtypes: tuple[str, ...] = ("uint8",)  # narrowest first
    color_spaces: tuple[str, ...] = ("grey", "rgb")
    features: tuple[str, ...] = ()
    max_side: int = 2**31 - 1
    bit_depths: tuple[int, ...] = ()  # that it holds in uint16, although `dtypes` lacks that
    extra: str | None = None  # the pyproject.toml extra that installs its library
    # The inputs that can be written in it: any, those of the same adapter ("native"), or none.
    written_from: Literal["any", "native", "none"] = "any"
    substitute_suffix: str | None = None  # the suffix of the default output, if it is read-only
    substitute_varies: bool = False  # the adapter may set `ImageFile.substitute_suffix`
    identified_by_suffix: bool = (
        False  # files may lack a signature, and are then identified by suffix
    )
    has_separate_header: bool = False  # a .hdr file with the signature, plus a data file
    supports_gzip: bool = False  # files may be gzipped
    lossy: bool = False  # --quality applies
    ignores_orientation: bool = False  # viewers ignore the tag, so a conversion rotates pixels
    white_is_maximum: bool = False  # conversions rescale 10 or 12 bits to 16 to keep brightness

    def holds_bit_depth(self, peak: float | None) -> bool:
        """Return whether `peak` is the largest sample of one of `bit_depths`."""
        return any(peak == 2**bit_depth - 1 for bit_depth in self.bit_depths)

    @property
    def holds_photographs(self) -> bool:
        """Whether files may be photographs; the other formats hold measurements only."""
        return self.extra != "science" and self.module not in ("fits", "npy", "camera")

    @property
    def adapter(self) -> FormatAdapter[object]:
        """The `ADAPTER` of `module`, which is imported on first access, with its libraries."""
        try:
            return import_module(f"denoise.io.formats.{self.module}").ADAPTER
        except ModuleNotFoundError as error:
            library = PYTHON_314_LIBRARIES.get(error.name or "")
            if library and sys.version_info >= (3, 15):
                raise DenoiseError(
                    f"{self.name} needs {library}, which has no build for Python 3.15 or later; "
                    "install denoise with Python 3.14, or convert the file to TIFF"
                ) from error
            if self.extra is None:
                raise
            raise DenoiseError(
                f"{self.name} needs an optional library; install it with: "
                f'{shlex.quote(sys.executable)} -m pip install "priorfree-denoise[{self.extra}]"'
            ) from error


def _mark_read_only(file_format: FileFormat, substitute: str) -> FileFormat:
    """Return `file_format` as read-only, with `substitute` as its default output suffix."""
    return replace(file_format, written_from="none", substitute_suffix=substitute)


def _mark_scientific(file_format: FileFormat) -> FileFormat:
    """Require the `science` extra, and an input of the same format to supply the header."""
    return replace(file_format, extra="science", written_from="native")


def _define_microscope_format(name: str, magic: bytes) -> FileFormat:
    suffix = name.lower()
    return _mark_read_only(
        FileFormat(name, suffix, magic, (f".{suffix}",), extra="science"), ".ome.tif"
    )


def _define_video_format(name: str, magic: bytes, *suffixes: str) -> FileFormat:
    file_format = FileFormat(
        name, "video", magic, suffixes, (), extra="video", written_from="native"
    )
    return replace(file_format, lossy=True, white_is_maximum=True)


def _define_netpbm_format(
    name: str, magic: bytes, *suffixes: str, features: tuple[str, ...] = ()
) -> FileFormat:
    features = ("comment", "maximum", *features)
    return FileFormat(
        name,
        "netpbm",
        magic,
        suffixes,
        _UNSIGNED_DTYPES,
        features=features,
        ignores_orientation=True,
    )


def _define_simple_format(name: str, magic: bytes | None, *suffixes: str) -> FileFormat:
    return FileFormat(
        name, "simple", magic, suffixes, written_from="native", identified_by_suffix=magic is None
    )


PNG = FileFormat(
    "PNG",
    "png",
    rb"\x89PNG\r\n\x1a\n",
    (".png", ".apng"),
    _UNSIGNED_DTYPES,
    features=("alpha", "animation", "resolution", "comment", "cicp", *_PHOTO_METADATA),
    max_side=1_000_000,  # libpng's own limit
)
JPEG = FileFormat(
    "JPEG",
    "jpeg",
    rb"\xff\xd8\xff",
    (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    color_spaces=("grey", "rgb", "cmyk"),
    features=("resolution", "comment", "iptc", "maps", *_PHOTO_METADATA),
    max_side=65_500,
    lossy=True,
)
TIFF = FileFormat(
    "TIFF",
    "tiff",
    rb"II[*+]\0|MM\0[*+]",
    (".tif", ".tiff", ".btf", ".tf8", ".ome.tif", ".ome.tiff", ".ome.btf", ".ome.tf8"),
    (*_NUMERIC_DTYPES, "float16"),
    ("grey", "rgb", "cmyk", "lab", "ycbcr"),
    (
        *("alpha", "premultiplied", "bands", "pages", "series", "no_data", "spacing"),
        *("resolution", "comment", "iptc", "header", "min_is_white", *_PHOTO_METADATA),
    ),
)
FITS = FileFormat(
    "FITS",
    "fits",
    rb"SIMPLE  =",
    tuple(
        name + compression_suffix
        for name in (".fits", ".fit", ".fts")
        for compression_suffix in ("", ".gz", ".fz")
    ),
    _NUMERIC_DTYPES,
    features=("bands", "pages", "series", "no_data", "scale", "comment"),
    supports_gzip=True,
)
WEBP = FileFormat(
    "WebP",
    "webp",
    rb"RIFF....WEBP",
    (".webp",),
    features=("alpha", "animation", *_PHOTO_METADATA),
    max_side=16_383,
    lossy=True,
    ignores_orientation=True,
)
DICOM = _mark_scientific(
    FileFormat(
        "DICOM",
        "dicom",
        rb".{128}DICM",
        (".dcm", ".dicom", ".ima"),
        ("uint8", "uint16", "int16"),
        features=("scale",),
        identified_by_suffix=True,
    )
)
DNG = FileFormat(
    "DNG", "camera", None, (".dng",), ("uint16",), written_from="native", identified_by_suffix=True
)
CAMERA_RAW = FileFormat(
    "camera raw",
    "camera",
    # Canon, Phase One, Olympus, Panasonic, Fujifilm, Sigma and Minolta. Others have TIFF's magic.
    rb"II\*\0....(CR\x02|IIII)|II....HEAPCCDR|....ftypcrx |IIR[OS]|MMOR|IIU\0|FUJIFILM|FOVb|\0MRM",
    (
        *(".3fr", ".arq", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".erf", ".fff", ".iiq", ".k25"),
        *(".kdc", ".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".ori", ".pef", ".raf", ".rw2"),
        *(".rwl", ".sr2", ".srf", ".srw", ".x3f"),
    ),
    written_from="none",
    substitute_suffix=".dng",
    identified_by_suffix=True,
)
ZARR = _mark_scientific(
    FileFormat("Zarr", "zarr", None, (".zarr", ".ome.zarr"), _NUMERIC_DTYPES, features=("scale",))
)
_MRC_SUFFIXES = (".mrc", ".mrcs", ".map", ".rec", ".st", ".ali", ".ccp4", ".mrc.gz", ".map.gz")
_NIFTI_MAGIC = rb".{344}n%s1\0|(\x1c\x02\0\0|\0\0\x02\x1c)n%s2\0"
# The first row whose signature matches is the file's format.
FORMATS = (
    DICOM,  # precedes TIFF, since its preamble may be a TIFF header
    PNG,
    JPEG,
    CAMERA_RAW,
    DNG,
    TIFF,
    FITS,
    WEBP,
    # Quantising to GIF's 256 colours would reintroduce noise.
    _mark_read_only(FileFormat("GIF", "gif", rb"GIF8[79]a", (".gif",)), ".png"),
    FileFormat(
        "BMP",
        "bmp",
        rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
        (".bmp",),
        features=("alpha", "resolution", "icc"),
        ignores_orientation=True,
    ),
    _define_netpbm_format("PPM", rb"P[36]\s+[#\d]", ".ppm", ".pnm"),
    replace(
        _define_netpbm_format("PGM", rb"P[1245]\s+[#\d]", ".pgm", ".pnm"), color_spaces=("grey",)
    ),
    _define_netpbm_format("PAM", rb"P7\n", ".pam", features=("alpha", "bands")),
    FileFormat("PFM", "netpbm", rb"P[fF]\s+\d", (".pfm",), ("float32",), ignores_orientation=True),
    FileFormat(
        "NumPy",
        "npy",
        rb"\x93NUMPY",
        (".npy",),
        (*_NUMERIC_DTYPES, "float16"),
        features=("alpha", "bands", "complex", "pages"),
    ),
    FileFormat(
        "AVIF",
        "avif",
        rb"....ftyp(avi[fs]|m(if|sf)1(....){1,6}avi[fs])",
        (".avif",),
        features=("alpha", "animation", "maps", "cicp", *_PHOTO_METADATA),
        max_side=16_384,
        bit_depths=(10, 12),
        substitute_varies=True,
        lossy=True,
        white_is_maximum=True,
    ),
    FileFormat(
        "HEIC",
        "heic",
        rb"....ftyp(he[iv][cxms]|m(if|sf)1)",
        (".heic", ".heif", ".hif"),
        written_from="none",
        substitute_suffix=".jpg",
        substitute_varies=True,
        lossy=True,
        white_is_maximum=True,
    ),
    FileFormat(
        "JPEG XL",
        "jpegxl",
        rb"\0\0\0\x0cJXL |\xff\x0a",
        (".jxl",),
        (*_UNSIGNED_DTYPES, "float16", "float32"),
        features=("alpha", "cicp", *_PHOTO_METADATA),
        lossy=True,
        ignores_orientation=True,
        white_is_maximum=True,
    ),
    FileFormat(
        "JPEG 2000",
        "jpeg2000",
        rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
        (".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx"),
        ("uint8", "uint16", "int16"),
        features=("maximum",),
        substitute_varies=True,
        ignores_orientation=True,
    ),
    _mark_scientific(
        FileFormat(
            "NIfTI",
            "nifti",
            _NIFTI_MAGIC % (rb"\+", rb"\+"),
            (".nii", ".nii.gz"),
            _NUMERIC_DTYPES,
            features=("scale",),
            supports_gzip=True,
        )
    ),
    _mark_read_only(
        FileFormat(
            "Analyze",
            "nifti",
            rb"\x5c\x01\0\0|\0\0\x01\x5c|" + _NIFTI_MAGIC % (b"i", b"i"),
            (),
            extra="science",
            has_separate_header=True,
        ),
        ".nii",
    ),
    _mark_scientific(
        FileFormat(
            "MRC",
            "mrc",
            rb".{208}MAP[ \0]",
            _MRC_SUFFIXES,
            ("int8", "int16", "uint16", "float32"),
            identified_by_suffix=True,
            supports_gzip=True,
        )
    ),
    _mark_scientific(
        FileFormat(
            "ENVI",
            "envi",
            rb"\s*ENVI\s",
            (".hdr",),
            DTYPES,
            features=("scale",),
            has_separate_header=True,
        )
    ),
    _mark_scientific(FileFormat("OpenEXR", "exr", rb"v/1\x01", (".exr",), ("float16", "float32"))),
    _mark_scientific(
        FileFormat(
            "HDF5",
            "hdf5",
            rb"(.{512})?\x89HDF\r\n\x1a\n",
            (".h5", ".hdf5", ".hdf", ".he5", ".nxs", ".nc"),
            _NUMERIC_DTYPES,
            features=("scale",),
        )
    ),
    ZARR,
    _define_microscope_format("CZI", rb"ZISRAWFILE"),
    _define_microscope_format("ND2", rb"\xda\xce\xbe\x0a"),
    _define_microscope_format("LIF", rb"\x70\0\0\0....\x2a....<\0"),
    _define_video_format(
        "MP4", rb"....(ftyp(?!M4[ABP] |crx )|moov|mdat|wide)", ".mp4", ".mov", ".m4v", ".3gp"
    ),
    replace(
        _define_video_format("WebM", rb"\x1aE\xdf\xa3.{1,40}B\x82\x84webm", ".webm"),
        substitute_varies=True,
    ),
    _define_video_format("Matroska", rb"\x1aE\xdf\xa3", ".mkv"),
    _define_video_format("AVI", rb"RIFF....AVI ", ".avi"),
    _define_video_format("Y4M", rb"YUV4MPEG2 ", ".y4m"),
    _mark_read_only(_define_video_format("SER", rb"LUCAM-RECORDER", ".ser"), ".mkv"),
    _define_simple_format("TGA", None, ".tga"),
    _define_simple_format("PCX", rb"\x0a[\0\2\3\5]\x01[\1\2\4\x08]", ".pcx"),
    _define_simple_format("QOI", rb"qoif", ".qoi"),
    _mark_read_only(_define_simple_format("Sun raster", rb"\x59\xa6\x6a\x95", ".ras"), ".png"),
    _mark_read_only(_define_simple_format("XPM", rb"/\* XPM \*/", ".xpm"), ".png"),
    _mark_read_only(_define_simple_format("IM", rb"Image type: ", ".im"), ".tif"),
    _mark_read_only(_define_simple_format("SPIDER", None, ".spi"), ".tif"),
    # Pillow reads only one face of a cube map, and only 8 bits of DirectX 10's formats.
    _mark_read_only(
        _define_simple_format("DDS", rb"DDS \x7c.{79}(DXT[135]|\0{4}).{24}\0{4}"), ".png"
    ),
    _mark_read_only(_define_simple_format("ICO", None, ".ico"), ".png"),
    _mark_read_only(FileFormat("SGI", "oiio", rb"\x01\xda[\0\1][\1\2]", (".sgi",)), ".png"),
    _mark_read_only(FileFormat("Radiance", "oiio", rb"#\?(RADIANCE|RGBE)", ()), ".tif"),
    _mark_read_only(FileFormat("DPX", "oiio", rb"SDPX|XPDS", (".dpx",)), ".tif"),
    _mark_read_only(FileFormat("Cineon", "oiio", rb"\x80\x2a\x5f\xd7", (".cin",)), ".tif"),
)
