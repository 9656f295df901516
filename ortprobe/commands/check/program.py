"""Writes `reproduce.c`, compiles it and runs it. Nothing is said to reproduce that was not seen to.

reproduce.c.in is a list of parts, each under a line `//: name`. A part with the name of a C function or
variable is included if another part uses that name. Text from a model becomes only a string literal.
"""

from __future__ import annotations

import functools
import math
import mmap
import os
import re
import shlex
import shutil
import sysconfig
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from ortprobe.api.providers import SHORT_NAMES, WITH_OPTIONS, WITH_PAIRS, provider_key
from ortprobe.commands.check.target import Work
from ortprobe.commands.check.trials import Children
from ortprobe.contract import device_resources, functions
from ortprobe.contract.c_api import ALLOCATOR_BLOCK
from ortprobe.inputs.types import KINDS, STRING, RawArray, element_type
from ortprobe.probes.settings import Settings
from ortprobe.report.data import OUTSTANDING_KINDS, Finding, Result, RuntimeInfo
from ortprobe.system.child import Child
from ortprobe.system.elf import Elf
from ortprobe.system.library_check import exports

# glibc's smallest block, with its header.
_SMALLEST_BLOCK = 32
# The least stack that a thread can have.
_SMALLEST_STACK = 16 << 10
# A round must leak this much, to stand clear of the few bytes by which the same work's heap use varies.
_CLEAR_BYTES = 16 << 10
# And it must leak this many times, so that one more or less does not decide.
_CLEAR_COUNT = 8
# The program makes four rounds' worth of steps, and must not take the machine down.
_MOST_BYTES = 256 << 20
_FEWEST_STEPS, _MOST_STEPS = 2, 1000
# A probe that crashes says nothing of how far it came. By itself it makes at most about this many steps.
_STEPS_TO_A_CRASH = 256
_STATUSES = {
    "main-growth": "1 while the leak is there, 0 once it is fixed, and 2 on an error.",
    "main-crash": "1 while the crash is there, 0 once it is fixed, and 2 on an error.",
    "main-unjudged": "3, since this program cannot see the fault by itself, and 2 on an error.",
}
_TEXT_OR_COMMENT = re.compile(r'"(?:[^"\\]|\\.)*"|/\*.*?\*/', re.DOTALL)
_C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t"} | {
    f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
# ortprobe's generated inputs repeat after at most 251 values.
_LONGEST_PATTERN = 256


@dataclass(frozen=True)
class Check:
    """How a program with no tracer sees a finding.

    `main` names a part of the template. For growth, the C function `measure` gains `rate` in a step.
    """

    main: str
    steps: int
    measure: str = ""
    unit: str = ""
    rate: float = 0
    signal: int = 0


_UNJUDGED = Check("main-unjudged", 10)


def checks_for(finding: Finding, result: Result, iterations: int | None) -> list[Check]:
    """The checks worth trying, the most direct first. None for misuse, or for what is on a device."""
    if finding.kind == "crash" and result.signal:
        return [Check("main-crash", max(iterations or 0, _STEPS_TO_A_CRASH), signal=result.signal)]
    rate, resource = finding.per_iteration, finding.resource or ""
    if finding.kind not in OUTSTANDING_KINDS or rate is None or resource in device_resources():
        return []
    count, size = rate.count, rate.bytes or 0
    if resource == "fd":
        checks = [_counted("open_descriptors", "open descriptors", count)]
    elif resource == "thread":
        # One that has ended and was never joined leaves only its stack.
        stacks = _bytes("mapped_bytes", "mapped bytes", count * _SMALLEST_STACK, count)
        checks = [_counted("running_threads", "threads", count), stacks]
    elif resource in ("mapping", "library"):
        checks = [_bytes("mapped_bytes", "mapped bytes", max(size, count * mmap.PAGESIZE), count)]
    elif size or resource.startswith("Ort") or resource == ALLOCATOR_BLOCK:
        checks = [_bytes("heap_bytes", "bytes of heap", max(size, count * _SMALLEST_BLOCK), count)]
    else:
        checks = []
    return [check for check in checks if check.rate > 0]


def _counted(measure: str, unit: str, count: float) -> Check:
    return Check("main-growth", _bounded(_CLEAR_COUNT / (count or 1)), measure, unit, count)


