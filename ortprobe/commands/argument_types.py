"""The types of command-line arguments, and the --pairs flag, which every tracing command has."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ortprobe.errors import UsageError
from ortprobe.text import read_size

if TYPE_CHECKING:
    from ortprobe.contract.pairs import Pair
    from ortprobe.probes.ranges import Range
    from ortprobe.report.changes import Change


def path(text: str) -> Path:
    if not text:  # usually an unset shell variable, and Path("") would mean the current directory
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)


def count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to 2,147,483,647, not {text!r}")
    return int(text)


def seconds(text: str) -> float:
    value = _number(text)
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, not {text!r}")
    return value


def factor(text: str) -> float:
    value = _number(text)
    if not value >= 1:
        raise argparse.ArgumentTypeError(f"expected a factor of 1 or more, such as 1.5, not {text!r}")
    return value


def _number(text: str) -> float:
    """NaN for what is no number, which then fails every comparison."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def option(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, as in device_id=0, not {text!r}")
    return key, value


def dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=N with a whole number, as in batch=4, not {text!r}")
    return name, int(size)


def dimension_range(text: str) -> Range:
    """Reads NAME=N, NAME=LOW..HIGH or NAME=LOW..HIGH:STEP. NAME may be several, with commas."""
    from ortprobe.probes.ranges import Range

    found = re.fullmatch(r"(.+)=([0-9]{1,18})(?:\.\.([0-9]{1,18})(?::([0-9]{1,18}))?)?", text)
    if not found:
        raise argparse.ArgumentTypeError(
            f"expected NAME=LOW..HIGH with whole numbers, as in batch=1..16, not {text!r}"
        )
    low, high, step = int(found[2]), int(found[3] or found[2]), int(found[4] or 1)
    if low > high:
        raise argparse.ArgumentTypeError(f"the range in {text!r} is empty; put the lower size first")
    if step == 0:
        raise argparse.ArgumentTypeError(f"the step in {text!r} must be 1 or more")
    # A comma in brackets belongs to a name, as in the "Max(1, n)" that exporters write.
    names = re.split(r",(?![^(]*\))", found[1])
    return Range(tuple(names), range(low, high + 1, step))


def size(text: str) -> int:
    """Reads an amount of memory, in bytes."""
    if (amount := read_size(text)) is None:
        raise argparse.ArgumentTypeError(f"expected a size above 0 such as 500MB or 2GiB, not {text!r}")
    return amount


def setting_names(text: str) -> tuple[Change, ...]:
    """Reads the names of memory settings, joined by commas or, as `tune` prints them, by plus signs."""
    from ortprobe.report.changes import SETTINGS

    names = [name.strip() for name in re.split("[,+]", text) if name != "default"]
    for name in names:
        if name not in SETTINGS:
            raise argparse.ArgumentTypeError(
                f"no setting is named {name!r}; choose from {', '.join(SETTINGS)}"
            )
    return tuple(SETTINGS[name] for name in names)


def add_apply_argument(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--apply",
        metavar="NAME[,NAME]",
        type=setting_names,
        action="extend",
        default=[],
        help="memory settings of `ortprobe tune` to use, such as shrinkage,no-patterns",
    )


def applied(args: argparse.Namespace) -> tuple[Change, ...]:
    """The settings of every --apply, each once."""
    from ortprobe.report.changes import NO_ARENA, SHRINKAGE, together

    if NO_ARENA in args.apply and SHRINKAGE in args.apply:
        raise UsageError("no-arena leaves no arena for shrinkage to shrink", "give --apply one of them")
    return together(args.apply)


def add_budget_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("budgets")
    text = "fail if a process's resident memory"
    group.add_argument("--max-peak", metavar="SIZE", type=size, help=f"{text} ever exceeds this, as in 500MB")
    group.add_argument(
        "--max-growth", metavar="SIZE", type=size, help=f"{text} ends this far above its first session's"
    )


def add_repeatable(
    group: argparse._ActionsContainer, flag: str, metavar: str, read: Callable[[str], object], text: str
) -> None:
    """Adds a flag whose values are collected in a list. `read` is its type, and `text` its help."""
    group.add_argument(
        flag, metavar=metavar, type=read, action="append", default=[], help=f"{text} (repeatable)"
    )


def add_pairs_argument(group: argparse._ActionsContainer) -> None:
    text = "also pair the create and destroy functions named in this TOML file"
    add_repeatable(group, "--pairs", "FILE", path, text)


def pairs(args: argparse.Namespace) -> tuple[Pair, ...]:
    """Reads the files given with --pairs."""
    from ortprobe.contract import read_pairs

    return tuple(dict.fromkeys(pair for file in args.pairs for pair in read_pairs(file)))
