"""Styled lines on whatever stream there is: a terminal of any width, a pipe, any encoding."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, TextIO

from ortprobe.report.data import Result
from ortprobe.text import printable

# Imported where they are used: `watch` makes its screen before its program starts, and shows nothing yet.
if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text


class Screen:
    """Lines are wrapped between words on a terminal, and never in a pipe, so that they can be searched."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._encoding = getattr(stream, "encoding", None) or "utf-8"
        self.is_terminal = stream.isatty()

    @cached_property
    def console(self) -> Console:
        from rich.console import Console

        return Console(
            file=self._stream,
            color_system=None if os.environ.get("NO_COLOR") else "auto",
            markup=False,
            highlight=False,
            emoji=False,
        )

    @cached_property
    def width(self) -> int | None:
        return self._columns() if self.is_terminal else None

    def _columns(self) -> int:
        """This stream's own width: standard output may be another terminal, or none."""
        if not os.environ.get("COLUMNS", "").isdecimal():
            with contextlib.suppress(OSError, ValueError):
                return os.get_terminal_size(self._stream.fileno()).columns or self.console.width
        return self.console.width

    def size(self) -> tuple[int, int]:
        """The terminal's columns and rows at this moment, or zeros."""
        try:
            columns, rows = os.get_terminal_size(self._stream.fileno())
        except (OSError, ValueError):
            return 0, 0
        return columns, rows

    def styled(self, line: Text, width: int) -> str:
        """One line with its escape codes, cut to `width`."""
        from rich.text import Text

        shown = line.copy() if self.encodable(line.plain) == line.plain else Text(self.encodable(line.plain))
        shown.truncate(width, overflow="crop")
        with self.console.capture() as capture:
            self.console.print(shown, soft_wrap=True, end="")
        return capture.get()

    def encodable(self, text: str) -> str:
        return text.encode(self._encoding, "backslashreplace").decode(self._encoding)

    def show(self, lines: Iterable[Text]) -> None:
        from rich.text import Text

        rows = Text("\n").join(row for line in lines for row in self._wrapped(line))
        with self.console.capture() as capture:
            self.console.print(rows, soft_wrap=True)
        self.write(capture.get())

    def write(self, text: str) -> None:
        try:
            self._stream.write(self.encodable(text))
            self._stream.flush()
        except BrokenPipeError:
            # The reader has left. Send the rest nowhere, or Python complains when it flushes at exit.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self._stream.fileno())
            os.close(nowhere)

    def _wrapped(self, line: Text) -> Iterator[Text]:
        """Continuations are indented. A word longer than the screen, such as a path, stays whole.

        So does a line with `no_wrap`, which is one to paste.
        """
        from rich.cells import cell_len
        from rich.text import Text

        indent = len(line.plain) - len(line.plain.lstrip(" ")) + 2
        while self.width is not None and line.cell_len > self.width and not line.no_wrap:
            plain = line.plain
            start = len(plain) - len(plain.lstrip(" "))
            gaps = [i for i in range(start + 1, len(plain)) if plain[i] == " " and plain[i - 1] != " "]
            if not gaps:
                break
            cut = max((i for i in gaps if cell_len(plain[:i]) <= self.width), default=gaps[0])
            yield line[:cut]
            line = Text(" " * indent) + line[len(plain) - len(plain[cut:].lstrip(" ")) :]
        yield line


class Progress:
    """A bar with the names of the running probes, erased at the end. Silent unless on a terminal."""

    def __init__(self, screen: Screen, total: int) -> None:
        from rich import progress
        from rich.table import Column

        self._screen = screen
        self._running: Counter[str] = Counter()
        names = Column(no_wrap=True, overflow="crop", ratio=1)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=min(20, (screen.width or 80) // 5)),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False, table_column=names),
            console=screen.console,
            expand=True,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=total)
        self._visible = screen.is_terminal and screen.console.is_interactive

    def __enter__(self) -> Progress:
        if self._visible:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._visible:
            self._bar.stop()

    def start(self, name: str) -> None:
        self._running[name] += 1
        self._update(0)

    def done(self, result: Result) -> None:
        self._running -= Counter([result.name])
        self._update(1)

    def extend(self, more: int) -> None:
        """The work has turned out to have `more` parts than was known."""
        self._bar.update(self._task, total=(self._bar.tasks[0].total or 0) + more)

    def move_to(self, done: int, total: int, name: str) -> None:
        """For work that has one thing running at a time, and whose total may change."""
        self._bar.update(self._task, completed=done, total=total)
        self._running = Counter([name])
        self._update(0)

    def _update(self, advance: int) -> None:
        names = self._screen.encodable(printable(", ".join(self._running)))
        self._bar.update(self._task, advance=advance, description=names, refresh=self._visible)
