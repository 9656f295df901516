"""`ortprobe tune`: measures a model under each memory setting."""

from __future__ import annotations

import argparse
import sys
from typing import Any, get_args

from ortprobe.commands import workload_flags
from ortprobe.commands.argument_types import count, factor, path
from ortprobe.errors import UsageError
from ortprobe.report.memory import Language

_EXAMPLES = """examples:
  ortprobe tune model.onnx --dim batch_size=1..16 --dim sequence_length=8..384
  ortprobe tune detector.onnx --dim height=320..1280:32 --dim width=320..1280:32
  ortprobe tune model.onnx --concurrency 4 --language c++ --json tuning.json

exit status: 0 measured, 2 bad usage or input, 3 the default setting crashed or timed out"""

_MOST_SHAPES = 1000


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "tune",
        help="measure a model under each memory setting, and print the best one's lines",
        usage="%(prog)s [options] MODEL",
        description="Run one mix of input shapes under each memory setting of ONNX Runtime and glibc, each "
        "in a new process. Show peak memory, idle memory and latency, then the lines to paste for the best "
        "trade.",
        epilog=_EXAMPLES,
    )
    group = workload_flags.add_arguments(parser)
    group.add_argument("--lib", metavar="PATH", type=path, help=workload_flags.LIBRARY_HELP)

    group = parser.add_argument_group("measuring")
    group.add_argument(
        "--shapes",
        metavar="N",
        type=count,
        default=10,
        help="shapes in the mix, each run twice (default: 10)",
    )
    group.add_argument(
        "--rounds",
        metavar="N",
        type=count,
        help="processes for each setting (default: 2 if that takes under two minutes, else 1)",
    )

    group = parser.add_argument_group("the answer")
    group.add_argument(
        "--max-slowdown",
        metavar="FACTOR",
        type=factor,
        default=1.25,
        help="the most latency to accept, as a multiple of the default's (default: 1.25)",
    )
    group.add_argument(
        "--language",
        choices=get_args(Language),
        default="python",
        help="of the lines to paste; settings that it lacks are left out (default: python)",
    )
    group.add_argument("--json", metavar="FILE", help="write the measurements as JSON; - is standard output")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from ortprobe.commands.tune import table
    from ortprobe.commands.tune.compare import compare, settings_for
    from ortprobe.commands.tune.results import recommend
    from ortprobe.report.formats.screen import Progress, Screen
    from ortprobe.system.files import descriptor_of, write_file

    workload_flags.check_count(args, "shapes", _MOST_SHAPES)
    if args.language == "javascript" and args.concurrency > 1:
        raise UsageError(
            "onnxruntime-node runs a session's requests one at a time", "leave out --concurrency"
        )
    workload = workload_flags.workload(args, args.lib)
    json_file = workload_flags.output_files(args, ["json"], [workload]).get("json")
    # A document on standard output has it to itself.
    screen = Screen(sys.stderr if json_file and descriptor_of(json_file) == 1 else sys.stdout)
    settings = settings_for(args.language, args.concurrency)
    with Progress(screen, 0) as progress:
        tuning = compare(workload, settings, args.dim, args.shapes, args.rounds, progress.move_to)

    best = recommend(tuning.measurements, args.max_slowdown)
    try:
        screen.show(table.render(tuning, best, args.max_slowdown))
        if lines := table.to_paste(best.setting, args.language):
            screen.write("\n".join(["", *lines, ""]))  # never wrapped, so that they can be pasted
    except OSError as error:
        raise UsageError(f"cannot print the table: {error.strerror}", "send it elsewhere") from None
    finally:
        if json_file:
            write_file(json_file, table.to_json(tuning, best, args.language))
    return 0
