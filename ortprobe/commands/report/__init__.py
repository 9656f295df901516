"""`ortprobe report`: show or convert a saved report."""

from __future__ import annotations

import argparse
import sys

from ortprobe.commands.output_flags import Outputs, add_output_arguments
from ortprobe.ledger import run_folder
from ortprobe.report.data import Report
from ortprobe.report.policy import apply_policy


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "report",
        help="show a saved report, or convert it to another format",
        description="Show a report saved with --json, or convert it. The verdict and the exit status are "
        "the saved ones, unless --suppress, --baseline or --fail-on changes them.",
    )
    parser.add_argument("file", metavar="FILE.json", help="a report saved with --json; - is standard input")
    parser.add_argument(
        "--since",
        metavar="OLD.json",
        help="an earlier report of the same watched process: show only what was added since then",
    )
    add_output_arguments(parser, None)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    path = "/dev/stdin" if args.file == "-" else args.file
    if args.since is None and run_folder.was_left(folder := run_folder.beside(path)):
        from ortprobe.commands.report import left_behind

        report = left_behind.load(path, folder)
    else:
        report = Report.load(path)
    if args.since is not None:
        from ortprobe.commands.report.since import since

        report = since(report, Report.load(args.since), args.file, args.since)
    outputs = Outputs(args, sys.stdout, saved=path)
    return outputs.publish(
        apply_policy(
            report, suppressions=outputs.suppressions, fail_on=args.fail_on, baseline=outputs.baseline
        )
    )
