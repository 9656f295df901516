"""What to do about a finding, in words that are made from its facts."""

from __future__ import annotations

from dataclasses import replace

from ortprobe.report.data import NOT_HANDLES, Finding
from ortprobe.report.frames import place
from ortprobe.report.languages import BY_LANGUAGE, beyond_binding

_BY_KIND = {
    "double-release": (
        "remove this release, or set the pointer to NULL after the first; it was not passed on to ORT"
    ),
    "wrong-release": "this call releases another type; it was not passed on to ORT",
    "borrowed-release": "ORT still owns this pointer, so remove the release; it was not passed on to ORT",
    "use-after-release": "release it after its last use",
    "release-order": "release it after the handles that depend on it",
    "mismatched-free": "memory must go back through the partner of the function that allocated it",
}
_PYTHON_OBJECTS = {
    "InferenceSession": "whole sessions pile up: drop the references to each, or reuse one",
    "IOBinding": "each binding keeps its inputs and outputs: drop the references to it, or reuse one",
    "OrtValue": "drop the references to each value once it is no longer needed",
    "output-array": "an array or any view of it keeps ORT's whole buffer: drop it, or copy what you need",
}
# A name in braces is one of the finding's fields, or one of those that `_names` adds.
BY_DIAGNOSIS = {
    "harmless-order": (
        "the header wants it to outlive the handles that depend on it, though this order is known to work"
    ),
    "borrowed": "it was only borrowed, and went with the handle that it came from; keep that one for longer",
    "made-once": "made once and kept, as caches and statics are; it does not grow",
    "python-object": "{python_advice}",
    "returned-by-callback": (
        "a callback returned this {noun} to ORT, which did not free it; the callback is right, so try a "
        "newer ORT"
    ),
    "header-copies-block": (
        "the fault is in {binding.name}, which copies this block and never frees it; "
        "call the function's Allocated form, if it has one"
    ),
    "binding-never-releases": (
        "the fault is in {binding.name}, which should call {release_with}; "
        "try another version, or report it upstream"
    ),
    "binding-loses-default": (
        "the fault is in {binding.name}, which makes these when it is given none and never releases them; "
        "pass your own, and {release.advice}"
    ),
    "binding-lacks-method": (
        "the fault is in {binding.name}, which has no {release.method} method in this build, "
        "so only the garbage collector releases it; try a newer version"
    ),
    "not-released-in-binding": "in {binding.title}, {release.advice}",
    "may-be-garbage": (
        "the garbage collector releases these, and they may only be waiting for it; a normal exit would tell"
    ),
    "piled-up": "they pile up as the work repeats; release each when done with it, or reuse one",
    "extra-reference": (
        "every CreateEnv call adds a reference to the one environment, and needs a ReleaseEnv of its own"
    ),
    "status": "a status that is not NULL belongs to the caller",
    "getter-allocates": "despite its name, {created_by} makes a new allocator on every call",
    "thread-not-joined": "a thread stays until it has ended, and has been joined or detached",
    "exception-pool": (
        "a static libstdc++ loses its exception pool each time it is loaded; "
        "link it dynamically, or keep it loaded"
    ),
    "arena-buffers": (
        "these stay in use in a session's arena: their values are kept, or a kernel never frees them"
    ),
    "outlives-sessions": (
        "released sessions leave this behind until the last session goes; let them all go from time to time"
    ),
    "profiling": "profiling is on, and keeps events from every run; call {end_profiling}, or leave it off",
    "profiling-ended": (
        "ORT goes on recording after profiling has ended; make a new session without profiling"
    ),
    "timing-per-shape": (
        "the session has seen {distinct_shapes:,} input shapes, and keeps a timing for each batch size, "
        "which it drops from time to time"
    ),
    "pattern-per-shape": (
        "the session has seen {distinct_shapes:,} input shapes, and keeps a memory pattern for each; "
        "{disable_patterns}"
    ),
    "inside-runtime": (
        "this is inside ORT, and no call of yours frees it; try another build, or report it upstream"
    ),
    "outside-runtime": "this comes from {owner}, not from ORT",
}


def _names(finding: Finding) -> dict[str, object]:
    """The words that depend on the caller's language or on the resource."""
    binding, resource = BY_LANGUAGE.get(finding.language), finding.resource or ""
    in_package = (finding.during or "").startswith("InferenceSession.")
    return {
        "binding": binding,
        "release": binding and binding.releases.get(resource),
        "python_advice": _PYTHON_OBJECTS.get(resource),
        "noun": "status" if resource == "OrtStatus" else "object",
        "end_profiling": "end_profiling()" if in_package else "SessionEndProfiling",
        "disable_patterns": "set options.enable_mem_pattern = False"
        if in_package
        else "call DisableMemPattern",
    }


def _has_users_line(finding: Finding) -> bool:
    """Lines of C and of assembly are those of a binding's glue."""
    frames = beyond_binding(finding.stack)
    return any(frame.line and not (frame.file or "").endswith((".c", ".h", ".s")) for frame in frames)


def with_hint(finding: Finding) -> Finding:
    """The finding with its `hint` filled in."""
    template = BY_DIAGNOSIS.get(finding.diagnosis or "")
    hint = template.format(**vars(finding), **_names(finding)) if template else _BY_KIND.get(finding.kind)
    if finding.also_at:
        places = ", ".join(sorted(map(place, finding.also_at)))
        others = f"references are interchangeable, and others were taken at {places}"
        hint = f"{hint}; {others}" if hint else others
    binding = BY_LANGUAGE.get(finding.language)
    from_call = finding.kind != "retained" and (finding.during or finding.resource not in NOT_HANDLES)
    if binding and binding.without_lines and from_call and not _has_users_line(finding):
        hint = "\n".join(filter(None, [hint, f"no line of yours is known: {binding.without_lines}"]))
    return replace(finding, hint=hint)
