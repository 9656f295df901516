"""Terminals, pipes, widths and encodings."""

import contextlib
import fcntl
import io
import os
import pty
import re
import struct
import termios

import pytest
from support import reports

from ortprobe.report.data import Result
from ortprobe.report.formats import terminal
from ortprobe.report.formats.screen import Progress, Screen
from ortprobe.report.formats.source import Sources

COLOUR = re.compile(r"\x1b\[[\d;]*m")


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "COLUMNS", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")


def on_terminal(action, columns=80):
    """What `action` prints, which must fit the terminal's buffer."""
    reader, writer = pty.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    with open(writer, "w", encoding="utf-8") as stream:
        action(Screen(stream))
    data = b""
    with open(reader, "rb", buffering=0) as output, contextlib.suppress(OSError):
        while chunk := output.read(4096):
            data += chunk
    return data.decode().replace("\r\n", "\n")


def in_pipe(action, encoding="utf-8"):
    stream = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    action(Screen(stream))
    return stream.buffer.getvalue().decode(encoding)


def showing(report, verbose=False):
    return lambda screen: screen.show(
        terminal.render(report, verbose=verbose, width=screen.width, sources=Sources())
    )


def test_colour_is_for_terminals_that_want_it(monkeypatch):
    assert COLOUR.search(on_terminal(showing(reports.mixed())))
    assert "\x1b" not in in_pipe(showing(reports.mixed()))
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in on_terminal(showing(reports.mixed()))


def test_a_narrow_terminal_loses_nothing():
    narrow = COLOUR.sub("", on_terminal(showing(reports.mixed()), columns=40))
    assert max(map(len, narrow.splitlines())) <= 40
    assert narrow.split() == in_pipe(showing(reports.mixed())).split()


def test_a_pipe_is_never_wrapped(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    line = "  created by CreateCustomOpDomain at /src/ops.cc:41 in RegisterCustomOps"
    assert line in in_pipe(showing(reports.mixed())).splitlines()


@pytest.mark.parametrize("name", reports.AWKWARD_NAMES.values(), ids=reports.AWKWARD_NAMES)
def test_names_stay_text(name):
    text = in_pipe(showing(reports.named(name), verbose=True))
    assert all(line.isprintable() for line in text.split("\n"))
    assert f"  created by {name} at {name}.c:3" in text or not name.isprintable()


def test_what_the_locale_lacks_is_escaped():
    assert "modèle-\\u6a21\\u578b" in in_pipe(showing(reports.named("modèle-模型")), encoding="latin-1")


def test_progress_is_only_on_a_terminal():
    def run(screen):
        with Progress(screen, 2) as progress:
            progress.start("[/first]\x07")
            progress.done(Result("[/first]\x07"))
            progress.start("second")

    text = COLOUR.sub("", on_terminal(run))
    assert "[/first]\\x07" in text
    assert re.search(r"1/2 \S+ second", text)
    assert in_pipe(run) == ""


def test_a_closed_pipe_is_not_an_error():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as stream:
        showing(reports.mixed())(Screen(stream))
        assert os.path.samestat(os.fstat(writer), os.stat(os.devnull))
