"""Says when C objects are released: at the end of a `with` block, and never by the garbage collector."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from ortprobe.api.ffi import address
from ortprobe.contract import release_functions
from ortprobe.ledger import attach

if TYPE_CHECKING:
    from ortprobe.api.library import Library


def releasing(library: Library, owned: Any, allocator: Any = None) -> AbstractContextManager[Any]:
    """`owned` is a handle or a list of them. With `allocator`, they are blocks that came from it."""
    pointers = list(owned) if isinstance(owned, list | tuple) else [owned]
    releases = [
        functools.partial(_release(library, each, allocator), each) for each in pointers if each is not None
    ]

    @contextmanager
    def block() -> Iterator[Any]:
        try:
            yield owned
        finally:
            for release in reversed(releases):
                release()

    return block()


def _release(library: Library, pointer: Any, allocator: Any) -> Any:
    if not isinstance(pointer, library.ffi.CData):
        remedy = "; it has a `with` block of its own" if hasattr(pointer, "__exit__") else ""
        raise TypeError(f"releasing takes a pointer from ort.api, not {type(pointer).__name__}{remedy}")
    if not pointer:
        return lambda null: None
    ctype = library.ffi.typeof(pointer).cname
    function = release_functions().get(ctype.removeprefix("struct ").removesuffix(" *"))
    if allocator is not None:
        if function:
            raise TypeError(f"a {ctype} is a handle, which {function} releases; leave out the allocator")
        return functools.partial(library.api.AllocatorFree, allocator)
    if function is None:
        raise TypeError(
            f"a {ctype} is no handle; help() on the function that gave it says what frees it. "
            "For memory from an allocator, pass that too: ort.releasing(pointer, allocator)"
        )
    return getattr(library.api, function)


ERRORS = 3  # ORT_LOGGING_LEVEL_ERROR: only the environment's log says why a provider did not load


def hold_environment(library: Library, stack: ExitStack, log_level: int | None = None) -> Any:
    """The `OrtEnv*`, with one more reference until `stack` closes. The first holder sets the log level."""
    env = library.api.CreateEnv(ERRORS if log_level is None else log_level, "ortprobe")
    stack.callback(library.api.ReleaseEnv, env)
    return env


def handed_over(handle: Any) -> Any:
    """Goes around what a callback gives to ORT, so that a leak of it is blamed on ORT."""
    _tracer().hand_over(address(handle))
    return handle


_tracer = functools.cache(attach)
