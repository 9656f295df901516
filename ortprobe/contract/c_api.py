"""Reads the C API from cdefs/: its generated signatures, and the written corrections and ownership rules.

The tracer's build imports this module, so it needs nothing but the standard library.
"""

from __future__ import annotations

import functools
import json
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast, get_args

ALLOCATOR_BLOCK = "allocator-block"


Direction = Literal["in", "out", "inout"]

Ownership = Literal[
    "owned",  # the caller must release it
    "counted",  # owned, but one more reference to a shared object
    "owned-if-null",  # an in/out array: the elements that were NULL on entry become owned
    "owned-async",  # the same, filled before the call's callback runs
    "block",  # memory from an OrtAllocator
    "block-of-blocks",  # an allocator's array of `count` allocator blocks
    "block-of-owned",  # an allocator's array of `count` owned handles
    "block-deferred",  # the address is kept, and a later call writes an allocator block there
    "borrowed",  # handed out, and not the caller's to release
    "released",  # this call releases it
    "consumed",  # ORT owns it once the call succeeds; for an array, every element
    "consumed-if-nulled",  # an array: ORT owns the elements that it set to NULL, even in a failing call
    "kept",  # ORT keeps the pointer, which must outlive `holder`
    "input",  # used during the call only, although the signature might suggest more
    "table",  # a further table of functions
    "os-handle",  # released by the operating system's own call
    "unmodelled",  # gives access to functions that ortprobe cannot follow
]


@dataclass(frozen=True)
class Parameter:
    """One C parameter. `ctype` is as in "const OrtValue**"; `length` names the parameter that counts it."""

    name: str
    ctype: str
    direction: Direction = "in"
    length: str | None = None
    optional: bool = False

    @property
    def base(self) -> str:
        """The type under all pointers and qualifiers, such as "OrtValue"; a function pointer is its own."""
        if "(" in self.ctype:
            return self.ctype
        return self.ctype.removeprefix("const ").partition("*")[0]

    @property
    def depth(self) -> int:
        """How many pointers lead to `base`."""
        return 0 if "(" in self.ctype else self.ctype.count("*")


@dataclass(frozen=True)
class OwnershipRule:
    """What one call does with one pointer. `parameter` is a name, or "return".

    `resource` is the handle's C type, or "allocator-block". `count` names the parameter that holds an
    array's length (by value or, for an out-parameter, behind the pointer); a buffer, and an array that is
    released as one object, have none. `holder` names the parameter whose object keeps a "kept" pointer; on
    other rules, the one whose object goes on using the memory behind the pointer, though not the handle.
    `even_on_failure` marks a handle that a failing call hands out too.
    """

    parameter: str
    ownership: Ownership
    resource: str | None = None
    count: str | None = None
    holder: str | None = None
    even_on_failure: bool = False


@dataclass(frozen=True)
class Function:
    """One function of a table. A returned `OrtStatus*` is always owned and has no rule."""

    name: str
    table: str
    slot: int
    since: int
    returns: str
    parameters: tuple[Parameter, ...]
    rules: tuple[OwnershipRule, ...] = ()

    @property
    def returns_status(self) -> bool:
        return self.returns == "OrtStatus*"

    def parameter(self, name: str | None) -> Parameter:
        return next(each for each in self.parameters if each.name == name)

    def ownership(self, parameter: Parameter) -> Ownership | None:
        return next((rule.ownership for rule in self.rules if rule.parameter == parameter.name), None)


@dataclass(frozen=True)
class Table:
    """One table of functions. `slots[v]` is its length in API version v; some slots may be unknown."""

    name: str
    functions: tuple[Function, ...]
    slots: dict[int, int]


@functools.cache
def cdefs_directory() -> Path:
    """Finds cdefs/, which is inside the package when installed, and beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    installed = package / "cdefs"
    return installed if (installed / "ort_api.h").is_file() else package.parent / "cdefs"


def read_rows(name: str) -> list[dict[str, str]]:
    """Reads a tab-separated file into rows by column name, without their empty ("-" or absent) cells."""
    lines = (cdefs_directory() / name).read_text(encoding="utf-8").splitlines()
    columns, *rows = (line.split("\t") for line in lines if line and not line.startswith("#"))
    return [{key: cell for key, cell in zip(columns, row, strict=False) if cell != "-"} for row in rows]


def declarations() -> str:
    """Returns the whole C API as text for `ffi.cdef`."""
    header = (cdefs_directory() / "ort_api.h").read_text(encoding="utf-8")
    return re.sub(r"^#ifdef __cplusplus\n.*\n#endif$|^#.*$", "", header, flags=re.MULTILINE)


_Rows = list[dict[str, str]]

_OWNERSHIPS = frozenset(get_args(Ownership))
_BLOCKS = frozenset({"block", "block-of-blocks", "block-deferred"})
# These describe one object, even where it is an array.
_SINGLE = frozenset({"owned", "block"})


@functools.cache
def tables() -> tuple[Table, ...]:
    """Reads every table of functions, `OrtApi` first."""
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
    """Maps the C name of each function, which is unique among all tables, to the function."""
    return {function.name: function for table in tables() for function in table.functions}


@functools.cache
def release_functions() -> dict[str, str]:
    """Maps each resource to the function that releases it."""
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


def _rule(parameter: Parameter, row: dict[str, str]) -> OwnershipRule:
    ownership = row["ownership"]
    if ownership not in _OWNERSHIPS:
        raise ValueError(f"cdefs: {row['function']} has the unknown ownership {ownership!r}")
    if ownership in _BLOCKS:
        resource: str | None = ALLOCATOR_BLOCK
    else:
        resource = parameter.base if parameter.depth and parameter.base.startswith("Ort") else None
    is_array = parameter.depth > 1 and ownership not in _SINGLE
    return OwnershipRule(
        parameter.name,
        cast(Ownership, ownership),
        resource=row.get("resource", resource),
        count=parameter.length if is_array else None,
        holder=row.get("holder"),
        even_on_failure=row.get("even_on_failure") == "yes",
    )


@functools.cache
def session_makers() -> frozenset[str]:
    """Names the functions that create a session. It avoids `functions`, which would slow `watch`'s start."""
    rules = read_rows("ownership.tsv")
    owned = {(row["function"], row["parameter"]) for row in rules if row["ownership"] == "owned"}
    return frozenset(
        entry["name"]
        for entry in _entries()
        for name, ctype, *_ in entry["parameters"]
        if (entry["name"], name) in owned and Parameter(name, ctype, "out").base == "OrtSession"
    )
