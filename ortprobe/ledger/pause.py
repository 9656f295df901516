"""Stops all threads of a running process for a moment, and reads their registers."""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ortprobe.ledger.scan import ScanError, Threads

T = TypeVar("T")

_GETREGSET, _SEIZE, _INTERRUPT = 0x4204, 0x4206, 0x4207
# The general registers; then the vector registers, through which compilers also move pointers.
_GENERAL, _VECTORS = 1, (2, 0x202)
_STACK_POINTER_WORD = {"x86_64": 19, "aarch64": 31}
# A thread that waits for a disk, or for a child that it made by vfork, does not stop until that is over.
_PATIENCE_SECONDS = 2.0

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long] * 4


def _registers(thread: int, kind: int) -> bytes:
    """Empty unless the thread has stopped."""
    room = ctypes.create_string_buffer(1 << 14)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(room), len(room))
    return (
        b""
        if _libc.ptrace(_GETREGSET, thread, kind, ctypes.addressof(vector))
        else room.raw[: vector[1] // 8 * 8]
    )


def _has_ended(thread: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{thread}/stat").read_bytes().rpartition(b")")[2].split()[0] in (b"Z", b"X")
    return True


def _seize(thread: int) -> None:
    if _libc.ptrace(_SEIZE, thread, 0, 0) == 0:
        _libc.ptrace(_INTERRUPT, thread, 0, 0)
    elif ctypes.get_errno() != errno.ESRCH and not _has_ended(thread):
        raise ScanError("the system does not let ortprobe stop it, as when a debugger is attached")


def _stop_all(pid: int) -> Threads:
    """A thread may start another before it stops, so this goes on until a listing has nothing new."""
    general: dict[int, bytes] = {}
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while new := {int(name) for name in os.listdir(f"/proc/{pid}/task")} - general.keys():
        for thread in new:
            _seize(thread)
        for thread in new:
            while not (words := _registers(thread, _GENERAL)) and not _has_ended(thread):
                if time.monotonic() > deadline:
                    raise ScanError(f"one of its threads did not stop within {_PATIENCE_SECONDS:g} s")
                time.sleep(0.0002)
            general[thread] = words
    vectors = [_registers(thread, kind) for thread in general for kind in _VECTORS]
    pointers = [
        memoryview(words).cast("Q")[_STACK_POINTER_WORD[platform.machine()]]
        for words in general.values()
        if words
    ]
    return Threads(b"".join([*general.values(), *vectors]), pointers)


def while_paused(pid: int, work: Callable[[Threads], T]) -> T:
    """Raises `ScanError` if the process cannot be stopped.

    A thread of its own does the tracing. When that ends, however it does, the kernel lets every stopped
    thread go on and delivers the signals that arrived. So nothing can leave the process stopped.
    """
    tracer: list[int] = []

    def trace() -> T:
        tracer.append(threading.get_native_id())
        try:
            threads = _stop_all(pid)
        except OSError:
            raise ScanError("it has ended") from None
        return work(threads)

    try:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(trace).result()
    finally:
        # Python takes a thread for ended a moment before the kernel does.
        while tracer and os.path.exists(f"/proc/self/task/{tracer[0]}"):
            time.sleep(0.0002)
