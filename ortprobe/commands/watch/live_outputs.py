"""What `ortprobe watch` keeps current while the program runs: its files, the metrics and the terminal."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ortprobe.commands.output_flags import Outputs
from ortprobe.commands.watch import metrics
from ortprobe.commands.watch.footer import Footer
from ortprobe.errors import UsageError
from ortprobe.ledger import run_folder
from ortprobe.report.data import Report
from ortprobe.report.policy import as_unfinished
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
        self._limit: int | None = None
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

    def _replaced_files(self) -> dict[str, str]:
        """A pipe, a stream or a job summary takes one document, which is the last."""
        return {
            name: path
            for name, path in self._files.items()
            if descriptor_of(path) is None
            and (os.path.isfile(path) or not os.path.exists(path))
            and not self._is_job_summary(name)
        }

    @contextmanager
    def ready_for_kill(self, ledgers: Path, limit: int | None) -> Iterator[None]:
        """Has a kill of everything leave the runs in progress, and no earlier watch's verdict."""
        self._limit = limit
        files = self._replaced_files() if self.interval else {}
        with ExitStack() as stack:
            if report := files.get("json"):
                try:
                    if kept := run_folder.set_aside(report):
                        self.say(printable(f"the last watch was killed; see: ortprobe report {kept}"))
                    stack.enter_context(run_folder.keeping_runs(report, ledgers, limit))
                except OSError as error:
                    folder = printable(str(run_folder.beside(report)))
                    self.say(
                        f"runs in progress will not outlive a kill, for lack of {folder}: {error.strerror}"
                    )
            for name, path in files.items():
                with suppress(OSError, UsageError):  # the first interval reports it
                    if name != "metrics" and os.path.getsize(path):
                        write_file(path, self._document(name, as_unfinished(Report([]))))
            yield

    def interim(self, so_far: Report) -> None:
        """Replaces the files, and shows what the running programs hold. A failure is only a warning."""
        from rich.text import Text

        from ortprobe.commands.watch import interim

        seconds = time.monotonic() - self._started
        report = replace(self._judge(so_far.results), service=so_far.service)
        note = f"this report was written {seconds:,.1f} s into the watch, before its end"
        warnings = []
        saved = as_unfinished(replace(report, notes=[*report.notes, note]))
        for name, path in self._replaced_files().items():
            try:
                write_file(path, self._document(name, report if name == "metrics" else saved, final=False))
            except UsageError as error:
                warnings.append(Text(f"ortprobe: {printable(error.problem)}; it will try again", "yellow"))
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
        return metrics.render(report, current, Path(self._files[name]).stem, self._limit)
