"""Argument types, and the one flag that all three measuring commands have beside their outputs."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ortprobe.contract.pairs import Pair


def path(text: str) -> Path:
    if not text:  # usually an unset shell variable, and Path("") would mean the current directory
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)


def count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to 2,147,483,647, not {text!r}")
    return int(text)


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, not {text!r}")
    return value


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


def add_pairs_argument(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--pairs",
        metavar="FILE",
        type=path,
        action="append",
        default=[],
        help="also pair the create and destroy functions named in this TOML file (repeatable)",
    )


def pairs(args: argparse.Namespace) -> tuple[Pair, ...]:
    from ortprobe.contract import read_pairs

    return tuple(dict.fromkeys(pair for file in args.pairs for pair in read_pairs(file)))
