"""The text of `reproduce.c`.

A file in parts/ is a list of parts, each under a line `//: name`. A part with the name of a C function or
variable is included if another part uses that name.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

from ortprobe.api.providers import SHORT_NAMES, WITH_OPTIONS, WITH_PAIRS, provider_key
from ortprobe.commands.check.bug_report.program import literals
from ortprobe.commands.check.bug_report.program.checks import Check
from ortprobe.commands.check.bug_report.work import Work
from ortprobe.contract import functions
from ortprobe.probes.settings import Settings

_STATUSES = {
    "main-growth": "1 while the leak is there, 0 once it is fixed, and 2 on an error.",
    "main-crash": "1 while the crash is there, 0 once it is fixed, and 2 on an error.",
    "main-unjudged": "3, since this program cannot see the fault by itself, and 2 on an error.",
}
_TEXT_OR_COMMENT = re.compile(r'"(?:[^"\\]|\\.)*"|/\*.*?\*/', re.DOTALL)


@dataclass(frozen=True)
class Program:
    """What the program does. `provider` is the runtime's own spelling of a built-in provider's name."""

    work: Work
    arena: bool
    settings: Settings
    feeds: Mapping[str, Any]
    outputs: tuple[str, ...]
    provider: str | None = None
    is_ort_format: bool = False

    @property
    def libraries(self) -> list[Path]:
        """In the order of the program's further arguments."""
        return [*self.settings.custom_ops, *filter(None, [self.settings.provider_library])]


def source(program: Program, check: Check) -> str:
    feeds = {name: value for name, value in program.feeds.items() if value is not None}
    values = {
        **vars(check),
        "statuses": _STATUSES[check.main],
        "library_names": literals.strings(path.name for path in program.libraries),
        "options": _lines(_options(program)),
        "start": _lines(_start(program)),
        "input_count": len(feeds),
        "output_count": len(program.outputs),
        "input_names": literals.strings(feeds),
        "output_names": literals.strings(program.outputs),
    }
    parts = _parts()
    ending = [literals.create_inputs(feeds)] if program.work.runs else []
    chosen: dict[str, str] = {}
    wanted = {program.work.set_up, program.work.step, check.main}
    while wanted:
        chosen |= {name: _filled(parts[name], values) for name in wanted}
        code = _code("\n".join([*chosen.values(), *ending]))
        wanted = (set(re.findall(r"\w+", code)) & parts.keys()) - {*chosen, "api", "head"}
    start = [_filled(parts["head"], values), _filled(parts["api"], _declarations(code + parts["api"]))]
    return "\n\n".join([*start, *(chosen[name] for name in parts if name in chosen), *ending]) + "\n"


@functools.cache
def _parts() -> dict[str, str]:
    """In an order in which each uses only those before it."""
    files = [Path(__file__).parent / "parts" / f"{name}.c.in" for name in ("base", "steps", "verdicts")]
    pieces = re.split(r"^//: (.*)\n", "".join(file.read_text() for file in files), flags=re.MULTILINE)
    return {name: text.strip("\n") for name, text in zip(pieces[1::2], pieces[2::2], strict=True)}


def _filled(part: str, values: Mapping[str, object]) -> str:
    return re.sub(r"^ +\n", "", Template(part).substitute(values), flags=re.MULTILINE)


def _code(text: str) -> str:
    return _TEXT_OR_COMMENT.sub("", text)


def _lines(lines: list[str]) -> str:
    return "\n    ".join(lines)


def _declarations(code: str) -> dict[str, object]:
    """The types, prototypes and slots of the functions that `code` calls."""
    names = set(re.findall(r"\bapi\.(\w+)", code))
    used = sorted((functions()[name] for name in names), key=lambda function: function.slot)
    types = {"OrtStatus": "typedef struct OrtStatus OrtStatus;"}
    for parameter in (each for function in used for each in function.parameters):
        name = parameter.base
        if name == "RunAsyncCallbackFn":
            types[name] = f"typedef void (*{name})(void*, OrtValue**, size_t, OrtStatus*);"
        elif name[0].isupper():
            types[name] = f"typedef struct {name} {name};" if parameter.depth else f"typedef int {name};"
    prototypes = [f"{f.returns} (*{f.name})({', '.join(p.ctype for p in f.parameters)});" for f in used]
    return {
        "types": "\n".join(sorted(types.values(), key=lambda line: ("(" in line, line))),
        "prototypes": _lines(prototypes),
        "slots": _lines([f"api.{function.name} = table[{function.slot}];" for function in used]),
        "version": max(function.since for function in used),
    }


def _start(program: Program) -> list[str]:
    lines = ["find_libraries(argv + 3);"] if program.libraries else []
    if plugin := program.settings.provider_library:
        name = program.settings.provider
        arguments = literals.string(name or plugin.stem), literals.string(provider_key(name or ""))
        lines.append("register_plugin({}, libraries[COUNT(libraries) - 1], {});".format(*arguments))
    return lines


def _options(program: Program) -> list[str]:
    lines = []
    if not program.arena:
        lines.append("check(api.DisableCpuMemArena(options)); /* the arena would hide a leak */")
    if program.is_ort_format:
        lines.append('check(api.AddSessionConfigEntry(options, "session.load_model_format", "ORT"));')
    lines += _provider(program)
    if program.settings.custom_ops:
        lines.append("void* handle; /* never closed: the library stays loaded */")
    for index in range(len(program.settings.custom_ops)):
        lines.append(f"check(api.RegisterCustomOpsLibrary(options, libraries[{index}], &handle));")
    return lines


def _provider(program: Program) -> list[str]:
    """The calls that `append_provider` makes on a current build."""
    settings, append = program.settings, "api.SessionOptionsAppendExecutionProvider"
    if not (settings.provider_library or program.provider):
        return []
    key, given = provider_key(program.provider or ""), settings.provider_options
    lines = [
        f"const char* keys[] = {{{literals.strings(given)}}};",
        f"const char* values[] = {{{literals.strings(given.values())}}};",
    ]
    pairs = f"keys, values, {len(given)}"
    if settings.provider_library:
        return [*lines, f"check({append}_V2(options, env, &device, 1, {pairs}));"]
    if key in WITH_PAIRS:
        return [*lines, f"check({append}_{WITH_PAIRS[key]}(options, {pairs}));"]
    if key not in WITH_OPTIONS:
        short = SHORT_NAMES.get(key, (program.provider or "").removesuffix("ExecutionProvider"))
        return [*lines, f"check({append}(options, {literals.string(short)}, {pairs}));"]
    kind, ending = WITH_OPTIONS[key]
    return [
        *(lines if given else []),
        f"{functions()[f'Create{kind}ProviderOptions'].parameters[0].base}* provider;",
        f"check(api.Create{kind}ProviderOptions(&provider));",
        *([f"check(api.Update{kind}ProviderOptions(provider, {pairs}));"] if given else []),
        f"check({append}_{ending}(options, provider));",
        f"api.Release{kind}ProviderOptions(provider);",
    ]
