"""What the bug report asks a runtime, in a child process. This module must not import `onnx`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ortprobe.api.providers import available_providers, provider_key
from ortprobe.inputs.types import ValueInfo, element_type
from ortprobe.probes.fixture import Subject, environment
from ortprobe.probes.settings import Settings
from ortprobe.runtime import Runtime, load


def call(job: Callable[..., object], library: str, *arguments: object) -> object:
    """Loads a runtime, and calls one of the functions below with it."""
    return job(load(library), *arguments)


def inputs_and_outputs(ort: Runtime, settings: Settings) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The feeds that the probes use, and the names of the outputs."""
    model = Subject(ort, settings, settings.models[0])
    with environment(ort, settings), model.session() as session:
        feeds = model.feeds(session)
        typed = {info.name: _typed(feeds.get(info.name), info) for info in session.inputs}
        return typed, tuple(info.name for info in session.outputs)


def _typed(value: Any, info: ValueInfo) -> Any:
    """Gives the numbers in a map their element type, which plain Python numbers lack."""
    if isinstance(value, list) and info.item:
        return [_typed(part, info.item) for part in value]
    if isinstance(value, dict):
        items = np.array(list(value.values()), element_type(info.innermost().element_type).dtype)
        return dict(zip(value, items, strict=True))
    return value


def output_values(ort: Runtime, settings: Settings) -> dict[str, Any]:
    """Runs the model once, and gives its outputs by name."""
    model = Subject(ort, settings, settings.models[0])
    with environment(ort, settings), model.session(arena=False) as session:
        values = session.run(model.feeds(session))
        return {info.name: _typed(value, info) for info, value in zip(session.outputs, values, strict=True)}


def save_optimised(ort: Runtime, settings: Settings, level: int, path: Path, external: bool) -> Path:
    """Saves the graph that the runtime executes, as ONNX. `external` lets it be larger than 2 GB."""
    model = Subject(ort, settings, settings.models[0])
    config = {**(model.keywords["config"] or {}), "session.save_model_format": "ONNX"}
    if external:
        config["session.optimized_model_external_initializers_file_name"] = f"{path.name}.data"

    def configure(options: Any) -> None:
        ort.api.SetSessionGraphOptimizationLevel(options, level)
        ort.api.SetOptimizedModelFilePath(options, path)

    with environment(ort, settings):
        model.session(config=config, configure=configure).close()
    return path


def provider_name(ort: Runtime, name: str) -> str | None:
    """The runtime's own spelling of a provider's name."""
    return next((each for each in available_providers(ort) if provider_key(each) == provider_key(name)), None)
