"""Messages on stderr, with the library's parameter names translated to flags."""

import re
import sys
from contextlib import suppress
from typing import TextIO

from denoise import escape_control_characters
from denoise_cli.options import ALL_OPTIONS

_FLAGS = {option.name: option.opts[0] for option in ALL_OPTIONS} | {"paths": "an IMAGE"}
# The library writes a parameter as `name`, `name=value` or `name='value'`.
_PARAMETER = re.compile(r"`(\w+)(?:='?([^`']*)'?)?`")


def translate_message(message: str) -> str:
    """Return `message` with each parameter as it is typed on the command line."""

    def format_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in _FLAGS:
            return match[0]
        return _FLAGS[name] if value in (None, "True", "False") else f"{_FLAGS[name]} {value}"

    return _PARAMETER.sub(format_flag, message).replace("the debug log has", "--debug shows")


def print_message(message: str) -> None:
    """Print one line on stderr. If stderr is closed, the exit status still signals a failure."""
    with suppress(OSError):
        write_lines(f"denoise: {escape_control_characters(translate_message(message))}", sys.stderr)


def write_lines(lines: str, stream: TextIO) -> None:
    """Write `lines` in one call, so that processes that share a pipe don't interleave them."""
    encoding = stream.encoding or "utf-8"
    stream.write(lines.encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()
