"""What the command line tells a probe."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path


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
