"""The jobs of a probe's child: opening a runtime, listing a script's probes, and running one probe.

A job returns, and the interpreter exits normally. That runs the exit handlers of the runtime and its
plug-ins with all of them still loaded, and the parent reads the ledger only afterwards.
"""

from __future__ import annotations

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

from ortprobe.api.library import open_library
from ortprobe.api.search import find_library
from ortprobe.contract.pairs import Pair
from ortprobe.errors import InconclusiveError, UnsupportedError, UsageError
from ortprobe.ledger.in_process import attach
from ortprobe.measure.probing import Recording, Step, checked, record
from ortprobe.probes.catalog import PREFIX, Probe
from ortprobe.probes.fixture import InputsError
from ortprobe.report.data import RuntimeInfo
from ortprobe.runtime import load
from ortprobe.system.child import record_stacks_on_time_out
from ortprobe.system.process import ProcessMemory

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


@dataclass(frozen=True)
class ProbeAnswer:
    """What a probe recorded, or why it has nothing: it was `skipped`, or met an `error`."""

    recording: Recording | None = None
    skipped: str | None = None
    error: str | None = None
    traceback: str | None = None


def identify_build(path: Path | None) -> RuntimeInfo:
    """Loads a runtime, or the default one, and says which build it is."""
    library = open_library(find_library(path))
    return RuntimeInfo(str(library.path), library.version)


def list_probes(script: Path, library: Path, directory: Path) -> list[str]:
    """Imports a script, and names its probe functions in the order of their definition."""
    os.environ["ORTPROBE_LIB"] = str(library.absolute())  # for a script that calls load() itself
    attach(directory)  # so that any ledger of the script's is removed
    return [
        name
        for name, value in vars(_import_script(script)).items()
        if name.startswith(PREFIX) and callable(value) and not inspect.isclass(value)
    ]


def run_probe(
    probe: Probe, library: Path, iterations: int | None, pairs: Sequence[Pair], directory: Path
) -> ProbeAnswer:
    """Repeats a probe's step under the tracer, which keeps its ledger in `directory`."""
    os.environ["ORTPROBE_LIB"] = str(library.absolute())
    tracer = attach(directory)
    tracer.add_pairs(pairs)
    record_stacks_on_time_out(tracer.listen_for_time_out)
    ort = load(library)
    if probe.search and not probe.search.choice:
        return ProbeAnswer(error=f"no inputs were found that model {probe.settings.models[0]} runs on")
    script = probe.source if isinstance(probe.source, Path) else None
    module = _import_script(script) if script else importlib.import_module(str(probe.source))
    try:
        step = as_step(getattr(module, probe.function), probe.function, ort, probe.settings)
        memory = ProcessMemory(os.getpid()) if probe.settings.models or probe.has_budget else None
        recording = record(step, iterations, probe.warmup, memory)
        if recording.memory and not script:
            recording = replace(recording, memory=replace(recording.memory, frees_on_purpose=True))
        return ProbeAnswer(recording=recording)
    except InputsError as error:
        return ProbeAnswer(error=str(error))
    except UnsupportedError as error:
        return ProbeAnswer(skipped=error.problem)
    except UsageError as error:
        line = _user_line(error, script)
        raise UsageError(f"{line}: {error.problem}" if line else error.problem, error.remedy) from None
    except BaseException as error:
        return ProbeAnswer(error=_describe(error, script), traceback=_user_traceback(error))


def _import_script(path: Path) -> ModuleType:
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
            f"cannot import {path}: {_describe(error, path)}",
            "fix the script; work that belongs to a probe goes inside its probe_* function",
        ) from None
    return module


@contextmanager
def as_step(function: Callable[..., object], name: str, ort: object, settings: object) -> Iterator[Step]:
    """Turns a probe function into a step to repeat. Entering runs its set-up, and leaving its teardown."""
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
    """Runs a generator as pytest does a fixture: it misses the step's exception, and always tears down."""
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


def _user_line(error: BaseException, script: Path | None) -> str | None:
    """The innermost line of the script on the exception's way, as "file:line"."""
    if script is None:
        return None
    location = str(script.absolute())
    lines = [
        line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == location
    ]
    return f"{script}:{lines[-1]}" if lines else None


def _describe(error: BaseException, script: Path | None) -> str:
    """The exception in a line, with the place in the user's script."""
    if isinstance(error, InconclusiveError | UsageError):
        text = str(error)
    elif isinstance(error, SystemExit):
        text = f"sys.exit({'' if error.code is None else repr(error.code)}) was called"
    else:
        text = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
    line = _user_line(error, script)
    return f"{text.rstrip()} (at {line})" if line else text


def _user_traceback(error: BaseException) -> str | None:
    """The traceback without ortprobe's own frames, where it says more than `_describe` does."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(_PACKAGE) and os.path.basename(frame.filename) != "contextlib.py"
    ]
    if len(frames) < 2:
        return None
    return "traceback:\n" + "".join(traceback.format_list(frames[-10:])).rstrip()
