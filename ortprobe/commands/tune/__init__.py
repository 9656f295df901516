"""`ortprobe tune`: measures a model under each memory setting."""

from __future__ import annotations

import argparse
import os
import sys
from typing import TYPE_CHECKING, Any, get_args

from ortprobe.commands.argument_types import (
    add_repeatable,
    count,
    dimension_range,
    factor,
    path,
    seconds,
    size,
)
from ortprobe.errors import UsageError
from ortprobe.report.memory import Language

if TYPE_CHECKING:
    from ortprobe.probes.workload import Workload

_EXAMPLES = """examples:
  ortprobe tune model.onnx --dim batch_size=1..16 --dim sequence_length=8..384
  ortprobe tune detector.onnx --dim height=320..1280:32 --dim width=320..1280:32
  ortprobe tune model.onnx --concurrency 4 --language c++ --json tuning.json

exit status: 0 measured, 2 bad usage or input, 3 the default setting crashed or timed out"""

_MOST_SHAPES = 1000
_MOST_THREADS = 256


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
    parser.add_argument("model", metavar="MODEL", type=path, help=".onnx or .ort")

    group = parser.add_argument_group("the work")
    add_repeatable(
        group,
        "--dim",
        "NAME=LOW..HIGH",
        dimension_range,
        "the sizes of a dimension; also NAME=N, NAME=LOW..HIGH:STEP, and A,B=LOW..HIGH for two that "
        "are always equal",
    )
    group.add_argument(
        "--concurrency", metavar="N", type=count, default=1, help="runs in progress at once (default: 1)"
    )
    group.add_argument("--threads", metavar="N", type=count, help="intra-op threads (default: the runtime's)")
    group.add_argument(
        "--lib",
        metavar="PATH",
        type=path,
        help="an ONNX Runtime library, or a folder that holds one "
        "(default: $ORTPROBE_LIB, else the onnxruntime package's, else the system's)",
    )
    add_repeatable(group, "--custom-ops", "LIB", path, "a custom-operator library to register")
    group.add_argument(
        "--inputs", metavar="FILE.npz", type=path, help="arrays for inputs that need real values"
    )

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
    group.add_argument(
        "--max-memory",
        metavar="SIZE",
        type=size,
        help="the most memory to use, such as 2GB (default and at most: 3/4 of what is available)",
    )
    group.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=seconds,
        default=600,
        help="time limit for loading, and for each run (default: 600)",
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

    _check_counts(args)
    workload = _workload(args)
    json_file = _json_file(args.json, workload)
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


def _check_counts(args: argparse.Namespace) -> None:
    for flag, most in (("shapes", _MOST_SHAPES), ("concurrency", _MOST_THREADS), ("threads", _MOST_THREADS)):
        if (getattr(args, flag) or 0) > most:
            raise UsageError(f"--{flag} {getattr(args, flag)} is too many", f"give at most {most}")
    if args.language == "javascript" and args.concurrency > 1:
        raise UsageError(
            "onnxruntime-node runs a session's requests one at a time", "leave out --concurrency"
        )


def _workload(args: argparse.Namespace) -> Workload:
    from ortprobe.api.search import find_library
    from ortprobe.commands.probe_flags import distinct
    from ortprobe.probes import Settings, validate
    from ortprobe.probes.workload import Workload

    custom_ops = distinct(args.custom_ops)
    validate(Settings(models=(args.model,), custom_ops=custom_ops, inputs=args.inputs))
    library, limits = find_library(args.lib), (args.max_memory, args.timeout)
    return Workload(library, args.model, custom_ops, args.inputs, args.threads, args.concurrency, *limits)


def _json_file(name: str | None, workload: Workload) -> str | None:
    """The path that --json names. It is checked now, so that a mistake costs no run."""
    from ortprobe.system.files import check_writable

    if name is None:
        return None
    if not name:
        raise UsageError("--json has an empty file name", "give a file, or - for standard output")
    file = "/dev/stdout" if name == "-" else name
    check_writable(file)
    read = filter(None, (workload.model, workload.library, workload.inputs, *workload.custom_ops))
    if os.path.isfile(file) and (file.endswith((".onnx", ".ort")) or any(p.samefile(file) for p in read)):
        raise UsageError(f"--json would overwrite {name}", "give --json a file of its own")
    return file
