"""`ortprobe run`: the user's probe scripts."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from ortprobe.commands import argument_types, probe_flags
from ortprobe.errors import UsageError

_EXAMPLES = """a probe script:
  def probe_options(ort):                     # a plain function is the step to repeat
      ort.api.ReleaseSessionOptions(ort.api.CreateSessionOptions())

  def probe_inference(ort, settings):         # a generator sets up, yields the step, tears down
      with ort.session(settings.models[0]) as session:
          feeds = session.example_inputs()
          yield lambda: session.run(feeds)

examples:
  ortprobe run probes.py --model model.onnx
  ortprobe run probes.py --only options --iterations 100"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run your own probe scripts",
        usage="%(prog)s [options] SCRIPT ...",
        description="Run each probe_* function in a process of its own, and judge it after that process "
        "has exited. A probe's second parameter gets --model and the other flags about sessions.",
        epilog=_EXAMPLES,
    )
    parser.add_argument("files", metavar="SCRIPT", nargs="+", type=argument_types.path, help="a Python file")
    parser.add_argument(
        "--model",
        metavar="FILE",
        type=argument_types.path,
        action="append",
        default=[],
        help="a model for the probes' settings.models (repeatable)",
    )
    probe_flags.add_arguments(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from ortprobe.probes.runner.selection import name_probes, select

    scripts = probe_flags.distinct(args.files)
    for script in scripts:
        _check(script)
    settings = probe_flags.settings(args, args.model)
    return probe_flags.measure(
        args, lambda runner: select(name_probes(runner.list_probes(scripts), settings), args.only)
    )


def _check(script: Path) -> None:
    if script.suffix in (".onnx", ".ort"):
        raise UsageError(f"{script} is a model, not a probe script", "use ortprobe check for models")
    try:
        if script.is_file():
            return
        script.stat()
    except OSError as error:
        raise UsageError(f"cannot read {script}: {error.strerror}", "check the script's path") from None
    kind = "a directory" if script.is_dir() else "not a regular file, which each probe's process could read"
    raise UsageError(f"{script} is {kind}", "pass the Python files that define the probes")
