"""Writes the Python function that wraps one C function.

Each wrapper is compiled from source made for its signature. It therefore has real parameters, and a call
runs only the conversions that this function needs. `inspect.getsource` and tracebacks show that source.
"""

from __future__ import annotations

import functools
import keyword
import linecache
import os
from collections.abc import Callable, Iterator
from typing import Any

from ortprobe.api.calls.arguments import CArray, Converter, kept_objects
from ortprobe.api.ffi import compiled_ffi
from ortprobe.contract import functions, release_functions
from ortprobe.contract.c_api import Function, OwnershipRule, Parameter
from ortprobe.errors import OrtError

_TAKEN = ("released", "consumed", "consumed-if-nulled")
_NOTES = {
    "borrowed": "Do not release {}: it is borrowed.",
    "released": "Releases {}.",
    "consumed": "ORT owns {} once the call succeeds.",
    "consumed-if-nulled": "ORT owns the elements of {} that it takes, even if the call fails.",
    "kept": "ORT keeps {}, which must outlive {}.",
    "os-handle": "Close {} with the operating system's own call.",
    "unmodelled": "ortprobe cannot follow calls through {}.",
}


def build_wrapper(function: Function, table: Any) -> Callable[..., Any]:
    """Compiles the wrapper. It reads its slot in `table` at each call, as the tracer may patch that later."""
    writer = _WrapperWriter(function, table)
    source = writer.source()
    # A name inside the package, so that this frame is known as ortprobe's own and not the caller's.
    filename = os.path.join(os.path.dirname(__file__), f"<api.{function.name}>")
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), writer.namespace)
    wrapper: Callable[..., Any] = writer.namespace[function.name]
    wrapper.__doc__ = _docstring(function)
    return wrapper


def error_from(table: Any, function: str, status: Any) -> OrtError:
    """Reads a failing status into an error, and releases it."""
    try:
        message = compiled_ffi().string(table.GetErrorMessage(status)).decode(errors="replace")
        return OrtError(function, table.GetErrorCode(status), message)
    finally:
        table.ReleaseStatus(status)


@functools.cache
def table_getters() -> dict[str, str]:
    """Maps each further table to the function of `OrtApi` that returns it."""
    return {
        rule.resource: function.name
        for function in functions().values()
        for rule in function.rules
        if rule.ownership == "table" and rule.resource
    }


@functools.cache
def _holder_types() -> frozenset[str]:
    """Lists the handle types that keep Python objects alive until they are released.

    Not the environment: native code may hold references to it too, so what it keeps is never dropped.
    """
    return frozenset(
        parameter.base
        for function in functions().values()
        for rule in function.rules
        if rule.holder
        for parameter in function.parameters
        if parameter.name == rule.holder and parameter.base != "OrtEnv"
    )


def _text(pointer: Any, length: int = -1) -> str | None:
    if not pointer:
        return None
    data: bytes = compiled_ffi().string(pointer, length)
    return data.decode("utf-8", "surrogateescape")


def _docstring(function: Function) -> str:
    parameters = ", ".join(f"{each.ctype} {each.name}" for each in function.parameters)
    declaration = f"{function.returns} {function.table}::{function.name}({parameters or 'void'})"
    return "\n".join([declaration, "", f"Since ONNX Runtime 1.{function.since}.", *ownership_notes(function)])


def ownership_notes(function: Function) -> Iterator[str]:
    """Yields a sentence for each pointer that the caller must release, must not, or must keep."""
    if function.name == "CreateStatus":
        yield "Release the result with ReleaseStatus."
    for rule in function.rules:
        name = "the result" if rule.parameter == "return" else python_name(rule.parameter)
        if rule.ownership.startswith(("owned", "counted", "block")):
            release = release_functions()[rule.resource or ""]
            if rule.ownership.startswith("block-of-"):
                release += " (each element) and AllocatorFree"
            yield f"Release {name} with {release}."
        elif rule.ownership in _NOTES:
            yield _NOTES[rule.ownership].format(name, rule.holder)


