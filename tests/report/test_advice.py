"""The words of a remedy, and that memory falls when a bare program pastes its lines."""

import io
import sys
from textwrap import dedent
from typing import get_args

import pytest
from support import build, pasting
from support.watching import run_bare

from ortprobe.judge import remedies
from ortprobe.judge.remedies import Remedy
from ortprobe.report import messages
from ortprobe.report.advice import CODE_LINES, word_remedies
from ortprobe.report.changes import SETTINGS
from ortprobe.report.formats.lines import indented
from ortprobe.report.formats.screen import Screen
from ortprobe.report.frames import Frame
from ortprobe.report.holdings import Model, Reason
from ortprobe.report.languages import Language
from ortprobe.report.setting_lines import Line, lines_of, usable

SHRINK = Remedy(("shrinkage",), "idle", 170_000_000)


def test_a_remedy_says_what_it_lowers_and_by_how_much():
    idle, peak = word_remedies([SHRINK, Remedy(("smaller-input",), "peak", 2_000_000_000)], "go")
    assert idle.startswith("to lower idle memory by about 170 MB, try `ortprobe watch --apply shrinkage`")
    assert 'runOptions.AddRunConfigEntry("memory.enable_memory_arena_shrinkage", "cpu:0")' in idle
    assert peak.startswith("to lower the peak by about 2 GB, ")


@pytest.mark.parametrize("language", get_args(Language))
def test_every_remedy_has_words_and_every_setting_lines(language):
    for name in get_args(remedies.CodeChange):
        assert word_remedies([Remedy((name,), "peak", 1)], language)
    for name in get_args(remedies.Setting):
        (text,) = word_remedies([Remedy((name,), "peak", 1)], language)
        assert "\n" in text or "cannot set" in text
        assert ("api->" in text) <= (language == "c")


def test_only_python_is_promised_a_lower_peak_without_folding():
    def lowered(file):
        model = Model("key", stack=(Frame(function="load", file=file, line=1),))
        return [each.lowers for each in remedies.remedies(Reason("folded-constants", "load", 10**8, model))]

    assert (lowered("app.py"), lowered("app.c")) == (["peak"], ["idle"])


def test_a_line_to_paste_is_never_wrapped():
    output = io.StringIO()
    screen = Screen(output)
    screen.width = 40
    (text,) = word_remedies([SHRINK], "python")
    screen.show(indented([messages.Line("fix", text)]))
    assert text.splitlines()[-1] in output.getvalue() and text.splitlines()[0] not in output.getvalue()


def test_one_entry_shrinks_the_arenas_of_both_devices():
    (text,) = word_remedies([Remedy(("shrinkage", "gpu-shrinkage"), "device-idle", 1)], "python")
    assert text.count("add_run_config_entry") == 1 and '"cpu:0;gpu:0"' in text


def setting_lines(names, language):
    settings = usable(map(SETTINGS.get, names.split(",")), language)
    lines = tuple(line for each in settings for line in lines_of(each, language))
    (text,) = word_remedies([Remedy(tuple(names.split(",")), "idle", 1)], language)
    assert lines and all(f"\n  {line.code}" in text for line in lines)
    return lines


def in_languages(*rows):
    return [
        pytest.param(cause, names, language, marks=pasting.marks(language))
        for cause, names, languages in rows
        for language in languages.split()
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cause", "names", "language"),
    in_languages(
        ("larger-input", "shrinkage", "python c c++ javascript"),
        # Every other function of each binding, in one build of its program.
        ("larger-input", "shrinkage,no-patterns,no-prepacking,one-thread,trim", "java c#"),
        ("larger-input", "no-arena,mmap-threshold,no-prepacking,one-thread,one-heap", "python c c++"),
        ("concurrent-runs", "shrinkage,mmap-threshold", "python c"),
        ("new-shapes", "no-patterns", "python c c++ javascript"),
        ("freed-not-returned", "trim", "python c c++ javascript"),
    ),
)
def test_pasting_a_setting_halves_the_growth(cause, names, language):
    ignored = pasting.growth(language, cause)
    assert ignored > 12e6
    assert pasting.growth(language, cause, setting_lines(names, language)) < ignored / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "language", [pytest.param(x, marks=pasting.marks(x)) for x in ("python", "c", "c++")]
)
def test_the_shared_arena_is_used_in_place_of_the_sessions_own(language):
    lines = setting_lines("no-arena,mmap-threshold,same-as-requested", language)
    assert pasting.growth(language, "larger-input", lines) > 25e6


PLACES = {"take-turns": ["run"], "release-output": ["output"], "release-session": ["session"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cause", "name", "language"),
    in_languages(
        ("concurrent-runs", "take-turns", "python c c++"),
        ("outputs-kept", "release-output", "python c c++ javascript"),
        ("sessions-kept", "release-session", "python c c++ javascript"),
    ),
)
def test_pasting_a_change_of_code_halves_the_growth(cause, name, language):
    places = ["before-run", "after-run"] if name == "take-turns" and language != "python" else PLACES[name]
    lines = tuple(map(Line, places, CODE_LINES[name][language]))
    assert pasting.growth(language, cause, lines) < pasting.growth(language, cause) / 2


def patch_for(*names):
    *_, text = word_remedies([Remedy(names, "idle", 1)], "python", "fastembed")
    sentence, _, code = text.partition("\n")
    assert sentence.startswith("fastembed owns the session")
    return dedent(code)


@pytest.mark.slow
def test_the_patch_gives_memory_back_and_is_safe_for_every_session():
    patch = patch_for("shrinkage", "no-patterns", "trim")
    lines = (Line("start", patch), Line("run-options", "run_options = None"))
    assert pasting.growth("python", "larger-input", lines) < pasting.growth("python", "larger-input") / 2

    program = build.FIXTURES / "settings" / "awkward.py"
    patched = f"{patch_for('shrinkage', 'trim')}\nexec(open({str(program)!r}).read())"
    assert run_bare(sys.executable, "-c", patched, "run-options") == run_bare(
        sys.executable, program, "run-options"
    )
