"""The entry point: signals, standard streams and the exit status.

Other modules are imported only after the signal handlers are in place, so that Ctrl-C during
start-up gives no traceback.
"""

import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

# Windows has no SIGHUP.
STOP_SIGNALS = [
    stop_signal
    for stop_signal in signal.Signals
    if stop_signal.name in ("SIGINT", "SIGTERM", "SIGHUP")
]


class _SignalInterrupt(BaseException):
    """A signal raised as an exception, so that stack unwinding removes partial files."""


def invoke_cli(
    arguments: Sequence[str] | None = None, *, on_start: Callable[[], None] = lambda: None
) -> int:
    """Run the command, and return its exit status. `on_start` is called before any work."""
    from denoise_cli.command import run_command

    return run_command(arguments, on_start)


def main() -> None:
    """Run the command, and exit."""
    _install_signal_handler(_exit_by_signal)
    _open_closed_streams()
    _configure_process()
    try:
        status = invoke_cli(on_start=lambda: _install_signal_handler(_raise_interrupt))
        _install_signal_handler(_exit_by_signal)
    except _SignalInterrupt as interrupt:
        _exit_by_signal(interrupt.args[0])
    _discard_unwritten_output()
    if "OpenImageIO" not in sys.modules:  # which would report its frozen objects as leaks
        gc.freeze()
    sys.exit(status)


def _install_signal_handler(handler: Callable[[int, object], None]) -> None:
    for signal_number in STOP_SIGNALS:
        if signal.getsignal(signal_number) is not signal.SIG_IGN:  # as SIGHUP is under nohup
            signal.signal(signal_number, handler)


def _raise_interrupt(signal_number: int, frame: object) -> None:
    raise _SignalInterrupt(signal_number)


def _exit_by_signal(signal_number: int, frame: object = None) -> None:
    """Terminate by the signal itself, since only then does a shell loop or xargs stop too."""
    if signal_number == signal.SIGINT:
        with suppress(OSError):
            os.write(2, b"denoise: interrupted; no partial file was left\n")
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)


def _open_closed_streams() -> None:
    """Fill the descriptors of closed standard streams, which an image file would otherwise get.

    Input and output are opened in the wrong direction, so that using them is still an error.
    """
    streams = {"stdin": os.O_WRONLY, "stdout": os.O_RDONLY, "stderr": os.O_WRONLY}
    for name, flags in streams.items():
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, flags)
            setattr(sys, name, os.fdopen(descriptor, "r" if name == "stdin" else "w"))


def _discard_unwritten_output() -> None:
    """Discard buffered output whose write error was handled, or Python reports it again at exit."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _configure_process() -> None:
    """Apply process-wide settings, which the library must leave to its caller."""
    from denoise import set_single_thread_environment

    set_single_thread_environment()
    os.environ.setdefault("SVT_LOG", "1")  # the AV1 encoder would print its settings
    # Importing numba creates many objects and no garbage. Scanning them, during the import and at
    # exit, takes longer than denoising a small image.
    gc.set_threshold(200_000)
    sys.setswitchinterval(1e-4)  # a thread between two kernels would wait 5 ms for the GIL
