"""The checks of the user's files that need no runtime, so that a mistake costs no child process."""

from __future__ import annotations

import os
from pathlib import Path

from ortprobe.api.search import check_op_library
from ortprobe.errors import UsageError
from ortprobe.inputs.files import check_file, check_inputs_file
from ortprobe.inputs.onnx.reader import external_data
from ortprobe.probes.settings import Settings
from ortprobe.system.library_check import check_shared_library


def validate(settings: Settings) -> None:
    for model in settings.models:
        check_file(model, "model")
        _check_external_data(model)
    for library in settings.custom_ops:
        check_op_library(library)
    if settings.provider_library:
        check_shared_library(settings.provider_library, "provider library")
    if settings.inputs:
        check_inputs_file(settings.inputs)
    if not settings.models and (settings.inputs or settings.dims):
        flag = "--inputs" if settings.inputs else "--dim"
        raise UsageError(f"{flag} describes a model's inputs, and no model is named", "add the model's path")
    if settings.provider_options and not (settings.provider or settings.provider_library):
        raise UsageError("--provider-option has no provider to go to", "name one with --provider")


def _check_external_data(model: Path) -> None:
    """Old runtimes map a file that is too short, and die of SIGBUS when they read it."""
    for name, needed in external_data(model):
        file = model.parent / name
        if not os.path.isfile(file):
            raise UsageError(
                f"the external data of model {model} is missing: there is no file {file}",
                "keep the weights file beside the model, under that name",
            )
        if (size := file.stat().st_size) < needed:
            check_file(file, "external data file")
            raise UsageError(
                f"external data file {file} is truncated: it has {size:,} bytes and needs {needed:,}",
                "download or copy it again",
            )
