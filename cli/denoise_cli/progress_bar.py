"""The progress bar."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class ProgressBar:
    """Drawn on stderr inside `show`, if `visible`. Any thread may update it."""

    def __init__(self, *, visible: bool) -> None:
        self.visible = visible
        self._display: Any = None
        self._finished_count = self._file_count = 0

    @contextmanager
    def show(self, file_count: int) -> Iterator[None]:
        if not self.visible:
            yield
            return
        from rich import console, progress

        display = progress.Progress(
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            "{task.description}",
            progress.TimeRemainingColumn(),
            "left",
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._file_count = file_count
        self._task = display.add_task(self._format_file_count(), total=1)
        self._display = display
        try:
            with display:
                yield
        finally:
            self._display = None

    def update(self, fraction: float) -> None:
        if display := self._display:
            display.update(self._task, completed=fraction)

    def count_file(self) -> None:
        self._finished_count += 1
        if self._display:
            self._display.update(self._task, description=self._format_file_count())

    @contextmanager
    def suspend_display(self) -> Iterator[None]:
        """Hide the bar inside a `with` block, so that other output can be printed."""
        if display := self._display:
            display.stop()
        yield
        if self._display:
            display.start()

    def _format_file_count(self) -> str:
        return (
            f"{self._finished_count} of {self._file_count} files," if self._file_count > 1 else ""
        )
