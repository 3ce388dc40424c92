"""Escaping of untrusted text, such as file names, for a terminal."""

import unicodedata

# Control characters, undecodable bytes and line separators; then bidirectional controls.
_UNSAFE_CATEGORIES = {"Cc", "Cs", "Zl", "Zp"}
_UNSAFE_DIRECTIONS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def escape_control_characters(text: str) -> str:
    """Return `text` on one line, with characters that could control a terminal escaped."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in _UNSAFE_CATEGORIES
        or unicodedata.bidirectional(character) in _UNSAFE_DIRECTIONS
        else character
        for character in text
    )
