"""The list of built-in probes, and which of them a command line asks for."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ortprobe.errors import UsageError
from ortprobe.probes.settings import Settings

if TYPE_CHECKING:
    from ortprobe.probes.search import Search

PREFIX = "probe_"


@dataclass(frozen=True)
class BuiltIn:
    """An entry of the catalogue. `about` is what of the user's the probe works on, if anything."""

    name: str
    summary: str
    module: str
    about: Literal["model", "custom-ops", None] = None
    on_request: bool = False


@dataclass(frozen=True)
class Probe:
    """One probe to run. `source` is the path of a user's script, or the name of a module of built-in probes.

    One that `runs_model` gets the `search` for that model's inputs. `warmup` is the number of steps before
    measuring, or None for the usual number. Its memory is read if it has a model, or `has_budget`.
    """

    name: str
    source: Path | str
    function: str
    settings: Settings
    runs_model: bool = False
    warmup: int | None = None
    search: Search | None = None
    has_budget: bool = False


# Those that load a model again and again take longest, so they start first.
_BUILT_IN = (
    BuiltIn("environment", "create and release the environment", "objects"),
    BuiltIn("session-options", "fill in, clone and release session options", "objects"),
    BuiltIn("session", "create a session from a file and release it", "sessions", "model"),
    BuiltIn("session-from-memory", "create a session from bytes and release it", "sessions", "model"),
    BuiltIn("session-and-run", "create a session, run it once and release it", "sessions", "model"),
    BuiltIn("overlapping-sessions", "create and release a session while another lives", "sessions", "model"),
    BuiltIn("failed-creation", "load missing, truncated and invalid models", "sessions"),
    BuiltIn("inference", "run, with the CPU arena on", "inference", "model"),
    BuiltIn(
        "inference-no-arena", "run, with the CPU arena off so that it hides nothing", "inference", "model"
    ),
    BuiltIn("failing-run", "runs that are refused, are terminated or fail in a kernel", "inference", "model"),
    BuiltIn("io-binding", "bind, run and fetch through an IoBinding", "inference", "model"),
    BuiltIn("run-async", "run with RunAsync", "inference", "model"),
    BuiltIn("concurrent-runs", "run one session from two threads at once", "inference", "model"),
    BuiltIn("external-weights", "create, run and release a session with weights in another file", "sessions"),
    BuiltIn("metadata", "query names, types, shapes and metadata", "objects", "model"),
    BuiltIn("values", "pass strings, sequences and maps in and out", "objects"),
    BuiltIn("custom-op-domain", "create, add and release a custom-op domain", "operators"),
    BuiltIn("kernel-allocator", "get, use and release an allocator inside a kernel", "operators"),
    BuiltIn("custom-op-callbacks", "infer shapes for, create, run and destroy a custom kernel", "operators"),
    BuiltIn("custom-ops", "register each library given with --custom-ops", "operators", "custom-ops"),
    BuiltIn("kernel-error-status", "a custom kernel returns an error status", "operators", on_request=True),
    BuiltIn(
        "shape-inference-error-status",
        "a custom operator's shape inference returns an error status",
        "operators",
        on_request=True,
    ),
)
_NEED_INPUTS = frozenset(
    {"session-and-run", "inference", "inference-no-arena", "io-binding", "run-async", "concurrent-runs"}
)


def catalogue() -> list[BuiltIn]:
    return list(_BUILT_IN)


def probe_function(name: str) -> Callable[..., object]:
    """Imports the function of the built-in probe with this name."""
    module = next(probe.module for probe in _BUILT_IN if probe.name == name)
    found: Callable[..., object] = getattr(
        importlib.import_module(f"{__package__}.{module}"), PREFIX + name.replace("-", "_")
    )
    return found


def plan(settings: Settings, only: Sequence[str] = ()) -> list[Probe]:
    """The probes to run, once per model where they concern one. `only` holds names or glob patterns."""
    models = per_model(settings)
    no_model = dataclasses.replace(settings, models=(), inputs=None, dims={})
    unused = dict.fromkeys(only)
    planned = []
    for probe in _BUILT_IN:
        if probe.about == "custom-ops" and not settings.custom_ops:
            continue
        variants = models if probe.about == "model" and models else [("", no_model)]
        for suffix, own in variants:
            name = probe.name + suffix
            asked = [each for each in only if each == name or fnmatchcase(probe.name, each.replace("_", "-"))]
            for each in asked:
                unused.pop(each, None)
            by_default = not probe.on_request and (probe.about is not None or not settings.models)
            if asked or (by_default and not only):
                function = PREFIX + probe.name.replace("-", "_")
                runs_model = bool(own.models) and probe.name in _NEED_INPUTS
                # A second step of warm-up is for a session's second run, which these steps never reach.
                warmup = 1 if own.models and probe.module == "sessions" else None
                module = f"{__package__}.{probe.module}"
                planned.append(Probe(name, module, function, own, runs_model, warmup))
    for pattern in unused:
        if fnmatchcase("custom-ops", pattern.replace("_", "-")):
            raise UsageError(
                "the probe custom-ops has no library to register", "name one with --custom-ops LIB"
            )
        raise UsageError(
            f"no built-in probe is named {pattern!r}", f"choose from: {', '.join(p.name for p in _BUILT_IN)}"
        )
    return planned


def per_model(settings: Settings) -> list[tuple[str, Settings]]:
    """Lists, for each model, what to add to a probe's name, and the settings with that model alone."""
    alone = {model: dataclasses.replace(settings, models=(model,)) for model in settings.models}
    if len(alone) < 2:
        return [("", own) for own in alone.values()]
    names_differ = len({model.name for model in alone}) == len(alone)
    return [(f"[{model.name if names_differ else model}]", own) for model, own in alone.items()]
