"""FITS extensions that hold a science image's errors, variances or weights."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from astropy.io import fits
from numpy.typing import NDArray

from denoise.core.encoding import SampleEncoding
from denoise.core.error_maps import ASTROPY_ERROR_FORMS, ErrorForm
from denoise.core.image import Image, NoiseMap
from denoise.core.tiling import FULL_WINDOW

ROLE_KEYWORDS = ("EXTNAME", "EXTTYPE", "HDUCLAS2")
# The names of each form, from the most to the least reliable as a noise map. The flag marks those
# that are relative: weights often have an arbitrary scale, and omit the sources' own shot noise.
ERROR_ROLES = (
    (r"ERR(S|ORS?)?|SIG(MA)?|STD(D?EV)?|UNC(ERT(AINTY)?)?|RMS|NOISE", ErrorForm.STD, False),
    (r"VAR(IANCE)?|STAT", ErrorForm.VARIANCE, False),
    (r"IVAR(IANCE)?|INVVAR", ErrorForm.INVERSE_VARIANCE, False),
    (r"WHT|WGT|WT|WEIGHTS?", ErrorForm.INVERSE_VARIANCE, True),
)
COMPONENT_PATTERN = re.compile(r"VAR_(POISSON|RNOISE|FLAT)")  # terms of JWST's total variance
# ESO's HDUCLAS3 values, which override the name.
ESO_ERROR_FORMS = {
    "RMSE": ErrorForm.STD,
    "MSE": ErrorForm.VARIANCE,
    "INVMSE": ErrorForm.INVERSE_VARIANCE,
}


class ErrorRole(NamedTuple):
    rank: int  # of an image's error extensions, the one with the lowest is its noise map
    form: ErrorForm
    is_relative: bool = False

    @property
    def is_component(self) -> bool:
        return self.rank == len(ERROR_ROLES)


class ErrorExtension(NamedTuple):
    name: str
    role: ErrorRole
    values: Image
    image_index: int  # of the science image, in `ImageFile.images`


def identify_error_role(header: fits.Header) -> ErrorRole | None:
    """Return what the HDU states about errors, or None if it states nothing."""
    names = " ".join(str(header.get(keyword, "")) for keyword in ROLE_KEYWORDS).upper()
    if COMPONENT_PATTERN.search(names):
        return ErrorRole(len(ERROR_ROLES), ErrorForm.VARIANCE)
    declared_form = ASTROPY_ERROR_FORMS.get(header.get("UTYPE")) or ESO_ERROR_FORMS.get(
        header.get("HDUCLAS3")
    )
    for rank, (pattern, form, is_relative) in enumerate(ERROR_ROLES):
        if any(re.fullmatch(f"({pattern})(MAP)?", word) for word in re.findall("[A-Z]+", names)):
            return ErrorRole(rank, declared_form or form, is_relative and not declared_form)
    return None


def find_science_image(
    hdus: fits.HDUList, hdu_index: int, science_indices: list[int]
) -> int | None:
    """Return the index in `science_indices` of the image that an extension describes, if any.

    It has the same shape and EXTVER. Of several, a shared name prefix decides, and then the order.
    """
    hdu = hdus[hdu_index]
    prefix = hdu.name.rpartition(".")[0]
    candidates = [
        index
        for index in science_indices
        if (hdus[index].ver, hdus[index].shape) == (hdu.ver, hdu.shape)
    ]
    candidates = [
        index for index in candidates if prefix and hdus[index].name.split(".")[0] == prefix
    ] or candidates
    preceding = [index for index in candidates if index < hdu_index]
    return science_indices.index((preceding[-1:] or candidates)[0]) if candidates else None


def select_primary_extension(extensions: Sequence[ErrorExtension]) -> ErrorExtension | None:
    """Return the most reliable of one image's `extensions` that has any valid error.

    Pipelines leave an extension full of zeros until a later step fills it.
    """
    for extension in sorted(extensions, key=lambda extension: extension.role.rank):
        plane_stds = (_read_stds(extension, index) for index in range(extension.values.plane_count))
        if not extension.role.is_component and any(np.isfinite(stds).any() for stds in plane_stds):
            return extension
    return None


def build_noise_map(extension: ErrorExtension) -> NoiseMap:
    sigmas = extension.values.with_encoding(
        SampleEncoding(np.dtype(np.float64)), lambda index: _read_stds(extension, index)
    )
    return NoiseMap(sigmas, extension.name, extension.role.is_relative)


def update_extension(
    extension: ErrorExtension, primary: ErrorExtension, uncertainty: Image
) -> Image:
    """Return `extension` for a result with this `uncertainty`. Unchanged samples keep their error.

    The `primary` extension becomes the uncertainty, and the others change by the same factor.
    """
    encoding = SampleEncoding(np.promote_types(extension.values.encoding.value_dtype, np.float32))

    def read_plane(plane_index: int) -> NDArray:
        stds = uncertainty.read(plane_index)
        if extension is not primary:
            stds = stds * _read_stds(extension, plane_index) / _read_stds(primary, plane_index)
        values = extension.values.read_frame(plane_index).get_values(FULL_WINDOW)
        return encoding.encode(extension.role.form.update_errors(values, stds))

    return replace(extension.values, encoding=encoding, read=read_plane)


def _read_stds(extension: ErrorExtension, plane_index: int) -> NDArray:
    frame = extension.values.read_frame(plane_index)
    return extension.role.form.to_std(frame.get_values(FULL_WINDOW))
