"""`ortprobe run`: the user's probe scripts."""

from __future__ import annotations

import argparse
import dataclasses
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortprobe.commands import probe_flags
from ortprobe.commands.argument_types import add_budget_arguments, add_repeatable, path
from ortprobe.errors import UsageError

if TYPE_CHECKING:
    from ortprobe.probes.catalog import Probe
    from ortprobe.probes.settings import Settings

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
    parser.add_argument("files", metavar="SCRIPT", nargs="+", type=path, help="a Python file")
    add_repeatable(parser, "--model", "FILE", path, "a model for the probes' settings.models")
    probe_flags.add_arguments(parser)
    add_budget_arguments(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    scripts = probe_flags.distinct(args.files)
    for script in scripts:
        _check_script(script)
    settings = probe_flags.settings(args, args.model)
    return probe_flags.measure(
        args, lambda runner: select(name_probes(runner.list_probes(scripts), settings), args.only)
    )


def _check_script(script: Path) -> None:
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


def name_probes(functions: Mapping[Path, Sequence[str]], settings: Settings) -> list[Probe]:
    """Makes the probes. `probe_many_runs` is "many-runs", or "script.py:many-runs" if that name is taken."""
    from ortprobe.probes.catalog import Probe

    probes = [
        Probe(_short_name(function), script, function, settings)
        for script, names in functions.items()
        for function in names
    ]
    uses = Counter(probe.name for probe in probes)
    file_names = Counter(script.name for script in functions)

    def label(script: Path) -> str:
        return script.name if file_names[script.name] == 1 else os.path.relpath(script)

    return [
        dataclasses.replace(probe, name=f"{label(Path(probe.source))}:{probe.name}")
        if uses[probe.name] > 1
        else probe
        for probe in probes
    ]


def select(probes: Sequence[Probe], only: Sequence[str]) -> list[Probe]:
    """The probes that any pattern matches, in their own order. A pattern that matches none is an error."""
    for pattern in only:
        if not any(_matches(probe, pattern) for probe in probes):
            names = [probe.name for probe in probes]
            listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
            raise UsageError(f"no probe matches --only {pattern}", f"the probes are: {listed}")
    return [probe for probe in probes if not only or any(_matches(probe, pattern) for pattern in only)]


def _short_name(function: str) -> str:
    return (function.removeprefix("probe_") or function).replace("_", "-")


def _matches(probe: Probe, pattern: str) -> bool:
    names = [_short_name(probe.function), probe.function]
    if ":" in pattern:
        names = [probe.name, *(f"{Path(probe.source).name}:{name}" for name in names)]
    names = [name.replace("_", "-") for name in names]
    pattern = pattern.replace("_", "-")
    return pattern in names or any(fnmatchcase(name, pattern) for name in names)
