"""Attributes that refer to stored samples, which must stay true if the samples are re-encoded."""

from collections.abc import Iterator
from math import ceil
from typing import Any

import numpy as np
from pydicom import Dataset, datadict
from pydicom.valuerep import format_number_as_ds

from denoise.core.encoding import SampleEncoding

MAPPING_KEYWORD = "RealWorldValueMappingSequence"
MAPPED_RANGE_KEYWORDS = ("RealWorldValueFirstValueMapped", "RealWorldValueLastValueMapped")
# These describe or sign the input's pixel data, and are removed.
STALE_KEYWORDS = (
    *("PixelData", "IconImageSequence", "ExtendedOffsetTable", "ExtendedOffsetTableLengths"),
    *("SmallestImagePixelValue", "LargestImagePixelValue", "DataSetTrailingPadding"),
    *("SmallestPixelValueInSeries", "LargestPixelValueInSeries", "HistogramSequence"),
    *("SmallestImagePixelValueInPlane", "LargestImagePixelValueInPlane"),
    *(
        "DigitalSignaturesSequence",
        "MACParametersSequence",
        "EncapsulatedPixelDataValueTotalLength",
    ),
)
_UPDATABLE_KEYWORDS = ("PixelPaddingValue", *MAPPED_RANGE_KEYWORDS)
# The standard gives this value representation to each attribute that holds a stored sample.
_SAMPLE_VR = "US or SS"
_SAMPLE_TAGS = {tag for tag, entry in datadict.DicomDictionary.items() if entry[0] == _SAMPLE_VR}
_SAMPLE_TABLE_KEYWORDS = (
    *("ModalityLUTSequence", "RealWorldValueLUTData", "PixelIntensityRelationshipLUTSequence"),
    *("SequenceOfUltrasoundRegions", "MaskSubtractionSequence"),
)


def find_fixed_reference(header: Dataset) -> str:
    """Return the name of an attribute that rescaling would invalidate, or an empty string.

    Any private attribute counts, since makers store slopes in them under undocumented tags.
    """
    if any(tag.is_private for tag in header.keys()):  # noqa: SIM118 (iteration would decode them)
        return "the maker's private attributes"
    for element in header:
        if element.keyword in (*STALE_KEYWORDS, *_UPDATABLE_KEYWORDS):
            continue
        if element.keyword in _SAMPLE_TABLE_KEYWORDS or element.tag in _SAMPLE_TAGS:
            return element.keyword
        for item in element.value if element.VR == "SQ" else ():
            if name := find_fixed_reference(item):
                return name
    return ""


def iter_elements(dataset: Dataset, keyword: str) -> Iterator[Any]:
    """Yield the elements named `keyword` in the functional groups and at the top level."""
    if keyword in dataset:
        yield dataset[keyword]
    for sequence_keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in dataset.get(sequence_keyword) or ():
            yield from (element for element in group.iterall() if element.keyword == keyword)


def update_sample_references(
    dataset: Dataset,
    old_encoding: SampleEncoding,
    encoding: SampleEncoding,
    padding_range: tuple[int, int] | None,
) -> None:
    """Update `dataset` from `old_encoding` to `encoding`; `padding_range` is in output samples."""
    value_representation = "SS" if encoding.dtype.kind == "i" else "US"

    def set_sample(item: Dataset, keyword: str, sample: float) -> None:
        item.add_new(keyword, value_representation, int(np.clip(sample, *encoding.limits)))

    for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit"):
        dataset.pop(keyword, None)
    if encoding.no_data is not None:
        set_sample(dataset, "PixelPaddingValue", encoding.no_data)
    if padding_range and padding_range[0] < padding_range[1]:
        limit = padding_range[padding_range[0] == encoding.no_data]
        set_sample(dataset, "PixelPaddingRangeLimit", limit)
    # old sample = factor × new sample + offset
    factor = encoding.scale / old_encoding.scale
    offset = (encoding.zero - old_encoding.zero) / old_encoding.scale
    for element in list(iter_elements(dataset, MAPPING_KEYWORD)):
        for mapping in element.value:
            if (slope := mapping.get("RealWorldValueSlope")) is not None:
                intercept = mapping.get("RealWorldValueIntercept") or 0
                mapping.RealWorldValueSlope = slope * factor
                mapping.RealWorldValueIntercept = intercept + slope * offset
            first, last = map(mapping.get, MAPPED_RANGE_KEYWORDS)
            if first is not None and last is not None:  # cover what rounds to an old sample
                start, stop = sorted(
                    ceil((edge - offset) / factor) for edge in (first - 0.5, last + 0.5)
                )
                set_sample(mapping, MAPPED_RANGE_KEYWORDS[0], start)
                set_sample(mapping, MAPPED_RANGE_KEYWORDS[1], max(start, stop - 1))
    _set_rescale(dataset, encoding)


def _set_rescale(dataset: Dataset, encoding: SampleEncoding) -> None:
    for keyword, value in (("RescaleSlope", encoding.scale), ("RescaleIntercept", encoding.zero)):
        text, elements = format_number_as_ds(float(value)), list(iter_elements(dataset, keyword))
        for element in elements:
            element.value = text
        if encoding.is_scaled and not elements:
            setattr(dataset, keyword, text)
            dataset.setdefault("RescaleType", "US")  # unspecified units
