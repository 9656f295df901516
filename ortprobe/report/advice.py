"""Puts remedies into words, with the lines to paste in the caller's language.

judge/remedies.py decides which are true in a process. Tests follow each one, and see memory fall.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

from ortprobe.report.changes import MMAP_THRESHOLD, SETTINGS, TRIM, Change, together
from ortprobe.report.languages import BY_LANGUAGE, Language
from ortprobe.report.outcome import round_size
from ortprobe.report.setting_lines import has_lines, patch, to_paste, usable
from ortprobe.text import printable


class Remedy(Protocol):
    """`changes` are names of settings or of changes to code. judge/remedies.py has the rest."""

    @property
    def changes(self) -> tuple[str, ...]: ...
    @property
    def lowers(self) -> str: ...
    @property
    def bytes(self) -> int: ...


_CODE_CHANGES = {
    "smaller-input": "halve the batch or the largest inputs; each further halving saves half as much again",
    "change-node": "change the model so that this node makes less, as by fusing it or working in pieces",
    "take-turns": "let runs take turns",
    "fewer-shapes": "pad inputs to a few sizes",
    "release-output": "copy out what you need, and release each output",
    "release-session": "create one session and reuse it, or release each when done with it",
    "reuse-session": "create the session once, and reuse it for every request",
    "load-from-file": "create the session from the model's path, and not from its bytes",
    "keep-less": "keep less of what is made there, or bound it",
    "bound-managed-heap": "keep fewer objects, or bound the heap",
    "gpu-same-as-requested": 'give the GPU\'s provider the option arena_extend_strategy = "kSameAsRequested"',
    "gpu-limit": "give the GPU's provider a gpu_mem_limit, in bytes; a run that needs more then fails",
}
# Node needs no turns, since its runs never overlap; and nor does Rust, where a run borrows its session.
CODE_LINES: dict[str, dict[Language, list[str]]] = {
    "take-turns": {
        "python": ["with run_lock: outputs = session.run(None, feeds, run_options)  # one threading.Lock()"],
        "c": [
            "pthread_mutex_lock(&run_lock); /* before Run */",
            "pthread_mutex_unlock(&run_lock); /* after it */",
        ],
        "c++": ["std::lock_guard<std::mutex> turn(run_lock); // before Run"],
        "go": ["runLock.Lock(); defer runLock.Unlock() // one sync.Mutex, before Run"],
        "java": ["synchronized (session) { outputs = session.run(feeds, runOptions); }"],
        "c#": ["lock (session) outputs = session.Run(runOptions, feeds, session.OutputNames);"],
        "ruby": ["outputs = RUN_LOCK.synchronize { session.run(nil, feeds) } # one Mutex"],
    },
    "release-output": {
        "python": ["output = output[0].copy()  # a slice alone would hold the whole"],
        "c": ["api->ReleaseValue(output);"],
        "c++": ["output = Ort::Value(nullptr);"],
        "javascript": ["output.dispose();"],
    },
    "release-session": {
        "python": ["session = None"],
        "c": ["api->ReleaseSession(session);"],
        "c++": ["session = Ort::Session(nullptr);"],
        "javascript": ["await session.release();"],
    },
    "bound-managed-heap": {
        "java": ["java -Xmx512m ..."],
        "c#": ["export DOTNET_GCHeapHardLimit=0x20000000  # 512 MiB"],
    },
}
_RELEASES = {"release-output": "OrtValue", "release-session": "OrtSession"}
_LOWERED = {
    "idle": "idle memory",
    "peak": "the peak",
    "private": "private memory",
    "device-idle": "the GPU's idle memory",
    "device-peak": "the GPU's peak",
}


def word_remedies(
    remedies: Sequence[Remedy], language: Language | None, library: str | None = None
) -> list[str]:
    """A text for each remedy. Its lines to paste follow its sentence, each indented by two spaces.

    `library` is the installed package that makes the call, if the user's code does not. The settings that
    need its session then come in a last text, which in Python is one patch for them all.
    """
    language = language or "c"
    owned = [each for each in remedies if library and not all(map(_is_for_process, each.changes))]
    texts = [_remedy_text(each, language, can_paste=each not in owned) for each in remedies]
    settings = together(setting for each in owned for setting in _settings(each))
    if not (library and settings):
        return texts
    owner = f"{printable(library)} owns the session, so to keep {_names(settings)}"
    if language == "python":
        return [*texts, _with_lines(f"{owner}, patch every session", patch(settings))]
    return [*texts, _with_lines(f"{owner}, it must have these lines", _lines(settings, language))]


def _is_for_process(name: str) -> bool:
    """Whether it is a setting of malloc, which any code can make."""
    return SETTINGS.get(name) in (TRIM, MMAP_THRESHOLD)


def _settings(remedy: Remedy) -> list[Change]:
    return [SETTINGS[name] for name in remedy.changes if name in SETTINGS]


def _names(settings: Iterable[Change]) -> str:
    return ",".join(each.name for each in settings)


def _lines(settings: Iterable[Change], language: Language) -> list[str]:
    return to_paste(usable(settings, language), language)


def _with_lines(sentence: str, lines: Sequence[str]) -> str:
    return "\n  ".join([f"{sentence}:", *lines]) if lines else sentence


def _remedy_text(remedy: Remedy, language: Language, *, can_paste: bool) -> str:
    code, settings = [name for name in remedy.changes if name not in SETTINGS], _settings(remedy)
    steps = [_code_change(name, language) for name in code]
    steps += [f"try `ortprobe watch --apply {_names(settings)}`"] if settings else []
    lowered = f"{_LOWERED[remedy.lowers]} by about {round_size(remedy.bytes)}"
    sentence = f"to lower {lowered}, {', and '.join(steps)}"
    if not can_paste:
        return sentence
    lines = _lines(settings, language)
    if lacking := [each for each in settings if not has_lines(each, language)]:
        sentence += f"; your binding cannot set {_names(lacking)}"
        sentence += ", but this does as much" if lines else ""
    elif lines:
        sentence += "; to keep it"
    return _with_lines(
        sentence, [*(line for name in code for line in CODE_LINES.get(name, {}).get(language, [])), *lines]
    )


def _code_change(name: str, language: Language) -> str:
    binding = BY_LANGUAGE.get(language)
    if binding and language not in CODE_LINES.get(name, {}) and _RELEASES.get(name) in binding.releases:
        return f"{_CODE_CHANGES[name]}: {binding.releases[_RELEASES[name]].advice}"
    return _CODE_CHANGES[name]
