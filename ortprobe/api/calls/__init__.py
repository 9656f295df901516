"""`ort.api`: every function of the C API under its C name, with Python's conventions (docs/api.md)."""

from __future__ import annotations

import builtins
import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

from ortprobe.api.calls.arguments import Converter, kept_objects
from ortprobe.api.calls.codegen import build_wrapper, error_from, table_getters
from ortprobe.api.ffi import address, compiled_ffi
from ortprobe.contract import functions
from ortprobe.contract.c_api import Function, Parameter
from ortprobe.errors import UnsupportedError


class Wrappers:
    """What `ort.api` is at run time. It builds each function's wrapper when that is first asked for."""

    def __init__(self, table: Any, version: str, api_version: int) -> None:
        self._table = table
        self._version = version
        self._api_version = api_version

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = self._wrap(functions()[name]) if name in functions() else self._constant(name)
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        names = list(functions())
        ffi = compiled_ffi()
        for typedef in ffi.list_types()[0]:
            with contextlib.suppress(AttributeError):
                names += ffi.typeof(typedef).relements
        return names

    def __repr__(self) -> str:
        return f"<C API of ONNX Runtime {self._version}>"

    def _constant(self, name: str) -> int:
        try:
            return int(compiled_ffi().integer_const(name))
        except (AttributeError, compiled_ffi().error):
            message = f"the C API has no function or constant named {name}"
            raise AttributeError(message, name=name, obj=self) from None

    def _wrap(self, function: Function) -> Any:
        wrapper = build_wrapper(function, self._table)
        if adapt := ADAPTORS.get(function.name):
            plain, wrapper = wrapper, adapt(wrapper, self._table)
            wrapper.__name__ = wrapper.__qualname__ = function.name
            wrapper.__doc__ = plain.__doc__
        reason = self._why_missing(function)
        if reason is None:
            return wrapper

        @functools.wraps(wrapper)
        def refuse(*_arguments: Any, **_keywords: Any) -> NoReturn:
            raise UnsupportedError(*reason)

        return refuse

    def _why_missing(self, function: Function) -> tuple[str, str] | None:
        if function.since > self._api_version:
            needed = f"1.{function.since}"
            return (
                f"{function.name} needs ONNX Runtime {needed} (API version {function.since}), "
                f"and this is {self._version}",
                f"load release {needed} or a newer one",
            )
        getter = table_getters().get(function.table)
        if getter and not getattr(self._table, getter)():
            problem = (
                f"{function.name} is in {function.table}, which this build of {self._version} leaves out"
            )
            return problem, "load a full build, not a minimal one"
        return None


Wrapper = Callable[..., Any]

# OrtOpAttrType
_INT, _INTS, _FLOAT, _FLOATS, _STRING, _STRINGS = range(1, 7)
_ATTRIBUTE_NUMBERS = {_INT: "int64_t", _INTS: "int64_t", _FLOAT: "float", _FLOATS: "float"}

_async_runs: dict[int, tuple[Wrapper, Any, object]] = {}  # ticket -> callback, its data, the run's arguments
_tickets = itertools.count(1)


def _converters(function: str) -> dict[str, Converter]:
    return {each.name: Converter(function, each) for each in functions()[function].parameters}


@functools.cache
def _async_finisher() -> Any:
    """Makes the one C callback of all runs. A run's own could not be freed safely from inside itself."""
    ffi = compiled_ffi()

    def finish(ticket: Any, outputs: Any, count: int, status: Any) -> None:
        callback, user_data, _arguments = _async_runs.pop(address(ticket))
        callback(user_data, outputs, count, status)

    return ffi.callback("RunAsyncCallbackFn", finish)


def _run_async(call: Wrapper, _table: Any) -> Wrapper:
    """Holds the arrays until the callback has run, as ORT reads them after the call has returned."""
    ffi, convert, finisher = compiled_ffi(), _converters("RunAsync"), _async_finisher()

    def adapted(
        session: Any,
        run_options: Any,
        input_names: Any,
        input: Any,
        output_names: Any,
        run_async_callback: Any,
        user_data: Any = None,
        output: Any = None,
    ) -> Any:
        if isinstance(run_async_callback, ffi.CData):
            convert["run_async_callback"].explain(convert["run_async_callback"].callback(run_async_callback))
            user_data = convert["user_data"].data(user_data)
        elif not callable(run_async_callback):
            raise convert["run_async_callback"].wrong_type(run_async_callback, "a function")
        names = convert["input_names"].strings(input_names)
        values = convert["input"].handles(input)
        wanted = convert["output_names"].strings(output_names)
        results = convert["output"].outputs(output, wanted.length)
        buffers = kept_objects("OrtValue").kept_by(*values.pointer, *results.pointer)
        ticket = next(_tickets)
        _async_runs[ticket] = (run_async_callback, user_data, (names, values, wanted, results, buffers))
        arrays = (names.pointer, values.pointer, wanted.pointer)
        try:
            return call(session, run_options, *arrays, finisher, ffi.cast("void*", ticket), results.pointer)
        except Exception:
            _async_runs.pop(ticket, None)
            raise

    return adapted


