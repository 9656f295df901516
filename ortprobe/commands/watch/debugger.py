"""Has gdb load the tracer into a running process, and start the tracer's thread: see native/attach.h."""

from __future__ import annotations

import mmap
import os
import platform
import re
import signal
import subprocess
import time
from pathlib import Path

from ortprobe.commands.watch.target import Range, Target, no_permission
from ortprobe.errors import UsageError
from ortprobe.system.temporary import Workspace, needing_room
from ortprobe.system.tracer_library import library_path

# What ortprobe_enter returns.
_STARTED, _TRACED_ALREADY, _BUSY = 0, 1, 2
_ATTEMPTS = 20
# Loading a library takes milliseconds. This much is for a machine that is swapping.
_PATIENCE_SECONDS = 60
_GLOBAL_NOW = os.RTLD_GLOBAL | os.RTLD_NOW
# A gdb expression for the system call that a thread is in, and the calls in which a program waits for work:
# for input, for a timer or a signal, for a child, or for another thread.
_WAITS = {
    "x86_64": (
        "$orig_rax",
        (0, 7, 23, 34, 35, 43, 45, 47, 61, 128, 130, 202, 219, 230, 232, 247, 270, 271, 281, 288, 441),
    ),
    "aarch64": ("$x8", (22, 63, 72, 73, 95, 98, 101, 115, 128, 133, 137, 202, 207, 212, 242, 260, 441)),
}

# A stop makes calls such as epoll_wait fail with EINTR. This has the kernel repeat them instead, as it does
# with others. On aarch64 their first argument is gone by then.
_REPEAT = {"x86_64": "if $orig_rax >= 0 && $rax == -4\n set $rax = -514\n end", "aarch64": "set $none = 0"}
# The calls are made on a stack of their own, since the thread's may be too small for the loader.
_STACK_BYTES = 1 << 20

# The calls are made on one of the program's threads. One that was stopped inside malloc or the loader would
# wait for its own lock for ever. So this takes a thread that waits for work, or else one in harmless code.
# All threads run during a call, and are stopped again after it.
_ENTER = """
set language c
set $chosen = 0
set $stack = 0
define consider
  if !$chosen && ($fallback ? ({harmless}) : (({waits_in}) && ({waiting})))
    set $chosen = $_thread
  end
end
define repeat_call
  {repeat}
end
define repeat_calls
  thread apply all -s repeat_call
end
handle all nostop noprint pass
handle SIGINT nostop noprint pass
attach {pid}
sharedlibrary /libc[.-]\\|/libdl[.-]
set $fallback = 0
thread apply all -ascending -s consider
set $fallback = 1
thread apply all -ascending -s consider
if $chosen
  thread $chosen
  repeat_calls
  set $error = ((int *(*)(void)) __errno_location)()
  set $saved_error = *$error
  repeat_calls
  set $stack = ((long (*)(long, long, int, int, int, long)) mmap)(0, {size}, {access}, {flags}, -1, 0)
  if $stack == -1
    echo ortprobe-refusal it has no memory left\\n
  else
    set {{char[{texts_size}]}} $stack = {texts}
    set $own_stack = $sp
    set $sp = $stack + {size}
    repeat_calls
    set $tracer = ((long (*)(long, int)) dlopen)($stack + {library}, {mode})
    repeat_calls
    set $enter = $tracer ? ((long (*)(long, long)) dlsym)($tracer, $stack + {function}) : 0
    repeat_calls
    if $enter
      printf "ortprobe-status %d\\n", ((int (*)(long)) $enter)($stack + {folder})
    else
      printf "ortprobe-refusal %s\\n", ((char *(*)(void)) dlerror)()
    end
  end
else
  echo ortprobe-no-thread\\n
end
"""
# A script of its own, so that gdb runs it even after an error in the first.
_LEAVE = """
if $stack
  thread $chosen
  if $sp == $stack + {size}
    set $sp = $own_stack
    repeat_calls
    set $stack = ((int (*)(long, long)) munmap)($stack, {size})
  end
  set *$error = $saved_error
end
repeat_calls
"""
# Without symbols gdb holds the process for a fraction of the time. It must not run or fetch anything either.
_SETTINGS = ("auto-load off", "auto-solib-add off", "confirm off", "unwindonsignal on", "sysroot /")


