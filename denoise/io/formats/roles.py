"""Distinguish intensity images from labels and other data by their dataset or layer names."""

import re

_LABEL_PATTERN = (
    r"labels?|masks?|seg(mentations?)?|annotations?|instances?|classes|ids?|index|flags?"
)
# Abbreviations, which count only as whole words.
_RENDER_SYMBOL_PATTERN = r"[pn](ref|rest|obj|world|cam|[ngorwcz])?|z|zb|uvw?|st|mv|mb|vel|nrm|pos"
_RENDER_TERM_PATTERN = (
    r"depth|distance|mist|normal|position|motion|velocity|vector|vec|flow|forward|backward"
    r"|disparity|albedo|crypto[a-z]*|matte|alpha|sample|count|variance|tangent|roughness|metallic"
    r"|wireframe|texcoord|coord|coordinate|displacement|time|facingratio|id|index|mask"
)
# Words that renderers join to a term without a separator, as in `worldnormal`.
_QUALIFIER_PATTERN = (
    r"z|uv|world|object|obj|camera|cam|screen|view|geo|geom|geometric|shading|bump|rest|ref|point"
    r"|optical|material|mat|render|cpu|ray|denoise|denoising|pixel|map|pass|buffer|space|pos|blur"
)
_RENDER_DATA_PATTERN = (
    rf"{_RENDER_SYMBOL_PATTERN}|({_QUALIFIER_PATTERN})+pos|({_QUALIFIER_PATTERN})*"
    rf"(({_RENDER_TERM_PATTERN})s?)+({_QUALIFIER_PATTERN})*"
)


def is_label_name(name: str) -> bool:
    return _has_word(_LABEL_PATTERN, name)


def is_render_data_name(name: str) -> bool:
    """Return whether `name` denotes a render layer of geometry or identifiers, not radiance."""
    return _has_word(f"{_LABEL_PATTERN}|{_RENDER_DATA_PATTERN}", name)


def _has_word(pattern: str, name: str) -> bool:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)  # in snake_case or in CamelCase
    return any(re.fullmatch(pattern, word.lower()) for word in words)