def _get_bound_output_values(call: Wrapper, _table: Any) -> Wrapper:
    """Makes the new values keep the buffers that were bound as outputs, whose memory they share."""
    convert = _converters("GetBoundOutputValues")

    def adapted(binding_ptr: Any, allocator: Any) -> Any:
        binding = convert["binding_ptr"].handle(binding_ptr)
        values, count = call(binding, allocator)
        slots = kept_objects("OrtIoBinding").slots(binding).items()
        bound = [kept for slot, kept in slots if isinstance(slot, tuple) and slot[0] == "BindOutput"]
        for index in range(count):
            kept_objects("OrtValue").forget(values[index])
            kept_objects("OrtValue").keep(values[index], itertools.chain(*bound))
        return values, count

    return adapted


def _create_op_attr(call: Wrapper, _table: Any) -> Wrapper:
    """Converts `data`, and checks `len`, as `type` says."""
    ffi = compiled_ffi()
    text = Converter("CreateOpAttr", Parameter("data", "const char*"))
    texts = Converter("CreateOpAttr", Parameter("data", "const char**", length="len"))

    def numbers(data: Any, ctype: str) -> Any:
        if isinstance(data, (bytes, bytearray)):
            return ffi.from_buffer(f"{ctype}[]", data)
        data = data.ravel().tolist() if hasattr(data, "ravel") else data
        try:
            return ffi.new(f"{ctype}[]", data if isinstance(data, (list, tuple)) else [data])
        except (TypeError, OverflowError):
            raise text.wrong_type(data, f"{ctype} numbers for this attribute type") from None

    def adapted(name: Any, data: Any, len: Any, type: Any) -> Any:
        if data is None or isinstance(data, ffi.CData) or not hasattr(type, "__index__"):
            return call(name, data, len, type)
        if type in _ATTRIBUTE_NUMBERS:
            data = numbers(data, _ATTRIBUTE_NUMBERS[type])
            available = builtins.len(data)
        elif type == _STRING:
            data = ffi.new("char[]", text.string(data))
            available = builtins.len(data)
        elif type == _STRINGS:
            data, available, _referents = texts.strings(data)
        else:
            return call(name, data, len, type)
        needed = 1 if type in (_INT, _FLOAT) else len
        if hasattr(needed, "__index__") and not 0 <= needed <= available:
            raise ValueError(f"CreateOpAttr: len is {len}, but data has {available} elements")
        return call(name, data, len, type)

    return adapted


def _read_op_attr(call: Wrapper, table: Any) -> Wrapper:
    """Asks for the size, which ORT gives only along with a failing status, and decodes by `type`."""
    ffi, convert = compiled_ffi(), _converters("ReadOpAttr")

    def adapted(op_attr: Any, type: Any) -> Any:
        attribute, size = convert["op_attr"].handle(op_attr), ffi.new("size_t*")
        convert["op_attr"].explain(attribute)
        convert["type"].explain(type)
        if status := table.ReadOpAttr(attribute, type, ffi.NULL, 0, size):
            error = error_from(table, "ReadOpAttr", status)
            if not size[0]:
                raise error
        data = bytearray(size[0])
        if data:
            call(attribute, type, data)
        if type in _ATTRIBUTE_NUMBERS:
            values = list(ffi.from_buffer(f"{_ATTRIBUTE_NUMBERS[type]}[]", data))
            return values if type in (_INTS, _FLOATS) else values[0]
        decoded = data.decode("utf-8", "surrogateescape")
        return decoded.split("\0")[:-1] if type == _STRINGS else decoded.removesuffix("\0")

    return adapted


def _add_external_files(call: Wrapper, _table: Any) -> Wrapper:
    """Fills in the array of lengths."""
    name = "AddExternalInitializersFromFilesInMemory"
    convert = Converter(name, Parameter("external_initializer_file_buffer_array", "const void*"))

    def adapted(
        options: Any, external_initializer_file_names: Any, external_initializer_file_buffer_array: Any
    ) -> None:
        if not isinstance(external_initializer_file_buffer_array, (list, tuple)):
            raise convert.wrong_type(external_initializer_file_buffer_array, "a list")
        files = [convert.buffer(each) for each in external_initializer_file_buffer_array]
        pointers, lengths = [file.pointer for file in files], [file.length for file in files]
        call(options, external_initializer_file_names, pointers, lengths)

    return adapted


# The few functions whose Python form does not follow from their signature and rules. An adaptor takes the
# regular wrapper and the runtime's `OrtApi*`, and returns the function that users call.
ADAPTORS: dict[str, Callable[[Wrapper, Any], Wrapper]] = {
    "AddExternalInitializersFromFilesInMemory": _add_external_files,
    "CreateOpAttr": _create_op_attr,
    "GetBoundOutputValues": _get_bound_output_values,
    "ReadOpAttr": _read_op_attr,
    "RunAsync": _run_async,
}
