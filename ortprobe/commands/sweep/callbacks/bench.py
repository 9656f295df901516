"""Runs a use of ORT with its callbacks healthy, or with one of them failing."""

from __future__ import annotations

import re
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ortprobe.api.allocator import handed_over
from ortprobe.api.ffi import address, compiled_ffi
from ortprobe.api.lifetime import hold_environment
from ortprobe.commands.sweep.models import ONES, SIDE
from ortprobe.contract import release_functions
from ortprobe.errors import InconclusiveError, OrtError, UnsupportedError
from ortprobe.inputs.models import DOMAIN, FLOAT, OPERATOR
from ortprobe.probes.fixture import Steps

if TYPE_CHECKING:
    from ortprobe.runtime import Runtime

T = TypeVar("T")
Use = Callable[["Bench"], None]
Probe = Callable[["Runtime"], Steps]

FATAL = 4  # ORT_LOGGING_LEVEL_FATAL: the errors here are made on purpose


class Bench:
    """What a probe's uses share. `callback` is the one that may fail, as in "OrtEp.Compile"."""

    def __init__(self, ort: Runtime, stack: ExitStack, folder: Path, callback: str | None) -> None:
        self.ort, self.folder = ort, folder
        self.api: Any = ort.api
        self.ffi: Any = ort.ffi
        self.lasting = stack  # closes when the probe ends
        self.stack = ExitStack()  # closes when the use in progress ends
        self.struck = False  # whether the callback has failed in the use in progress
        self.errors: list[BaseException] = []  # what went wrong inside callbacks, which cannot raise
        self._watchers: dict[str, Callable[..., object]] = {}
        self._callback = callback
        self._callers: list[str] = []
        self._failing_call: int | None = None
        self._made: dict[object, Any] = {}

    @property
    def env(self) -> Any:
        return self.once(Bench._hold_environment)

    def _hold_environment(self) -> Any:
        return hold_environment(self.ort, self.lasting, FATAL)

    def need(self, function: str) -> None:
        """Skips the use in a build without that function, where a callback would find out too late."""
        if not self.ort.has(function):
            raise UnsupportedError(f"ONNX Runtime {self.ort.version} has no {function}")

    def once(self, make: Callable[[Bench], T]) -> T:
        """What `make` gives, made at the first request and kept for the rest of the probe."""
        if make not in self._made:
            self._made[make] = make(self)
        made: T = self._made[make]
        return made

    def release(self, handle: Any) -> None:
        getattr(self.api, release_functions()[type_name(handle)])(handle)

    def own(self, handle: Any, stack: ExitStack | None = None) -> Any:
        """Releases the handle with `stack`, or when the use ends."""
        (stack or self.stack).callback(self.release, handle)
        return handle

    def strikes(self, callback: str) -> bool:
        """Each callback that can fail asks this first: whether to fail now."""
        if callback != self._callback:
            return False
        self._callers.append(_api_function())
        now = len(self._callers) - 1 == self._failing_call
        self.struck |= now
        return now

    def watch(self, callback: str, watcher: Callable[..., object]) -> None:
        """Until the use ends, `watcher` gets the C arguments of a guarded callback before that does."""
        seen = []

        def look(*arguments: Any) -> None:
            seen.append(True)
            watcher(*arguments)

        def end(failure: object, *_: object) -> None:
            del self._watchers[callback]
            if not (seen or failure or self.struck):
                raise InconclusiveError(f"the runtime never called {callback}")

        self._watchers[callback] = look
        self.stack.push(end)

    def status(self, message: str) -> Any:
        return handed_over(self.api.CreateStatus(self.api.ORT_FAIL, message))

    def guard(self, callback: str, function: Callable[..., object]) -> Callable[..., Any]:
        """`function` as a callback that returns a status."""

        def guarded(*arguments: Any) -> Any:
            if self.strikes(callback):
                return self.status(f"{callback} fails on purpose")
            try:
                if callback in self._watchers:
                    self._watchers[callback](*arguments)
                function(*arguments)
            except Exception as error:
                if not (self.struck and isinstance(error, OrtError)):
                    self.errors.append(error)
                return self.status(f"{callback}: {error}")
            return self.ffi.NULL

        return guarded

    def c_function(self, ctype: Any, function: Callable[..., object], callback: str = "") -> Any:
        """A C function pointer. One that returns a status is guarded, as `callback` or by its type's name."""
        pointer_type = self.ffi.typeof(ctype) if isinstance(ctype, str) else ctype
        if returns_status(pointer_type):
            function = self.guard(callback or ctype, function)
        return self.ffi.callback(
            pointer_type, function, onerror=lambda _, error, __: self.errors.append(error)
        )

    def run(self, use: Use, failing_call: int | None = None) -> list[str]:
        """Gives the API function that was in progress at each call of the callback."""
        self._callers, self._failing_call, self.struck = [], failing_call, False
        try:
            with ExitStack() as self.stack:
                use(self)
        except OrtError:
            if not self.struck and not self.errors:
                raise
        if self.errors:
            error, self.errors = self.errors[0], []
            raise error
        if failing_call is not None and not self.struck:
            raise InconclusiveError(f"the runtime no longer called {self._callback}, so it did not fail")
        return self._callers


def type_name(handle: Any) -> str:
    return str(compiled_ffi().typeof(handle).item.cname).removeprefix("struct ")


def returns_status(function_type: Any) -> bool:
    return function_type.result is compiled_ffi().typeof("OrtStatus*")


def members(struct: str) -> dict[str, Any]:
    """The callbacks of a struct, and their C types."""
    fields = compiled_ffi().typeof(struct).fields
    return {name: field.type for name, field in fields if field.type.kind == "function"}


