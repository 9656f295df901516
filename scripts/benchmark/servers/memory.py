"""From a seed to a program with one to three causes of known size, and the score of its account."""

from __future__ import annotations

import json
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from ..bench import ORTPROBE, BenchmarkError, _support, progress

_PROGRAM = Path(__file__).resolve().parent / "programs" / "holder.py"
ENDINGS = ("return", "SIGTERM", "_exit")
# A cause is right if its size is this near to the truth.
TOLERANCE = 0.2
_SMALLEST, _LARGEST = 30_000_000, 100_000_000
_FLOAT = 4


@dataclass(frozen=True)
class Part:
    """`function`, of holder.py, takes `bytes` for `cause`. `model` is a call in memory_models.py."""

    cause: str
    bytes: int
    function: str
    count: int
    size: int
    model: tuple[Any, ...] = ("negate",)
    is_mapped: bool = False

    def __str__(self) -> str:
        return f"{self.cause} of {self.bytes / 1e6:.0f} MB by {self.function}({self.count}, {self.size})"


def _larger_input(rng: Random, size: int, function: str = "large_request") -> Part:
    length = rng.randrange(300, 900)
    batch = size // (length * length * _FLOAT)
    return Part("larger-input", batch * length * length * _FLOAT, function, batch, length, ("attention",))


def _large_tensor(rng: Random, size: int) -> Part:
    """It runs once. A second run may or may not fit where the first was, so its size would not be known."""
    return Part("large-tensor", size, "large_node", 1, size // (6400 * _FLOAT), ("spread",))


def _outputs(rng: Random, size: int) -> Part:
    rows = rng.choice([64, 500, 4096, 20_000])
    count = size // (rows * 64 * _FLOAT)
    return Part("outputs-kept", count * rows * 64 * _FLOAT, "outputs", count, rows)


def _sessions(rng: Random, size: int) -> Part:
    count, width = rng.randint(4, 16), rng.choice([256, 320, 384])
    layers = size // (count * width * width * _FLOAT)
    weights = count * layers * width * width * _FLOAT
    return Part("sessions-kept", weights, "sessions", count, width, ("layers", layers, width))


def _of_weights(cause: str, function: str, model: str) -> Callable[[Random, int], Part]:
    def part(rng: Random, size: int) -> Part:
        width = rng.choice([512, 768, 1024])
        layers = size // (width * width * _FLOAT)
        weights = layers * width * width * _FLOAT
        return Part(cause, weights, function, 1, width, (model, layers, width), cause == "prepacking")

    return part


def _application(rng: Random, size: int) -> Part:
    function, each = rng.choice(["arrays", "strings"]), rng.choice([300, 5000, 90_000, 2_000_000])
    # An array's header, or a string's, with its place in the list.
    whole = each + (152 if function == "arrays" else 64)
    return Part("application", size // whole * whole, function, size // whole, each)


def _shared(rng: Random, size: int) -> Part:
    each = rng.choice([1 << 16, 1 << 20, 1 << 22])
    return Part("shared-memory", size // each * each, "shared", size // each, each)


def _holes(rng: Random, size: int) -> Part:
    each = rng.choice([2000, 20_000, 100_000])
    return Part("freed-not-returned", size, "holes", size // each, each)


_LASTING = (
    _larger_input,
    _large_tensor,
    _outputs,
    _sessions,
    _of_weights("folded-constants", "loaded", "folding"),
    _of_weights("prepacking", "loaded", "layers"),
    _of_weights("model-bytes", "from_bytes", "layers"),
    _application,
    _shared,
)
# These come last. Later parts would fill the holes, or rise above the peak.
_LAST: tuple[Callable[[Random, int], Part], ...] = (
    _holes,
    lambda rng, size: _larger_input(rng, size, "large_request_with_shrinkage"),
)


def draw(seed: int) -> list[Part]:
    rng = Random(seed)
    makers = rng.sample(_LASTING, rng.randint(1, 3))
    if rng.random() < 0.25:
        makers[-1] = rng.choice(_LAST)
    return [make(rng, rng.randrange(_SMALLEST, _LARGEST)) for make in makers]


def mistakes(parts: Sequence[Part], causes: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Loading also takes weights and leaves freed memory, which no part has planted, and which are true."""
    truth: Counter[str] = Counter()
    found: Counter[str] = Counter()
    for part in parts:
        truth[part.cause] += part.bytes
    for cause in causes:
        if not (cause["when"] == "load" and cause["cause"] in ("weights", "freed-not-returned")):
            found[cause["cause"]] += cause["bytes"]
    for name in truth | found:
        if abs(found[name] - truth[name]) > TOLERANCE * truth[name]:
            yield f"{name} has {found[name] / 1e6:.0f} MB, and should have {truth[name] / 1e6:.0f} MB"


def run_seed(seed: int, folder: Path, ortprobe: Sequence[str] = ORTPROBE) -> list[str]:
    """Returns the mistakes. The seed's folder keeps `report.json` and `stderr`."""
    parts, models, folder = draw(seed), _support("memory_models"), folder / f"{seed}-memory"
    folder.mkdir(parents=True)
    (folder / "first.onnx").write_bytes(models.negate())
    for index, part in enumerate(parts):
        name, *arguments = part.model
        path, model = folder / f"{index}.onnx", getattr(models, name)(*arguments)
        if part.is_mapped:
            models.save_mapped(model, path)
        else:
            path.write_bytes(model)
    calls = [(part.function, f"{index}.onnx", part.count, part.size) for index, part in enumerate(parts)]
    (folder / "parts.json").write_text(json.dumps(calls))
    program = [sys.executable, str(_PROGRAM), ENDINGS[seed % len(ENDINGS)]]
    with (folder / "stderr").open("wb") as stderr:
        subprocess.run(
            [*ortprobe, "watch", "--json", "report.json", "--", *program], cwd=folder, stderr=stderr
        )
    for path in (*folder.glob("*.onnx"), *folder.glob("*.bin")):
        path.unlink()
    try:
        causes = json.loads((folder / "report.json").read_text())["results"][0]["memory"]["causes"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        said = (folder / "stderr").read_text(errors="replace")[-2000:]
        raise BenchmarkError(f"seed {seed} left no account ({error!r}):\n{said}") from None
    return list(mistakes(parts, causes))


def section(folder: Path, seeds: Sequence[int], ortprobe: Sequence[str] = ORTPROBE, jobs: int = 1) -> str:
    def run_one(seed: int) -> list[str]:
        wrong = run_seed(seed, folder, ortprobe)
        progress(f"memory {seed}{': ' + '; '.join(wrong) if wrong else ''}")
        return wrong

    with ThreadPoolExecutor(jobs) as pool:
        wrong = {seed: found for seed, found in zip(seeds, pool.map(run_one, seeds), strict=True) if found}
    summary = (
        f"Seeds {seeds[0]} to {seeds[-1]}: {len(seeds) - len(wrong)} of {len(seeds)} have each cause "
        f"within {TOLERANCE:.0%}, and no false one."
    )
    lines = [
        f"- Wrong: seed {seed} ({'; '.join(map(str, draw(seed)))}): {'; '.join(found)}"
        for seed, found in wrong.items()
    ]
    return "\n\n".join(filter(None, ["## Causes of memory", summary, "\n".join(lines)]))
