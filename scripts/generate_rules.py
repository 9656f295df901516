"""Write the tracer's rule tables from cdefs/. The build runs this; its output is not kept.

Usage: generate_rules.py OUTPUT_DIRECTORY
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from ortprobe import contract
from ortprobe.contract.c_api import ALLOCATOR_BLOCK, Function, OwnershipRule, Parameter, read_rows

BEFORE = (
    "USE_SUBJECT",  # first, because the subject is part of the call's site
    "USE",
    "USE_ARRAY",
    "CHECK_OPTIONS",
    "HOOK_ALLOCATOR",
    "HOOK_OPERATOR",
    "REMEMBER_ARRAY",
    "RELEASE",
    "RUN",
    "DEFER_OUTPUTS",
)
ALWAYS = ("GIVE_NULLED", "UNMODELLED", "BORROW_RESULT")
NO_ARGUMENT = 255

RUNS = {"Run", "RunWithBinding", "RunAsync"}
# What a call means for later ones, where no pointer changes hands.
EFFECTS = {
    "EnableProfiling": ("SET_TRAIT", 0, "TRAIT_PROFILING"),
    "DisableProfiling": ("CLEAR_TRAIT", 0, "TRAIT_PROFILING"),
    "SessionEndProfiling": ("SET_TRAIT", 0, "TRAIT_PROFILED"),
    "DisableMemPattern": ("SET_TRAIT", 0, "TRAIT_NO_MEM_PATTERN"),
    "EnableMemPattern": ("CLEAR_TRAIT", 0, "TRAIT_NO_MEM_PATTERN"),
    "ModelCompilationOptions_SetOutputModelPath": ("CLEAR_TRAIT", 0, "TRAIT_DEFERRED"),
    "ModelCompilationOptions_SetOutputModelWriteFunc": ("CLEAR_TRAIT", 0, "TRAIT_DEFERRED"),
    "CompileModel": ("OWN_DEFERRED", 1, "0"),
    "CustomOpDomain_Add": ("HOOK_OPERATOR", 1, "0"),
}
SIZE_OF_BLOCK = {"AllocatorAlloc": "size", "KernelContext_GetScratchBuffer": "count_or_bytes"}
# A map taken from a sequence does not use the allocator, so no order can be demanded.
KEEPS_ONLY_SOMETIMES = {"GetValue"}
STATIC_RESULTS = {"GetAllocatorWithDefaultOptions"}
CALLED_BY_TRACER = [
    "GetDimensions",
    "GetDimensionsCount",
    "GetTensorTypeAndShape",
    "IsTensor",
    "ReleaseStatus",
    "ReleaseTensorTypeAndShapeInfo",
]
# native/apply/calls.c calls these, or does something around them.
KNOWN_TO_APPLY = [
    "AddRunConfigEntry",
    "CloneSessionOptions",
    "CreateAndRegisterAllocator",
    "CreateAndRegisterAllocatorV2",
    "CreateArenaCfg",
    "CreateCpuMemoryInfo",
    "CreateRunOptions",
    "CreateSessionOptions",
    "GetErrorMessage",
    "HasSessionConfigEntry",
    "RegisterAllocator",
    "ReleaseArenaCfg",
    "ReleaseEnv",
    "ReleaseMemoryInfo",
    "ReleaseRunOptions",
    "ReleaseSession",
    "ReleaseSessionOptions",
    "Run",
    "RunAsync",
    "RunWithBinding",
    "UnregisterAllocator",
]
OPERATOR_MEMBERS = {
    "CREATE_KERNEL": "CreateKernel",
    "CREATE_KERNEL_V2": "CreateKernelV2",
    "KERNEL_COMPUTE_V2": "KernelComputeV2",
    "INFER_OUTPUT_SHAPE": "InferOutputShapeFn",
}

RELEASES = contract.release_functions()
TYPES = {name: number for number, name in enumerate(sorted(RELEASES), 1)}


class Step(NamedTuple):
    action: str
    argument: int
    type: int = 0
    other: int | str = 0
    count_form: str = "0"


def constant(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name.removeprefix("Ort")).upper()


def position(function: Function, name: str | None) -> int:
    return NO_ARGUMENT if name == "return" else [p.name for p in function.parameters].index(name or "")


def array_step(function: Function, action: str, name: str, resource: str | None, count: str | None) -> Step:
    counter = function.parameters[position(function, count)]
    form = ["COUNT_IS_INT"] * (counter.base == "int") + ["COUNT_IS_BEHIND"] * (counter.depth > 0)
    kind = TYPES.get(resource or "", 0)
    return Step(action, position(function, name), kind, position(function, count), " | ".join(form) or "0")


def parameter_steps(function: Function, index: int, parameter: Parameter) -> Iterator[Step]:
    released = any(r.parameter == parameter.name and r.ownership == "released" for r in function.rules)
    if parameter.base not in TYPES or released:
        return
    kind = TYPES[parameter.base]
    if parameter.depth == 1:
        # An allocator is where a call gets memory, not what the memory belongs to.
        if index == 0 and parameter.base != "OrtAllocator":
            yield Step("USE_SUBJECT", index, kind, int(not parameter.ctype.startswith("const")))
        else:
            yield Step("USE", index, kind)
        if parameter.base == "OrtAllocator" and any(r.ownership.startswith("block") for r in function.rules):
            yield Step("HOOK_ALLOCATOR", index)
    elif parameter.depth == 2 and parameter.direction != "out" and parameter.length:
        yield array_step(function, "USE_ARRAY", parameter.name, parameter.base, parameter.length)
    elif parameter.depth == 2 and parameter.base == "OrtAllocator":
        yield Step("HOOK_NEW_ALLOCATOR", index)


def holder_steps(function: Function, rule: OwnershipRule) -> Iterator[Step]:
    """Steps for a handle that another goes on using. They come last, when the holder has its record."""
    index, holder = position(function, rule.parameter), position(function, rule.holder)
    kept, keeper = function.parameters[index], function.parameters[holder]
    if kept.depth != 1 or function.name in KEEPS_ONLY_SOMETIMES:
        return
    pairs = {(row["dependent"], row["needed"]) for row in read_rows("lifetimes.tsv")}
    if rule.ownership == "kept" and (keeper.base, kept.base) in pairs:
        yield Step("LINK_OUT" if keeper.depth == 2 else "LINK", index, 0, holder)
    elif kept.base == "OrtSessionOptions" and keeper.depth == 2 and keeper.base in (kept.base, "OrtSession"):
        yield Step("INHERIT", index, 0, holder)
        if keeper.base == "OrtSession":
            yield Step("CHECK_OPTIONS", index)


def rule_steps(function: Function, rule: OwnershipRule) -> Iterator[Step]:
    index, kind = position(function, rule.parameter), TYPES.get(rule.resource or "", 0)

    def array(action: str, resource: str | None = rule.resource) -> Step:
        return array_step(function, action, rule.parameter, resource, rule.count)

    match rule.ownership:
        case "owned" if index != NO_ARGUMENT:
            yield Step("OWN", index, kind)
        case "counted":
            yield Step("COUNT", index, kind)
        case "owned-if-null":
            yield from (array("REMEMBER_ARRAY"), array("OWN_FILLED"))
        case "owned-async":
            yield array("DEFER_OUTPUTS")
        case "block" if function.name in SIZE_OF_BLOCK:
            yield Step("OWN_BLOCK", index, kind, position(function, SIZE_OF_BLOCK[function.name]))
        case "block":
            yield Step("OWN", index, kind)
        case "block-of-blocks" | "block-of-owned":
            yield from (Step("OWN", index, TYPES[ALLOCATOR_BLOCK]), array("OWN_ELEMENTS"))
        case "block-deferred":
            yield Step("DEFER_BLOCK", index)
        case "borrowed" if kind and index == NO_ARGUMENT:
            yield Step("BORROW_RESULT", index, kind)
        case "borrowed" if kind and function.parameters[index].depth == 2:
            static = int(function.name in STATIC_RESULTS)
            yield array("BORROW_ARRAY") if rule.count else Step("BORROW", index, kind, static)
        case "released":
            yield Step("RELEASE", index, kind)
        case "consumed" if kind:
            yield array("GIVE_ARRAY") if rule.count else Step("GIVE", index, kind)
        case "consumed-if-nulled":
            yield from (array("REMEMBER_ARRAY"), array("GIVE_NULLED"))
        case "unmodelled":
            yield Step("UNMODELLED", index)


def steps(function: Function) -> list[Step]:
    found = [s for i, p in enumerate(function.parameters) for s in parameter_steps(function, i, p)]
    found += [s for rule in function.rules for s in rule_steps(function, rule)]
    found += [s for rule in function.rules if rule.holder for s in holder_steps(function, rule)]
    if function.name in EFFECTS:
        action, index, other = EFFECTS[function.name]
        found.append(Step(action, index, 0, other))
    if function.name in RUNS and all(rule.ownership != "owned-async" for rule in function.rules):
        found += [Step("RUN", 0), Step("RAN", 0, 0, int(function.name == "Run"))]
    if function.name in contract.session_makers():
        paths = [index for index, p in enumerate(function.parameters) if p.name == "model_path"]
        found.append(Step("MADE_SESSION", 0, 0, paths[0] if paths else 0))
    order = {action: rank for rank, action in enumerate(BEFORE + ALWAYS)}
    return sorted(found, key=lambda step: order.get(step.action, len(order)))


def function_row(function: Function, table: int) -> str:
    found = steps(function)
    before = sum(step.action in BEFORE for step in found)
    always = before + sum(step.action in ALWAYS for step in found)
    cells = ", ".join("{STEP_" + ", ".join(map(str, step)) + "}" for step in found) or "{0}"
    releases = any(step.action == "RELEASE" for step in found)
    shares = (
        function.name in RUNS or function.name in contract.session_makers() or function.name == "CompileModel"
    )
    return (
        f'    {{"{function.name}", (const step[]){{{cells}}}, {function.slot}, {table}, '
        f"{len(function.parameters)}, {before}, {always}, {len(found)}, "
        f"{int(function.returns_status)}, {int(shares)}, {int(releases)}}},"
    )


def tables_source(newest: int) -> Iterator[str]:
    functions = contract.functions()
    getters = {r.resource: f.slot for f in functions.values() for r in f.rules if r.ownership == "table"}
    yield '#include "ledger/format.h"\n#include "ort/rules.h"\n\nconst function_rule function_rules[] = {'
    for number, table in enumerate(contract.tables()):
        yield from (function_row(function, number) for function in table.functions)
    yield "};\n\nconst table_rule table_rules[] = {"
    for table in contract.tables():
        lengths = ", ".join(str(table.slots.get(version, 0)) for version in range(newest + 1))
        yield f'    {{"{table.name}", {getters.get(table.name, -1)}, (const u16[]){{{lengths}}}}},'
    yield "};\n\nconst char *const type_names[][2] = {\n    {0},"
    yield from (f'    {{"{name}", "{RELEASES[name]}"}},' for name in TYPES)
    yield "};\n\nconst lifetime lifetimes[] = {"
    for row in read_rows("lifetimes.tsv"):
        use, release = (f"ORDER_{row.get(column, 'fine').upper()}" for column in ("on_use", "on_release"))
        yield f"    {{{TYPES[row['dependent']]}, {TYPES[row['needed']]}, {use}, {release}}},"
    yield "    {0},\n};"


def numbers(newest: int) -> dict[str, int]:
    header = (contract.cdefs_directory() / "ort_api.h").read_text(encoding="utf-8")
    body = header.partition("struct OrtCustomOp {")[2].partition("\n}")[0]
    members = re.findall(r"\(\*\s*(\w+)\)", body)  # function pointers, after one padded version field
    functions = contract.functions()
    return {
        "FUNCTION_COUNT": len(functions),
        "TABLE_COUNT": len(contract.tables()),
        "TYPE_COUNT": len(TYPES) + 1,
        "NEWEST_VERSION": newest,
        "HEADER_VERSION": int(re.findall(r"#define ORT_API_VERSION (\d+)", header)[0]),
        **{f"TYPE_{constant(name)}": number for name, number in TYPES.items()},
        **{f"SLOT_{constant(name)}": functions[name].slot for name in CALLED_BY_TRACER + KNOWN_TO_APPLY},
        **{f"OFFSET_{name}": 8 * (1 + members.index(member)) for name, member in OPERATOR_MEMBERS.items()},
    }


def main(directory: Path) -> None:
    newest = max(contract.tables()[0].slots)
    lines = [f"    {name} = {value}," for name, value in numbers(newest).items()]
    (directory / "rule_numbers.h").write_text("\n".join(["#pragma once\n\nenum {", *lines, "};\n"]))
    (directory / "rule_tables.c").write_text("\n".join(tables_source(newest)) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
