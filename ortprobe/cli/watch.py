"""`ortprobe watch`: any unmodified program."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from ortprobe.cli import argument_types
from ortprobe.cli.output_flags import Outputs, add_output_arguments
from ortprobe.util.errors import UsageError

_EXAMPLES = """examples:
  ortprobe watch -- ./my_tests --filter Session
  ortprobe watch --json report.json -- node app.js
  ortprobe watch --interval 60 -- python server.py"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "watch",
        help="watch any unmodified program that uses ONNX Runtime",
        usage="%(prog)s [options] -- COMMAND [ARGUMENT ...]",
        description="Run a program and report on each of its processes that used ONNX Runtime. Its streams "
        "and signals pass through, and the report goes to standard error. Ctrl-C stops it and reports.",
        epilog=_EXAMPLES,
    )
    parser.add_argument("command", metavar="COMMAND", nargs=argparse.REMAINDER, help="the program to run")
    parser.add_argument(
        "--interval",
        metavar="SECONDS",
        type=argument_types.seconds,
        help="show what is outstanding and growing this often while the program runs",
    )
    parser.add_argument(
        "--grace",
        metavar="SECONDS",
        type=argument_types.seconds,
        default=10.0,
        help="time that the program gets to stop after Ctrl-C, before it is killed (default: 10)",
    )
    argument_types.add_pairs_argument(parser)
    add_output_arguments(parser, "leak")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from ortprobe.runner.watch.signals import Signals

    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        raise UsageError("no command to watch", "put it after --, as in: ortprobe watch -- ./server")
    outputs = Outputs(args, sys.stderr)
    pairs = argument_types.pairs(args)
    with Signals() as signals:
        from ortprobe.runner.watch.launch import Options, watch  # only now: importing numpy can start threads

        options = Options(args.grace, args.interval, pairs, suppress=tuple(args.suppress))
        results = watch(command, options, signals, outputs.interim)
    return outputs.finish(results)
