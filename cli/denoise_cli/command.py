"""The click command, with its help text, exit statuses and one-line error messages."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from denoise import DenoiseError, UsageError, __version__
from denoise_cli.messages import print_message
from denoise_cli.options import ALL_OPTIONS, OPTION_GROUPS, PAPER_OPTIONS

EXIT_FAILURE, EXIT_USAGE, EXIT_INTERRUPTED = 1, 2, 130

EXAMPLES = {
    "denoise photo.jpg --luma 0.6": "keep a natural grain",
    "denoise sky.fits --gain 0.5 --offset 300": "photon noise over a bias",
    "denoise night/ -r -o out/ --html r.html": "a whole tree, with a report",
}


class _GroupedCommand(click.Command):
    """Lists the options under headings, then examples."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        # Rows are not wrapped, since wrapping would double the time that --help takes.
        for heading, options in OPTION_GROUPS.items():
            records = filter(None, (option.get_help_record(ctx) for option in options))
            rows = (f"  {names:<22} {text.split('  [')[0]}\n" for names, text in records)
            formatter.write(f"\n{heading}:\n{''.join(rows)}")
        paper_flags = ", ".join(option.opts[0] for option in PAPER_OPTIONS)
        formatter.write(f"  -h, --version, and for the papers: {paper_flags}\n")
        rows = (f"  {example:<40}  # {purpose}\n" for example, purpose in EXAMPLES.items())
        formatter.write(f"\nExamples:\n{''.join(rows)}")


@click.command(
    "denoise",
    cls=_GroupedCommand,
    params=list(ALL_OPTIONS),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True)
@click.version_option(__version__)
@click.pass_obj
def command(on_start: Callable[[], None], /, **options: Any) -> int:
    """Denoise files, directories or - (standard input) into NAME_denoised.EXT."""
    from denoise_cli.run import run_batch

    on_start()
    return EXIT_FAILURE if run_batch(**options) else 0


def run_command(arguments: Sequence[str] | None, on_start: Callable[[], None]) -> int:
    """Run the command, and return its exit status."""
    try:
        return command.main(arguments, "denoise", standalone_mode=False, obj=on_start)
    except click.UsageError as error:
        return _report_failure(f"{error.format_message()} See denoise --help.", EXIT_USAGE)
    except UsageError as error:
        return _report_failure(str(error), EXIT_USAGE)
    except DenoiseError as error:
        return _report_failure(str(error), EXIT_FAILURE)
    except OSError as error:  # such as a full disk while a report is written
        return _report_failure(error.strerror or str(error), EXIT_FAILURE)
    except click.Abort:
        return _report_failure("interrupted; no partial file was left", EXIT_INTERRUPTED)


def _report_failure(message: str, status: int) -> int:
    print_message(message)
    return status
