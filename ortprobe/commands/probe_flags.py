"""What `check`, `run` and `sweep` share: their flags, and the way from a list of probes to an exit status."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ortprobe.commands import argument_types
from ortprobe.commands.argument_types import (
    add_pairs_argument,
    add_repeatable,
    count,
    dimension,
    option,
    path,
    seconds,
)
from ortprobe.commands.output_flags import FAILED, Outputs, add_output_arguments
from ortprobe.errors import UsageError

if TYPE_CHECKING:
    from ortprobe.probes.catalog import Probe
    from ortprobe.probes.runner import Runner, RunOptions
    from ortprobe.probes.settings import Settings
    from ortprobe.report.data import Report

Afterwards = Callable[["Report", Sequence["Probe"], "RunOptions"], None]

# A time-out is there to end a hang. A large model on a slow machine must not meet it.
_TIMEOUT = 600
_VALGRIND_TIMEOUT = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags about running probes, about sessions and inputs, and about reports."""
    group = parser.add_argument_group("running the probes")
    add_repeatable(
        group,
        "--lib",
        "PATH",
        path,
        "an ONNX Runtime library to test or compare, or a folder that holds one "
        "(default: $ORTPROBE_LIB, else the onnxruntime package's, else the system's)",
    )
    add_repeatable(group, "--only", "NAME", str, "run this probe only; a glob such as 'session-*' works too")
    group.add_argument(
        "--iterations",
        metavar="N",
        type=count,
        help="repeat each step N times after warm-up (default: until the answer is exact)",
    )
    group.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=seconds,
        help=f"time limit for each probe (default: {_TIMEOUT}, or {_VALGRIND_TIMEOUT} under --valgrind)",
    )
    group.add_argument(
        "--jobs",
        metavar="N",
        type=count,
        help="probes to run at once (default: the available CPUs)",
    )
    group.add_argument(
        "--valgrind",
        action="store_true",
        help="also run under memcheck, to find uninitialised values and invalid reads and writes",
    )
    add_pairs_argument(group)

    group = parser.add_argument_group("sessions and inputs")
    add_repeatable(group, "--custom-ops", "LIB", path, "a custom-operator library to register")
    add_provider_arguments(group)
    group.add_argument(
        "--inputs",
        metavar="FILE.npz",
        type=path,
        help="input arrays by name (default: generated)",
    )
    add_repeatable(
        group, "--dim", "NAME=N", dimension, "the size of a symbolic dimension in generated inputs"
    )
    add_output_arguments(parser, "growth")


def add_provider_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument("--provider", metavar="NAME", help="an execution provider, such as CUDA or OpenVINO")
    group.add_argument("--provider-library", metavar="LIB", type=path, help="a provider plug-in")
    add_repeatable(group, "--provider-option", "KEY=VALUE", option, "an option for the provider")


def settings(args: argparse.Namespace, models: Sequence[Path]) -> Settings:
    """The settings that the flags give, with their files checked."""
    from ortprobe.probes.settings import Settings, validate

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
    for each in paths:
        first.setdefault(os.path.abspath(each), each)
    return tuple(first.values())


def measure(
    args: argparse.Namespace,
    choose: Callable[[Runner], Sequence[Probe]],
    afterwards: Afterwards = lambda report, probes, options: None,
    kind: Callable[..., Runner] | None = None,
    preload: Sequence[str] = (),
) -> int:
    """Runs the probes that `choose` gives on every build, reports, and returns the exit status.

    `afterwards` gets the report once it is out. `kind` replaces `Runner`. `preload` is as for `pool`.
    """
    from ortprobe.probes.pool import pool
    from ortprobe.system.linux import available_cpus

    outputs = Outputs(args, sys.stdout)
    pairs = argument_types.pairs(args)
    if args.valgrind:
        from ortprobe.probes import valgrind

        valgrind.require()
    with pool(args.lib, [*args.custom_ops, *filter(None, [args.provider_library])], preload) as children:
        # Only now, so that these slow imports run beside the fork server's.
        from ortprobe.probes.runner import Runner, RunOptions, unchecked

        timeout = args.timeout or (_VALGRIND_TIMEOUT if args.valgrind else _TIMEOUT)
        options = RunOptions(args.jobs or available_cpus(), timeout, args.iterations, args.valgrind, pairs)
        runner = (kind or Runner)(children, args.lib, options)
        probes = [replace(probe, has_budget=bool(outputs.budget)) for probe in choose(runner)]
        with outputs.progress([probe.name for probe in probes], runner.builds, runner.coverage()) as progress:
            notes = (probe.search.note for probe in probes if probe.search and probe.search.note)
            for note in dict.fromkeys(notes):
                progress.note(note)
            results = runner.run(probes, progress)
    status = outputs.finish(results, runner.sightings.notes(), runner.coverage(), unchecked(results))
    if status != FAILED:
        _check_given_inputs(probes)
    afterwards(outputs.published, probes, options)
    return status


def _check_given_inputs(probes: Sequence[Probe]) -> None:
    """Raises `UsageError` for a model that does not run on what the user gave it."""
    from ortprobe.probes.settings import INPUTS_REMEDY

    for probe in probes:
        settings = probe.settings
        given = [f"--dim {name}={size}" for name, size in settings.dims.items()]
        given += [f"the inputs in {settings.inputs}"] if settings.inputs else []
        if given and probe.search and not probe.search.choice:
            raise UsageError(
                f"model {settings.models[0]} does not run with {', '.join(given)}", INPUTS_REMEDY
            )
