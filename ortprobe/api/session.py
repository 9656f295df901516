"""Creates a session from keywords, and releases it and all that it needs in the order that ORT asks for."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from ortprobe.api.custom_op import CustomOp, add_custom_ops, forget_kernel_errors, raise_kernel_error
from ortprobe.api.errors import explain, model_name, plain_message
from ortprobe.api.ffi import address
from ortprobe.api.library import Library
from ortprobe.api.lifetime import Helper, hold_environment
from ortprobe.api.providers import append_provider
from ortprobe.api.search import check_op_library
from ortprobe.api.values import create_feeds, describe, read_value, take_string
from ortprobe.errors import OrtError, UsageError
from ortprobe.inputs.feeds import example_inputs
from ortprobe.inputs.types import ValueInfo
from ortprobe.system.temporary import needing_room
from ortprobe.types import OrtSession

if TYPE_CHECKING:
    from typing_extensions import Unpack


AnyPath: TypeAlias = "str | os.PathLike[str]"


class Keywords(TypedDict, total=False):
    """The options of a session. One that is left out or None keeps the runtime's default."""

    arena: bool | None
    mem_pattern: bool | None
    threads: int | None
    profiling: bool | AnyPath | None
    log_level: int | None
    config: Mapping[str, object] | None
    provider: str | None
    provider_library: AnyPath | None
    provider_options: Mapping[str, object] | None
    custom_ops: CustomOp | AnyPath | Iterable[CustomOp | AnyPath] | None
    configure: Callable[[Any], object] | None


def fill_options(
    library: Library, stack: ExitStack, env: Any, options: Any, keywords: Keywords
) -> list[CustomOp]:
    """Applies the keywords, and returns the Python operators added.

    `stack` gets whatever must outlive both the options and the sessions made from them.
    """
    api = library.api
    level = keywords.get("log_level")  # a session's errors are raised, so by default they are not logged too
    api.SetSessionLogSeverityLevel(options, api.ORT_LOGGING_LEVEL_FATAL if level is None else level)
    if (arena := keywords.get("arena")) is not None:
        (api.EnableCpuMemArena if arena else api.DisableCpuMemArena)(options)
    if (mem_pattern := keywords.get("mem_pattern")) is not None:
        (api.EnableMemPattern if mem_pattern else api.DisableMemPattern)(options)
    if (threads := keywords.get("threads")) is not None:
        api.SetIntraOpNumThreads(options, threads)
    if profiling := keywords.get("profiling"):
        prefix = _temporary_folder(stack) / "profile" if profiling is True else Path(profiling)
        api.EnableProfiling(options, prefix)
    for key, value in (keywords.get("config") or {}).items():
        api.AddSessionConfigEntry(options, key, str(int(value) if isinstance(value, bool) else value))

    plugin = keywords.get("provider_library")
    append_provider(
        library,
        stack,
        env,
        options,
        keywords.get("provider"),
        None if plugin is None else Path(plugin),
        keywords.get("provider_options") or {},
    )

    given = keywords.get("custom_ops") or ()
    sources = [given] if isinstance(given, CustomOp | str | os.PathLike) else list(given)
    for source in sources:
        if not isinstance(source, CustomOp):
            register_op_library(library, stack, options, Path(source))
    ops = add_custom_ops(library, stack, options, [op for op in sources if isinstance(op, CustomOp)])

    if configure := keywords.get("configure"):
        configure(options)
    return ops


@needing_room()
def _temporary_folder(stack: ExitStack) -> Path:
    """Makes a folder that lasts until `stack` closes. The collector would delete a `TemporaryDirectory`."""
    folder = tempfile.mkdtemp(prefix="ortprobe-")
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@functools.cache
def load_op_library(path: Path) -> None:
    """Loads a library for good, as real programs do: what it keeps in statics is then held until exit."""
    check_op_library(path)
    try:
        ctypes.CDLL(os.fspath(path), os.RTLD_NOW | os.RTLD_LOCAL)
    except OSError as error:
        raise UsageError(
            f"cannot load custom-op library {path}: {str(error).removeprefix(f'{path}: ')}",
            "put the libraries that it needs on LD_LIBRARY_PATH; `ldd -r` lists what is missing",
        ) from None


def register_op_library(library: Library, stack: ExitStack, options: Any, path: Path) -> None:
    """Registers a library with the options. `stack` closes its handle, and must outlive their sessions."""
    path = path.absolute()  # dlopen would search the system's folders for a bare name
    load_op_library(path)
    try:
        handle = library.api.RegisterCustomOpsLibrary(options, path)
    except OrtError as error:
        raise UsageError(
            f"custom-op library {path} failed to register with ONNX Runtime {library.version}: "
            f"{plain_message(error)}",
            "check which versions of ONNX Runtime the library supports",
        ) from error
    stack.callback(_ctypes.dlclose, address(handle))


