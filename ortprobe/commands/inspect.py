"""`ortprobe inspect`: where the memory of a process or a core file is, by reading alone."""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import closing
from typing import TYPE_CHECKING, Any

from ortprobe.commands import argument_types
from ortprobe.commands.output_flags import Outputs, add_output_arguments
from ortprobe.errors import UsageError
from ortprobe.report.data import Report

if TYPE_CHECKING:
    from ortprobe.report.state import State

_EXAMPLES = """examples:
  ortprobe inspect 4242
  ortprobe inspect 4242 --children --json service.json
  ortprobe inspect core.4242"""
_CORE_NOTE = (
    "a core does not say what was resident: this counts its pages that hold data, and no mapped files"
)
_MOST_MISSING = 3


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "inspect",
        help="say where the memory of a running process or a core file is",
        description="Say where the memory of a process that holds ONNX Runtime is: each session with its "
        "model, weights, arena and live tensors. It only reads, and needs no preparation. It judges no leak.",
        epilog=_EXAMPLES,
    )
    parser.add_argument("target", metavar="PID|CORE", help="a process id, or a core file")
    parser.add_argument(
        "--children",
        action="store_true",
        help="also its descendants, and their total with shared pages counted once",
    )
    parser.add_argument(
        "--root",
        metavar="FOLDER",
        type=argument_types.path,
        help="for a core from a container or another machine: the folder that stands for its /",
    )
    add_output_arguments(parser, None)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    is_process = args.target.isascii() and args.target.isdecimal()
    if args.root if is_process else args.children:
        flag, kind = ("--root", "core file") if is_process else ("--children", "process id")
        raise UsageError(f"{flag} needs a {kind}, and {args.target} is none", f"leave {flag} out")
    outputs = Outputs(args, sys.stdout, inputs=[] if is_process else [args.target])
    if is_process:
        return outputs.publish(_of_processes(int(args.target), with_children=args.children))
    return outputs.publish(_of_core(args.target, os.fspath(args.root or "")))


def _read(pid: int, *, shares: bool) -> tuple[State, list[str]] | None:
    """A process's state and its arguments. None if it has ended."""
    from ortprobe.state import read_state
    from ortprobe.system import linux
    from ortprobe.system.permission import obstacle
    from ortprobe.system.process import ProcessMemory

    try:
        arguments = linux.arguments_of(pid)
        with closing(ProcessMemory(pid)) as memory:
            return read_state(memory, shares=shares), arguments
    except PermissionError:
        cause, remedy = obstacle(pid)
        raise UsageError(
            f"the system does not let you read the memory of process {pid}: {cause}", remedy
        ) from None
    except (FileNotFoundError, ProcessLookupError):
        return None
    except OSError as error:
        raise UsageError(
            f"the memory of process {pid} cannot be read: {error.strerror or error}",
            "start it under `ortprobe watch`, or inspect it outside the sandbox",
        ) from None


def _of_processes(pid: int, *, with_children: bool) -> Report:
    from ortprobe.measure.inspection import inspected, service_of
    from ortprobe.system import linux

    pid = linux.living_process(pid)
    family = [pid, *linux.descendants(pid, without=os.getpid())]
    limit = linux.memory_limit(pid)
    read = {
        each: found
        for each in family[: None if with_children else 1]
        if (found := _read(each, shares=with_children))
    }
    if pid not in read:
        raise UsageError(
            f"process {pid} ended or replaced its program as it was read, or has no memory of its own"
        )
    states = [state for state, _ in read.values()]
    if not any(state.runtimes for state in states):
        has_more = len(family) > len(read) and not with_children
        remedy = "if its workers have, add --children" if has_more else "inspect it once it has"
        raise UsageError(f"process {pid} has not loaded ONNX Runtime, or only a build without RTTI", remedy)
    results = [inspected(state, arguments, each) for each, (state, arguments) in read.items()]
    return Report(results, service=service_of(states, limit) if with_children else None)


def _of_core(path: str, root: str) -> Report:
    from ortprobe.measure.inspection import inspected
    from ortprobe.state import read_state
    from ortprobe.system.core_file import CoreFile

    with closing(CoreFile(path, root)) as core:
        try:
            state = read_state(core)
        except ProcessLookupError:
            remedy = "make it again, with the process's coredump_filter at its default of 0x33"
            raise UsageError(f"the core file {path} has none of the process's memory", remedy) from None
    missing = [file for file in state.missing if "onnxruntime" in os.path.basename(file)]
    if missing := missing or ([] if state.runtimes else state.missing):
        names = ", ".join(missing[:_MOST_MISSING])
        more = f" and {len(missing) - _MOST_MISSING:,} more" * (len(missing) > _MOST_MISSING)
        raise UsageError(
            f"{path} needs files that are missing here or have changed: {names}{more}",
            "inspect it where it was made, or give --root a folder that has those files under the same paths",
        )
    if not state.runtimes:
        raise UsageError(f"the process in {path} had not loaded ONNX Runtime, or only a build without RTTI")
    return Report([inspected(state, core.arguments or [core.program], core.pid)], notes=[_CORE_NOTE])
