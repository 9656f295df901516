"""Words each cause of an account: its evidence, the user's line, and advice in the program's language."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ortprobe.report import messages
from ortprobe.report.advice import Remedy, word_remedies
from ortprobe.report.frames import Frame, is_python, package_of, place
from ortprobe.report.holdings import Holder, Model, Reason
from ortprobe.report.languages import Language, beyond_binding, language_of
from ortprobe.report.memory import LiveTensors, MemoryCause
from ortprobe.report.outcome import round_size
from ortprobe.report.state import Gap, State
from ortprobe.text import plural

_MOST_SHAPES = 3
_WATCH = "to see what adds to it, and from which line: ortprobe watch --pid PID"
_MANAGED: dict[Language | None, list[str]] = {
    "java": [
        "to see which objects fill it: jcmd PID GC.class_histogram",
        "the JVM lets its heap grow to a quarter of the memory; to bound it, start java with -Xmx or "
        "-XX:MaxRAMPercentage, and leave room for ONNX Runtime beside it",
    ],
    "c#": [
        "to see which objects fill it: dotnet-gcdump report -p PID",
        "to bound it, set DOTNET_GCHeapHardLimit (bytes, in hexadecimal), "
        "and leave room for ONNX Runtime beside it",
    ],
}
_UNRECOGNISED = "was not laid out as in any known release, or kept changing as it was read"
_GAPS: dict[Gap, str] = {
    "malloc": "{malloc} does not show which of its blocks are free, nor which are ONNX Runtime's",
    "session": f"a session is still loading, or {_UNRECOGNISED}",
    "arena": f"an arena {_UNRECOGNISED}",
    "tensors": f"a session's weights {_UNRECOGNISED}".replace("was", "were", 1),
    "provider": "what a provider's own libraries hold cannot be told from the program's memory",
    "managed-heap": "the garbage-collected heap was not found",
}
_OF_RUNS = ("larger-input", "large-tensor", "concurrent-runs", "new-shapes")


@dataclass(frozen=True)
class Process:
    """What the words need to know beside a reason. `is_traced`: it has a history, and not just a state.

    `is_attached`: that history began late.

    RSS reached `loading_peak` as a model loaded, if that was its peak. The `largest_load` says so.
    `on_device`: the reasons are about its memory on GPUs.
    """

    models: Sequence[Model] = ()
    language: Language | None = None
    is_traced: bool = True
    is_attached: bool = False
    loading_peak: int = 0
    largest_load: Reason | None = None
    on_device: bool = False


def notes(state: State) -> list[str]:
    """Says why memory could not be placed."""
    malloc = state.malloc or "this process's malloc"
    return [_GAPS[gap].format(malloc=malloc) + ", so the rest is counted as `other`" for gap in state.gaps]


def tensors_text(tensors: LiveTensors) -> str:
    """Such as "float32 [4096, 64]"."""
    return f"{tensors.element_type} {'of other shapes' if tensors.shape is None else tensors.shape}"


def worded(reason: Reason, process: Process, remedies: Sequence[Remedy], settings: list[str]) -> MemoryCause:
    example, stack = reason.example, _stack(reason.example)
    explanation = list(_explanation(reason, process))
    if reason is process.largest_load and process.loading_peak:
        explanation.append(f"while a model loaded, the process peaked at {round_size(process.loading_peak)}")
    runs = example.model and example.model.runs
    node = runs.node if runs and reason.cause in ("larger-input", "large-tensor") else None
    advice = _advice(example, process, remedies)
    return MemoryCause(
        reason.cause, reason.when, reason.bytes, explanation, advice, settings, stack, node, process.on_device
    )


def _stack(reason: Reason) -> tuple[Frame, ...]:
    """The code that is to take the advice."""
    model, holder = reason.model, reason.holder
    if holder and (holder.stack or holder.tensors or not model):
        return holder.stack
    if not model:
        return _stack(reason.formerly) if reason.formerly else ()
    if reason.cause == "outputs-kept":
        return model.past_outputs_stack or model.runs.stack
    return (reason.cause in _OF_RUNS and model.runs.stack) or model.stack


def library_of(stack: Sequence[Frame]) -> str | None:
    """The installed package that makes the call, if the user's own code does not."""
    frame = next(filter(messages.is_readable, beyond_binding(stack)), None)
    return package_of(frame.file or "") if frame else None


def _advice(reason: Reason, process: Process, remedies: Sequence[Remedy]) -> list[str]:
    if reason.cause == "managed-heap":
        return _MANAGED.get(process.language, [])
    if reason.holder and reason.holder.profiling:
        return ["create the session without profiling"]
    if reason.cause in ("application", "unknown") and not process.is_traced:
        return [_WATCH]
    stack = _stack(reason)
    return word_remedies(remedies, process.language or language_of(stack), library_of(stack))


