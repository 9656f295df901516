"""`ortprobe check`: the built-in probes. The rest of this folder is its --bug-report."""

from __future__ import annotations

import argparse
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ortprobe.commands import argument_types, probe_flags, say
from ortprobe.errors import InconclusiveError, UsageError

if TYPE_CHECKING:
    from ortprobe.commands.probe_flags import Afterwards
    from ortprobe.probes.catalog import Probe
    from ortprobe.probes.runner import RunOptions
    from ortprobe.report.data import Report

_EXAMPLES = """examples:
  ortprobe check
  ortprobe check model.onnx --dim batch=4
  ortprobe check model.onnx --lib ort-1.14 --lib ort-1.15 --html report.html
  ortprobe check model.onnx --provider CUDA --provider-option device_id=0
  ortprobe check model.onnx --bug-report bug
  ortprobe check --custom-ops libmyops.so"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "check",
        help="run the built-in probes, on your models or on embedded ones",
        usage="%(prog)s [options] [MODEL ...]",
        description="Test a build of ONNX Runtime for leaks. Each probe repeats one kind of work in a "
        "process of its own, and is judged after that process has exited.",
        epilog=_EXAMPLES,
    )
    parser.add_argument(
        "files",
        metavar="MODEL",
        nargs="*",
        type=argument_types.path,
        help=".onnx or .ort (default: embedded models)",
    )
    parser.add_argument("--list", action="store_true", help="list the built-in probes and exit")
    parser.add_argument(
        "--bug-report",
        metavar="FOLDER",
        type=argument_types.path,
        help="for the first failing finding, write a cut-down model.onnx, reproduce.c and issue.md",
    )
    probe_flags.add_arguments(parser)
    argument_types.add_budget_arguments(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from ortprobe.probes import plan

    if args.list:
        _list_probes()
        return 0
    settings = probe_flags.settings(args, args.files)
    probes = plan(settings, args.only)
    # A custom-op library that does not load is then refused at once, not after all the other probes.
    probes.sort(key=lambda each: each.name != "custom-ops")
    return probe_flags.measure(
        args, lambda runner: runner.find_inputs(probes, settings), _prepare_bug_report(args)
    )


def _list_probes() -> None:
    from ortprobe.probes import catalogue

    probes = catalogue()
    width = max(len(probe.name) for probe in probes)
    for probe in probes:
        when = " (runs only with --only)" if probe.on_request else ""
        print(f"{probe.name:{width}}  {probe.summary}{when}", flush=True)


def _prepare_bug_report(args: argparse.Namespace) -> Afterwards:
    """Refuses a mistake in --bug-report now, and gives what to do once the report is out.

    That writes to standard error only, and never changes the exit status.
    """
    if args.bug_report is None:
        return lambda report, probes, options: None
    if not args.files:
        raise UsageError("--bug-report cuts down a model, and no model is named", "add the model's path")
    try:
        import onnx  # noqa: F401
    except ImportError:
        raise UsageError("--bug-report needs the onnx package", "install it: pip install onnx") from None
    from ortprobe.commands.check.bug_report import check_folder, make_bug_report

    check_folder(args.bug_report)

    def write(report: Report, probes: Sequence[Probe], options: RunOptions) -> None:
        try:
            make_bug_report(report, probes, options, args.bug_report, say)
        except (UsageError, InconclusiveError, OSError) as error:
            say(f"no bug report was written: {error}")
        except Exception:
            say(f"{traceback.format_exc()}no bug report was written; this is a bug in ortprobe")

    return write
