"""`ortprobe include-dir`: where the headers for C and C++ tests are."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "include-dir",
        help="print the folder of the headers for C and C++ tests",
        description="Print the folder that holds ortprobe/ortprobe.h and ortprobe/gtest.h.",
        epilog='example:\n  c++ -I"$(ortprobe include-dir)" -include ortprobe/gtest.h suite.cc ...',
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    print(Path(__file__).resolve().parents[1] / "include")
    return 0
