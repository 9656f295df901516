"""The causes that follow from a process's state."""

import pytest

from ortprobe.measure.inspection import inspected, memory_of
from ortprobe.report.data import Report
from ortprobe.report.memory import PARTS, LiveTensors
from ortprobe.report.state import Arena, Session, State

MB = 10**6


def reasons(state):
    return memory_of(state).causes


def state(*sessions, **parts):
    amounts = dict.fromkeys(PARTS, 0) | {name.replace("_", "-"): size for name, size in parts.items()}
    return State(amounts, amounts, list(sessions))


@pytest.mark.parametrize(
    ("application", "files", "notable"),
    [(8 * MB, 0, True), (8 * MB - 1, 0, False), (20 * MB, 980 * MB, True), (20 * MB, 981 * MB, False)],
)
def test_a_cause_has_8_mb_and_a_fiftieth_of_the_process(application, files, notable):
    assert bool(reasons(state(application=application, files=files))) == notable


@pytest.mark.parametrize(
    ("arena", "cause", "when", "setting"),
    [
        (Arena(free=100 * MB, shrinkable=50 * MB, peak=100 * MB), "larger-input", "growth", "shrinkage"),
        (Arena(free=100 * MB, shrinkable=49 * MB, peak=100 * MB), "larger-input", "growth", "no-arena"),
        (Arena(free=100 * MB, shrinkable=100 * MB, shrinkages=1), "larger-input", "growth", "no-arena"),
        (Arena(free=100 * MB, weights=90 * MB, peak=139 * MB), "freed-not-returned", "load", "no-arena"),
        (Arena(free=100 * MB, weights=90 * MB, peak=140 * MB), "larger-input", "growth", "no-arena"),
    ],
)
def test_free_space_in_an_arena(arena, cause, when, setting):
    (found,) = reasons(state(Session(path="m.onnx", arenas=[arena])))
    assert (found.cause, found.when, found.bytes, found.settings[0]) == (cause, when, 100 * MB, setting)


def test_sessions_are_kept_only_if_their_model_is_the_same():
    def causes(*paths):
        return memory_of(state(*(Session(path=path, weights=50 * MB) for path in paths))).causes

    assert [(each.cause, each.bytes) for each in causes("a/m.onnx", "a/m.onnx")] == [
        ("sessions-kept", 100 * MB)
    ]
    assert [each.explanation for each in causes("a/m.onnx", "b/m.onnx")] == [
        ["50 MB is the weights of a/m.onnx"],
        ["50 MB is the weights of b/m.onnx"],
    ]


def test_a_models_name_stays_text_and_the_report_loads_again(tmp_path):
    tensors = [LiveTensors("float32", [2], 1, 8), LiveTensors("int8", None, 2, 4)]
    session = Session(path="<b>\x1b[2J.onnx", weights=50 * MB, tensors=tensors)
    report = Report(
        [inspected(state(session, weights=50 * MB), ["/bin/python", "-m", "app", "--key", "k"], 7)]
    )
    memory = report.results[0].memory
    assert report.results[0].name == "python app" and report.verdict != "clean"
    assert "\x1b" not in f"{memory} {report}" and "<b>\\x1b[2J.onnx" in repr(memory)
    for html in (memory._repr_html_(), report._repr_html_()):
        assert "<b>" not in html and "&lt;b&gt;" in html
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == report
