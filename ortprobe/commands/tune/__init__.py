"""`ortprobe tune`: measures a model or a program under each memory setting."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

from ortprobe.commands import workload_flags
from ortprobe.commands.argument_types import count, factor, path
from ortprobe.errors import UsageError
from ortprobe.report.languages import Language

if TYPE_CHECKING:
    from ortprobe.commands.tune.results import OnProgress, Tuning

_EXAMPLES = """examples:
  ortprobe tune model.onnx --dim batch_size=1..16 --dim sequence_length=8..384
  ortprobe tune detector.onnx --dim height=320..1280:32 --dim width=320..1280:32
  ortprobe tune model.onnx --concurrency 4 --language c++ --json tuning.json
  ortprobe tune -- python embed.py --batch 256

exit status: 0 measured, 2 bad usage or input, 3 the default setting crashed or timed out"""

_MOST_SHAPES = 1000
_ONLY_FOR_MODELS = ("dim", "concurrency", "threads", "custom_ops", "inputs", "lib", "shapes")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "tune",
        help="measure a model or a program under each memory setting, and print the best one's lines",
        usage="%(prog)s [options] MODEL\n       %(prog)s [options] -- COMMAND [ARGUMENT ...]",
        description="Run a model on one mix of input shapes, or a program that ends by itself, under each "
        "memory setting of ONNX Runtime and glibc. Show peak memory, idle memory and latency, then the lines "
        "to paste for the best trade.",
        epilog=_EXAMPLES,
    )
    group = workload_flags.add_arguments(parser, needs_model=False)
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
        help="of the lines to paste; settings that it lacks are left out (default: the program's, or python)",
    )
    group.add_argument("--json", metavar="FILE", help="write the measurements as JSON; - is standard output")
    parser.set_defaults(run=partial(run, parser), after_dashes=[])


def _for_model(args: argparse.Namespace) -> tuple[str | None, Callable[[OnProgress], Tuning]]:
    """The file for the JSON, and the function that measures."""
    from ortprobe.commands.tune.compare import compare

    workload_flags.check_count(args, "shapes", _MOST_SHAPES)
    if args.language == "javascript" and args.concurrency > 1:
        raise UsageError(
            "onnxruntime-node runs a session's requests one at a time", "leave out --concurrency"
        )
    workload = workload_flags.workload(args, args.lib)
    json_file = workload_flags.output_files(args, ["json"], [workload]).get("json")
    return json_file, partial(
        compare, workload, args.language or "python", args.dim, args.shapes, args.rounds
    )


def _for_program(
    parser: argparse.ArgumentParser, args: argparse.Namespace
) -> tuple[str | None, Callable[[OnProgress], Tuning]]:
    """The same for a command."""
    from ortprobe.commands.tune.program import Program, compare_on_program

    for name in _ONLY_FOR_MODELS:
        if getattr(args, name) != parser.get_default(name):
            raise UsageError(
                f"--{name.replace('_', '-')} is for a model, and a program chooses that itself",
                "leave it out",
            )
    json_file = workload_flags.output_files(args, ["json"], []).get("json")
    if json_file in args.after_dashes:
        raise UsageError(f"--json would overwrite {json_file}", "give --json a file of its own")
    program = Program(args.after_dashes, args.max_memory, args.timeout)
    return json_file, partial(compare_on_program, program, args.language, args.rounds, args.max_slowdown)


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    from ortprobe.commands.tune import table
    from ortprobe.commands.tune.results import recommend
    from ortprobe.report.formats.screen import Progress, Screen
    from ortprobe.system.files import descriptor_of, write_file

    if not args.model and len(args.after_dashes) == 1 and args.after_dashes[0].endswith((".onnx", ".ort")):
        args.model = path(args.after_dashes.pop())
    if bool(args.model) == any(args.after_dashes[:1]):
        raise UsageError(
            "give either a MODEL or a command", "put a command after --, as in: ortprobe tune -- ./batch"
        )
    json_file, measure = _for_model(args) if args.model else _for_program(parser, args)
    # A document on standard output has it to itself.
    screen = Screen(sys.stderr if json_file and descriptor_of(json_file) == 1 else sys.stdout)
    with Progress(screen, 0) as progress:
        tuning = measure(progress.move_to)

    best = recommend(tuning.measurements, args.max_slowdown)
    try:
        screen.show(table.render(tuning, best, args.max_slowdown))
        if lines := table.to_paste(best.setting, tuning):
            screen.write("\n".join(["", *lines, ""]))  # never wrapped, so that they can be pasted
    except OSError as error:
        raise UsageError(f"cannot print the table: {error.strerror}", "send it elsewhere") from None
    finally:
        if json_file:
            write_file(json_file, table.to_json(tuning, best))
    return 0
