"""Session options from keywords."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from ortprobe.api.custom_ops.libraries import register_op_library
from ortprobe.api.custom_ops.python_op import CustomOp, add_custom_ops
from ortprobe.api.session.providers import append_provider
from ortprobe.system.temporary import needing_room

if TYPE_CHECKING:
    from ortprobe.api.library.open import Library

AnyPath: TypeAlias = "str | os.PathLike[str]"


class Keywords(TypedDict, total=False):
    """What a session takes besides its model. One that is left out or None keeps the runtime's default."""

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
    import tempfile

    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ortprobe-")))
