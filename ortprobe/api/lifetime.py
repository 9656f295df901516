"""Releases C objects at the end of a `with` block. The garbage collector never releases any."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ortprobe.api.ffi import pointee_name
from ortprobe.api.library import Library
from ortprobe.contract import release_functions
from ortprobe.errors import UsageError

if TYPE_CHECKING:
    from typing_extensions import Self


T = TypeVar("T")

_users_lock = threading.Lock()  # guards each helper's count of users, as any thread may be the last


class Helper(Generic[T]):
    """Owns a C object until `close()` or the end of its `with` block. `what` names it in errors.

    The release waits for those who hold it, so closing on one thread cannot crash a call on another.
    """

    def __init__(self, what: str, handle: T, release: Callable[[], object]) -> None:
        self._what, self._handle, self._release = what, handle, release
        self._open = True
        self._users = 1  # its owner, and each holder

    @property
    def handle(self) -> T:
        """The C pointer, which stays this object's to release."""
        if not self._open:
            raise UsageError(f"{self._what} is closed", "use it inside its `with` block")
        return self._handle

    def close(self) -> None:
        with _users_lock:
            was_open, self._open = self._open, False
        if was_open:
            self._let_go()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _hold(self, stack: ExitStack) -> T:
        """Returns the handle, and delays its release until `stack` closes."""
        with _users_lock:
            handle = self.handle
            self._users += 1
        stack.callback(self._let_go)
        return handle

    def _let_go(self) -> None:
        with _users_lock:
            self._users -= 1
            is_last = not self._users
        if is_last:
            self._release()


@contextmanager
def _calling_at_end(value: T, calls: list[Callable[[], object]]) -> Iterator[T]:
    try:
        yield value
    finally:
        for call in reversed(calls):
            call()


def releasing(library: Library, owned: T, allocator: Any = None) -> AbstractContextManager[T]:
    """Releases a handle, or a list of them, at the end of a block. With `allocator`, it frees its blocks."""
    pointers = owned if isinstance(owned, list | tuple) else [owned]
    releases = [_release_call(library, each, allocator) for each in pointers if each is not None]
    return _calling_at_end(owned, releases)


def _release_call(library: Library, pointer: Any, allocator: Any) -> Callable[[], object]:
    if not isinstance(pointer, library.ffi.CData):
        remedy = "; it has a `with` block of its own" if hasattr(pointer, "__exit__") else ""
        raise TypeError(f"releasing takes a pointer from ort.api, not {type(pointer).__name__}{remedy}")
    if not pointer:
        return lambda: None
    ctype, function = library.ffi.typeof(pointer).cname, release_functions().get(pointee_name(pointer))
    if allocator is not None:
        if function:
            raise TypeError(f"a {ctype} is a handle, which {function} releases; leave out the allocator")
        return functools.partial(library.api.AllocatorFree, allocator, pointer)
    if function is None:
        raise TypeError(
            f"a {ctype} is no handle; help() on the function that gave it says what frees it. "
            "For memory from an allocator, pass that too: ort.releasing(pointer, allocator)"
        )
    return functools.partial(getattr(library.api, function), pointer)


def hold_environment(library: Library, stack: ExitStack, log_level: int | None = None) -> Any:
    """Takes a reference to the `OrtEnv` until `stack` closes. The first holder sets the log level.

    By default errors are logged, as only that log says why a provider did not load.
    """
    api = library.api
    env = api.CreateEnv(api.ORT_LOGGING_LEVEL_ERROR if log_level is None else log_level, "ortprobe")
    stack.callback(api.ReleaseEnv, env)
    return env
