"""Pass the parsed arguments to `denoise_files`, and print its reports."""

from contextlib import closing
from pathlib import Path
from typing import Any

from denoise import denoise_files
from denoise_cli.console import Console
from denoise_cli.messages import print_message, translate_message


def run_batch(
    *, images: tuple[str, ...], json: bool, quiet: bool, debug: bool, **options: Any
) -> bool:
    """Denoise `images`, and return whether any file failed."""
    keywords = {name: value for name, value in options.items() if value is not None}
    if options["recursive"] and not quiet and not any(Path(name).is_dir() for name in images):
        print_message("--recursive has no effect, since no IMAGE is a directory")
    with Console(json=json, quiet=quiet, debug=debug) as console:
        reports = denoise_files(
            images,
            progress=console.progress_bar.update if console.progress_bar.visible else None,
            format_message=translate_message,
            measure_skipped=bool(json or options["csv"] or options["html"]),
            **keywords,
        )
        with closing(reports):
            return console.print_reports(reports)
