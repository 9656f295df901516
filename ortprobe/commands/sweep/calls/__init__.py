"""The probe that repeats a batch of cases."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from ortprobe.api.errors import plain_message
from ortprobe.api.ffi import compiled_ffi
from ortprobe.commands.sweep import models
from ortprobe.commands.sweep.calls.arguments import changed, usual
from ortprobe.commands.sweep.calls.cases import ENVIRONMENT, Case, batch_of, case_named
from ortprobe.commands.sweep.calls.supply import MAKERS, Supply
from ortprobe.contract import functions
from ortprobe.contract.c_api import Function
from ortprobe.errors import OrtError, UnsupportedError
from ortprobe.probes.fixture import Steps

if TYPE_CHECKING:
    from ortprobe.runtime import Runtime

# Their sessions need a device, and are probed with --provider.
_ADDS_VENDORS_PROVIDER = re.compile(r"AppendExecutionProvider_(?!V2)")


class Observer(Protocol):
    def case(self, name: str) -> AbstractContextManager[None]:
        """Goes around each repetition of a case."""

    def not_called(self, function: str, reason: str) -> None: ...

    def outcome(self, function: str, error: str | None) -> None:
        """A call has succeeded, or has failed with this message."""


def _try_options(s: Supply, options: Any) -> None:
    """Both models, as some options concern external weights."""
    for path in ("model.onnx", "external.onnx"):
        with suppress(OrtError):
            s.call("Run", session=s.call("CreateSession", model_path=path, options=options))


def _try_threading(s: Supply, threading: Any) -> None:
    env = s.call("CreateEnvWithGlobalThreadPools", tp_options=threading)
    s.call("DisablePerSessionThreads")
    s.call("Run", session=s.call("CreateSession", env=env))


def _try_session(s: Supply, session: Any) -> None:
    s.call("Run", session=session)


def _try_editor_session(s: Supply, session: Any) -> None:
    s.call("FinalizeModelEditorSession", session=session)
    s.call("Run", session=session)


# Many calls only store their argument, and what it does or breaks shows when the object is used.
_USES: dict[str, Callable[[Supply, Any], object]] = {
    "OrtSessionOptions": _try_options,
    "OrtThreadingOptions": _try_threading,
    "OrtRunOptions": lambda s, options: s.call("Run", run_options=options),
    "OrtIoBinding": lambda s, binding: s.call("RunWithBinding", binding_ptr=binding),
    "OrtModelCompilationOptions": lambda s, options: s.call("CompileModel", model_options=options),
}


def _use(s: Supply, function: Function, arguments: Mapping[str, Any], result: Any) -> None:
    """Goes on with the session that the call made, or with the object that it changed."""
    first, last = function.parameters[0], function.parameters[-1]
    if _ADDS_VENDORS_PROVIDER.search(function.name):
        return
    if "ModelEditorSession" in function.name:
        use = _try_session if function.name.startswith("Finalize") else _try_editor_session
        use(s, arguments.get("session", result))
    elif last.ctype == "OrtSession**":
        _try_session(s, result)
    elif first.ctype == f"{first.base}*" and first.base in _USES:
        _USES[first.base](s, arguments[first.name])


def _attempt(s: Supply, case: Case, value: Any, observer: Observer) -> None:
    function = functions()[case.function]
    try:
        arguments = s.arguments(case.function, changed(function, case.parameter, value))
    except OrtError as error:
        raise UnsupportedError(f"its arguments cannot be made: {plain_message(str(error))}") from None
    if case.twice:
        subject = function.parameters[0].name
        with suppress(OrtError):
            earlier = Supply(s.ort, s.stack, MAKERS, usual, s.lasting)
            earlier.call(case.function, **{subject: arguments[subject]})
    try:
        result = s.invoke(case.function, arguments)
    except OrtError as error:
        observer.outcome(case.function, plain_message(error))
        return
    observer.outcome(case.function, None)
    if function.returns_status and isinstance(result, compiled_ffi().CData) and not function.rules:
        s.own(result, s.api.ReleaseStatus)
    if function.parameters:
        with suppress(OrtError, UnsupportedError):
            _use(s, function, arguments, result)


def probe_calls(ort: Runtime, names: Sequence[str], observer: Observer) -> Steps:
    """Writes to the working directory, which must be the probe's own."""
    cases = [case for case in map(case_named, names) if ort.has(case.function)]
    if not cases:
        getattr(ort.api, case_named(names[0]).function)()  # raises the reason
    models.write_all(Path.cwd())
    samples_only = set(os.listdir())
    reasons: dict[str, str] = {}

    def run(case: Case) -> None:
        # The environment is one for the process, so a case that makes or changes it must be its only holder.
        shared = None if batches[case.function] == ENVIRONMENT else lasting
        for value in case.values:
            with ExitStack() as stack:
                _attempt(Supply(ort, stack, MAKERS, usual, shared), case, value, observer)
            for name in set(os.listdir()) - samples_only:  # ORT refuses to overwrite some of its outputs
                os.remove(name)

    def step() -> None:
        for case in cases:
            if case.name in reasons:
                continue
            try:
                with observer.case(case.name):
                    run(case)
            except UnsupportedError as error:
                reasons[case.name] = error.problem
                if case.name == case.function:
                    observer.not_called(case.function, error.problem)
        if len(reasons) == len(cases):
            raise UnsupportedError(reasons[cases[0].name])

    batches = {case.function: batch_of(functions()[case.function]) for case in cases}
    with ExitStack() as stack:
        lasting = Supply(ort, stack, MAKERS, usual)
        if ENVIRONMENT not in batches.values():
            lasting.get("OrtEnv")  # many functions log, and fail or crash where there is no logger
        yield step
