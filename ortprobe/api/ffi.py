"""Provides the one FFI of the process, so that all runtimes have the same C types."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib.util
import io
import re
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ortprobe.contract import cdefs_directory, declarations
from ortprobe.system.temporary import needing_room

# The methods that look up a declared name.
_BY_NAME = (
    "alignof",
    "cast",
    "from_buffer",
    "getctype",
    "integer_const",
    "new",
    "offsetof",
    "sizeof",
    "typeof",
)


@functools.cache
def compiled_ffi() -> Any:
    """Loads CFFI's precompiled form of the C API. Parsing ort_api.h would slow every child process."""
    spec = importlib.util.spec_from_file_location("ort_ffi", cdefs_directory() / "ort_ffi.py")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.ffi


@functools.cache
def shared_ffi() -> Any:
    """Returns the object that users get as `ort.ffi`."""
    return ExtensibleFFI(compiled_ffi())


def address(pointer: Any) -> int:
    return int(compiled_ffi().cast("uintptr_t", pointer))


def pointee_name(pointer: Any) -> str:
    """Returns the name of the C type that it points to, such as "OrtValue"."""
    return str(compiled_ffi().typeof(pointer).cname).removeprefix("struct ").removesuffix(" *")


class ExtensibleFFI:
    """A precompiled FFI, plus the `cdef` that it lacks.

    Each `cdef` compiles a further layer that includes those before it, and so shares their structs.
    """

    def __init__(self, base: Any) -> None:
        self._layers = [base]
        self._builder: Any = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._layers[0], name)
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        return sorted({*dir(self._layers[0]), "cdef"})

    @property
    def errno(self) -> int:
        return int(self._layers[0].errno)

    @errno.setter
    def errno(self, value: int) -> None:
        self._layers[0].errno = value

    def cdef(self, source: str, **options: Any) -> None:
        """Declares more C types and functions, which may use those of the C API."""
        import cffi

        if self._builder is None:
            base: Any = cffi.FFI()
            base.cdef(declarations())
            base.set_source("layer0", None)
            self._builder = base
        builder: Any = cffi.FFI()
        builder.include(self._builder)
        builder.cdef(source, **options)
        builder.set_source(f"layer{len(self._layers)}", None)
        self._layers.append(_compile(builder, self._layers[-1]))
        self._builder = builder
        for name in _BY_NAME:
            setattr(self, name, functools.partial(self._in_first_layer_that_knows, name))

    def callback(self, cdecl: Any, *arguments: Any, **keywords: Any) -> Any:
        """Makes a C callback. It drops `const`, as CFFI's precompiled parser trips on "f(const T*)"."""
        if isinstance(cdecl, str):
            cdecl = re.sub(r"\bconst\b", " ", cdecl)
        return self._in_first_layer_that_knows("callback", cdecl, *arguments, **keywords)

    def dlopen(self, name: Any, flags: int = 0) -> Any:
        """Opens a library, whose attributes are the functions declared before or after this call."""
        return _SharedLibrary(self._layers, lambda layer: layer.dlopen(name, flags))

    def dlclose(self, library: Any) -> None:
        """Closes what `dlopen` returned."""
        library._close()

    def addressof(self, subject: Any, *path: Any) -> Any:
        """Returns the address of a struct, of a member, or of a library's symbol."""
        if isinstance(subject, _SharedLibrary):
            subject = subject._declaring(path[0])
        return self._layers[0].addressof(subject, *path)

    def _in_first_layer_that_knows(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        for layer in self._layers[:-1]:
            with contextlib.suppress(layer.error, AttributeError):
                return getattr(layer, method)(*arguments, **keywords)
        return getattr(self._layers[-1], method)(*arguments, **keywords)


class _SharedLibrary:
    """A shared library whose symbols may be declared in any layer. Each layer opens it for itself."""

    _layers: list[Any]
    _open: Callable[[Any], Any]
    _views: dict[int, Any]

    def __init__(self, layers: list[Any], open_in: Callable[[Any], Any]) -> None:
        vars(self).update(_layers=layers, _open=open_in, _views={0: open_in(layers[0])})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._declaring(name), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._declaring(name), name, value)

    def _declaring(self, name: str) -> Any:
        if not self._views:
            raise self._layers[0].error("the library has been closed")
        for index in reversed(range(1, len(self._layers))):
            if index not in self._views:
                self._views[index] = self._open(self._layers[index])
            if name in dir(self._views[index]):
                return self._views[index]
        return self._views[0]

    def _close(self) -> None:
        while self._views:
            self._layers[0].dlclose(self._views.popitem()[1])


@needing_room()
def _compile(builder: Any, included: Any) -> Any:
    """Compiles `builder` into a layer above `included`, by running the module that CFFI emits for it."""

    def find(name: str, *rest: Any) -> Any:
        if name.startswith("layer"):
            return types.SimpleNamespace(ffi=included)
        return builtins.__import__(name, *rest)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        builder.emit_python_code(f"{folder}/layer.py")
        source = Path(folder, "layer.py").read_text()
    namespace: dict[str, Any] = {"__builtins__": {**vars(builtins), "__import__": find}}
    exec(source, namespace)
    return namespace["ffi"]
