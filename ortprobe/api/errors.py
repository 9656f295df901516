"""Works with ONNX Runtime's errors: explains why a model did not load, and expects a call to fail."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ortprobe.errors import InconclusiveError, OrtError, UnsupportedError, UsageError
from ortprobe.inputs.files import check_file, check_start

_NO_MODEL, _INVALID_PROTOBUF, _NOT_IMPLEMENTED = 4, 7, 9
_TOO_NEW = re.compile(
    r"Unsupported model IR version|Unknown model file format version|only \*guarantees\* support"
    r"|No Op registered for|format model version .* is not supported"
)
_UNKNOWN_OPERATOR = re.compile(
    r"Fatal error: (?:(\S*):)?(\S+?)(?:\(-?\d+\))? is not a registered function/op"
)
_BUILT_IN_DOMAIN = re.compile(r"|ai\.onnx(\.ml|\.preview.*|\.training)?|com\.microsoft(\..*)?")
_EXTERNAL_DATA = re.compile(r"external (data|initializer)|GetFileLength|file.size|open file .* failed", re.I)
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|\S*/\S+\.(?:cc|h|cpp):\d+ (?:[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)? )?"  # a path and a signature
    r"|onnxruntime::[^()]*\([^()]*\)::<lambda\(\)> "
    r"|\w+\.(?:cc|h|cpp):\d+ \w+ "  # the same in newer builds: a file name and a function name
)


class ModelError(UsageError, OrtError):
    """A model that the runtime refused: bad input to a command, and a failing status to a script."""

    def __init__(self, problem: str, remedy: str | None, status: OrtError) -> None:
        Exception.__init__(self, problem, remedy, status)
        self.problem, self.remedy = problem, remedy
        self.function, self.code, self.message = status.function, status.code, status.message


class ModelTooNewError(ModelError, UnsupportedError):
    """A model that needs a newer or fuller build, so that comparing builds skips this one."""


def model_name(model: Path | bytes) -> str:
    return f"model {model}" if isinstance(model, Path) else "the model in memory"


def plain_message(error: OrtError | str) -> str:
    """Returns the runtime's message on one line, without the C++ file names and signatures in it."""
    return " ".join(_NOISE.sub("", error if isinstance(error, str) else error.message).split())


def explain(error: OrtError, model: Path | bytes, version: str) -> ModelError:
    """Turns the error of a failed `CreateSession` into one that names the cause and the next step."""
    name = model_name(model)
    try:
        if isinstance(model, Path):
            check_file(model, "model")
        else:
            check_start(model, name)
    except UsageError as cause:
        return ModelError(cause.problem, cause.remedy, error)
    reason = re.sub(r"^Load model from .*? failed: ?", "", plain_message(error))
    refusal = f"ONNX Runtime {version} cannot load {name}: {reason}"
    unknown = _UNKNOWN_OPERATOR.search(reason)
    if unknown and not _BUILT_IN_DOMAIN.fullmatch(unknown[1] or ""):
        return ModelError(
            f"{name} uses the custom operator {unknown[1]}:{unknown[2]}, which is not registered",
            "name its library with --custom-ops LIB (custom_ops= in a script)",
            error,
        )
    if unknown:  # old builds leave the domain out of the message
        return ModelTooNewError(
            refusal, "use a newer build, or --custom-ops if the operator is your own", error
        )
    if error.code == _NOT_IMPLEMENTED or _TOO_NEW.search(reason):
        return ModelTooNewError(refusal, "this build is too old for the model, or lacks an operator", error)
    if _EXTERNAL_DATA.search(reason):
        return ModelError(
            f"the external data of {name} is missing or damaged: {reason}",
            "keep the weights file beside the model, under the name that the model gives",
            error,
        )
    if error.code in (_NO_MODEL, _INVALID_PROTOBUF) or "No graph was found" in reason:
        return ModelError(
            f"{name} is not an ONNX model, or is truncated: {reason}", "download or export it again", error
        )
    return ModelError(refusal, "check the model with onnx.checker, and the session's options", error)


@dataclass
class ExpectedError:
    """Holds the error of a `must_fail` block, once that has ended."""

    error: OrtError | None = None


@contextmanager
def must_fail(
    what: str = "the call", *, code: int | None = None, match: str | None = None
) -> Iterator[ExpectedError]:
    """Expects the block to raise an `OrtError`. A success, or another failure, makes a probe inconclusive.

    `code` is the `OrtErrorCode` to expect, and `match` a regular expression to find in the message.
    """
    if not isinstance(code, int | None):
        raise UsageError(f"must_fail's code cannot be {code!r}", "pass a constant such as ort.api.ORT_FAIL")
    try:
        pattern = re.compile(match or "")
    except re.error as error:
        raise UsageError(f"must_fail's match is no regular expression: {error}", "use re.escape") from None
    failure = ExpectedError()
    try:
        yield failure
    except OrtError as error:
        failure.error = error
        if code not in (None, error.code) or not pattern.search(error.message):
            raise InconclusiveError(
                f"{what} failed in another way than expected, with code {error.code}: {error.message}"
            ) from error
        return
    raise InconclusiveError(f"{what} did not fail, so its error path was not probed")
