"""Prints each probe's verdict as it comes, on a terminal and in a pipe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from rich.text import Text

from ortprobe.report.data import Report, Result, RuntimeInfo
from ortprobe.report.formats import terminal
from ortprobe.report.formats.comparison import Builds
from ortprobe.report.formats.screen import Progress, Screen


class Stream(Progress):
    """`judge` applies the user's policy to results. `render` gives what follows their lines in a report."""

    def __init__(
        self,
        screen: Screen,
        names: Sequence[str],
        builds: Sequence[RuntimeInfo],
        judge: Callable[[list[Result]], Report],
        render: Callable[[Report], list[Text]],
    ) -> None:
        super().__init__(screen, len(names) * len(builds))
        planned = [Result(name, runtimes=[build]) for name in names for build in builds]
        self._builds = Builds(Report(planned))
        self._name_width = terminal.name_width(map(self._builds.name, planned))
        self._judge, self._render = judge, render
        self._finished: list[Result] = []
        self.notes: list[str] = []

    def note(self, text: str) -> None:
        self.notes.append(text)
        self._show(list(terminal.note_lines(text)))

    def done(self, result: Result) -> None:
        (judged,) = self._judge([result]).results
        self._finished.append(judged)
        # Wide enough for "skipped" and "no leak". The rare "inconclusive" may stand out.
        self._show(list(terminal.verdict_line(judged, self._builds.name(judged), 7, self._name_width)))
        super().done(result)

    def put_off(self, result: Result) -> None:
        super().done(result)

    def __enter__(self) -> Stream:
        super().__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        """A run that is cut short shows what it has found, and no closing verdict."""
        super().__exit__(*error)
        self._visible = False
        failed = [replace(result, notes=[]) for result in self._finished if result.verdict == "failed"]
        if error[0] and failed:
            self._show(self._render(Report(failed))[:-1])

    def _show(self, lines: list[Text]) -> None:
        with suppress(OSError):  # the closing lines meet it again, once the report's files are saved
            if self._visible:
                self._bar.stop()
            self._screen.show(lines)
            if self._visible:
                self._bar.start()
