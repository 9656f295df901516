"""What the command line tells a probe, and the checks of it that need no runtime."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ortprobe.api.search import check_op_library
from ortprobe.errors import UsageError
from ortprobe.inputs.files import check_external_data, check_file, check_inputs_file
from ortprobe.system.library_check import check_shared_library

INPUTS_REMEDY = "set its dimensions with --dim NAME=N, or give real inputs with --inputs FILE.npz"


@dataclass(frozen=True)
class Settings:
    """The second parameter of a probe. Each field but `values` comes from the flag of that name.

    `check` adds the sizes that its search finds to `dims`. `values` has the inputs to fill with one value.
    """

    models: tuple[Path, ...] = ()
    custom_ops: tuple[Path, ...] = ()
    provider: str | None = None
    provider_library: Path | None = None
    provider_options: dict[str, str] = field(default_factory=dict)
    inputs: Path | None = None
    dims: dict[str, int] = field(default_factory=dict)
    values: dict[str, int] = field(default_factory=dict)

    @property
    def libraries(self) -> list[Path]:
        """The user's libraries: those of custom operators, then the provider's."""
        return [*self.custom_ops, *filter(None, [self.provider_library])]


def validate(settings: Settings) -> None:
    """Refuses bad files and flags now, so that a mistake costs no child process."""
    for model in settings.models:
        check_file(model, "model")
        check_external_data(model)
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