def status_callbacks(*structs: str) -> list[str]:
    """The members of these structs that return a status, as "Struct.Member"."""
    return [
        f"{struct}.{name}"
        for struct in structs
        for name, ctype in members(struct).items()
        if returns_status(ctype)
    ]


def _api_function() -> str:
    """The innermost function of `ort.api` on this thread's stack. A pool's thread has none."""
    for frame, _ in traceback.walk_stack(None):
        if re.search(r"<api\.\w+>$", frame.f_code.co_filename):
            return frame.f_code.co_name
    return ""


@contextmanager
def _bench(ort: Runtime, callback: str | None) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory(prefix="ortprobe-") as folder, ExitStack() as stack:
        yield Bench(ort, stack, Path(folder), callback)


def healthy(use: Use) -> Probe:
    """The probe in which no callback fails."""

    def probe(ort: Runtime) -> Steps:
        with _bench(ort, None) as bench:
            yield lambda: bench.run(use)

    probe.__doc__ = use.__doc__
    return probe


def failing(callback: str, uses: Sequence[Use]) -> Probe:
    """The probe in which `callback` fails, under each API function that leads to it in any of the uses.

    It fails at its first call there, and then at its last, when ORT has the most to undo.
    """

    def probe(ort: Runtime) -> Steps:
        def step() -> None:
            for use, call in points:
                bench.run(use, call)

        with _bench(ort, callback) as bench:
            points: list[tuple[Use, int]] = []
            seen: set[str] = set()
            for use in uses:
                with suppress(UnsupportedError):
                    callers = bench.run(use)
                    for function in sorted(set(callers) - seen):
                        calls = [call for call, caller in enumerate(callers) if caller == function]
                        points += [(use, call) for call in sorted({calls[0], calls[-1]})]
                    seen.update(callers)
            if not points:
                raise UnsupportedError(f"no use here makes ONNX Runtime {ort.version} call {callback}")
            yield step

    probe.__doc__ = f"{callback} fails."
    return probe


def new_options(bench: Bench, config: Mapping[str, object] | None = None) -> Any:
    """Quiet, with one thread, with no arena to hide a leak, and with the nodes left as they are."""
    api = bench.api
    options = bench.own(api.CreateSessionOptions())
    api.SetSessionLogSeverityLevel(options, FATAL)
    api.SetIntraOpNumThreads(options, 1)
    api.DisableCpuMemArena(options)
    api.SetSessionGraphOptimizationLevel(options, api.ORT_DISABLE_ALL)
    for key, value in {"session.intra_op.allow_spinning": 0, **(config or {})}.items():
        api.AddSessionConfigEntry(options, key, str(value))
    return options


def new_session(bench: Bench, model: bytes | Path, options: Any) -> Any:
    create = bench.api.CreateSession if isinstance(model, Path) else bench.api.CreateSessionFromArray
    return bench.own(create(bench.env, model, options))


def new_tensor(bench: Bench, allocator: Any = None) -> Any:
    """Full of ones, in the memory of `allocator` or else of the CPU."""
    api = bench.api
    allocator = allocator or api.GetAllocatorWithDefaultOptions()
    tensor = bench.own(api.CreateTensorAsOrtValue(allocator, [SIDE, SIDE], FLOAT))
    bench.ffi.memmove(data(bench, tensor), ONES, len(ONES))
    return tensor


def run(bench: Bench, session: Any, run_options: Any = None) -> None:
    (output,) = bench.api.Run(session, run_options, ["x"], [new_tensor(bench)], ["y"])
    if output:
        check_ones(bench, bench.own(output))


def run_shrinking(bench: Bench, session: Any, device: str) -> None:
    run_options = bench.own(bench.api.CreateRunOptions())
    bench.api.AddRunConfigEntry(run_options, "memory.enable_memory_arena_shrinkage", device)
    with suppress(OrtError):  # some builds shrink only their own arenas
        run(bench, session, run_options)


def check_ones(bench: Bench, tensor: Any) -> None:
    if not bench.struck and bench.ffi.buffer(data(bench, tensor), len(ONES)) != ONES:
        raise InconclusiveError("a result is wrong, so the probe's callbacks were not used as it expects")


def data(bench: Bench, tensor: Any) -> Any:
    """The tensor's memory. ORT may pass on an allocator's NULL, and the probe must not crash on that."""
    pointer = bench.api.GetTensorMutableData(tensor)
    if not address(pointer):
        raise OrtError("GetTensorMutableData", bench.api.ORT_FAIL, "the tensor has no memory")
    return pointer


def shape(bench: Bench, tensor: Any) -> list[int]:
    api = bench.api
    info = api.GetTensorTypeAndShape(tensor)
    try:
        return list(api.GetDimensions(info, api.GetDimensionsCount(info)))
    finally:
        api.ReleaseTensorTypeAndShapeInfo(info)


def copy_tensor(bench: Bench, source: Any, target: Any) -> None:
    size = bench.api.GetTensorSizeInBytes(source) if bench.ort.has("GetTensorSizeInBytes") else len(ONES)
    bench.ffi.memmove(data(bench, target), data(bench, source), size)


def copy_input(bench: Bench, context: Any) -> None:
    """The work of every kernel here."""
    source = bench.api.KernelContext_GetInput(context, 0)
    copy_tensor(bench, source, bench.api.KernelContext_GetOutput(context, 0, shape(bench, source)))


def copying_operator(bench: Bench) -> Any:
    """The `OrtCustomOpDomain*` for the models' own operator. For `Bench.once`."""
    op = bench.ort.custom_op(DOMAIN, OPERATOR, lambda context: copy_input(bench, context), inputs=[FLOAT] * 2)
    bench.lasting.callback(op.close)
    return op.handle
