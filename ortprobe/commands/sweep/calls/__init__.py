"""The `calls-*` probes, each of which repeats a batch of cases.

They tell the parent about each case as it happens, since the next one may crash.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ortprobe.api.errors import plain_message
from ortprobe.api.ffi import compiled_ffi
from ortprobe.commands.sweep import models
from ortprobe.commands.sweep.calls.arguments import with_dependents
from ortprobe.commands.sweep.calls.cases import ENVIRONMENT, CallCase, batch_of, case_named
from ortprobe.commands.sweep.calls.fixtures import Fixtures
from ortprobe.contract import functions
from ortprobe.contract.c_api import Function
from ortprobe.errors import OrtError, UnsupportedError
from ortprobe.ledger.in_process import attach
from ortprobe.probes.fixture import Steps
from ortprobe.runtime import Runtime
from ortprobe.system.child import tell

# Their sessions need a device, and are probed with --provider.
_ADDS_VENDORS_PROVIDER = re.compile(r"AppendExecutionProvider_(?!V2)")


def _try_options(f: Fixtures, options: Any) -> None:
    """Runs a model with the options, and one with external weights, which some options concern."""
    for path in ("model.onnx", "external.onnx"):
        with suppress(OrtError):
            f.call("Run", session=f.call("CreateSession", model_path=path, options=options))


def _try_threading(f: Fixtures, threading: Any) -> None:
    env = f.call("CreateEnvWithGlobalThreadPools", tp_options=threading)
    f.call("DisablePerSessionThreads")
    f.call("Run", session=f.call("CreateSession", env=env))


def _try_session(f: Fixtures, session: Any) -> None:
    f.call("Run", session=session)


def _try_editor_session(f: Fixtures, session: Any) -> None:
    f.call("FinalizeModelEditorSession", session=session)
    f.call("Run", session=session)


# Many calls only store their argument, and what it does or breaks shows when the object is used.
_TRIALS: dict[str, Callable[[Fixtures, Any], object]] = {
    "OrtSessionOptions": _try_options,
    "OrtThreadingOptions": _try_threading,
    "OrtRunOptions": lambda f, options: f.call("Run", run_options=options),
    "OrtIoBinding": lambda f, binding: f.call("RunWithBinding", binding_ptr=binding),
    "OrtModelCompilationOptions": lambda f, options: f.call("CompileModel", model_options=options),
}


def _use_result(f: Fixtures, function: Function, arguments: Mapping[str, Any], result: Any) -> None:
    """Goes on with the session that the call made, or with the object that it changed."""
    first, last = function.parameters[0], function.parameters[-1]
    if _ADDS_VENDORS_PROVIDER.search(function.name):
        return
    if "ModelEditorSession" in function.name:
        use = _try_session if function.name.startswith("Finalize") else _try_editor_session
        use(f, arguments.get("session", result))
    elif last.ctype == "OrtSession**":
        _try_session(f, result)
    elif first.ctype == f"{first.base}*" and first.base in _TRIALS:
        _TRIALS[first.base](f, arguments[first.name])


def _attempt(f: Fixtures, case: CallCase, value: Any) -> None:
    function = functions()[case.function]
    try:
        arguments = f.arguments(case.function, with_dependents(function, case.parameter, value))
    except OrtError as error:
        raise UnsupportedError(f"its arguments cannot be made: {plain_message(str(error))}") from None
    if case.twice:
        subject = function.parameters[0].name
        with suppress(OrtError):
            earlier = Fixtures(f.ort, f.stack, f.lasting)
            earlier.call(case.function, **{subject: arguments[subject]})
    try:
        result = f.invoke(case.function, arguments)
    except OrtError as error:
        tell(("outcome", case.function, plain_message(error)))
        return
    tell(("outcome", case.function, None))
    if function.returns_status and isinstance(result, compiled_ffi().CData) and not function.rules:
        f.own(result, f.api.ReleaseStatus)
    if function.parameters:
        with suppress(OrtError, UnsupportedError):
            _use_result(f, function, arguments, result)


def probe_calls(ort: Runtime, names: Sequence[str]) -> Steps:
    """Yields the step that runs these cases. It writes to the working directory, which must be its own."""
    cases = [case for case in map(case_named, names) if ort.has(case.function)]
    if not cases:
        getattr(ort.api, case_named(names[0]).function)()  # raises the reason
    models.write_all(Path.cwd())
    samples_only = set(os.listdir())
    reasons: dict[str, str] = {}
    tracer, live = attach(), 0

    def run(case: CallCase) -> None:
        nonlocal live
        tell(("begin", case.name))
        # The environment is one for the process, so a case that makes or changes it must be its only holder.
        shared = None if batches[case.function] == ENVIRONMENT else lasting
        for value in case.values:
            with ExitStack() as stack:
                _attempt(Fixtures(ort, stack, shared), case, value)
            for name in set(os.listdir()) - samples_only:  # ORT refuses to overwrite some of its outputs
                os.remove(name)
        before, live = live, sum(tracer.totals())
        tell(("end", case.name, live - before))

    def step() -> None:
        for case in cases:
            if case.name in reasons:
                continue
            try:
                run(case)
            except UnsupportedError as error:
                reasons[case.name] = error.problem
                if case.name == case.function:
                    tell(("not-called", case.function, error.problem))
        if len(reasons) == len(cases):
            raise UnsupportedError(reasons[cases[0].name])

    batches = {case.function: batch_of(functions()[case.function]) for case in cases}
    with ExitStack() as stack:
        lasting = Fixtures(ort, stack)
        if ENVIRONMENT not in batches.values():
            lasting.get("OrtEnv")  # many functions log, and fail or crash where there is no logger
        yield step
