"""A reference to the process's `OrtEnv`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ortprobe.bindings.library import Library

QUIET = 4  # ORT_LOGGING_LEVEL_FATAL: errors are raised, so logging them too only hides the report


def hold_environment(library: Library, stack: ExitStack, log_level: int = QUIET) -> Any:
    """The `OrtEnv*`, with one more reference until `stack` closes. The first holder sets the log level."""
    env = library.api.CreateEnv(log_level, "ortprobe")
    stack.callback(library.api.ReleaseEnv, env)
    return env
