"""The containers in which arrays arrive: masks, units and labels are removed, and restored."""

import copy
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from denoise.core.error_maps import ASTROPY_ERROR_FORMS
from denoise.core.errors import DenoiseError

_DTYPE_KINDS = {"sigma": "uif", "mask": "buif"}  # images may be complex too


class Unwrapped(NamedTuple):
    array: Any  # a NumPy or Dask array, possibly masked
    wrap: Callable[[Any], Any]  # puts an array of the same shape and kind in the input's container
    unit: Any = None  # astropy's, if the container has one
    notes: tuple[str, ...] = ()  # on what the result's container lacks
    sigmas: Any = None  # each sample's standard deviation, if the container states it
    # Sets the uncertainty of a wrapped result from its standard errors, if the container has one.
    set_uncertainty: Callable[[Any, Any], None] | None = None


def unwrap_array(value: Any, name: str) -> Unwrapped:
    """Return the numbers in `value`, which is the argument `name` of a public function."""
    if hasattr(value, "dims") and hasattr(value, "coords") and hasattr(value, "dtype"):
        return _unwrap_layer(value.data, name, lambda data: _wrap_data_array(value, data))
    if _is_instance(value, "astropy.nddata", "NDData"):
        data = value.data if value.mask is None else _apply_mask(value.data, value.mask)
        inner = _unwrap_layer(data, name, lambda result: _wrap_nddata(value, result))
        return _attach_uncertainty(inner._replace(unit=value.unit), value)
    if _is_instance(value, "astropy.utils.masked", "Masked"):
        masked_class, inner = (
            sys.modules["astropy.utils.masked"].Masked,
            unwrap_array(value.unmasked, name),
        )
        return inner._replace(
            array=_apply_mask(inner.array, value.mask),
            wrap=lambda result: masked_class(inner.wrap(result.data), mask=value.mask.copy()),
        )
    if isinstance(value, np.ma.MaskedArray):
        inner = unwrap_array(value.data, name)
        return inner._replace(
            array=np.ma.array(inner.array, mask=value.mask),
            wrap=lambda result: np.ma.array(inner.wrap(result.data), mask=value.mask.copy()),
        )
    if _is_instance(value, "astropy.units", "Quantity"):
        inner = _unwrap_layer(value.value, name, lambda result: result << value.unit)
        return inner._replace(unit=value.unit)
    return Unwrapped(_validate_array(value, name), lambda result: result)


def convert_unit(value: Any, unit: Any, name: str) -> Any:
    """Return an astropy `Quantity` as numbers in `unit`; return others as is."""
    if not _is_instance(value, "astropy.units", "Quantity"):
        return value
    if unit is None or not value.unit.is_equivalent(unit):
        raise DenoiseError(f"`{name}` is in {value.unit} but must be in {unit or 'no unit'}")
    return value.to_value(unit)


def is_lazy(array: Any) -> bool:
    return _is_instance(array, "dask.array", "Array")


def _is_instance(value: Any, module_name: str, class_name: str) -> bool:
    """Like `isinstance`, without importing a library that the caller hasn't."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _unwrap_layer(content: Any, name: str, wrap_layer: Callable[[Any], Any]) -> Unwrapped:
    inner = unwrap_array(content, name)
    return inner._replace(wrap=lambda result: wrap_layer(inner.wrap(result)))


def _apply_mask(data: Any, mask: Any) -> Any:
    return np.ma.array(data, mask=np.broadcast_to(np.asarray(mask, bool), data.shape))


def _wrap_data_array(original: Any, data: Any) -> Any:
    data_array = original.copy(data=data)
    # xarray's encoding describes the input's storage. Its integer dtype would round the result.
    data_array.encoding = {}
    return data_array


def _attach_uncertainty(data: Unwrapped, original: Any) -> Unwrapped:
    """Return `data` with the uncertainty of `original`, which is astropy's `NDData`."""
    uncertainty = original.uncertainty
    if uncertainty is None:
        return data
    forms = (ASTROPY_ERROR_FORMS.get(base.__name__) for base in type(uncertainty).__mro__)
    if (form := next(filter(None, forms), None)) is None or uncertainty.array is None:
        return data._replace(notes=("the uncertainty is of an unknown type, so it is dropped",))
    unit = original.unit and original.unit**form.value
    values = np.broadcast_to(uncertainty.array, original.data.shape)
    if unit is not None and uncertainty.unit is not None:
        values = convert_unit(values << uncertainty.unit, unit, "uncertainty")

    def set_uncertainty(result: Any, stds: Any) -> None:
        errors = form.update_errors(values, stds).astype(result.data.dtype)
        result.uncertainty = type(uncertainty)(errors, unit=unit)

    sigmas = form.to_std(values)
    return data._replace(
        sigmas=sigmas if np.isfinite(sigmas).any() else None, set_uncertainty=set_uncertainty
    )


def _wrap_nddata(original: Any, data: Any) -> Any:
    """Return a container like `original`, without its uncertainty, which describes the input."""
    names = ("unit", "mask", "wcs", "meta", "psf")
    attributes = {name: copy.deepcopy(getattr(original, name)) for name in names}
    return type(original)(np.ma.getdata(data), **attributes)


def _validate_array(value: Any, name: str) -> Any:
    try:
        array = value if is_lazy(value) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise DenoiseError(f"`{name}` is not an array: {error}") from error
    if array.dtype.kind in "OSU" and array.ndim == 0:
        hint = "; denoise_file takes paths" if name == "image" else ""
        raise DenoiseError(f"`{name}` has type {type(value).__name__}; give numbers{hint}")
    kinds = _DTYPE_KINDS.get(name, "uifc")
    if array.dtype.kind not in kinds or array.dtype.itemsize > 8 << (array.dtype.kind == "c"):
        raise DenoiseError(f"`{name}` has dtype {array.dtype}; give integers or floats")
    if not math.prod(array.shape) > 0:  # NaN if Dask doesn't know a length
        raise DenoiseError(f"`{name}` has shape {array.shape}, which has no pixels or is unknown")
    return array
