"""What `ortprobe watch` keeps current while the program runs: its files, the metrics and the terminal."""

from __future__ import annotations

import argparse
import os
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ortprobe.commands.output_flags import Outputs
from ortprobe.commands.watch import metrics
from ortprobe.commands.watch.footer import Footer
from ortprobe.errors import UsageError
from ortprobe.report.data import Report, Result
from ortprobe.system.files import descriptor_of, write_file
from ortprobe.text import printable


class LiveOutputs(Outputs):
    """Leaving it gives the terminal back."""

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args, sys.stderr, more_files=["metrics"])
        self.interval: float | None = args.interval
        if args.metrics is not None:
            metrics.check_installed()
            self.interval = self.interval or metrics.INTERVAL
        self._footer = Footer(self._screen)
        self._started = time.monotonic()
        self._held: dict[tuple[int | None, str], int] = {}

    def __enter__(self) -> LiveOutputs:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):
            self._footer.close()

    def say(self, news: str) -> None:
        from rich.text import Text

        with suppress(OSError):
            self._screen.show([Text(f"ortprobe: {news}")])

    def interim(self, results: list[Result]) -> None:
        """Replaces the files, and shows what the running programs hold. A failure is only a warning."""
        from rich.text import Text

        from ortprobe.commands.watch import interim

        seconds = time.monotonic() - self._started
        report = self._judge(results)
        note = f"this report was written {seconds:,.1f} s into the watch, before its end"
        warnings = []
        for name, path in self._files.items():
            # A pipe, a stream or a job summary takes one document, which is the last.
            is_file = descriptor_of(path) is None and (os.path.isfile(path) or not os.path.exists(path))
            if is_file and not self._is_job_summary(name):
                try:
                    write_file(
                        path, self._document(name, replace(report, notes=[*report.notes, note]), final=False)
                    )
                except UsageError as error:
                    warnings.append(
                        Text(f"ortprobe: {printable(error.problem)}; it will try again", "yellow")
                    )
        running = replace(report, results=[result for result in report.results if result.running])
        with suppress(OSError):  # a closed standard error is no reason to end the program
            if self._footer.possible:
                title, *rows = interim.table(running, self._held, seconds)
                self._footer.show([title, *warnings, *rows])
            else:
                self._footer.close()
                self._screen.show([*interim.lines(running, self._held, seconds), *warnings])
        self._held = {
            (r.pid, name): counts.outstanding for r in running.results for name, counts in r.counts.items()
        }

    def _document(self, name: str, report: Report, *, final: bool = True) -> str:
        if name != "metrics":
            return super()._document(name, report)
        current = [result for result in report.results if final or result.running]
        return metrics.render(report, current, Path(self._files[name]).stem)