class Session(Helper[OrtSession]):
    """An `OrtSession` and a reference to the `OrtEnv`, until `close()` or the end of its `with` block.

    `model` is a path, or the model's bytes. `Keywords` lists the options. In their place, `options` may be
    an `OrtSessionOptions*` of your own, which is used as it is and stays yours to release.
    """

    def __init__(
        self,
        library: Library,
        model: AnyPath | bytes | bytearray | memoryview,
        *,
        options: Any = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        given = [name for name, value in keywords.items() if value is not None]
        if options is not None and given:
            raise UsageError(
                f"options= is used as it is, so {given[0]}= would have no effect",
                "pass configure=FUNCTION in its place, to adjust the options that the keywords give",
            )
        self._library = library
        self._ops: list[CustomOp] = []
        source = _path_or_bytes(model)
        self._name = model_name(source)
        with ExitStack() as stack:
            env = hold_environment(library, stack, keywords.get("log_level"))
            if options is not None:
                handle = self._create(stack, env, source, options)
            else:
                options = library.api.CreateSessionOptions()
                try:
                    self._ops = fill_options(library, stack, env, options, keywords)
                    handle = self._create(stack, env, source, options)
                finally:
                    library.api.ReleaseSessionOptions(options)
            super().__init__(f"the session of {self._name}", handle, stack.pop_all().close)

    @cached_property
    def inputs(self) -> tuple[ValueInfo, ...]:
        with ExitStack() as stack:
            return describe(self._library, self._hold(stack), "Input")

    @cached_property
    def outputs(self) -> tuple[ValueInfo, ...]:
        with ExitStack() as stack:
            return describe(self._library, self._hold(stack), "Output")

    def example_inputs(
        self, dims: Mapping[str, int] | None = None, file: AnyPath | None = None
    ) -> dict[str, Any]:
        """Generates feeds for `run`. `dims` sizes open dimensions; an .npz `file` supplies some inputs."""
        return example_inputs(self.inputs, dims or {}, None if file is None else Path(file), self._name)

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
        """Runs the model once. Returns copies of the named outputs, or of all, in order."""
        library = self._library
        with ExitStack() as stack:
            handle = self._hold(stack)
            if outputs is None:
                outputs = [info.name for info in self.outputs]
            names = [outputs] if isinstance(outputs, str) else list(outputs)
            values = create_feeds(library, stack, feeds, self.inputs)
            forget_kernel_errors(self._ops)
            try:
                results = library.api.Run(handle, None, list(values), list(values.values()), names)
            except OrtError:
                raise_kernel_error(self._ops, failed=True)
                raise
            for result in results:
                if result:
                    stack.callback(library.api.ReleaseValue, result)
            raise_kernel_error(self._ops, failed=False)
            return [read_value(library, result) for result in results]

    def _create(self, stack: ExitStack, env: Any, source: Path | bytes, options: Any) -> Any:
        api = self._library.api
        forget_kernel_errors(self._ops)
        try:
            if isinstance(source, Path):
                handle = api.CreateSession(env, source, options)
            else:
                handle = api.CreateSessionFromArray(env, source, options)
        except OrtError as error:
            raise_kernel_error(self._ops, failed=False)
            raise explain(error, source, self._library.version) from None
        self._source = source  # a config entry can make the runtime use these bytes in place
        stack.callback(api.ReleaseSession, handle)
        raise_kernel_error(self._ops, failed=False)
        return handle


def _path_or_bytes(model: object) -> Path | bytes:
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if isinstance(model, str | os.PathLike):
        return Path(model)
    raise UsageError(
        f"a {type(model).__name__} is not a model", "pass a path, or bytes such as model.SerializeToString()"
    )


_PROVIDER = re.compile(rb'"provider"\s*:\s*"([^"]+)"')  # node names are not escaped, so it may not be JSON


def providers_in_use(
    library: Library, model: Path, keywords: Keywords, run: Callable[[Session], object]
) -> set[str]:
    """Names the providers that take the model's nodes, as ORT falls back to the CPU without saying so.

    It makes a session of its own. Builds before 1.24 tell only in the profile of a `run`.
    """
    api = library.api
    keywords = keywords.copy()
    if library.has("Session_GetEpGraphAssignmentInfo"):
        keywords["config"] = {**(keywords.get("config") or {}), "session.record_ep_graph_assignment_info": 1}
        with Session(library, model, **keywords) as session:
            parts = api.Session_GetEpGraphAssignmentInfo(session.handle)
            return {api.EpAssignedSubgraph_GetEpName(part) for part in parts}
    with needing_room(), tempfile.TemporaryDirectory(prefix="ortprobe-") as folder:
        keywords["profiling"] = Path(folder, "profile")
        with Session(library, model, **keywords) as session:
            run(session)
            profile = Path(take_string(library, api.SessionEndProfiling, session.handle))
        return {name.decode() for name in _PROVIDER.findall(profile.read_bytes())}