def _literal(text: bytes) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in text) + '"'


def _within(ranges: list[Range]) -> str:
    inside = (f"((unsigned long) $pc - {start:#x}ul < {end - start:#x}ul)" for start, end in ranges)
    return " || ".join(inside) or "0"


def _run(gdb: str, enter: Path, leave: Path, lease: int) -> str:
    """gdb must finish whatever becomes of ortprobe: if it died during a call, the process would crash.

    So it has a session of its own, writes to a file, and is never killed.
    """
    settings = [word for setting in _SETTINGS for word in ("-iex", f"set {setting}")]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    with open(enter.with_suffix(".log"), "w+", errors="replace") as log:
        process = subprocess.Popen(
            [gdb, "-nx", "-batch", "-readnever", *settings, "-x", enter, "-x", leave],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment | {"DEBUGINFOD_URLS": "", "LC_ALL": "C"},
            start_new_session=True,
            pass_fds=[lease],
            # ortprobe has SIGCHLD blocked, and gdb would wait for it for ever.
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()),
        )
        try:
            process.wait(_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            raise UsageError(
                f"gdb (pid {process.pid}) has not got into the process within {_PATIENCE_SECONDS} s",
                "it leaves by itself once its call returns; killing it before then can crash the process",
            ) from None
        log.seek(0)
        return log.read()


def _failure(pid: int, said: str) -> UsageError:
    if refusal := re.search(r"^ortprobe-refusal (.*)", said, re.MULTILINE):
        return UsageError(
            f"process {pid} could not load the tracer: {refusal[1]}",
            "install ortprobe in a folder that the process's user can read",
        )
    if "not permitted" in said:
        return no_permission(pid)
    last = next(
        (line for line in reversed(said.splitlines()) if line.strip() and line[0] != "["), "no output"
    )
    remedy = "start the program under `ortprobe watch` instead"
    if "extended state" in said:
        remedy = "this processor needs gdb 14 or later; or " + remedy
    return UsageError(f"gdb could not enter process {pid}: {last}", remedy)


def _script(target: Target, folder: Path) -> str:
    call, waits = _WAITS[platform.machine()]
    # gdb would call malloc for each string, so they go at the far end of the stack.
    texts, offsets = b"", {}
    for name, text in {"library": library_path(), "function": "ortprobe_enter", "folder": folder}.items():
        offsets[name] = len(texts)
        texts += os.fsencode(str(text)) + b"\0"
    return _ENTER.format(
        pid=target.pid,
        waits_in=_within(target.waits_in),
        harmless=_within(target.harmless),
        waiting=" || ".join(f"{call} == {number}" for number in waits),
        repeat=_REPEAT[platform.machine()],
        size=_STACK_BYTES,
        access=mmap.PROT_READ | mmap.PROT_WRITE,
        flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS,
        texts=_literal(texts),
        texts_size=len(texts) + 1,
        mode=_GLOBAL_NOW,
        **offsets,
    )


@needing_room()
def load_tracer(target: Target, folder: Path, folders: Workspace) -> None:
    """Has the process begin to write a ledger in `folder`."""
    pid, enter, leave = target.pid, folders.files / "enter.gdb", folders.files / "leave.gdb"
    enter.write_text(_script(target, folder))
    leave.write_text(_LEAVE.format(size=_STACK_BYTES))
    for _ in range(_ATTEMPTS):
        said = _run(target.gdb, enter, leave, folders.lease)
        found = re.search(r"^ortprobe-status (\d)", said, re.MULTILINE)
        status = int(found[1]) if found else None
        if status == _STARTED:
            return
        if status == _TRACED_ALREADY:
            raise UsageError(
                f"process {pid} has a tracer of its own, from `ortprobe watch` or from the ortprobe package",
                "restart it without that, or under `ortprobe watch`",
            )
        if status is None and "ortprobe-no-thread" not in said:
            raise _failure(pid, said)
        if status not in (None, _BUSY):
            raise UsageError(f"process {pid} cannot start one more thread", "raise its limit on threads")
        time.sleep(0.1)
    raise UsageError(
        f"process {pid} was not at a safe place to enter in {_ATTEMPTS} attempts",
        "try again when it is less busy, or start it under `ortprobe watch`",
    )
