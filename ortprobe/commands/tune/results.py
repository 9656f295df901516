"""What `tune` measured. Memory is in resident bytes, and time in seconds."""

from __future__ import annotations

from dataclasses import dataclass

from ortprobe.commands.tune.settings import Setting
from ortprobe.report.data import RuntimeInfo


@dataclass(frozen=True)
class Range:
    """The sizes that a dimension takes. Several `names` always have the same size."""

    names: tuple[str, ...]
    sizes: range

    def __str__(self) -> str:
        low, high, step = self.sizes[0], self.sizes[-1], self.sizes.step
        sizes = f"{low}..{high}" + (f":{step}" if step > 1 else "") if high > low else str(low)
        return f"{','.join(self.names)}={sizes}"


@dataclass(frozen=True)
class Measurement:
    """`outputs_agree` compares with the default's outputs. It is None if those vary from run to run."""

    setting: Setting
    peak_rss: int
    idle_rss: int
    latency: float
    loaded_rss: int = 0
    outputs_agree: bool | None = True


@dataclass(frozen=True)
class Tuning:
    """The first of `measurements` is the default's. `failed` has why each other setting has none."""

    model: str
    runtime: RuntimeInfo
    ranges: list[Range]
    shapes: list[dict[str, int]]
    concurrency: int
    rounds: int
    measurements: list[Measurement]
    failed: dict[str, str]
    notes: list[str]
