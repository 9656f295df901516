"""The benchmark's command line."""

from __future__ import annotations

import argparse
import compileall
import os
import platform
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import ortprobe
from ortprobe.api.library import open_library
from ortprobe.api.search import find_library
from ortprobe.errors import UsageError

from . import detection, footprint, from_python, inspection, live, managed, overhead, prediction, scale, tools
from .bench import ORTPROBE, Bench, BenchmarkError
from .servers import section as servers

_SECTIONS = (
    "overhead",
    "managed",
    "memory",
    "stall",
    "calls",
    "pytest",
    "verdict",
    "detection",
    "servers",
    "scale",
    "live",
    "inspect",
    "profile",
)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m scripts.benchmark",
        description="Measure what ortprobe costs and finds, beside the leak checkers on PATH.",
    )

    def selection(flag: str, choices: Sequence[str]) -> None:
        parser.add_argument(flag, nargs="+", choices=choices, default=list(choices), help="default: all")

    parser.add_argument(
        "--lib", help="the ONNX Runtime library, 1.15 or later (default: as ortprobe finds it)"
    )
    selection("--sections", _SECTIONS)
    selection("--tools", tools.NAMES)
    selection("--workloads", list(overhead.WORKLOADS))
    parser.add_argument("--faults", nargs="+", default=[], metavar="NAME", help="from faults.c; default: all")
    parser.add_argument("--quick", action="store_true", help="few samples and small sizes: rough figures")
    group = parser.add_argument_group("the servers section")
    group.add_argument("--seeds", type=int, metavar="N", help="how many (default: 200, or 20 with --quick)")
    group.add_argument("--first-seed", type=int, default=0, metavar="N", help="default: 0")
    group.add_argument(
        "--ortprobe", type=_command, default=ORTPROBE, metavar="COMMAND", help="default: this checkout's"
    )
    group.add_argument("--keep", type=Path, metavar="FOLDER", help="keep each run's command and report here")
    args = parser.parse_args()
    if args.seeds is None:
        args.seeds = 20 if args.quick else 200
    if args.seeds < 1 or args.first_seed < 0:
        parser.error("--seeds must be 1 or more, and --first-seed 0 or more")
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists; give --keep a new folder")
    return args


def _command(text: str) -> list[str]:
    """The program's path is made absolute, since each run has a folder of its own."""
    program, *arguments = shlex.split(text)
    if not (found := shutil.which(program)):
        raise argparse.ArgumentTypeError(f"no program named {program}")
    return [os.path.abspath(found), *arguments]


def _bench(library: Path, folder: Path, quick: bool) -> Bench:
    if quick:
        return Bench(
            library, folder, launches=1, turns=5, slice_seconds=0.05, blocks=[10**5], pairs=10**6, tests=50
        )
    return Bench(
        library, folder, launches=5, turns=6, slice_seconds=0.2, blocks=[10**6, 10**7], pairs=10**8, tests=500
    )


def _machine(library: Path) -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return (
        f"ONNX Runtime {open_library(library).version}, Python {platform.python_version()}, "
        f"{' '.join(platform.libc_ver())}, {len(os.sched_getaffinity(0))} cores of "
        f"{model[1] if model else platform.machine()}. Load average at the start: {os.getloadavg()[0]:.1f}."
    )


def _run(args: argparse.Namespace, folder: Path) -> None:
    library = find_library(args.lib).absolute()
    os.environ["ORTPROBE_LIB"] = str(library)
    bench = _bench(library, folder, args.quick)
    found = {name: tools.find_tool(name) for name in args.tools}
    installed = [tool for tool in found.values() if tool]
    frugal_peers = [tool for name, tool in found.items() if tool and name in ("lsan", "heaptrack")]
    sections: dict[str, Callable[[], str]] = {
        "overhead": lambda: overhead.section(bench, installed, args.workloads),
        "managed": lambda: managed.section(bench),
        "memory": lambda: footprint.memory_section(bench, frugal_peers, quick=args.quick),
        "stall": lambda: footprint.stall_section(bench, quick=args.quick),
        "calls": lambda: from_python.calls_section(bench),
        "pytest": lambda: from_python.pytest_section(bench),
        "verdict": lambda: from_python.verdict_section(bench),
        "detection": lambda: detection.section(bench, installed, args.faults),
        "servers": lambda: servers.section(
            library,
            args.keep or folder,
            range(args.first_seed, args.first_seed + args.seeds),
            args.ortprobe,
            audit="lsan-stacks" in args.tools,
        ),
        "scale": lambda: scale.section(bench, tools.ortprobe_watch()),
        "inspect": lambda: inspection.section(quick=args.quick),
        "live": lambda: live.section(quick=args.quick),
        "profile": lambda: prediction.section(bench, quick=args.quick),
    }
    print(_machine(library))
    if missing := [name for name, tool in found.items() if tool is None]:
        print(f"Not installed: {', '.join(missing)}.")
    for name in args.sections:
        print(f"\n{sections[name]()}", flush=True)


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ.pop("DEBUGINFOD_URLS", None)  # Or the other tools would download debug files while timed.
    args = _arguments()
    # As pip does. With PYTHONDONTWRITEBYTECODE set, each command would compile a checkout anew.
    compileall.compile_dir(Path(ortprobe.__file__).parent, quiet=1)
    try:
        with tempfile.TemporaryDirectory(prefix="ortprobe-benchmark-") as folder:
            _run(args, Path(folder))
    except (BenchmarkError, UsageError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