def _bytes(measure: str, unit: str, size: float, count: float) -> Check:
    wanted = max(_CLEAR_BYTES / (size or 1), _CLEAR_COUNT / (count or 1))
    return Check("main-growth", _bounded(min(wanted, _MOST_BYTES / (size or 1))), measure, unit, size)


def _bounded(steps: float) -> int:
    return min(max(math.ceil(steps), _FEWEST_STEPS), _MOST_STEPS)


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


def source(program: Program, check: Check) -> str:
    """The text of the program."""
    feeds = {name: value for name, value in program.feeds.items() if value is not None}
    values = {
        **vars(check),
        "statuses": _STATUSES[check.main],
        "library_names": _strings(path.name for path in program.settings.libraries),
        "options": _lines(_options(program)),
        "start": _lines(_start(program)),
        "input_count": len(feeds),
        "output_count": len(program.outputs),
        "input_names": _strings(feeds),
        "output_names": _strings(program.outputs),
    }
    parts = _parts()
    ending = [_create_inputs(feeds)] if program.work.runs else []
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
    """The template's parts by name, in an order in which each uses only those before it."""
    template = Path(__file__).with_name("reproduce.c.in").read_text()
    pieces = re.split(r"^//: (.*)\n", template, flags=re.MULTILINE)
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
    lines = ["find_libraries(argv + 3);"] if program.settings.libraries else []
    if plugin := program.settings.provider_library:
        name = program.settings.provider
        arguments = _string(name or plugin.stem), _string(provider_key(name or ""))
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
        f"const char* keys[] = {{{_strings(given)}}};",
        f"const char* values[] = {{{_strings(given.values())}}};",
    ]
    pairs = f"keys, values, {len(given)}"
    if settings.provider_library:
        return [*lines, f"check({append}_V2(options, env, &device, 1, {pairs}));"]
    if key in WITH_PAIRS:
        return [*lines, f"check({append}_{WITH_PAIRS[key]}(options, {pairs}));"]
    if key not in WITH_OPTIONS:
        short = SHORT_NAMES.get(key, (program.provider or "").removesuffix("ExecutionProvider"))
        return [*lines, f"check({append}(options, {_string(short)}, {pairs}));"]
    kind, ending = WITH_OPTIONS[key]
    return [
        *(lines if given else []),
        f"{functions()[f'Create{kind}ProviderOptions'].parameters[0].base}* provider;",
        f"check(api.Create{kind}ProviderOptions(&provider));",
        *([f"check(api.Update{kind}ProviderOptions(provider, {pairs}));"] if given else []),
        f"check({append}_{ending}(options, provider));",
        f"api.Release{kind}ProviderOptions(provider);",
    ]


@dataclass(frozen=True)
class Verified:
    """The program's text and runs. `doubt` says why it may not show the finding; `detail` may have paths."""

    text: str
    runs: dict[RuntimeInfo, Child]
    doubt: str | None = None
    detail: str = ""


def preloads(program: Program) -> list[Path]:
    """Python's library, if the user's libraries expect to be loaded into Python, as those in wheels do."""
    if not any(map(_calls_python, program.settings.libraries)):
        return []
    return [Path(sysconfig.get_config_var("LIBDIR"), sysconfig.get_config_var("INSTSONAME"))]


def _calls_python(library: Path) -> bool:
    symbols, names = Elf(library).symbols(".dynsym")
    return any(names.startswith(b"Py", name) for name in symbols["name"][symbols["section"] == 0])


