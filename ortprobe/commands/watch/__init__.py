"""`ortprobe watch`: any unmodified program."""

from __future__ import annotations

import argparse
from typing import Any

from ortprobe.commands import argument_types
from ortprobe.commands.output_flags import FAILED, add_output_arguments
from ortprobe.commands.watch import metrics
from ortprobe.errors import UsageError
from ortprobe.report.changes import together
from ortprobe.system.imports import importing

_EXAMPLES = """examples:
  ortprobe watch -- ./my_tests --filter Session
  ortprobe watch --keep-status -- ./one_test
  ortprobe watch --json report.json -- node app.js
  ortprobe watch --apply shrinkage,no-patterns -- python embed.py
  ortprobe watch --interval 60 -- python server.py
  ortprobe watch --interval 60 --metrics ortprobe.prom -- ./server
  ortprobe watch --pid 4242 --duration 300"""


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
        help=f"keep a Prometheus text file up to date (default --interval: {metrics.INTERVAL:g})",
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
    parser.add_argument(
        "--keep-status",
        action="store_true",
        help="for launching tests: end as the program did, and print no report, unless a finding fails",
    )
    argument_types.add_apply_argument(parser)
    argument_types.add_pairs_argument(parser)
    argument_types.add_budget_arguments(parser)
    add_output_arguments(parser, "piles", of_processes=True)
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
    if args.pid is not None and args.keep_status:
        raise UsageError(
            "--keep-status needs a command, since only its parent learns its status",
            "leave it out with --pid",
        )
    if args.pid is not None and args.apply:
        raise UsageError(
            "--apply needs a command, since a running process has made its sessions",
            "start the program under ortprobe watch, or leave it out with --pid",
        )
    if args.pid is None and args.duration is not None:
        raise UsageError(
            "--duration needs --pid", "to end a command after a time: ortprobe watch -- timeout 60 ./server"
        )


def run(args: argparse.Namespace) -> int:
    with importing():
        from ortprobe.commands.watch.launch import watch
        from ortprobe.commands.watch.live_outputs import LiveOutputs
        from ortprobe.commands.watch.signals import Signals, die_of

    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    _check(args, command)
    outputs, pairs = LiveOutputs(args), argument_types.pairs(args)
    with Signals() as signals, outputs:
        if args.pid is None:
            lazily = args.keep_status and outputs.interval is None
            settings = together(args.apply)
            watched = watch(command, pairs, args.grace, signals, outputs, settings=settings, lazily=lazily)
        else:
            # Only now: importing numpy can start threads.
            from ortprobe.commands.watch.attach import attach

            watched = attach(args.pid, pairs, args.duration, signals, outputs)
    if not args.keep_status or watched.returncode is None:
        return outputs.finish(watched.results, watched.notes, error=watched.error, service=watched.service)

    # A test that passes although it could not be checked should say so. One that fails has said enough.
    has_doubt = not watched.is_unused and bool(watched.error or any(each.error for each in watched.results))
    quiet = not (args.verbose or (has_doubt and watched.returncode == 0))
    status = outputs.finish(
        watched.results, watched.notes, error=watched.error, quiet=quiet, service=watched.service
    )
    if status == FAILED:
        return FAILED
    if watched.returncode < 0:
        die_of(-watched.returncode)
    return watched.returncode if watched.returncode >= 0 else 128 - watched.returncode
