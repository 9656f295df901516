"""What `check` and `run` share: their flags, and the way from a list of probes to an exit status."""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ortprobe.commands import argument_types
from ortprobe.commands.output_flags import FAILED, Outputs, add_output_arguments

if TYPE_CHECKING:
    from ortprobe.probes.runner.run import Options, Runner
    from ortprobe.probes.runner.tasks import Probe
    from ortprobe.probes.settings import Settings
    from ortprobe.report.data import Report

Afterwards = Callable[["Report", Sequence["Probe"], "Options"], None]

# A time-out is there to end a hang. A large model on a slow machine must not meet it.
_TIMEOUT = 600
_VALGRIND_TIMEOUT = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("running the probes")
    group.add_argument(
        "--lib",
        metavar="PATH",
        type=argument_types.path,
        action="append",
        default=[],
        help="an ONNX Runtime library, or a folder that holds one; repeat it to compare builds "
        "(default: $ORTPROBE_LIB, else the onnxruntime package's, else the system's)",
    )
    group.add_argument(
        "--only",
        metavar="NAME",
        action="append",
        default=[],
        help="run this probe only; a glob such as 'session-*' works too (repeatable)",
    )
    group.add_argument(
        "--iterations",
        metavar="N",
        type=argument_types.count,
        help="repeat each step N times after warm-up (default: until the answer is exact)",
    )
    group.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=argument_types.seconds,
        help=f"time limit for each probe (default: {_TIMEOUT}, or {_VALGRIND_TIMEOUT} under --valgrind)",
    )
    group.add_argument(
        "--jobs",
        metavar="N",
        type=argument_types.count,
        help="probes to run at once (default: the available CPUs)",
    )
    group.add_argument(
        "--valgrind",
        action="store_true",
        help="also run under memcheck, to find uninitialised values and invalid reads and writes",
    )
    argument_types.add_pairs_argument(group)

    group = parser.add_argument_group("sessions and inputs")
    group.add_argument(
        "--custom-ops",
        metavar="LIB",
        type=argument_types.path,
        action="append",
        default=[],
        help="a custom-operator library to register (repeatable)",
    )
    group.add_argument("--provider", metavar="NAME", help="an execution provider, such as CUDA or OpenVINO")
    group.add_argument(
        "--provider-library", metavar="LIB", type=argument_types.path, help="a provider plug-in"
    )
    group.add_argument(
        "--provider-option",
        metavar="KEY=VALUE",
        type=argument_types.option,
        action="append",
        default=[],
        help="an option for the provider (repeatable)",
    )
    group.add_argument(
        "--inputs",
        metavar="FILE.npz",
        type=argument_types.path,
        help="input arrays by name (default: generated)",
    )
    group.add_argument(
        "--dim",
        metavar="NAME=N",
        type=argument_types.dimension,
        action="append",
        default=[],
        help="the size of a symbolic dimension in generated inputs (repeatable)",
    )
    add_output_arguments(parser, "growth")


def settings(args: argparse.Namespace, models: Sequence[Path]) -> Settings:
    from ortprobe.probes import validate
    from ortprobe.probes.settings import Settings

    chosen = Settings(
        models=distinct(models),
        custom_ops=distinct(args.custom_ops),
        provider=args.provider,
        provider_library=args.provider_library,
        provider_options=dict(args.provider_option),
        inputs=args.inputs,
        dims=dict(args.dim),
    )
    validate(chosen)
    return chosen


def distinct(paths: Sequence[Path]) -> tuple[Path, ...]:
    """The paths in their order, without those that were given before."""
    first: dict[str, Path] = {}
    for path in paths:
        first.setdefault(os.path.abspath(path), path)
    return tuple(first.values())


def measure(
    args: argparse.Namespace,
    choose: Callable[[Runner], Sequence[Probe]],
    afterwards: Afterwards = lambda report, probes, options: None,
    kind: Callable[..., Runner] | None = None,
    preload: Sequence[str] = (),
) -> int:
    """Run the probes that `choose` gives on every build, and report."""
    from ortprobe.probes.runner import valgrind
    from ortprobe.probes.runner.pool import pool

    outputs = Outputs(args, sys.stdout)
    pairs = argument_types.pairs(args)
    if args.valgrind:
        valgrind.require()
    with pool(args.lib, [*args.custom_ops, *filter(None, [args.provider_library])], preload) as children:
        from ortprobe.probes.runner import searching
        from ortprobe.probes.runner.run import Options, Runner

        timeout = args.timeout or (_VALGRIND_TIMEOUT if args.valgrind else _TIMEOUT)
        options = Options(args.jobs or _available_cpus(), timeout, args.iterations, args.valgrind, pairs)
        runner = (kind or Runner)(children, args.lib, options)
        probes = choose(runner)
        with outputs.progress([probe.name for probe in probes], runner.builds, runner.coverage()) as progress:
            for note in searching.notes(probes):
                progress.note(note)
            results = runner.run(probes, progress)
    status = outputs.finish(results, runner.sightings.notes(), runner.coverage())
    if status != FAILED:
        searching.check_flags(probes)
    afterwards(outputs.published, probes, options)
    return status


def _available_cpus() -> int:
    cpus = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # a container sees all the host's CPUs, and may use its quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cpus = min(cpus, math.ceil(quota / period))
    return cpus