def _at(stack: tuple[Frame, ...], word: str = " at") -> str:
    """Such as " at app.py:9, through fastembed (onnx_model.py:80)". Empty without a stack."""
    if not (own := messages.own_frame(stack)):
        return ""
    text = f"{word} {place(own)}"
    inner = next(filter(messages.is_readable, beyond_binding(stack)), own)
    if inner is not own and (library := package_of(inner.file or "")):
        return f"{text}, through {library} ({os.path.basename(inner.file or '')}:{inner.line})"
    # One helper often makes every call, and then its caller tells them apart.
    outer = stack[stack.index(own) :]
    caller = messages.own_frame(
        tuple(each for each in outer if (each.file, each.line) != (own.file, own.line))
    )
    is_helper = caller and is_python(own) and own.function != "<module>" and messages.is_users(caller)
    return f"{text} (called from {place(caller)})" if caller and is_helper else text


def _name(model: Model, process: Process) -> str:
    """A model's file name, or its whole path where another model has the same name."""
    if model.path is None:
        if model.several or model.inherited:
            return "several models" if model.several else "a model that was loaded earlier"
        return "a model that was loaded from bytes" if model.made else "no live session"
    name = os.path.basename(model.path)
    namesakes = {each.path for each in process.models if each.path and os.path.basename(each.path) == name}
    return model.path if len(namesakes) > 1 else name


def _explanation(reason: Reason, process: Process) -> Iterator[str]:
    size, verb = round_size(reason.bytes), "was" if reason.when == "peak" or reason.is_gone else "is"
    size += " on the GPU" * process.on_device
    if reason.cause == "unknown" and reason.smaller:
        names = ", ".join(f"{each.cause} {round_size(each.bytes)}" for each in reason.smaller[:_MOST_SHAPES])
        yield f"{size} is unexplained, since it lies in many small amounts: {names}"
    elif reason.is_more:
        yield f"at the peak, {size} more was {next(_evidence(reason, process))}"
    elif reason.smaller:
        yield f"{size} {verb} in {len(reason.smaller):,} smaller amounts of the kind `{reason.cause}`"
        yield "the largest: " + next(_explanation(reason.smaller[0], process))
    else:
        first, *rest = _evidence(reason, process)
        yield f"{size} {verb} {first}"
        yield from rest


def _evidence(reason: Reason, process: Process) -> Iterator[str]:
    """The first sentence follows "5 MB is"."""
    name = _name(reason.model, process) if reason.model else ""
    if reason.holder:
        yield from _of_holder(reason, reason.holder, name, process)
    elif reason.model:
        yield from _of_model(reason, reason.model, name)
    elif reason.when == "load" and reason.is_gone:
        yield "left over from loading, until malloc used it again or gave it back"
    elif reason.when == "load":
        yield "left over from loading: it has been freed, and malloc keeps it for reuse"
    else:
        yield "memory that has been freed, and that malloc keeps for reuse"
        if reason.formerly:
            yield "at the peak, " + next(_explanation(replace(reason.formerly, is_more=False), process))


def _of_model(reason: Reason, model: Model, name: str) -> Iterator[str]:
    loaded, sessions = _at(model.stack, ", loaded at"), plural(model.alive, "session")
    match reason.cause:
        case "weights":
            mapped = f", {round_size(model.mapped_weights)} of it mapped from a file"
            yield f"the weights of {name}{mapped * bool(model.mapped_weights)}{loaded}"
        case "folded-constants":
            yield f"constants that were worked out and kept as {name} was optimised{loaded}"
            yield f"the model itself has {round_size(model.load.size)}"
        case "prepacking":
            yield f"private copies of the mapped weights of {name}, prepacked for its kernels{loaded}"
        case "sessions-kept":
            yield f"the weights and graphs of {sessions} of {name}{loaded}"
        case "leak":
            yield f"leaked: {sessions} of {name}{loaded}"
        case "session-per-request":
            yield f"taken by {model.made:,} sessions of {name} that came and went{loaded}"
            yield f"up to {model.most_alive:,} were alive at once, and malloc keeps what each frees"
        case "threads":
            yield f"the thread pools of {sessions} of {name}, with {plural(model.threads, 'thread')}{loaded}"
        case "runs-in-progress":
            yield f"in use by {plural(model.runs.most_at_once, 'run')} of {name}, in progress"
        case "ort-heap":
            yield f"left in ONNX Runtime by released sessions of {name}{loaded}"
        case "outputs-kept" if not model.alive:
            yield f"free space in {_arena(model, name)}, which live outputs keep from being released"
        case "outputs-kept":
            made = _at(_stack(reason), ", made at")
            yield f"free space in {_arena(model, name)}, which grew while many outputs were kept{made}"
        case "freed-not-returned":
            yield f"free space in {_arena(model, name)}, left by loading"
        case _:
            yield from _of_runs(reason, model, name)


def _arena(model: Model, name: str) -> str:
    if model.arena_users > 1:
        return f"the arena that {model.arena_users:,} sessions share"
    return f"the {f'{model.alive:,} arenas' if model.alive > 1 else 'arena'} of {name}"


