"""The shell commands that repeat a run for each of its files, as the HTML report shows them."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from denoise.batch.job import STREAM, Job, Location
from denoise.report.model import Report

_OMITTED_KEYWORDS = {
    *("strength", "luma", "chroma"),  # the page appends these
    *("paths", "force", "skip_existing", "measure_skipped", "progress", "format_message"),
    *("csv", "html", "residual", "plot", "save_noise", "save_noisy", "uncertainty"),
    *("estimate", "peak"),
}


def format_commands(steps: Sequence[Job | Report], arguments: Mapping[str, Any]) -> list[str]:
    """Return for each step a command that replaces its output, or "" if there is none.

    `arguments` are those of `denoise_files`, with `paths` as a list of strings.
    """
    options = {name: value for name, value in arguments.items() if name not in _OMITTED_KEYWORDS}
    if not isinstance(options.get("noise", ""), str):  # a model in memory has no flag
        return [""] * len(steps)
    if options.get("frames") == "joint":  # each frame's result depends on the other files
        return [_format_command(arguments["paths"], options)] * len(steps)
    return [_format_job_command(step, options) if isinstance(step, Job) else "" for step in steps]


def _format_job_command(job: Job, options: Mapping[str, Any]) -> str:
    is_file_series = job.member_names and not Path(job.source).is_dir()
    return _format_command(
        job.member_paths if is_file_series else [job.source],
        {**options, "output": job.output, "reference": job.reference, "recursive": False},
    )


def _format_command(paths: Sequence[Location], options: Mapping[str, Any]) -> str:
    words = ["denoise", *map(_format_location, paths)]
    for name, value in {**options, "force": True}.items():
        flag = f"--{name.replace('_', '-')}"
        if name == "mosaic" and not isinstance(value, str):
            words += [] if value else [flag, "none"]
        elif value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += [flag, _format_location(value) if isinstance(value, Path) else str(value)]
    return " ".join(map(_quote_word, words))


def _format_location(location: Location) -> str:
    """Return `location` so that the command takes it for neither an option nor a stream."""
    text = str(location)
    return f".{os.sep}{text}" if text.startswith("-") and location != STREAM else text


def _quote_word(word: str) -> str:
    """Quote `word` for the shell, with unprintable characters as `$'\\ooo'`, one for each byte."""
    if os.name == "nt":  # a file name has no double quotes there
        return word if shlex.quote(word) == word else f'"{word}"'
    if word.isprintable():
        return shlex.quote(word)
    characters = (
        character
        if character.isprintable() and character not in "\\'!"
        else "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
        for character in word
    )
    return f"$'{''.join(characters)}'"
