"""What `tune` and `profile` share: the flags that say how to run a model, and the checks of them."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ortprobe.commands.argument_types import add_repeatable, count, dimension_range, path, seconds, size
from ortprobe.errors import UsageError

if TYPE_CHECKING:
    from ortprobe.probes.workload import Workload

LIBRARY_HELP = (
    "an ONNX Runtime library, or a folder that holds one "
    "(default: $ORTPROBE_LIB, else the onnxruntime package's, else the system's)"
)
_MOST_THREADS = 256


def add_arguments(parser: argparse.ArgumentParser, *, needs_model: bool = True) -> argparse._ArgumentGroup:
    """Adds the model and the flags about the work, and returns their group."""
    parser.add_argument(
        "model", metavar="MODEL", nargs=None if needs_model else "?", type=path, help=".onnx or .ort"
    )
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
    add_repeatable(group, "--custom-ops", "LIB", path, "a custom-operator library to register")
    group.add_argument(
        "--inputs", metavar="FILE.npz", type=path, help="arrays for inputs that need real values"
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
    parser.set_defaults(provider=None, provider_library=None, provider_option=[])
    return group


def check_count(args: argparse.Namespace, flag: str, most: int) -> None:
    if (getattr(args, flag) or 0) > most:
        raise UsageError(f"--{flag} {getattr(args, flag)} is too many", f"give at most {most}")


def workload(args: argparse.Namespace, library: Path | None) -> Workload:
    """The workload that the flags give, with its files checked."""
    from ortprobe.api.search import find_library
    from ortprobe.commands.probe_flags import distinct
    from ortprobe.probes import validate
    from ortprobe.probes.workload import Workload

    check_count(args, "concurrency", _MOST_THREADS)
    check_count(args, "threads", _MOST_THREADS)
    chosen = Workload(
        library=find_library(library),
        model=args.model,
        custom_ops=distinct(args.custom_ops),
        inputs=args.inputs,
        threads=args.threads,
        concurrency=args.concurrency,
        max_memory=args.max_memory,
        timeout=args.timeout,
        provider=args.provider,
        provider_library=args.provider_library,
        provider_options=dict(args.provider_option),
    )
    validate(chosen.settings())
    return chosen


def output_files(
    args: argparse.Namespace, flags: Sequence[str], workloads: Sequence[Workload]
) -> dict[str, str]:
    """The path that each of `flags` names, if given. They are checked now, so that a mistake costs no run."""
    from ortprobe.system.files import check_writable

    read = [p for w in workloads for p in (w.model, w.library, w.inputs, *w.settings().libraries) if p]
    files: dict[str, str] = {}
    for flag in flags:
        if (name := getattr(args, flag)) is None:
            continue
        if not name:
            raise UsageError(f"--{flag} has an empty file name", "give a file, or - for standard output")
        file = "/dev/stdout" if name == "-" else name
        check_writable(file)
        if os.path.isfile(file) and (file.endswith((".onnx", ".ort")) or any(p.samefile(file) for p in read)):
            raise UsageError(f"--{flag} would overwrite {name}", f"give --{flag} a file of its own")
        for other, taken in files.items():
            if os.path.realpath(file) == os.path.realpath(taken) != os.devnull:
                raise UsageError(f"--{other} and --{flag} both name {name}", "give each its own file")
        files[flag] = file
    return files
