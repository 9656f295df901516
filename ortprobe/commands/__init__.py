"""The `ortprobe` command. Each subcommand is a module, which imports the slow parts only when it runs."""

from __future__ import annotations

import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

from ortprobe.errors import InconclusiveError, UsageError
from ortprobe.system.imports import importing
from ortprobe.text import paragraph, signal_name

__all__ = ["main"]

_BAD_USAGE, _INCONCLUSIVE = 2, 3


class _Stopped(BaseException):
    """Unwinds the stack on a signal, so that children are killed and files removed."""

    def __init__(self, number: int) -> None:
        self.number = number


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line and returns its exit status."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's idle threads only cost start-up time
    try:
        _require_glibc()
        _fill_closed_streams()
        with _stopping_on_signals():
            with importing():
                from ortprobe.commands.parser import parse

                args = parse(sys.argv[1:] if arguments is None else arguments)
            status: int = args.run(args)
            return status
    except UsageError as error:
        return _fail(f"error: {error}", _BAD_USAGE)
    except InconclusiveError as error:
        return _fail(f"inconclusive: {error}", _INCONCLUSIVE)
    except _Stopped as stop:
        return _fail(f"stopped by {signal_name(stop.number)}, before a verdict", 128 + stop.number)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # else Python complains again when it flushes at exit
        return 128 + signal.SIGPIPE
    except Exception:
        # Python's own status for this is 1, which would read as a finding.
        return _fail(f"{traceback.format_exc()}this is a bug in ortprobe; please report it", _INCONCLUSIVE)


def _require_glibc() -> None:
    with suppress(ValueError, OSError):
        if sys.platform == "linux" and os.confstr("CS_GNU_LIBC_VERSION"):
            return
    system = "a Linux with another C library" if sys.platform == "linux" else sys.platform
    raise UsageError(f"ortprobe runs only on Linux with glibc, and this is {system}")


def _fill_closed_streams() -> None:
    """Keeps our pipes off descriptors 0 to 2. The fillers close on exec, so a program gets them closed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        if descriptor > 0:
            setattr(sys, "stdout" if descriptor == 1 else "stderr", os.fdopen(descriptor, "w"))
    os.close(descriptor)


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    """Turns a signal that asks ortprobe to stop into `_Stopped`."""
    # An ignored signal stays ignored, as nohup expects; a watched program inherits that too.
    numbers = [
        number
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    ]

    def stop(number: int, frame: object) -> NoReturn:
        for each in numbers:  # a second one must not cut the clean-up short
            signal.signal(each, signal.SIG_IGN)
        raise _Stopped(number)

    earlier = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def say(message: str) -> None:
    """Prints to standard error, with users' text made safe. A closed stream is no error."""
    with suppress(OSError):
        print("\n".join(paragraph(message)), file=sys.stderr, flush=True)


def _fail(message: str, status: int) -> int:
    say(message)
    return status
