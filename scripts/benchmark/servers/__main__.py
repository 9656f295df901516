"""Runs seeded servers under a plain `ortprobe watch`, and scores its exit status.

  python -m scripts.benchmark.servers 1000 300 --jobs 2
      Runs 300 seeds from 1000 on. Prints the totals, and each wrong seed with its scenario.
  python -m scripts.benchmark.servers 1017
      Runs one seed. Prints ortprobe's own output, the scenario and the score.
  python -m scripts.benchmark.servers 1000 100 --memory
      Scores the causes of memory, on programs with one to three of known size.

`python -m scripts.benchmark --sections servers` adds LeakSanitizer, and can score another ortprobe.
"""

from __future__ import annotations

import argparse
import compileall
import os
import sys
import tempfile
from pathlib import Path

import ortprobe
from ortprobe.api.search import find_library
from ortprobe.errors import UsageError

from ..bench import ORTPROBE, BenchmarkError
from . import memory, scenario, section


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m scripts.benchmark.servers",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1, help="how many seeds (default: 1)")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="how many at once (default: 1)")
    kinds = sorted({kind or "none" for kind in scenario.FAULTS})
    parser.add_argument("--fault", choices=kinds, help="only those of the seeds that have this fault")
    parser.add_argument("--memory", action="store_true", help="score the causes of memory, and not leaks")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep each run's command and report here")
    parser.add_argument("--lib", help="the ONNX Runtime library (default: as ortprobe finds it)")
    args = parser.parse_args()
    seeds = range(args.first, args.first + args.count)
    args.seeds = [seed for seed in seeds if args.fault in (None, scenario.fault_kind(seed) or "none")]
    if not args.seeds or args.jobs < 1:
        parser.error("that leaves nothing to run; give more seeds, and at least one job")
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists; give --keep a new folder")
    return args


def _run(args: argparse.Namespace, folder: Path) -> str:
    if args.memory:
        return memory.section(folder, args.seeds, jobs=args.jobs)
    library = find_library(args.lib).absolute()
    if args.count > 1:
        return section.section(library, folder, args.seeds, ORTPROBE, audit=False, jobs=args.jobs)
    run = section.run_seed(args.first, library, folder)
    return f"{(run.folder / 'stderr').read_text(errors='replace')}\n{run}"


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    args = _arguments()
    # With PYTHONDONTWRITEBYTECODE set, each run would compile a checkout anew.
    compileall.compile_dir(Path(ortprobe.__file__).parent, quiet=1)
    try:
        with tempfile.TemporaryDirectory(prefix="ortprobe-servers-") as folder:
            print(_run(args, args.keep or Path(folder)))
    except (BenchmarkError, UsageError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
