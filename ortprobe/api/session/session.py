"""A session with everything that it needs, released in the order that the C API asks for."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortprobe.api.custom_ops.python_op import CustomOp, forget_kernel_errors, raise_kernel_error
from ortprobe.api.load_errors import explain, model_name
from ortprobe.api.session.environment import hold_environment
from ortprobe.api.session.options import AnyPath, Keywords, fill_options
from ortprobe.api.values.convert import create_feeds, read_value
from ortprobe.api.values.value_info import ValueInfo, describe
from ortprobe.errors import OrtError, UsageError
from ortprobe.inputs.generated_inputs import example_inputs

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ortprobe.api.library.open import Library

# The garbage collector must release nothing, yet would delete an unclosed session's temporary folder.
_unclosed: set[ExitStack] = set()


class Session:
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
        _check_keywords(options, keywords)
        self._library = library
        self._ops: list[CustomOp] = []
        self._users = (
            1  # this object and the calls in progress: closing on another thread must not crash them
        )
        self._lock = threading.Lock()
        source = _source(model)
        self._name = model_name(source)
        with ExitStack() as stack:
            env = hold_environment(library, stack, keywords.get("log_level"))
            if options is not None:
                self._handle = self._create(stack, env, source, options)
            else:
                options = library.api.CreateSessionOptions()
                try:
                    self._ops = fill_options(library, stack, env, options, keywords)
                    self._handle = self._create(stack, env, source, options)
                finally:
                    library.api.ReleaseSessionOptions(options)
            self._release = stack.pop_all()
        _unclosed.add(self._release)
        self._open = True

    @property
    def handle(self) -> Any:
        """The `OrtSession*`, which stays this object's to release."""
        if not self._open:
            raise UsageError(f"the session of {self._name} is closed", "use it inside its `with` block")
        return self._handle

    @cached_property
    def inputs(self) -> tuple[ValueInfo, ...]:
        with self._in_use() as handle:
            return describe(self._library, handle, "Input")

    @cached_property
    def outputs(self) -> tuple[ValueInfo, ...]:
        with self._in_use() as handle:
            return describe(self._library, handle, "Output")

    def example_inputs(
        self, dims: Mapping[str, int] | None = None, file: AnyPath | None = None
    ) -> dict[str, Any]:
        """Feeds for `run`. `dims` sizes open dimensions; an .npz `file` replaces the inputs it holds."""
        return example_inputs(self.inputs, dims or {}, None if file is None else Path(file), self._name)

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
        """One `Run`. Gives copies of the named outputs, or of all, in order."""
        library = self._library
        with self._in_use() as handle, ExitStack() as stack:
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

    def close(self) -> None:
        with self._lock:
            was_open, self._open = self._open, False
        if was_open:
            self._let_go()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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

    @contextmanager
    def _in_use(self) -> Iterator[Any]:
        with self._lock:
            handle = self.handle
            self._users += 1
        try:
            yield handle
        finally:
            self._let_go()

    def _let_go(self) -> None:
        with self._lock:
            self._users -= 1
            last = not self._users
        if last:
            _unclosed.discard(self._release)
            self._release.close()


def _source(model: object) -> Path | bytes:
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if isinstance(model, str | os.PathLike):
        return Path(model)
    raise UsageError(
        f"a {type(model).__name__} is not a model", "pass a path, or bytes such as model.SerializeToString()"
    )


def _check_keywords(options: Any, keywords: Keywords) -> None:
    for name in keywords:
        if name not in Keywords.__annotations__:
            raise TypeError(
                f"a session has no option {name!r}; it has: {', '.join(Keywords.__annotations__)}"
            )
        if options is not None:
            raise UsageError(
                f"options= is used as it is, so {name}= would have no effect",
                "pass configure=FUNCTION in its place, to adjust the options that the keywords give",
            )
