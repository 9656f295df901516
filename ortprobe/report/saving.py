"""Reports to and from JSON. The dataclasses are the schema: keys and types are read off their fields.

A class may name properties that are saved too, in `_DERIVED`. Its method `_loaded` finishes a record
that was read, and gets the saved values of the keys in `_CHECKED`.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import types
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from ortprobe.errors import UsageError
from ortprobe.report.languages import BINDINGS

_REMEDY = "save a report with --json FILE"
_LARGEST_MB = 1000
# No count, size or address is larger, and arithmetic on what is smaller cannot overflow a float.
_LARGEST = 2**64
_NAMES: dict[Any, str] = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


class _MalformedError(Exception):
    """The JSON is not a report. The message names the place."""


@functools.cache
def _keys(cls: type) -> tuple[str, ...]:
    saved = (f.name for f in dataclasses.fields(cls) if f.metadata.get("saved", True))
    return tuple(dict.fromkeys([*getattr(cls, "_DERIVED", ()), *saved]))


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    cls: type = type(value)
    return {key: _plain(getattr(value, key)) for key in _keys(cls)}


def encode(report: object) -> dict[str, Any]:
    return dict(_plain(report))


def dumps(report: object) -> str:
    # ASCII escapes carry file names that are not valid UTF-8, and keep controls out of a terminal.
    return json.dumps(encode(report), indent=1, ensure_ascii=True, allow_nan=False) + "\n"


@functools.cache
def _fields(cls: type) -> list[tuple[str, Any, bool]]:
    """Each field's name, type, and whether it has no default."""
    hints = get_type_hints(cls)
    missing = dataclasses.MISSING
    return [
        (f.name, hints[f.name], f.default is missing and f.default_factory is missing)
        for f in dataclasses.fields(cls)
        if f.metadata.get("saved", True)
    ]


def _expect(value: Any, expected: type, where: str) -> Any:
    if expected in (int, float) and type(value) in (int, float):
        if not abs(value) < _LARGEST:
            raise _MalformedError(f"{where} is out of range")
        if expected is float:
            return value
        if value == int(value):
            return int(value)
    if type(value) is not expected:
        raise _MalformedError(f"{where} should be {_NAMES[expected]}, not {_excerpt(value)}")
    return value


def _excerpt(value: Any) -> str:
    if isinstance(value, list | dict):
        return _NAMES[type(value)]
    text = json.dumps(value)
    return text if len(text) <= 40 else text[:37] + "..."


def _typed(value: Any, hint: Any, where: str) -> Any:
    """Checks a JSON value against a type, and converts it to that."""
    if hint in _NAMES:
        return _expect(value, hint, where)
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return _typed(value, arguments[0], where)
    if origin is Literal:
        if value not in arguments:
            raise _MalformedError(f"{where} should be one of {', '.join(arguments)}, not {_excerpt(value)}")
        return value
    if origin in (list, tuple):
        items = enumerate(_expect(value, list, where))
        return origin(_typed(item, arguments[0], f"{where}[{index}]") for index, item in items)
    if origin is dict:
        pairs = _expect(value, dict, where).items()
        return {key: _typed(item, arguments[1], f"{where}[{_excerpt(key)}]") for key, item in pairs}
    return _record(_expect(value, dict, where), hint, where)


def _migrated(finding: dict[str, Any]) -> dict[str, Any]:
    """A finding from an earlier release, with the facts that it had only in its hint, or not at all."""
    hint, facts = str(finding.get("hint")), {}
    if finding.get("kind") == "growth":
        facts["at_fault"] = "caller" if finding.get("during") is None else None
        # What was given back in the end was never lost. Other growth from before the scan may have been.
        facts["evidence"] = "rising" if finding.get("held_until") else None
    if hint.startswith("the fault is in "):
        facts["at_fault"] = "binding"
    for binding in BINDINGS:
        if hint.startswith(f"in {binding.title}, "):
            facts |= {
                "language": binding.language,
                "at_fault": "caller",
                "diagnosis": "not-released-in-binding",
            }
    if finding.get("resource") in ("InferenceSession", "IOBinding", "OrtValue", "output-array") and (
        finding.get("hint") and not finding.get("release_with")
    ):
        facts |= {"language": "python", "diagnosis": "python-object"}
    return facts | finding


def _record(data: dict[str, Any], cls: type, where: str) -> Any:
    """Builds a dataclass from a JSON object. `where` is its place in the file, for messages."""
    if cls.__name__ == "Finding" and "at_fault" not in data:
        data = _migrated(data)
    values: dict[str, Any] = {}
    for name, hint, required in _fields(cls):
        inner = f"{where}.{name}" if where else name
        if data.get(name) is not None:
            values[name] = _typed(data[name], hint, inner)
        elif type(None) in get_args(hint):
            values[name] = None
        elif required:
            raise _MalformedError(f"{inner} is missing")
    record = cls(**values)
    saved = {
        name: _typed(data[name], hint, f"{where}.{name}".lstrip("."))
        for name, hint in getattr(cls, "_CHECKED", {}).items()
        if data.get(name) is not None
    }
    return record._loaded(saved) if hasattr(record, "_loaded") else record


def _parse(name: str) -> Any:
    try:
        with open(name, "rb") as stream:
            # Look at the start first: a model given by mistake can be gigabytes long.
            start = stream.read(4096)
            opening = start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")
            if opening and not opening.startswith(b"{"):
                raise UsageError(f"{name} is not an ortprobe report: it holds no JSON object", _REMEDY)
            if os.fstat(stream.fileno()).st_size > _LARGEST_MB * 10**6:
                raise UsageError(
                    f"{name} is larger than the limit of {_LARGEST_MB:,} MB for a report", _REMEDY
                )
            data = start + stream.read()
    except OSError as error:
        raise UsageError(f"cannot read the report {name}: {error.strerror}", _REMEDY) from None
    if not data.strip():
        raise UsageError(f"the report {name} is empty", _REMEDY)
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not {error.encoding.upper()}"
    except (ValueError, RecursionError):
        cause = "a value is too long or too deeply nested"
    raise UsageError(f"the report {name} is cut short or damaged: {cause}", "save it again with --json FILE")


def decode(data: dict[str, Any], cls: type) -> Any:
    """The report that `encode` made this from."""
    return _record(data, cls, "")


def load(path: str | os.PathLike[str], cls: Any) -> Any:
    """Reads a report of any release. Raises `UsageError` for anything else."""
    name = os.fspath(path)
    data = _parse(name)
    schema = data.get("schema") if isinstance(data, dict) else None
    if not isinstance(schema, int | float) or isinstance(schema, bool) or not schema >= 1:
        raise UsageError(f'{name} is not an ortprobe report: it has no "schema" number', _REMEDY)
    if schema > cls.schema:
        raise UsageError(
            f"the report {name} has schema {schema}, and this ortprobe reads schema {cls.schema}",
            "upgrade ortprobe",
        )
    try:
        return _record(data, cls, "")
    except _MalformedError as error:
        problem = f"the report {name} is damaged: {error}"
        raise UsageError(problem, "save it again with --json FILE") from None
