"""The child process: does one task, writes the answer, and returns.

Returning matters. A normal interpreter exit runs the exit handlers and static destructors of the runtime
and of its plug-ins, with all of them still loaded, and the parent reads the ledger only after that.
"""

from __future__ import annotations

import importlib
import os
from dataclasses import replace
from pathlib import Path

from ortprobe.api.ffi import compiled_ffi
from ortprobe.api.library import open_library
from ortprobe.api.search import find_library
from ortprobe.contract import functions, vendor_pairs
from ortprobe.errors import UnsupportedError, UsageError
from ortprobe.ledger import attach
from ortprobe.measure import record
from ortprobe.probes import Settings, plan
from ortprobe.probes.fixture import InputsError
from ortprobe.probes.runner import scripts, tasks, time_out
from ortprobe.probes.runner.tasks import Answer, Call, FindInputs, ListProbes, OpenLibrary, RunProbe
from ortprobe.probes.search import search
from ortprobe.report.data import RuntimeInfo
from ortprobe.runtime import load
from ortprobe.system.process import ProcessMemory
from ortprobe.system.temporary import needing_room


def warm_up(*modules: str) -> None:
    """Do once, before any fork, the part of a child's start-up that touches no runtime."""
    for module in {"numpy.random", *modules, *(planned.module for planned in plan(Settings()))}:
        importlib.import_module(module)
    compiled_ffi()
    functions()
    vendor_pairs()


def main(directory: Path) -> None:
    task = tasks.load_task(directory)
    pid = os.getpid()
    if task.library is not None:
        os.environ["ORTPROBE_LIB"] = str(task.library.absolute())  # for a script that calls load() itself
    try:
        if isinstance(task, OpenLibrary):
            library = open_library(find_library(task.library))
            answer = Answer(runtime=RuntimeInfo(str(library.path), library.version))
        elif isinstance(task, FindInputs):
            answer = _search(task, directory / tasks.ANSWER_FILE)
        elif isinstance(task, Call):
            answer = Answer(value=task.function(load(task.library), *task.arguments))
        else:
            # Even a listing keeps its ledger here, where it is removed whatever the script does.
            attached = attach(directory)
            if isinstance(task, ListProbes):
                answer = Answer(functions=scripts.probe_names(scripts.import_script(task.script)))
            else:
                attached.add_pairs(task.pairs)
                time_out.listen(attached.listen_for_time_out)
                answer = _run(task)
    except UsageError as error:
        answer = Answer(refusal=UsageError(error.problem, error.remedy))
    if os.getpid() == pid:  # a process that the probe forked may come this way too
        _answer(directory, answer)


def _answer(directory: Path, answer: Answer) -> None:
    try:
        with needing_room():
            tasks.save(directory / tasks.ANSWER_FILE, answer)
    except UsageError as error:
        os.write(2, f"{tasks.UNSAVED}{error}".encode())
        os._exit(os.EX_IOERR)


def _search(task: FindInputs, file: Path) -> Answer:
    library = open_library(find_library(task.library))
    try:
        found = search(
            library,
            task.settings,
            task.earlier,
            task.timeout,
            lambda attempts: tasks.save(file, Answer(attempts=tuple(attempts))),
        )
    except UnsupportedError as error:
        return Answer(skipped=error.problem)
    return Answer(search=found)


def _run(task: RunProbe) -> Answer:
    probe = task.probe
    ort = load(task.library)
    if probe.search and not probe.search.choice:
        return Answer(error=f"no inputs were found that model {probe.settings.models[0]} runs on")
    script = probe.source if isinstance(probe.source, Path) else None
    module = scripts.import_script(script) if script else importlib.import_module(str(probe.source))
    try:
        step = scripts.as_step(getattr(module, probe.function), probe.function, ort, probe.settings)
        memory = ProcessMemory(os.getpid()) if probe.settings.models else None
        recording = record(step, task.iterations, probe.warmup, memory)
        if recording.memory and not script:
            recording = replace(recording, memory=replace(recording.memory, frees_on_purpose=True))
        return Answer(recording=recording)
    except InputsError as error:
        return Answer(error=str(error))
    except UnsupportedError as error:
        return Answer(skipped=error.problem)
    except UsageError as error:
        line = scripts.user_line(error, script)
        raise UsageError(f"{line}: {error.problem}" if line else error.problem, error.remedy) from None
    except BaseException as error:
        return Answer(error=scripts.describe(error, script), traceback=scripts.user_traceback(error))
