"""Console output: reports on standard output; messages and progress on stderr."""

import errno
import logging
import sys
import threading
import warnings
from collections import Counter
from contextlib import ExitStack, suppress
from typing import Self, TextIO

from denoise import BatchRun, DenoiseError, Report
from denoise_cli.messages import print_message, write_lines
from denoise_cli.progress_bar import ProgressBar


class Console(logging.Handler):
    """Prints reports, log messages and a progress bar. Use it as a context manager."""

    def __init__(self, *, json: bool, quiet: bool, debug: bool) -> None:
        super().__init__(logging.DEBUG if debug else logging.ERROR if quiet else logging.INFO)
        self.progress_bar = ProgressBar(visible=sys.stderr.isatty() and not quiet)
        self._json, self._quiet = json, quiet
        self._write_error: str | None = None
        self._print_lock = threading.RLock()
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        logging.getLogger("denoise").setLevel(self.level)
        logging.getLogger().addHandler(self)
        self._exit_stack.enter_context(warnings.catch_warnings())
        if self.level != logging.DEBUG:
            # Libraries warn about harmless violations of a format. Corruption raises an error.
            warnings.simplefilter("ignore", UserWarning)
            warnings.filterwarnings("ignore", module=r"astropy\.io\.fits")
        return self

    def __exit__(self, *exc_info: object) -> None:
        logging.getLogger().removeHandler(self)
        self._exit_stack.close()

    def emit(self, record: logging.LogRecord) -> None:
        """Print a log record. Those of other libraries are printed only with --debug."""
        with self._print_lock:
            if self.level == logging.DEBUG:
                with self.progress_bar.suspend_display(), suppress(OSError):
                    write_lines(self.format(record), sys.stderr)
            elif record.name.partition(".")[0] == "denoise":
                with self.progress_bar.suspend_display():
                    print_message(record.getMessage())

    def print_reports(self, reports: BatchRun) -> bool:
        """Print each report as it arrives, and then a summary. Return whether any file failed."""
        stream = sys.stderr if reports.uses_standard_output else sys.stdout
        status_counts = Counter[str]()
        with self.progress_bar.show(len(reports)):
            for report in reports:
                status_counts[report.status] += 1
                with self._print_lock, self.progress_bar.suspend_display():
                    self.progress_bar.count_file()
                    self._print_report(report, stream)
        if len(reports) > 1 and not self._quiet:
            counts = sorted(status_counts.items())
            print_message(", ".join(f"{count} {status}" for status, count in counts))
        if self._write_error:
            raise DenoiseError(f"can't write the report: {self._write_error}")
        return "failed" in status_counts

    def _print_report(self, report: Report, stream: TextIO) -> None:
        """Print `report`, deferring any write error so that the remaining jobs continue.

        The error fails the run at the end, unless it is a closed stream and the report is text that
        accompanies an output image.
        """
        if report.status == "failed":
            print_message(f"{report.input}: {report.error}")
        try:
            if self._json:
                write_lines(report.to_json(), stream)
            elif not self._quiet and report.status != "failed":
                write_lines(str(report), stream)
        except OSError as error:
            has_no_reader = error.errno in (errno.EPIPE, errno.EBADF)
            if self._json or report.output is None or not has_no_reader:
                self._write_error = error.strerror
