"""Plays a scenario: some work with ORT in which the callbacks are healthy, or one of them fails."""

from __future__ import annotations

import re
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from ortprobe.api.allocator import handed_over
from ortprobe.api.ffi import address, compiled_ffi, pointee_name
from ortprobe.api.lifetime import hold_environment
from ortprobe.api.values import type_and_shape
from ortprobe.commands.sweep.models import ONES, SIDE
from ortprobe.contract import release_functions
from ortprobe.errors import InconclusiveError, OrtError, UnsupportedError
from ortprobe.inputs.models import DOMAIN, FLOAT, OPERATOR
from ortprobe.probes.fixture import Steps
from ortprobe.runtime import Runtime

T = TypeVar("T")
Scenario = Callable[["Harness"], None]
Probe = Callable[[Runtime], Steps]

FATAL = 4  # ORT_LOGGING_LEVEL_FATAL: the errors here are made on purpose


class Harness:
    """Holds what a probe's scenarios share. `callback` is the one that may fail, as in "OrtEp.Compile"."""

    def __init__(self, ort: Runtime, stack: ExitStack, folder: Path, callback: str | None) -> None:
        self.ort, self.folder = ort, folder
        self.api: Any = ort.api
        self.ffi: Any = ort.ffi
        self.lasting = stack  # closes when the probe ends
        self.stack = ExitStack()  # closes when the scenario in progress ends
        self.has_failed = False  # whether the callback has failed in the scenario in progress
        self.errors: list[BaseException] = []  # what went wrong inside callbacks, which cannot raise
        self._watchers: dict[str, Callable[..., object]] = {}
        self._callback = callback
        self._callers: list[str] = []
        self._failing_call: int | None = None
        self._made: dict[object, Any] = {}

    @property
    def env(self) -> Any:
        return self.once(Harness._hold_environment)

    def _hold_environment(self) -> Any:
        return hold_environment(self.ort, self.lasting, FATAL)

    def require(self, function: str) -> None:
        """Skips the scenario in a build without that function, where a callback would find out too late."""
        if not self.ort.has(function):
            raise UnsupportedError(f"ONNX Runtime {self.ort.version} has no {function}")

    def once(self, make: Callable[[Harness], T]) -> T:
        """Returns what `make` gives, made at the first request and kept for the rest of the probe."""
        if make not in self._made:
            self._made[make] = make(self)
        made: T = self._made[make]
        return made

    def release(self, handle: Any) -> None:
        if handle:
            getattr(self.api, release_functions()[pointee_name(handle)])(handle)

    def own(self, handle: Any, stack: ExitStack | None = None) -> Any:
        """Releases the handle with `stack`, or when the scenario ends."""
        (stack or self.stack).callback(self.release, handle)
        return handle

    def attempt(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Makes a call that ORT may refuse, and then returns None."""
        with suppress(OrtError):
            return function(*arguments)
        return None

    def should_fail(self, callback: str) -> bool:
        """Whether the callback must fail now. Each callback that can fail asks this first."""
        if callback != self._callback:
            return False
        self._callers.append(_api_function())
        now = len(self._callers) - 1 == self._failing_call
        self.has_failed |= now
        return now

    def watch(self, callback: str, watcher: Callable[..., object]) -> None:
        """Passes a guarded callback's C arguments to `watcher` first, until the scenario ends."""
        seen = []

        def look(*arguments: Any) -> None:
            seen.append(True)
            watcher(*arguments)

        def end(failure: object, *_: object) -> None:
            del self._watchers[callback]
            if not (seen or failure or self.has_failed):
                raise InconclusiveError(f"the runtime never called {callback}")

        self._watchers[callback] = look
        self.stack.push(end)

    def status(self, message: str) -> Any:
        return handed_over(self.api.CreateStatus(self.api.ORT_FAIL, message))

    def guard(self, callback: str, function: Callable[..., object]) -> Callable[..., Any]:
        """Wraps `function` as a callback that returns a status, and fails when it should."""

        def guarded(*arguments: Any) -> Any:
            if self.should_fail(callback):
                return self.status(f"{callback} fails on purpose")
            try:
                if callback in self._watchers:
                    self._watchers[callback](*arguments)
                function(*arguments)
            except Exception as error:
                if not (self.has_failed and isinstance(error, OrtError)):
                    self.errors.append(error)
                return self.status(f"{callback}: {error}")
            return self.ffi.NULL

        return guarded

    def c_function(self, ctype: Any, function: Callable[..., object], callback: str = "") -> Any:
        """Makes a C callback. One that returns a status is guarded, as `callback` or by its type's name."""
        pointer_type = self.ffi.typeof(ctype) if isinstance(ctype, str) else ctype
        if returns_status(pointer_type):
            function = self.guard(callback or ctype, function)
        return self.ffi.callback(
            pointer_type, function, onerror=lambda _, error, __: self.errors.append(error)
        )

    def play(self, scenario: Scenario, failing_call: int | None = None) -> list[str]:
        """Plays the scenario once. Returns the API function in progress at each call of the callback."""
        self._callers, self._failing_call, self.has_failed = [], failing_call, False
        try:
            with ExitStack() as self.stack:
                scenario(self)
        except OrtError:
            if not self.has_failed and not self.errors:
                raise
        if self.errors:
            error, self.errors = self.errors[0], []
            raise error
        if failing_call is not None and not self.has_failed:
            raise InconclusiveError(f"the runtime no longer called {self._callback}, so it did not fail")
        return self._callers

    # Sessions, tensors and kernels for the sweep's models. They are released when the scenario ends.

    def new_options(self, config: Mapping[str, object] | None = None) -> Any:
        """Makes options that are quiet, with one thread, no arena to hide a leak, and no optimisation."""
        api = self.api
        options = self.own(api.CreateSessionOptions())
        api.SetSessionLogSeverityLevel(options, FATAL)
        api.SetIntraOpNumThreads(options, 1)
        api.DisableCpuMemArena(options)
        api.SetSessionGraphOptimizationLevel(options, api.ORT_DISABLE_ALL)
        for key, value in {"session.intra_op.allow_spinning": 0, **(config or {})}.items():
            api.AddSessionConfigEntry(options, key, str(value))
        return options

    def new_session(self, model: bytes | Path, options: Any) -> Any:
        create = self.api.CreateSession if isinstance(model, Path) else self.api.CreateSessionFromArray
        return self.own(create(self.env, model, options))

    def new_tensor(self, allocator: Any = None) -> Any:
        """Makes a tensor of ones, in the memory of `allocator` or else of the CPU."""
        api = self.api
        allocator = allocator or api.GetAllocatorWithDefaultOptions()
        tensor = self.own(api.CreateTensorAsOrtValue(allocator, [SIDE, SIDE], FLOAT))
        self.ffi.memmove(self.data(tensor), ONES, len(ONES))
        return tensor

    def run(self, session: Any, run_options: Any = None) -> None:
        (output,) = self.api.Run(session, run_options, ["x"], [self.new_tensor()], ["y"])
        if output:
            self.check_ones(self.own(output))

    def run_shrinking(self, session: Any, device: str) -> None:
        run_options = self.own(self.api.CreateRunOptions())
        self.api.AddRunConfigEntry(run_options, "memory.enable_memory_arena_shrinkage", device)
        with suppress(OrtError):  # some builds shrink only their own arenas
            self.run(session, run_options)

    def check_ones(self, tensor: Any) -> None:
        if not self.has_failed and self.ffi.buffer(self.data(tensor), len(ONES)) != ONES:
            raise InconclusiveError("a result is wrong, so the probe's callbacks were not used as it expects")

    def data(self, tensor: Any) -> Any:
        """Returns the tensor's memory. ORT may pass on an allocator's NULL, which must not crash us."""
        pointer = self.api.GetTensorMutableData(tensor)
        if not address(pointer):
            raise OrtError("GetTensorMutableData", self.api.ORT_FAIL, "the tensor has no memory")
        return pointer

    def copy_tensor(self, source: Any, target: Any) -> None:
        size = self.api.GetTensorSizeInBytes(source) if self.ort.has("GetTensorSizeInBytes") else len(ONES)
        self.ffi.memmove(self.data(target), self.data(source), size)

    def copy_input(self, context: Any) -> None:
        """Copies a kernel's input to its output, which is the work of every kernel here."""
        source = self.api.KernelContext_GetInput(context, 0)
        _, shape = type_and_shape(self.ort, source)
        self.copy_tensor(source, self.api.KernelContext_GetOutput(context, 0, shape))


def returns_status(function_type: Any) -> bool:
    return function_type.result is compiled_ffi().typeof("OrtStatus*")


def members(struct: str) -> dict[str, Any]:
    """Maps the callbacks of a struct to their C types."""
    fields = compiled_ffi().typeof(struct).fields
    return {name: field.type for name, field in fields if field.type.kind == "function"}


def status_callbacks(*structs: str) -> list[str]:
    """Lists the members of these structs that return a status, as "Struct.Member"."""
    return [
        f"{struct}.{name}"
        for struct in structs
        for name, ctype in members(struct).items()
        if returns_status(ctype)
    ]


def _api_function() -> str:
    """Names the innermost function of `ort.api` on this thread's stack. A pool's thread has none."""
    for frame, _ in traceback.walk_stack(None):
        if re.search(r"<api\.\w+>$", frame.f_code.co_filename):
            return frame.f_code.co_name
    return ""


@contextmanager
def _harness(ort: Runtime, callback: str | None) -> Iterator[Harness]:
    with tempfile.TemporaryDirectory(prefix="ortprobe-") as folder, ExitStack() as stack:
        yield Harness(ort, stack, Path(folder), callback)


def healthy(scenario: Scenario) -> Probe:
    """Makes the probe in which no callback fails."""

    def probe(ort: Runtime) -> Steps:
        with _harness(ort, None) as h:
            yield lambda: h.play(scenario)

    return probe


def failing(callback: str, scenarios: Sequence[Scenario]) -> Probe:
    """Makes the probe in which `callback` fails, under each API function that leads to it in a scenario.

    It fails at its first call there, and then at its last, when ORT has the most to undo.
    """

    def probe(ort: Runtime) -> Steps:
        def step() -> None:
            for scenario, call in points:
                h.play(scenario, call)

        with _harness(ort, callback) as h:
            points: list[tuple[Scenario, int]] = []
            seen: set[str] = set()
            for scenario in scenarios:
                with suppress(UnsupportedError):
                    callers = h.play(scenario)
                    for function in sorted(set(callers) - seen):
                        calls = [call for call, caller in enumerate(callers) if caller == function]
                        points += [(scenario, call) for call in sorted({calls[0], calls[-1]})]
                    seen.update(callers)
            if not points:
                raise UnsupportedError(f"no scenario here makes ONNX Runtime {ort.version} call {callback}")
            yield step

    return probe


def copying_operator(h: Harness) -> Any:
    """Makes the `OrtCustomOpDomain*` of the models' own operator. For `Harness.once`."""
    op = h.ort.custom_op(DOMAIN, OPERATOR, h.copy_input, inputs=[FLOAT] * 2)
    h.lasting.callback(op.close)
    return op.handle
