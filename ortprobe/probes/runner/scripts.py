"""Probe scripts, as the child process sees them: importing one, and turning a function into a step."""

from __future__ import annotations

import inspect
import os
import sys
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from types import ModuleType

from ortprobe.errors import InconclusiveError, UsageError
from ortprobe.measure.steps import Step, checked
from ortprobe.probes.runner.tasks import PREFIX

_PACKAGE = str(Path(__file__).parents[2]) + os.sep


def import_script(path: Path) -> ModuleType:
    """Run the script's top level as Python would, except that `__name__` is not "__main__"."""
    location = str(path.absolute())
    try:
        code = compile(path.read_bytes(), location, "exec", dont_inherit=True)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", "pass a Python probe script") from None
    except SyntaxError as error:
        place = f"{path}:{error.lineno}" if error.lineno else path
        raise UsageError(f"syntax error in {place}: {error.msg}", "fix the script") from None
    except ValueError:
        raise UsageError(f"{path} is not Python source", "pass a Python probe script") from None

    module = ModuleType(path.stem if path.stem not in sys.modules else f"{path.stem}_script")
    module.__file__ = location
    sys.modules[module.__name__] = module  # dataclasses and pickle look classes up there
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv = [location]
    try:
        exec(code, vars(module))
    except BaseException as error:
        raise UsageError(
            f"cannot import {path}: {describe(error, path)}",
            "fix the script; work that belongs to a probe goes inside its probe_* function",
        ) from None
    return module


def probe_names(module: ModuleType) -> tuple[str, ...]:
    """The module's probes, in the order of their definition."""
    return tuple(
        name
        for name, value in vars(module).items()
        if name.startswith(PREFIX) and callable(value) and not inspect.isclass(value)
    )


@contextmanager
def as_step(function: Callable[..., object], name: str, ort: object, settings: object) -> Iterator[Step]:
    """Entering runs the probe's set-up and gives the step to repeat. Leaving runs its teardown."""
    arguments = _arguments(function, name, ort, settings)
    if not any(map(inspect.isgeneratorfunction, (function, inspect.unwrap(function)))):
        yield checked(lambda: function(*arguments), name)
        return

    made = function(*arguments)
    if isinstance(made, Generator):
        made = _drive(made, name)
    if not isinstance(made, AbstractContextManager):
        raise InconclusiveError(f"the decorator of {name} does not return its generator")
    with made as step:
        if not callable(step):
            raise InconclusiveError(
                f"{name} yielded {type(step).__name__}, which cannot be called; "
                "yield the step itself, as in `yield lambda: session.run(feeds)`"
            )
        yield checked(step, f"the step that {name} yields")


def _arguments(function: Callable[..., object], name: str, *available: object) -> tuple[object, ...]:
    signature = inspect.signature(function)
    named = [p for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    variadic = any(p.kind == p.VAR_POSITIONAL for p in signature.parameters.values())
    arguments = available[: max(len(named), variadic)]
    try:
        signature.bind(*arguments)
    except TypeError:
        raise InconclusiveError(f"{name}{signature} must take (ort) or (ort, settings)") from None
    return arguments


@contextmanager
def _drive(generator: Generator[object, None, object], name: str) -> Iterator[object]:
    """Like a pytest fixture, the generator never sees the step's exception, so its teardown always runs."""
    try:
        step = next(generator)
    except StopIteration:
        raise InconclusiveError(f"{name} returned before it yielded the step to repeat") from None
    try:
        yield step
    except BaseException:
        with suppress(Exception):  # the step's failure is the cause, and the one to report
            next(generator, None)
        raise
    for _ in generator:
        generator.close()
        raise InconclusiveError(f"{name} yielded twice; a probe yields one step, then tears down")


def user_line(error: BaseException, script: Path | None) -> str | None:
    """The innermost line of the script on the exception's way, as "file:line"."""
    if script is None:
        return None
    location = str(script.absolute())
    lines = [
        line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == location
    ]
    return f"{script}:{lines[-1]}" if lines else None


def describe(error: BaseException, script: Path | None) -> str:
    """The exception in a line, with the place in the user's script."""
    if isinstance(error, InconclusiveError | UsageError):
        text = str(error)
    elif isinstance(error, SystemExit):
        text = f"sys.exit({'' if error.code is None else repr(error.code)}) was called"
    else:
        text = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
    line = user_line(error, script)
    return f"{text.rstrip()} (at {line})" if line else text


def user_traceback(error: BaseException) -> str | None:
    """The traceback without ortprobe's own frames, where it says more than `describe` does."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(_PACKAGE) and os.path.basename(frame.filename) != "contextlib.py"
    ]
    if len(frames) < 2:
        return None
    return "traceback:\n" + "".join(traceback.format_list(frames[-10:])).rstrip()
