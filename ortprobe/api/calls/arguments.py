"""Converts Python values to C arguments, refuses those that would crash, and keeps alive what ORT keeps."""

from __future__ import annotations

import functools
import os
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from ortprobe.api.ffi import address, compiled_ffi
from ortprobe.contract.c_api import Parameter

_INTEGER_FORMATS = {True: "bhilqn", False: "BHILQN"}  # the struct module's codes, by signedness


class CArray(NamedTuple):
    """A C array or buffer, and the objects that its elements point into."""

    pointer: Any
    length: int
    referents: tuple[Any, ...] = ()


class Converter:
    """Converts the values of one parameter. Its C type says which method applies: see `conversion`."""

    def __init__(self, function: str, parameter: Parameter) -> None:
        self._ffi = compiled_ffi()
        self._parameter = parameter
        self._subject = f"{function}: {parameter.name}"
        self._ctype = self._ffi.typeof(parameter.ctype)

    @functools.cached_property
    def _array_type(self) -> Any:
        return self._ffi.typeof(self._ffi.getctype(self._ctype.item, "[]"))

    def handle(self, value: Any) -> Any:
        """Takes a pointer, or an object that has one as `.handle`."""
        if isinstance(value, self._ffi.CData) or value is None:
            return self._not_null(value)
        pointer = getattr(value, "handle", value)
        if pointer is None or isinstance(pointer, self._ffi.CData):
            return self._not_null(pointer)
        raise self.wrong_type(value, f"an {self._parameter.base}*")

    def string(self, value: Any) -> Any:
        if isinstance(value, str):
            value = value.encode("utf-8", "surrogateescape")
        elif isinstance(value, os.PathLike):
            value = os.fsencode(value)
        elif value is None or isinstance(value, self._ffi.CData):
            return self._not_null(value)
        elif not isinstance(value, bytes):
            raise self.wrong_type(value, "str, bytes or a path")
        if 0 in value:
            raise ValueError(f"{self._subject} holds a NUL character, which would end the C string early")
        return value

    def callback(self, value: Any) -> Any:
        """Takes a C function pointer, or a Python function that gets the raw C arguments."""
        if value is None or isinstance(value, self._ffi.CData):
            return self._not_null(value)
        if not callable(value):
            raise self.wrong_type(value, "a function")
        if self._ctype.result.kind != "pointer":
            return self._ffi.callback(self._ctype, value)

        def none_as_null(*arguments: Any) -> Any:
            result = value(*arguments)
            return self._ffi.NULL if result is None else result

        return self._ffi.callback(self._ctype, none_as_null)

    def pointer(self, value: Any) -> Any:
        """Takes memory that ORT frees or takes over, which therefore cannot be Python's."""
        if value is None:
            return self._ffi.NULL
        if not isinstance(value, self._ffi.CData):
            raise self.wrong_type(value, "a pointer that came from ORT or its allocator")
        return value

    def data(self, value: Any) -> Any:
        """Takes a `void*` with no length: the caller's own context, or data that a shape sizes."""
        if value is None or isinstance(value, self._ffi.CData):
            is_context = self._parameter.ctype == "void*"
            return self.pointer(value) if is_context else self._not_null(value)
        return self._view(value)

    def buffer(self, value: Any) -> CArray:
        """Takes a `void*` and its length in bytes."""
        if value is None:
            return CArray(self._ffi.NULL, 0)
        if not isinstance(value, self._ffi.CData):
            value = self._view(value)
        elif self._ffi.typeof(value).kind != "array":
            raise TypeError(
                f"{self._subject} needs a length: pass ffi.buffer(pointer, size), not the pointer"
            )
        return CArray(value, self._ffi.sizeof(value))

    def numbers(self, value: Any) -> CArray:
        """Takes integers. An array of the very type is shared, and anything else is copied."""
        if type(value) not in (list, tuple):
            if isinstance(value, self._ffi.CData):
                return self._c_array(value)
            if self._has_item_type(value):
                return self._c_array(self._ffi.from_buffer(self._array_type, value))
            value = self._items(value.ravel().tolist() if hasattr(value, "ravel") else value)
        try:
            # As CArray(...), in a third of the time. Most shapes come this way.
            return tuple.__new__(CArray, (self._ffi.new(self._array_type, value), len(value), ()))
        except TypeError:
            raise TypeError(f"{self._subject} must hold only integers") from None
        except OverflowError as error:
            raise ValueError(f"{self._subject}: {error}") from None

    def strings(self, value: Any) -> CArray:
        if isinstance(value, self._ffi.CData):
            return self._c_array(value)
        texts = [self.string(item) for item in self._items(value)]
        return self._pointers([self._ffi.new("char[]", t) if isinstance(t, bytes) else t for t in texts])

    def handles(self, value: Any) -> CArray:
        if isinstance(value, self._ffi.CData):
            return self._c_array(value)
        return self._pointers([self.handle(item) for item in self._items(value)])

    def pointers(self, value: Any) -> CArray:
        if isinstance(value, self._ffi.CData):
            return self._c_array(value)
        return self._pointers([self.pointer(item) for item in self._items(value)])

    def outputs(self, value: Any, count: int) -> CArray:
        """Takes an array that ORT fills wherever it holds NULL."""
        if value is None:
            return CArray(self._ffi.new(self._array_type, count), count)
        if isinstance(value, self._ffi.CData):
            return self._c_array(value)
        null, items = self._ffi.NULL, self._items(value)
        return self._pointers([null if item is None or item == null else self.handle(item) for item in items])

    def allocate(self, count: Any) -> Any:
        """Allocates an empty array of `count` elements for ORT to fill."""
        if not hasattr(count, "__index__"):
            raise TypeError(f"{self._subject}'s length must be an integer, not {type(count).__name__}")
        if count < 0:
            raise ValueError(f"{self._subject}'s length cannot be {count}")
        return self._ffi.new("char[]" if self._parameter.ctype == "void*" else self._array_type, int(count))

    def explain(self, value: Any) -> None:
        """Raises a clearer error than CFFI's, if this argument is why it refused a call."""
        if isinstance(value, bytes) and self._parameter.ctype == "const char*":
            return
        try:
            self._ffi.new(self._ffi.getctype(self._ctype, "*"))[0] = value
        except OverflowError:
            raise ValueError(f"{self._subject} is a {self._parameter.ctype} and cannot be {value}") from None
        except TypeError:
            is_number = self._ctype.kind in ("primitive", "enum")
            expected = f"an integer ({self._parameter.ctype})" if is_number else self._parameter.ctype
            raise self.wrong_type(value, expected) from None

    def wrong_type(self, value: Any, expected: str) -> TypeError:
        actual = self._ffi.typeof(value).cname if isinstance(value, self._ffi.CData) else type(value).__name__
        return TypeError(f"{self._subject} must be {expected}, not {actual}")

    def _not_null(self, pointer: Any) -> Any:
        if pointer:
            return pointer
        if self._parameter.optional:
            return self._ffi.NULL
        verb = "hold" if self._parameter.depth > 1 else "be"
        raise ValueError(f"{self._subject} cannot {verb} None or NULL")

    def _items(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return value
        if value is None:
            return ()
        # Text and unordered collections can be iterated, but never to the effect that was meant.
        if isinstance(value, (str, bytes, set, frozenset, Mapping)) or not isinstance(value, Iterable):
            raise self.wrong_type(value, "a list")
        return list(value)

    def _pointers(self, items: list[Any]) -> CArray:
        try:
            return CArray(self._ffi.new(self._array_type, items), len(items), tuple(items))
        except TypeError:
            wanted = self._ctype.item
            strays = {self._ffi.typeof(item).cname for item in items} - {wanted.cname, "void *"}
            raise TypeError(f"{self._subject} must hold {wanted.cname}, not {', '.join(strays)}") from None

    def _c_array(self, value: Any) -> CArray:
        if self._ffi.typeof(value).kind == "array":
            return CArray(value, len(value))
        if self._ffi.typeof(value) is self._ffi.typeof(self._ffi.NULL) and not value:
            return CArray(value, 0)
        raise self.wrong_type(value, "a list or a C array")

    def _has_item_type(self, value: Any) -> bool:
        try:
            view = memoryview(value)
        except (TypeError, ValueError):
            return False
        codes = _INTEGER_FORMATS[self._parameter.base.startswith("int")]
        return (
            view.c_contiguous and view.format in codes and view.itemsize == self._ffi.sizeof(self._ctype.item)
        )

    def _view(self, value: Any) -> Any:
        if getattr(getattr(value, "dtype", None), "hasobject", False):
            raise TypeError(f"{self._subject} cannot be an array of Python objects")
        try:
            return self._ffi.from_buffer(value)
        except TypeError:
            raise self.wrong_type(value, "bytes or an array") from None
        except (ValueError, BufferError):
            raise ValueError(f"{self._subject} must be contiguous: use numpy.ascontiguousarray") from None


class KeptObjects(dict[int, dict[Hashable, tuple[Any, ...]]]):
    """Keeps alive the Python buffers and callbacks that the handles of one type point to, by address.

    It never releases an ORT object, and serves every runtime of the process. Each step is one dict
    operation, so it needs no lock.
    """

    def keep(self, holder: Any, objects: Iterable[Any], slot: Hashable = None) -> None:
        """Adds to what `holder` keeps. With a `slot`, replaces what was last kept under it."""
        plain = type(compiled_ffi().NULL)  # a pointer of this class owns no memory
        owners = [each for each in objects if type(each) is not plain]
        if slot is None:
            for each in owners:
                self.setdefault(address(holder), {})[id(each)] = (each,)
        elif owners:
            self.setdefault(address(holder), {})[slot] = tuple(owners)
        elif self:
            self.get(address(holder), {}).pop(slot, None)

    def kept_by(self, *holders: Any) -> list[Any]:
        if not self:
            return []
        slots = [objects for holder in holders for objects in self.slots(holder).values()]
        return [each for objects in slots for each in objects]

    def slots(self, holder: Any) -> dict[Hashable, tuple[Any, ...]]:
        return self.get(address(holder), {}).copy()

    def forget(self, holder: Any) -> object:
        """Drops and returns what was kept. The caller holds that until ORT has released `holder`."""
        return self.pop(address(holder), None)


_by_resource: dict[str, KeptObjects] = {}


def kept_objects(resource: str) -> KeptObjects:
    return _by_resource.setdefault(resource, KeptObjects())
