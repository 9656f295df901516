"""A command line without its secrets. Reports get uploaded, and arguments hold tokens and passwords."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

from ortprobe.report.data import Report, Result

_HIDDEN = "..."
_SCRIPT = re.compile(r"[\w./~+@-]+\.(py|pyz|[cm]?js|ts|jar|dll|rb|php|lua|pl|sh)")
_LONG_OPTION = re.compile(r"--[a-z][a-z_.-]*(?=$|=)")


def without_values(arguments: Sequence[str]) -> str:
    """The program, the script that it runs, and the names of its options: "python app.py --token ..."."""
    # A process may have replaced its arguments by one title.
    program, *rest = [
        *(arguments[:1] if os.sep in arguments[0] else arguments[0].split() or [""]),
        *arguments[1:],
    ]
    words = [shlex.quote(re.split(r" +(?=-|\S*[=:@])", program)[0])]
    has_script = False
    for before, word in zip([program, *rest], rest, strict=False):
        is_module = before == "-m" and os.path.basename(program).startswith("python")
        if not has_script and (is_module or _SCRIPT.fullmatch(word)):
            shown, has_script = shlex.quote(word), True
        elif option := _LONG_OPTION.match(word):
            shown = option[0] if option[0] == word else f"{option[0]}={_HIDDEN}"
        elif re.match(r"-[A-Za-z]", word):
            shown = word[:2] + _HIDDEN * (len(word) > 2)
        else:
            shown = _HIDDEN
        if not shown == words[-1] == _HIDDEN:
            words.append(shown)
    return " ".join(words)


def process_result(arguments: Sequence[str], pid: int | None) -> Result:
    """An empty result for a process with this command line."""
    return Result(without_values(arguments), pid=pid, command=shlex.join(arguments))


def without_arguments(report: Report) -> Report:
    """The report with no value of an argument, which `--keep-arguments` and releases before 0.3 leave in."""
    results = [
        replace(result, name=without_values(_words(result.name))) if _is_process(result) else result
        for result in report.results
    ]
    return replace(report, results=results)


def _is_process(result: Result) -> bool:
    return result.pid is not None or result.command is not None


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command) or [""]
    except ValueError:  # someone has edited the report
        return command.split()
