"""A reference to the process's `OrtEnv`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ortprobe.api.library.open import Library

ERRORS = 3  # ORT_LOGGING_LEVEL_ERROR: only the environment's log says why a provider did not load


def hold_environment(library: Library, stack: ExitStack, log_level: int | None = None) -> Any:
    """The `OrtEnv*`, with one more reference until `stack` closes. The first holder sets the log level."""
    env = library.api.CreateEnv(ERRORS if log_level is None else log_level, "ortprobe")
    stack.callback(library.api.ReleaseEnv, env)
    return env
