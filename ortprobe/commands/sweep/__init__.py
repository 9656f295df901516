"""`ortprobe sweep`: every function of the C API, on its success and failure paths."""

from __future__ import annotations

import argparse
import os
from functools import partial
from typing import Any

from ortprobe.commands import argument_types, probe_flags

_EXAMPLES = """examples:
  ortprobe sweep --lib build/libonnxruntime.so
  ortprobe sweep --only CreateOpAttr
  ortprobe sweep model.onnx --custom-ops libmyops.so --only 'input-*'
  ortprobe sweep --provider-library libmyprovider.so
  ortprobe sweep --lib ort-next --baseline ort-today.json"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "sweep",
        help="hunt for leaks in the whole API of a build or plug-in",
        usage="%(prog)s [options] [MODEL ...]",
        description="Call every function of ONNX Runtime's C API so that it succeeds and so that it fails, "
        "switch features on and off, and make callbacks fail. With a model or a provider, also run inputs "
        "that do not fit. --only takes probes, functions and cases.",
        epilog=_EXAMPLES,
    )
    parser.add_argument(
        "files",
        metavar="MODEL",
        nargs="*",
        type=argument_types.path,
        help=".onnx or .ort (default: embedded models)",
    )
    parser.add_argument("--list", action="store_true", help="list the probes and their cases, and exit")
    probe_flags.add_arguments(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from ortprobe.commands.sweep.plan import cases_in, plan
    from ortprobe.commands.sweep.sweeper import Sweeper

    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # whatever it was: thousands of odd calls are nobody's data
    settings = probe_flags.settings(args, args.files)
    probes = plan(settings, args.only, under_valgrind=args.valgrind)
    if args.list:
        for probe in probes:
            cases = (f"  {case}" for case in cases_in(probe) if case != probe.name)
            print(probe.name, *cases, sep="\n", flush=True)
        return 0
    sweeper = partial(Sweeper, is_partial=bool(args.only))
    return probe_flags.measure(
        args,
        lambda runner: runner.find_inputs(probes, settings),
        kind=sweeper,
        preload=[str(probes[0].source)],
    )
