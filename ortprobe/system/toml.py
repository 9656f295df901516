"""Reads a TOML file that a user wrote, whichever editor saved it."""

from __future__ import annotations

import json
import os
import re
import sys
from typing import Any

from ortprobe.errors import UsageError

_LARGEST_MB = 64
_DEEPEST = 100
_DEEP_KEY = re.compile(rf"""(?<![\w"'-])(?:[\w"'-]+ *\. *){{{_DEEPEST}}}""")


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's tables. Anything that keeps it from being read is a `UsageError` that names it."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_MB * 10**6 + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", "pass the path of a TOML file") from None
    if len(data) > _LARGEST_MB * 10**6:
        raise UsageError(f"{path} is larger than the limit of {_LARGEST_MB} MB", "pass a smaller TOML file")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (at byte {error.start})", "save it as UTF-8") from None
    if _DEEP_KEY.search(text):
        raise UsageError(f"{path} has a key of more than {_DEEPEST} dotted parts", "shorten that key")
    try:
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}", "correct the file's syntax") from None
