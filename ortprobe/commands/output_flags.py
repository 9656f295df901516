"""The options that every command shares: how results are judged, shown and saved."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from ortprobe.commands import say
from ortprobe.errors import UsageError
from ortprobe.report.budget import Budget
from ortprobe.report.data import Coverage, Report, Result, RuntimeInfo
from ortprobe.report.formats.screen import Screen
from ortprobe.report.formats.source import Sources
from ortprobe.report.memory import Service
from ortprobe.report.policy import FAIL_ON_CHOICES, FailOn, check_fail_on, make_report
from ortprobe.report.suppressions import load_suppressions, project_suppressions
from ortprobe.system.files import append_file, check_writable, descriptor_of, write_file

# rich takes long to import, and `watch` starts its program first.
if TYPE_CHECKING:
    from rich.text import Text

    from ortprobe.report.formats.streaming import Stream

FAILED = 1
_EXIT_STATUS = {"clean": 0, "failed": FAILED, "inconclusive": 3}
_FORMATS = {
    "json": "JSON",
    "junit": "JUnit XML",
    "html": "a self-contained page with plots",
    "sarif": "SARIF, for code scanning",
    "markdown": "Markdown, or add it to $GITHUB_STEP_SUMMARY if that is the file",
}
# GitHub drops a step's whole summary if it is larger.
_JOB_SUMMARY_BYTES = 1 << 20
# `--json model.onnx` is a forgotten file name, not a wish to lose the model.
_INPUT_SUFFIXES = frozenset({".onnx", ".ort", ".npz", ".py", ".so", ".toml"})


def _fail_on(text: str) -> FailOn:
    try:
        return check_fail_on(text)
    except UsageError:
        raise argparse.ArgumentTypeError(f"expected {FAIL_ON_CHOICES}, not {text!r}") from None


def add_output_arguments(
    parser: argparse.ArgumentParser, default_fail_on: str | None, *, of_processes: bool = False
) -> None:
    """Adds the flags that `Outputs` reads. `of_processes`: the results are named by command lines."""
    group = parser.add_argument_group("reports")
    for name, description in _FORMATS.items():
        group.add_argument(f"--{name}", metavar="FILE", help=f"write {description}; - is standard output")
    group.add_argument(
        "--suppress",
        metavar="FILE",
        action="append",
        default=[],
        help="a TOML file of findings that do not fail; may be repeated",
    )
    group.add_argument(
        "--fail-on",
        metavar="WHAT",
        type=_fail_on,
        default=default_fail_on,
        help="growth: leaks and growth fail; piles: leaks, and handles that the program piles up; leak: only "
        "leaks; or a list from lost, rising, finalized and outstanding, such as lost,rising: only findings "
        "with "
        f"that evidence (default: {default_fail_on or 'as saved'})",
    )
    group.add_argument(
        "--baseline",
        metavar="FILE",
        help="an earlier --json report: fail only on findings that are new or worse",
    )
    group.add_argument(
        "--print-suppressions",
        action="store_true",
        help="print the TOML that suppresses each failing finding; the report moves to standard error",
    )
    parser.set_defaults(keep_arguments=False, max_peak=None, max_growth=None)
    if of_processes:
        group.add_argument(
            "--keep-arguments",
            action="store_true",
            help="name processes by their whole command lines, with the arguments' values",
        )
    group.add_argument(
        "-v",
        "--verbose",
        action="store_true",
        help="add full stacks, notes, findings that do not fail, memory by part, and handles per type",
    )


class Outputs:
    """Reads and checks every file at once, so that a mistake costs no run.

    `saved` is the file of a report that is shown again: the project's suppressions are already in it.
    `more_files` are the flags of further outputs, whose documents a subclass makes.
    `inputs` are further files that no output may overwrite.
    """

    def __init__(
        self,
        args: argparse.Namespace,
        stream: TextIO,
        *,
        saved: str | None = None,
        more_files: Sequence[str] = (),
        inputs: Sequence[str] = (),
    ) -> None:
        self._args = args
        named = {
            name: getattr(args, name) for name in (*_FORMATS, *more_files) if getattr(args, name) is not None
        }
        self._files = {name: "/dev/stdout" if path == "-" else path for name, path in named.items()}
        self.suppressions = load_suppressions(args.suppress)
        if saved is None:
            with contextlib.suppress(FileNotFoundError):  # the working directory is gone
                self.suppressions += project_suppressions(Path.cwd())
        self.budget = Budget(args.max_peak, args.max_growth)
        self.baseline = None if args.baseline is None else Report.load(args.baseline)
        self._check_files(saved, [*args.suppress, *inputs])
        self._sources = Sources(os.path.getmtime(saved) if saved and os.path.isfile(saved) else None)
        # A document on standard output has it to itself.
        taken = any(_is_stream(path, stream) for path in self._files.values())
        self._screen = Screen(
            sys.stderr if taken or (args.print_suppressions and stream is sys.stdout) else stream
        )
        self._toml_screen = self._screen if taken else Screen(stream)
        self._stream: Stream | None = None

    def _check_files(self, saved: str | None, given: list[str]) -> None:
        reports = [
            path
            for path in (self._args.baseline, saved, getattr(self._args, "since", None))
            if path is not None
        ]
        earlier: dict[str, str] = {}
        for name, path in self._files.items():
            if not path:
                raise UsageError(f"--{name} has an empty file name", "give a file, or - for standard output")
            if self._is_job_summary(name):
                append_file(path, lambda size: "")
            else:
                check_writable(path)
            inputs = given + ([] if name == "json" else reports)
            is_input = os.path.isfile(path) and Path(path).suffix in _INPUT_SUFFIXES
            if is_input or any(_is_same(path, other) for other in inputs):
                raise UsageError(f"--{name} would overwrite {path}", f"give --{name} a file of its own")
            for other_name, other in earlier.items():
                if _is_same(path, other) and not _is_same(path, os.devnull):
                    raise UsageError(
                        f"--{other_name} and --{name} both name {path}", "give each its own file"
                    )
            earlier[name] = path

    def _is_job_summary(self, name: str) -> bool:
        """Whether this output is the file that the commands of a GitHub job's step all add to."""
        summary = os.environ.get("GITHUB_STEP_SUMMARY")
        path = self._files[name]
        return (
            name == "markdown" and bool(summary and _is_same(path, summary)) and descriptor_of(path) is None
        )

    def progress(
        self, names: Sequence[str], builds: Sequence[RuntimeInfo], coverage: Coverage | None
    ) -> Stream:
        """Shows each of these probes' results as it comes. `finish` then adds the rest."""
        from ortprobe.report.formats.streaming import Stream

        self._stream = Stream(
            self._screen, names, builds, partial(self._judge, coverage=coverage), self._render
        )
        return self._stream

    def finish(
        self,
        results: list[Result],
        notes: Iterable[str] = (),
        coverage: Coverage | None = None,
        error: str | None = None,
        *,
        quiet: bool = False,
        service: Service | None = None,
    ) -> int:
        """Judge, show and save. `error` keeps the whole from being clean. Returns the exit status."""
        report = replace(self._judge(results, coverage), service=service)
        return self.publish(replace(report, notes=[*report.notes, *notes], error=error), quiet=quiet)

    def _judge(self, results: list[Result], coverage: Coverage | None = None) -> Report:
        if self._args.keep_arguments:
            results = [replace(result, name=result.command or result.name) for result in results]
        report = make_report(
            list(map(self.budget.checked, results)),
            suppressions=self.suppressions,
            fail_on=self._args.fail_on,
            baseline=self.baseline,
            coverage=coverage,
        )
        return replace(report, notes=[*self._stream.notes, *report.notes]) if self._stream else report

    def _render(self, report: Report) -> list[Text]:
        from ortprobe.report.formats import terminal

        shown = self._stream.notes if self._stream else None
        return terminal.render(
            report, verbose=self._args.verbose, width=self._screen.width, sources=self._sources, shown=shown
        )

    def publish(self, report: Report, *, quiet: bool = False) -> int:
        """Show and save a judged report. One output that fails does not cost the others.

        With `quiet`, the terminal and a job summary get only a report that fails.
        """
        is_shown = not quiet or report.verdict == "failed"
        self.published = report
        failures = []
        for name, path in self._files.items():
            try:
                if not self._is_job_summary(name):
                    write_file(path, self._document(name, report))
                elif is_shown:
                    append_file(path, partial(self._job_summary, report))
            except UsageError as error:
                failures.append(error)
        try:
            if is_shown:
                self._screen.show(self._render(report))
            if self._args.print_suppressions:
                from ortprobe.report.formats import toml

                self._toml_screen.write(toml.render(report))
        except OSError as error:
            raise UsageError(f"cannot print the report: {error.strerror}", "send it elsewhere") from None
        if failures:
            raise failures[0]
        return 0 if report.inspected else _EXIT_STATUS[report.verdict]

    def _document(self, name: str, report: Report) -> str:
        if name == "json":
            return report.to_json()
        from ortprobe.report.formats import html, junit, markdown, sarif

        if name in ("junit", "sarif"):
            return junit.render(report) if name == "junit" else sarif.render(report)
        render = html.render if name == "html" else markdown.render
        return render(report, self._sources)

    def _job_summary(self, report: Report, size: int) -> str:
        """What to add to a summary of that size."""
        from ortprobe.report.formats import markdown

        gap = "\n\n" if size else ""
        room = min(markdown.MOST_BYTES, _JOB_SUMMARY_BYTES - size - len(gap))
        if text := markdown.render(report, self._sources, room):
            return gap + text
        say("ortprobe: the job summary is full, so this report is not in it")
        return ""


def _is_same(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


def _is_stream(path: str, stream: TextIO) -> bool:
    try:
        is_stream = os.path.samestat(os.stat(path), os.fstat(stream.fileno()))
    except (OSError, ValueError):
        return False
    return is_stream and not _is_same(path, os.devnull)
