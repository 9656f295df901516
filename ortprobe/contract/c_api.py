"""Joins the generated signatures with the written corrections, ownership rules and table lengths.

The tracer's build imports this module, so it needs nothing but the standard library.
"""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from typing import Any, cast, get_args

from ortprobe.contract.cdefs import cdefs_directory, read_rows
from ortprobe.contract.types import ALLOCATOR_BLOCK, Direction, Function, Ownership, Parameter, Rule, Table

_Rows = list[dict[str, str]]

_OWNERSHIPS = frozenset(get_args(Ownership))
_BLOCKS = frozenset({"block", "block-of-blocks", "block-deferred"})
# These describe one object, even where it is an array.
_SINGLE = frozenset({"owned", "block"})


@functools.cache
def tables() -> tuple[Table, ...]:
    """Every table of functions, `OrtApi` first."""
    lengths: dict[str, dict[int, int]] = defaultdict(dict)
    for row in read_rows("table-lengths.tsv"):
        version = int(row.pop("version"))
        for table, length in row.items():
            lengths[table][version] = int(length)

    corrections, rules = _by_function("corrections.tsv"), _by_function("ownership.tsv")
    members: dict[str, list[Function]] = defaultdict(list)
    for entry in _entries():
        name, table = entry["name"], entry["table"]
        members[table].append(
            _function(entry, lengths[table], corrections.pop(name, []), rules.pop(name, []))
        )
    if unknown := [*corrections, *rules]:
        raise ValueError(f"cdefs: rows for unknown functions: {', '.join(unknown)}")
    return tuple(Table(name, tuple(found), lengths[name]) for name, found in members.items())


@functools.cache
def functions() -> dict[str, Function]:
    """The functions of all tables by C name, which is unique among them."""
    return {function.name: function for table in tables() for function in table.functions}


@functools.cache
def release_functions() -> dict[str, str]:
    """The function that releases each resource."""
    return {
        rule.resource: function.name
        for function in functions().values()
        for rule in function.rules
        if rule.ownership == "released" and rule.resource
    }


def _entries() -> Any:
    return json.loads((cdefs_directory() / "ort_functions.json").read_bytes())["functions"]


def _by_function(file: str) -> dict[str, _Rows]:
    found: dict[str, _Rows] = defaultdict(list)
    for row in read_rows(file):
        found[row["function"]].append(row)
    return found


def _function(entry: dict[str, Any], lengths: dict[int, int], corrections: _Rows, rules: _Rows) -> Function:
    name, slot, returns = entry["name"], entry["slot"], entry["returns"]
    since = next((version for version, length in lengths.items() if slot < length), None)
    if since is None:
        raise ValueError(f"cdefs: no version in table-lengths.tsv is long enough for {name}, slot {slot}")
    parameters = {fields[0]: Parameter(*fields) for fields in entry["parameters"]}
    try:
        for row in corrections:
            parameters[row["parameter"]] = _corrected(parameters[row["parameter"]], row)
        subjects = {**parameters, "return": Parameter("return", returns, "out")} if rules else {}
        parsed = tuple(_rule(subjects[row["parameter"]], row) for row in rules)
    except KeyError as missing:
        raise ValueError(f"cdefs: a row for {name} lacks or misnames {missing}") from None
    return Function(name, entry["table"], slot, since, returns, tuple(parameters.values()), parsed)


def _corrected(parameter: Parameter, row: dict[str, str]) -> Parameter:
    return Parameter(
        parameter.name,
        parameter.ctype,
        cast(Direction, row.get("direction", parameter.direction)),
        row.get("length", parameter.length),
        parameter.optional or row.get("optional") == "yes",
    )


def _rule(parameter: Parameter, row: dict[str, str]) -> Rule:
    ownership = row["ownership"]
    if ownership not in _OWNERSHIPS:
        raise ValueError(f"cdefs: {row['function']} has the unknown ownership {ownership!r}")
    if ownership in _BLOCKS:
        resource: str | None = ALLOCATOR_BLOCK
    else:
        resource = parameter.base if parameter.depth and parameter.base.startswith("Ort") else None
    is_array = parameter.depth > 1 and ownership not in _SINGLE
    return Rule(
        parameter.name,
        cast(Ownership, ownership),
        resource=row.get("resource", resource),
        count=parameter.length if is_array else None,
        holder=row.get("holder"),
        even_on_failure=row.get("even_on_failure") == "yes",
    )


@functools.cache
def session_makers() -> frozenset[str]:
    """The functions that create a session. `watch` needs nothing else of the API, so it skips `functions`."""
    rules = read_rows("ownership.tsv")
    owned = {(row["function"], row["parameter"]) for row in rules if row["ownership"] == "owned"}
    return frozenset(
        entry["name"]
        for entry in _entries()
        for name, ctype, *_ in entry["parameters"]
        if (entry["name"], name) in owned and Parameter(name, ctype, "out").base == "OrtSession"
    )
