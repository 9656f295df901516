"""`ortprobe watch`: any unmodified program."""

from __future__ import annotations

import argparse
from typing import Any

from ortprobe.commands import argument_types
from ortprobe.commands.output_flags import add_output_arguments
from ortprobe.errors import UsageError
from ortprobe.system.imports import importing

_EXAMPLES = """examples:
  ortprobe watch -- ./my_tests --filter Session
  ortprobe watch --json report.json -- node app.js
  ortprobe watch --interval 60 -- python server.py
  ortprobe watch --interval 60 --metrics ortprobe.prom -- ./server
  ortprobe watch --pid 4242 --duration 300"""
# How often the metrics are written if --interval does not say.
_METRICS_INTERVAL = 60.0
# What showing a report imports.
_SHOWING = ("rich.text", "rich.console", "ortprobe.commands.watch.interim")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "watch",
        help="watch any unmodified program that uses ONNX Runtime",
        usage="%(prog)s [options] -- COMMAND [ARGUMENT ...]\n       %(prog)s [options] --pid PID",
        description="Run a program and report on each of its processes that used ONNX Runtime. Its streams "
        "and signals pass through, and the report goes to standard error. Ctrl-C stops it and reports. "
        "With --pid, attach to a running process instead, and leave it running.",
        epilog=_EXAMPLES,
    )
    parser.add_argument("command", metavar="COMMAND", nargs=argparse.REMAINDER, help="the program to run")
    parser.add_argument(
        "--interval",
        metavar="SECONDS",
        type=argument_types.seconds,
        help="this often, show what is outstanding and growing, and replace the report files",
    )
    parser.add_argument(
        "--metrics",
        metavar="FILE",
        help=f"keep a Prometheus text file up to date (default --interval: {_METRICS_INTERVAL:g})",
    )
    parser.add_argument(
        "--pid", type=argument_types.count, help="attach to this running process; it takes gdb"
    )
    parser.add_argument(
        "--duration",
        metavar="SECONDS",
        type=argument_types.seconds,
        help="with --pid: report and leave after this long (default: at Ctrl-C)",
    )
    parser.add_argument(
        "--grace",
        metavar="SECONDS",
        type=argument_types.seconds,
        default=10.0,
        help="time that the program gets to stop after Ctrl-C, before it is killed (default: 10)",
    )
    argument_types.add_pairs_argument(parser)
    add_output_arguments(parser, "piles")
    parser.set_defaults(run=run)


def _check(args: argparse.Namespace, command: list[str]) -> None:
    if args.pid is not None and command:
        raise UsageError(
            "both --pid and a command were given", "attach with --pid, or run a command after --"
        )
    if args.pid is None and not (command and command[0]):
        raise UsageError(
            "no command to watch", "put it after --, as in: ortprobe watch -- ./server; or attach with --pid"
        )
    if args.pid is None and args.duration is not None:
        raise UsageError(
            "--duration needs --pid", "to end a command after a time: ortprobe watch -- timeout 60 ./server"
        )


def run(args: argparse.Namespace) -> int:
    from ortprobe.commands.watch.live_outputs import LiveOutputs
    from ortprobe.commands.watch.signals import Signals

    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    _check(args, command)
    outputs = LiveOutputs(args)
    pairs = argument_types.pairs(args)
    interval = args.interval or (None if args.metrics is None else _METRICS_INTERVAL)
    with Signals() as signals, outputs:
        # Only now: importing numpy can start threads.
        with importing():
            from ortprobe.ledger.vendor_pairs import PairSightings

        sightings = PairSightings(pairs)
        if args.pid is None:
            with importing():
                from ortprobe.commands.watch.launch import Options, watch

            options = Options(args.grace, interval, pairs, tuple(args.suppress), _SHOWING)
            results = watch(command, options, signals, outputs.interim, sightings)
        else:
            from ortprobe.commands.watch.attach import Visit, attach

            visit = Visit(args.pid, args.duration, interval, pairs)
            results = attach(visit, signals, outputs.interim, outputs.say, sightings)
    return outputs.finish(results, sightings.notes())
