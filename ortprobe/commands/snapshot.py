"""`ortprobe snapshot`: the report on a watched process, now."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from ortprobe.commands import argument_types
from ortprobe.commands.output_flags import Outputs, add_output_arguments

_EXAMPLES = """examples:
  ortprobe snapshot 4242
  ortprobe snapshot 4242 --json evening.json
  ortprobe report evening.json --since morning.json"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "snapshot",
        help="report now on a process that is being watched",
        description="Report on a process that runs under `ortprobe watch`, without pausing it.",
        epilog=_EXAMPLES,
    )
    parser.add_argument(
        "pid",
        metavar="PID",
        type=argument_types.count,
        help="the process; the id of `ortprobe watch` itself stands for all of its processes",
    )
    add_output_arguments(parser, "piles", of_processes=True)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from ortprobe.ledger.requests import snapshot_report

    outputs = Outputs(args, sys.stdout)
    report = snapshot_report(args.pid)
    return outputs.finish(report.results, service=report.service)
