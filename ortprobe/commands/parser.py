"""The top-level parser, which joins the subcommands."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from ortprobe.commands import check, include_dir, inspect, profile, report, run, snapshot, sweep, tune, watch
from ortprobe.errors import UsageError

_EPILOG = """examples:
  ortprobe check                    does the installed ONNX Runtime leak?
  ortprobe check model.onnx         does it leak with this model?
  ortprobe run probes.py            do these sequences of calls leak?
  ortprobe watch -- ./server        does this program leak?
  ortprobe inspect 4242             where is this running server's memory?
  ortprobe watch --pid 4242         does this running server leak?
  ortprobe tune model.onnx          which settings make this model take less memory?
  ortprobe profile model.onnx       how much does it need, and which node sets the peak?
  ortprobe sweep                    does any function of this build leak?

exit status: 0 clean, 1 a failing finding, 2 bad usage or input, 3 inconclusive"""


class _Formatter(argparse.HelpFormatter):
    def _fill_text(self, text: str, width: int, indent: str) -> str:
        """Wraps a paragraph, and leaves examples as they are."""
        return text if "\n" in text else super()._fill_text(text, width, indent)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation in someone's CI script would break when a flag is added.
        defaults = {"allow_abbrev": False, "formatter_class": _Formatter}
        super().__init__(**{**defaults, **options})

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        """A subcommand that sets a default for `after_dashes` gets there whatever follows `--`."""
        if self.get_default("after_dashes") is None or "--" not in args:
            return super().parse_known_args(args, namespace)
        parsed, extra = super().parse_known_args(args[: args.index("--")], namespace)
        parsed.after_dashes = args[args.index("--") + 1 :]
        return parsed, extra

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, f"see {self.prog} --help")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *arguments: object, **options: object) -> NoReturn:
        from importlib.metadata import version  # too slow to import for every command

        print(f"ortprobe {version('ortprobe')}")
        parser.exit()


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """The arguments, with the subcommand's function as `run`."""
    parser: argparse.ArgumentParser = _Parser(
        prog="ortprobe",
        description="Finds what was created around ONNX Runtime and never released, and by whom.",
        epilog=_EPILOG,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(dest="subcommand", metavar="COMMAND")
    for module in (check, run, watch, inspect, snapshot, report, tune, profile, sweep, include_dir):
        module.add_parser(subparsers)

    args, extra = parser.parse_known_args(arguments)
    if args.subcommand is None:
        problem = f"unknown argument: {extra[0]}" if extra else "no command given"
        raise UsageError(problem, f"the commands are {', '.join(subparsers.choices)}; see ortprobe --help")
    for word in extra:
        # argparse takes only the first run of files in `check a.onnx --jobs 1 b.onnx`.
        if word.startswith("-") or args.subcommand not in ("check", "run", "sweep"):
            subparsers.choices[args.subcommand].error(f"unknown argument: {word}")
        args.files.append(Path(word))
    return args
