"""The built-in probes whose work `reproduce.c` can repeat."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    """`set_up` and `step` name parts in program/parts/steps.c.in. `words` say what one step is."""

    set_up: str
    step: str
    words: str
    arena: bool = False

    @property
    def runs(self) -> bool:
        return self.set_up.endswith("inputs")


_ONE_SESSION = "with-session-and-inputs"

# The simplest first: where several probes have a finding, the first of them is used.
WORK = {
    "custom-ops": Work(
        "with-nothing",
        "step-options",
        "creates session options, registers the operators and releases the options",
        True,
    ),
    "inference-no-arena": Work(_ONE_SESSION, "step-run", "calls Run on one session"),
    "inference": Work(_ONE_SESSION, "step-run", "calls Run on one session", True),
    "session": Work("with-nothing", "step-session", "creates a session and releases it", True),
    "session-and-run": Work(
        "with-inputs", "step-session-and-run", "creates a session, runs it once and releases it"
    ),
    "session-from-memory": Work(
        "with-nothing", "step-session-from-memory", "creates a session from bytes and releases it", True
    ),
    "overlapping-sessions": Work(
        "with-session", "step-session", "creates and releases a session while another lives", True
    ),
    "io-binding": Work(_ONE_SESSION, "step-io-binding", "binds, runs and fetches through an IoBinding"),
    "failing-run": Work(
        _ONE_SESSION, "step-failing-run", "makes one run that is refused and one that is terminated"
    ),
    "run-async": Work(_ONE_SESSION, "step-run-async", "calls RunAsync on one session"),
    "concurrent-runs": Work(
        _ONE_SESSION, "step-concurrent-runs", "runs one session from two threads at once"
    ),
    "metadata": Work(
        "with-session", "step-metadata", "asks a session for its names, types and metadata", True
    ),
}