def verify(
    children: Children, program: Program, checks: Sequence[Check], model: Path, builds: Sequence[RuntimeInfo]
) -> Verified:
    """Finds the first check that shows the finding on the first build, and runs that on the others too."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    # A program that misses the fault would exit with 0, and so call every build fixed. The last never does.
    checks = [*checks, _UNJUDGED]
    text = source(program, checks[0])
    if not compiler or not shutil.which(compiler[0]):
        return Verified(text, {}, "it was not run, since no C compiler was found", "install cc, or set CC")
    if not exports(builds[0].path, "OrtGetApiBase"):
        return Verified(text, {}, "it was not run, since this build is a Python module that C cannot call")

    preloaded = " ".join(map(str, [os.environ.get("LD_PRELOAD", ""), *preloads(program)]))
    folder = children.new_folder()
    file, binary = folder / "reproduce.c", folder / "reproduce"

    def run(build: RuntimeInfo) -> Child:
        libraries = (path.absolute() for path in program.settings.libraries)
        return children.command(
            [binary, Path(build.path).absolute(), model, *libraries], LD_PRELOAD=preloaded
        )

    for check in checks:
        text = source(program, check)
        file.write_text(text)
        compiled = children.command([*compiler, file, "-o", binary, "-ldl"])
        if compiled.returncode != 0:
            return Verified(text, {}, "it did not compile", compiled.output)
        ended = run(builds[0])
        if ended.returncode == 1:
            return Verified(text, {builds[0]: ended} | {build: run(build) for build in builds[1:]})
        if ended.returncode not in (0, 3):
            return Verified(text, {}, f"it {ended.ending}", ended.output)
    return Verified(text, {}, "it does the same work, but cannot see the fault by itself")


def _string(text: str | bytes) -> str:
    data = text if isinstance(text, bytes) else text.encode("utf-8", "surrogateescape")
    # An octal escape ends after three digits, and a hexadecimal one never. "?" could start a trigraph.
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in data)
    return '"' + "".join(plain) + '"'


def _strings(texts: Iterable[str | bytes]) -> str:
    """The inside of an array's initializer, which C does not allow to be empty."""
    return ", ".join(map(_string, texts)) or "NULL"


def _create_inputs(feeds: Mapping[str, Any]) -> str:
    lines = [line for index, value in enumerate(feeds.values()) for line in _value(f"inputs[{index}]", value)]
    return "\n".join(["static void create_inputs(void) {", *_indented(lines), "}"])


def _indented(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


def _value(target: str, value: Any, depth: int = 0) -> list[str]:
    """A block that assigns a new `OrtValue*` to `target`."""
    if not isinstance(value, list | dict):
        return ["{", *_indented(_tensor(target, value)), "}"]
    kind = "sequence" if isinstance(value, list) else "map"
    parts = value if isinstance(value, list) else [np.array(list(value)), np.array(list(value.values()))]
    name = f"parts{depth or ''}"
    lines = [f"OrtValue* {name}[{len(parts)}];"]
    for index, part in enumerate(parts):
        lines += _value(f"{name}[{index}]", part, depth + 1)
    lines.append(f"{target} = container({KINDS.index(kind)} /* {kind} */, {name}, COUNT({name}));")
    return ["{", *_indented(lines), "}"]


def _tensor(target: str, value: Any) -> Iterator[str]:
    raw = isinstance(value, RawArray)
    kind, shape = element_type(value.element_type if raw else value.dtype), value.shape
    sizes = f"(int64_t[]){{{', '.join(map(str, shape))}}}, {len(shape)}" if shape else "NULL, 0"
    if kind is STRING:
        yield "static const char* const values[] = {"
        yield from _indented(f"{_string(text)}," for text in _pattern(value.ravel()).tolist() or [""])
        yield "};"
        yield f"{target} = strings({sizes}, {value.size}, values, COUNT(values));"
        return
    flat = np.frombuffer(value.data, np.uint8) if raw else np.ascontiguousarray(value, kind.dtype).ravel()
    if flat.dtype.name not in _C_TYPES:
        flat = flat.view(np.uint8)
    values = ", ".join(map(_number, _pattern(flat))) or "0"
    yield from textwrap.wrap(
        f"static const {_C_TYPES[flat.dtype.name]} values[] = {{{values}}};",
        100,
        subsequent_indent="    ",
        break_on_hyphens=False,
    )
    arguments = f"{kind.code} /* {kind.name} */, {sizes}, {flat.nbytes}, values, sizeof values"
    yield f"{target} = numbers({arguments});"


def _pattern(flat: Any) -> Any:
    """The shortest start of the array that gives all of it when repeated."""
    for length in range(1, min(len(flat), _LONGEST_PATTERN)):
        if flat[length] == flat[0] and np.array_equal(flat[length:], flat[:-length]):
            return flat[:length]
    return flat


def _number(value: Any) -> str:
    if isinstance(value, np.floating):
        return str(value) if math.isfinite(value) else str(value).upper().replace("INF", "INFINITY")
    whole = int(value)
    return "INT64_MIN" if whole == -(2**63) else f"{whole}u" if whole >= 2**63 else str(whole)