def _of_runs(reason: Reason, model: Model, name: str) -> Iterator[str]:
    runs, at = model.runs, _at(model.runs.stack, ", at")
    if runs.unfinished:
        yield f"taken by a run of {name} that had not finished{at}"
    elif not runs.count:
        needed = f"which has needed up to {round_size(runs.need)} at once beside the weights"
        yield f"free space in {_arena(model, name)}, {needed}"
    else:
        is_idle = reason.when != "peak" and model.arena_free > model.in_runs
        what = f"free space in {_arena(model, name)}, which grew" if is_idle else f"taken by runs of {name},"
        why = runs.largest_input or "the largest input"
        why = f"{runs.most_at_once:,} runs at once" if reason.cause == "concurrent-runs" else why
        yield f"{what} for {why}{at}"
    if runs.node and reason.cause != "concurrent-runs":
        which = "an ordinary run" if reason.cause == "large-tensor" else "such a run"
        share = f"{round_size(runs.node_bytes)} of it {messages.in_node(runs.node)}"
        yield f"{which} needs {round_size(runs.node_need)}, and takes {share}"
    if runs.has_shrunk and reason.when != "peak":
        yield "shrinkage has been used on it, and has left this"


def _of_holder(reason: Reason, holder: Holder, name: str, process: Process) -> Iterator[str]:
    at, model = _at(holder.stack), reason.model
    of_model = name and f" of {name}"
    by = f" by {holder.library}" if holder.library and f"through {holder.library} " not in at else ""
    match reason.cause:
        case "leak":
            what = messages.amount(holder.resource, holder.count, None)
            yield f"leaked: {what}{_at(holder.stack, ' from')}"
        case "outputs-kept" if holder.tensors and model:
            yield from _of_tensors(holder.tensors, model, name)
        case "outputs-kept":
            what = messages.amount(holder.resource, holder.count, None) if holder.count else "outputs"
            fate = "leaves to the garbage collector" if holder.finalized else "keeps"
            yield f"held by {what}{of_model} that the program {fate}{_at(holder.stack, ', made at')}"
        case "new-shapes" if model and model.runs.count:
            are_patterns = model.runs.has_patterns and not (holder.in_kernel or holder.library)
            what = (
                "the memory patterns" if are_patterns else f"the caches of {holder.library or 'the kernels'}"
            )
            shapes = f"{model.runs.distinct_shapes:,} distinct input shapes"
            yield f"{what} of {name}, for {shapes}{_at(holder.stack, ', at')}"
        case "new-shapes":
            yield f"the memory patterns of {name}, which keeps one for each input shape that it has seen"
        case "model-bytes":
            yield f"a model's bytes, which are kept beside its session{_at(holder.stack, ', read at')}"
        case "ort-heap" if holder.profiling:
            yield f"the profile of {name}, which grows with each run while profiling is on"
        case "ort-heap" if process.on_device:
            yield f"what {holder.library or 'ONNX Runtime'} has taken outside any arena"
        case "ort-heap":
            whose, taken = holder.library or "ONNX Runtime", _at(holder.stack, ", taken at")
            yield f"the heap of {whose}: graphs, caches and statics{of_model}{taken}"
        case "application":
            yield _of_application(reason, holder, f"{by}{at}", process)
        case "shared-memory" if at:
            yield f"shared memory, mapped{by}{at}"
        case "shared-memory":
            yield "shared memory, such as anonymous shared mappings and files in /dev/shm"
        case "managed-heap":
            yield f"the garbage-collected heap of {'the JVM' if process.language == 'java' else '.NET'}"
        case "files":
            yield "code and other mapped files, which processes share and Linux can drop"
        case _:
            yield "unexplained: it could not be placed"


def _of_tensors(groups: Sequence[LiveTensors], model: Model, name: str) -> Iterator[str]:
    source = f"the {model.arena_users:,} sessions that share an arena" if model.arena_users > 1 else name
    live = plural(sum(group.count for group in groups), "live tensor")
    if len(groups) == 1:
        yield f"in {live}, {tensors_text(groups[0])}, from {source}"
        return
    yield f"in {live} from {source}"
    largest = (f"{group.count:,} of {tensors_text(group)}" for group in groups[:_MOST_SHAPES])
    yield f"the largest groups are {', '.join(largest)}"


def _of_application(reason: Reason, holder: Holder, where: str, process: Process) -> str:
    """Only a block that was seen as it was allocated is known not to be ORT's."""
    if holder.by_binding:
        return f"what ONNX Runtime's binding has allocated on the program's heap, in calls{_at(holder.stack)}"
    if holder.once:
        return f"taken by an import{where}"
    if holder.place and where:
        return f"the program's own, and not ORT's: allocated{where}"
    if not process.is_traced:
        return "held by no session or tensor: it is the program's own, its interpreter's, or leaked"
    if process.is_attached:
        return "held by no session or tensor: it is from before the attach, or was taken in small amounts"
    when = " by the time that the first session was ready" if reason.when == "load" else ""
    return f"memory that was taken{when} by an allocator that ortprobe does not follow, or in small amounts"