def python_name(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


def conversion(function: Function, parameter: Parameter) -> str | None:
    """Names the method of `Converter` for an input. A number has none, as CFFI takes it as it is."""
    if function.ownership(parameter) in ("owned-if-null", "owned-async"):
        return "outputs"
    if parameter.depth == 0:
        return "callback" if kind_of(parameter) == "function" else None
    if parameter.depth > 1 and parameter.length:
        if parameter.ctype.startswith("const char"):
            return "strings"
        return "pointers" if parameter.base in ("void", "char") else "handles"
    if parameter.ctype == "const char*":
        return "string"
    if parameter.base in ("void", "char"):
        if function.ownership(parameter) in _TAKEN:
            return "pointer"
        return "buffer" if parameter.length else "data"
    return "handle" if kind_of(parameter) == "struct" else "numbers"


def kind_of(parameter: Parameter) -> str:
    """Classifies the type under all pointers: "struct", "enum", "function", "void", "char" or "number"."""
    if parameter.base in ("void", "char"):
        return parameter.base
    kind: str = compiled_ffi().typeof(parameter.base).kind
    return "number" if kind == "primitive" else kind


def hides_length(function: Function, array: Parameter) -> bool:
    """Whether the array's length is left out of the Python form.

    It is not where the caller says how much to fill, or gets memory to free together with its size.
    """
    if array.direction != "out":
        return True
    length = function.parameter(array.length)
    if length.direction == "out":
        return function.ownership(array) == "borrowed" and array.base != "void"
    return length.direction == "inout"


def visible_parameters(function: Function) -> list[Parameter]:
    """Lists the C parameters that the caller passes or gets back, which is all but the hidden lengths."""
    hidden = {each.length for each in function.parameters if each.length and hides_length(function, each)}
    return [each for each in function.parameters if each.name not in hidden]


class _WrapperWriter:
    """Builds a wrapper's source. Its own names begin with "_", as C parameters are called `len` or `type`."""

    def __init__(self, function: Function, table: Any) -> None:
        self.function = function
        self.ffi = compiled_ffi()
        self.parameters = {each.name: each for each in function.parameters}
        self.rules = {rule.parameter: rule for rule in function.rules}
        self.namespace: dict[str, Any] = {
            "__name__": __name__,
            "_table": table,
            "_new": self.ffi.new,
            "_NULL": self.ffi.NULL,
            "_Pointer": type(self.ffi.NULL),
            "_type": type,
            "_len": len,
            "_list": list,
            "_unpack": self.ffi.unpack,
            "_text": _text,
            "_error": functools.partial(error_from, table, function.name),
            "_explain": self._explain,
            "_unequal": self._unequal,
        }
        self.converters: dict[str, Converter] = {}
        self.signature: list[str] = []
        self.defaulted: list[str] = []
        self.before: list[str] = []
        self.arguments: dict[str, str] = {}  # C parameter -> expression
        self.arrays: set[str] = set()  # the parameters whose variable holds a CArray
        self.results: list[str] = []
        self.measured: dict[str, str] = {}  # length parameter -> the first array that gives it
        self.size_query: Parameter | None = None

    def source(self) -> str:
        visible = visible_parameters(self.function)
        for parameter in self.function.parameters:
            if parameter not in visible:
                if parameter.direction != "in":
                    self._out_cell(parameter)
            elif parameter.direction == "out":
                self._output(parameter)
            else:
                self._input(parameter)
        body = [*self.before, *self._drop_kept(), *self._call()]
        if query := self.size_query:
            size = f"{query.length}[0]"
            body += [f"{query.name} = {self._converter(query)}.allocate({size})", *self._call()]
        body += self._keep_alive()
        if self.function.returns != "void" and not self._checks_status():
            self.results.insert(0, "_text(_result)" if self.function.returns == "const char*" else "_result")
        if self.results:
            body.append(f"return {', '.join(self.results)}")
        signature = ", ".join([*self.signature, *(f"{name}=None" for name in self.defaulted)])
        return "\n    ".join([f"def {self.function.name}({signature}):", *body]) + "\n"

    # Parameters

    def _input(self, parameter: Parameter) -> None:
        name = python_name(parameter.name)
        self.arguments[parameter.name] = name
        converter = self._converter(parameter)
        method = conversion(self.function, parameter)
        if method == "outputs":
            self.defaulted.append(name)
            count = self.arguments[parameter.length or ""]
            self._array(parameter, f"{converter}.outputs({name}, {count})")
            is_filled_later = self.function.ownership(parameter) == "owned-async"
            self.results.append(f"{name}.pointer" if is_filled_later else f"_list({name}.pointer)")
            return
        self.signature.append(name)
        if method == "handle":
            null = "" if parameter.optional else f" or not {name}"
            self.before += [
                f"if _type({name}) is not _Pointer{null}:",
                f"    {name} = {converter}.handle({name})",
            ]
        elif method in ("buffer", "numbers", "strings", "handles", "pointers"):
            self._array(parameter, f"{converter}.{method}({name})")
        elif method:
            self.before.append(f"{name} = {converter}.{method}({name})")

    def _array(self, parameter: Parameter, expression: str) -> None:
        name = python_name(parameter.name)
        self.before.append(f"{name} = {expression}")
        self.arguments[parameter.name] = f"{name}.pointer"
        self.arrays.add(parameter.name)
        if parameter.length is None:
            return
        first = self.measured.setdefault(parameter.length, name)
        self.arguments[parameter.length] = f"{first}.length"
        if first != name:
            self.before.append(f"if {name}.length != {first}.length:")
            self.before.append(f"    raise _unequal({first!r}, {first}, {name!r}, {name})")

    def _output(self, parameter: Parameter) -> None:
        name = parameter.name
        length = self.parameters[parameter.length] if parameter.length else None
        if length is None or length.direction == "out":
            self._out_cell(parameter)
            self.results.append(self._cell_value(parameter))
            return
        self.arguments[name] = name
        if length.direction == "inout":
            self.size_query = parameter
            self.before.append(f"{name} = _NULL")
        else:
            self.before.append(f"{name} = {self._converter(parameter)}.allocate({length.name})")
        count = f"{length.name}[0]" if length.direction == "inout" else f"_len({name})"
        if parameter.ctype == "char*":
            self.results.append(f"_text({name}, {count})")
        else:
            self.results.append(self._elements(parameter, name, count))

    def _out_cell(self, parameter: Parameter) -> None:
        self.namespace[f"_{parameter.name}_type"] = self.ffi.typeof(parameter.ctype)
        self.before.append(f"{parameter.name} = _new(_{parameter.name}_type)")
        self.arguments[parameter.name] = parameter.name

    def _cell_value(self, parameter: Parameter) -> str:
        value = f"{parameter.name}[0]"
        if any(rule.ownership == "block-deferred" for rule in self.function.rules):
            return parameter.name
        if parameter.ctype == "const char**":
            return f"_text({value}, {parameter.length}[0])" if parameter.length else f"_text({value})"
        if parameter.length and hides_length(self.function, parameter):
            return f"({self._elements(parameter, value, f'{parameter.length}[0]')} if {value} else [])"
        return value

    @staticmethod
    def _elements(parameter: Parameter, array: str, count: str) -> str:
        elements = f"_unpack({array}, {count})"
        return f"[_text(_each) for _each in {elements}]" if parameter.base == "char" else elements

    # The call

    def _checks_status(self) -> bool:
        return self.function.returns_status and self.function.name != "CreateStatus"

    def _call(self) -> list[str]:
        getter = table_getters().get(self.function.table)
        table = f"_table.{getter}()" if getter else "_table"
        arguments = ", ".join(self.arguments[name] for name in self.parameters)
        lines = [
            "try:",
            f"    _result = {table}.{self.function.name}({arguments})",
            "except (TypeError, OverflowError):",
            f"    _explain({arguments})",
            "    raise",
        ]
        if self._checks_status():
            lines.append("if _result:")
            lines.append("    raise _error(_result)")
        return lines

    def _explain(self, *arguments: Any) -> None:
        for name, value in zip(self.parameters, arguments, strict=True):
            if name in self.converters and self.parameters[name].direction != "out":
                self.converters[name].explain(value)

    def _unequal(self, first_name: str, first: CArray, name: str, other: CArray) -> ValueError:
        return ValueError(
            f"{self.function.name}: {first_name} and {name} must have the same length, "
            f"not {first.length} and {other.length}"
        )

    # Keeping Python's objects alive

    def _drop_kept(self) -> list[str]:
        """Writes the lines that forget what a handle keeps: before its release, which frees the address."""
        lines = []
        for rule in self.function.rules:
            if rule.ownership == "released" and rule.resource and rule.resource in _holder_types():
                kept = self._kept_objects(rule.resource)
                lines += [f"if {kept}:", f"    _until_released = {kept}.forget({rule.parameter})"]
        return lines

    def _keep_alive(self) -> list[str]:
        lines = []
        for holder_name in dict.fromkeys(rule.holder for rule in self.function.rules if rule.holder):
            holder = self.parameters[holder_name]
            if holder.length:
                continue  # many holders: see GetBoundOutputValues in __init__.py
            kept = self._kept_objects(holder.base)
            handle = f"{holder.name}[0]" if holder.direction == "out" else holder.name
            if (
                self.function.ownership(holder) == "owned"
            ):  # an earlier handle here may have been released natively
                lines += [f"if {kept}:", f"    {kept}.forget({handle})"]
            objects = [
                each
                for rule in self.rules.values()
                if rule.holder == holder_name
                for each in self._kept_expressions(rule)
            ]
            # Binding a name again replaces what was bound to it.
            is_binding = holder.base == "OrtIoBinding" and "name" in self.parameters
            slot = f", ({self.function.name!r}, name)" if is_binding else ""
            keep = f"{kept}.keep({handle}, ({', '.join(objects)},){slot})"
            test = None if is_binding else self._has_something_to_keep(holder_name)
            lines += [f"if {test}:", f"    {keep}"] if test else [keep]
        for rule in self.function.rules:
            if rule.ownership == "consumed" and rule.resource and rule.resource in _holder_types():
                lines.append(f"{self._kept_objects(rule.resource)}.forget({rule.parameter})")
        return lines

    def _has_something_to_keep(self, holder_name: str) -> str | None:
        """Writes a cheap test that skips keeping nothing. There is one if all that is kept are handles."""
        tests = []
        for rule in (rule for rule in self.rules.values() if rule.holder == holder_name):
            if rule.ownership == "block-deferred" or rule.parameter in self.arrays:
                return None
            tests.append(f"_type({self.arguments[rule.parameter]}) is not _Pointer")
            if rule.resource and rule.resource in _holder_types():
                tests.append(self._kept_objects(rule.resource))
        return " or ".join(tests)

    def _kept_expressions(self, rule: OwnershipRule) -> list[str]:
        """Writes the expressions for what must stay alive on account of one parameter."""
        if rule.ownership == "block-deferred":
            return [each.name for each in self.function.parameters if each.direction == "out"]
        name, argument = python_name(rule.parameter), self.arguments[rule.parameter]
        objects = [argument]
        if rule.parameter in self.arrays:
            objects.append(f"*{name}.referents")
        if rule.resource and rule.resource in _holder_types():
            handles = f"*{argument}" if rule.count else argument
            objects.append(f"*{self._kept_objects(rule.resource)}.kept_by({handles})")
        return objects

    def _kept_objects(self, resource: str) -> str:
        self.namespace[f"_kept_by_{resource}"] = kept_objects(resource)
        return f"_kept_by_{resource}"

    def _converter(self, parameter: Parameter) -> str:
        self.converters[parameter.name] = Converter(self.function.name, parameter)
        self.namespace[f"_{parameter.name}_converter"] = self.converters[parameter.name]
        return f"_{parameter.name}_converter"
