"""`ortprobe profile`: what loading and running a model take, and which node sets the peak."""

from __future__ import annotations

import argparse
import itertools
import sys
from typing import Any

from ortprobe.commands import workload_flags
from ortprobe.commands.argument_types import add_apply_argument, add_repeatable, applied, path, size
from ortprobe.commands.probe_flags import add_provider_arguments, distinct
from ortprobe.errors import InconclusiveError, UsageError

_EXAMPLES = """examples:
  ortprobe profile model.onnx --dim batch_size=32 --dim sequence_length=512 --html peak.html
  ortprobe profile model.onnx --dim batch_size=1..256 --dim sequence_length=512 --fit 2GB
  ortprobe profile model.onnx --lib old/ --lib new/

exit status: 0 measured or predicted, 2 bad usage or input, 3 neither run nor predicted"""

_FORMATS = {
    "json": "the figures as JSON",
    "html": "a self-contained page that plots the live tensors",
    "trace": "the run in the Chrome trace format, for Perfetto",
}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "profile",
        help="say how much memory a model needs, and which node sets the peak",
        usage="%(prog)s [options] MODEL",
        description="Say what loading and running a model take, and which tensors are alive at the peak. A "
        "range stands for its largest size. A shape that needs more than --max-memory, or without that flag "
        "1 GB more than loading, is predicted from small runs.",
        epilog=_EXAMPLES,
    )
    group = workload_flags.add_arguments(parser)
    add_repeatable(group, "--lib", "PATH", path, f"{workload_flags.LIBRARY_HELP}; several are compared")
    add_provider_arguments(group)
    add_apply_argument(group)

    group = parser.add_argument_group("the answer")
    group.add_argument(
        "--fit",
        metavar="SIZE",
        type=size,
        help="find the largest size of the one --dim with a range at which the whole process fits in SIZE",
    )
    for name, description in _FORMATS.items():
        group.add_argument(f"--{name}", metavar="FILE", help=f"write {description}; - is standard output")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from ortprobe.commands.profile import documents, words
    from ortprobe.commands.profile.profiler import profile
    from ortprobe.probes.workload import Setting
    from ortprobe.report.formats.screen import Progress, Screen
    from ortprobe.system.files import descriptor_of, write_file

    if args.fit and sum(len(each.sizes) > 1 for each in args.dim) != 1:
        raise UsageError(
            "--fit needs exactly one --dim with a range",
            "give that one as NAME=LOW..HIGH, and the others as NAME=N",
        )
    workloads = [workload_flags.workload(args, library) for library in distinct(args.lib) or [None]]
    files = workload_flags.output_files(args, list(_FORMATS), workloads)
    # A document on standard output has it to itself.
    screen = Screen(sys.stderr if 1 in map(descriptor_of, files.values()) else sys.stdout)
    setting, steps = Setting(applied(args)), itertools.count()
    with Progress(screen, 0) as progress:

        def show(name: str) -> None:
            progress.move_to(done := next(steps), done + 1, name)

        profiles = [profile(workload, setting, args.dim, args.fit, show) for workload in workloads]

    try:
        screen.show(words.render(profiles, args.fit))
    except OSError as error:
        raise UsageError(f"cannot print the answer: {error.strerror}", "send it elsewhere") from None
    finally:
        for name, file in files.items():
            write_file(file, documents.WRITERS[name](profiles, args.fit))
    if unanswered := next((each for each in profiles if not each.run), None):
        raise InconclusiveError(words.next_step(unanswered, args.fit))
    return 0
