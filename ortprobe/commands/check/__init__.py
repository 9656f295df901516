"""`ortprobe check`: the built-in probes."""

from __future__ import annotations

import argparse
from typing import Any

from ortprobe.commands import argument_types, probe_flags
from ortprobe.commands.check.bug_report import flag as bug_report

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
    bug_report.add_argument(parser)
    probe_flags.add_arguments(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from ortprobe.probes import plan
    from ortprobe.probes.runner.tasks import Probe

    if args.list:
        _list_probes()
        return 0
    planned = plan(probe_flags.settings(args, args.files), args.only)
    # A custom-op library that does not load is then refused at once, not after all the other probes.
    planned.sort(key=lambda each: each.name != "custom-ops")
    probes = [
        Probe(each.name, each.module, each.function, each.settings, each.runs_model, each.warmup)
        for each in planned
    ]
    return probe_flags.measure(args, lambda runner: runner.find_inputs(probes), bug_report.prepare(args))


def _list_probes() -> None:
    from ortprobe.probes import catalogue

    probes = catalogue()
    width = max(len(probe.name) for probe in probes)
    for probe in probes:
        when = " (runs only with --only)" if probe.on_request else ""
        print(f"{probe.name:{width}}  {probe.summary}{when}", flush=True)
