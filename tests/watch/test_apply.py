"""`watch --apply`: the settings take effect in an unmodified program, and change nothing that it can see."""

import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import build, downloads, models, pasting
from support.cli import run_ortprobe
from support.watching import assert_clean, linked, place

from ortprobe.commands import main

AWKWARD = build.FIXTURES / "settings" / "awkward"
CASES = ["run-options", "loading", "asynchronous"]
ALL = "shrinkage,no-patterns,no-prepacking,no-folding,one-thread,no-model-bytes,trim"


def needs_folding():
    """The CPU provider has no Tan for doubles, but folding removes the branch that has one."""

    def branch(*nodes):
        return helper.make_graph(nodes, "branch", [], [models.tensor(nodes[-1].output[0], None)])

    node = helper.make_node
    never = branch(
        node("Cast", ["x"], ["wide"], to=TensorProto.DOUBLE),
        node("Tan", ["wide"], ["tangent"]),
        node("Cast", ["tangent"], ["narrow"], to=TensorProto.FLOAT),
    )
    choice = node("If", ["no"], ["y"], then_branch=never, else_branch=branch(node("Neg", ["x"], ["minus"])))
    no = numpy_helper.from_array(np.array(False), "no")
    return models.serialize([choice], [models.tensor("x", [1, 64])], [models.tensor("y", None)], [no])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("apply")
    models.save(models.matmul(), folder / "matmul.onnx")
    models.save(needs_folding(), folder / "needs-folding.onnx")
    weights = numpy_helper.from_array(np.ones((64, 8192), "f"), "w")
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    large = models.serialize([node], [models.tensor("x", [1, 64])], [models.tensor("y", None)], [weights])
    models.save(large, folder / "large.onnx")
    return folder


def notes_if_as_bare(folder, *command, names=ALL):
    bare = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    done = run_ortprobe("watch", "--apply", names, "--", *command, cwd=folder)
    assert done.stdout == bare.stdout
    assert_clean(done)
    return {note.split()[1]: note for note in done.report["notes"] if note.startswith("--apply")}


@pytest.mark.parametrize("language", ["c", pytest.param("python", marks=pytest.mark.slow)])
def test_awkward_calls_end_as_they_do_bare_and_misfits_are_counted(folder, language):
    if language == "c":
        notes = notes_if_as_bare(folder, linked("../settings/awkward.c"), *CASES)
    else:
        notes = notes_if_as_bare(folder, sys.executable, f"{AWKWARD}.py", *CASES, "other-runs")
        assert "changed 2 sessions" in notes["no-model-bytes"]
    assert list(notes) == ALL.split(",")
    assert "skipped" in notes["shrinkage"] and "changed 0" not in notes["shrinkage"]
    assert "skipped 1 session" in notes["no-folding"]


@pytest.mark.downloads
def test_an_old_runtime_skips_what_it_lacks(folder):
    program = linked("../settings/awkward.c", runtime=downloads.runtime("1.14.0"))
    notes = notes_if_as_bare(folder, program, "run-options")
    assert "it needs ONNX Runtime 1.18" in notes["no-folding"]


@pytest.mark.downloads
def test_the_shared_arena_makes_way_for_the_programs_own(folder):
    old = linked("../settings/awkward.c", runtime=downloads.runtime("1.14.0"))
    for command in ([old], [sys.executable, f"{AWKWARD}.py"]):
        (note,) = notes_if_as_bare(folder, *command, "late-allocator", names="same-as-requested").values()
        assert "changed 1 session, and skipped 1 session" in note


@pytest.mark.slow
@pytest.mark.parametrize(
    "language", [pytest.param(x, marks=pasting.marks(x)) for x in ("python", "c", "javascript", "java", "c#")]
)
def test_shrinkage_gives_memory_back_in_an_unmodified_program(language):
    command, environment = pasting.command(language, "larger-input")
    done = run_ortprobe("watch", "--apply", "shrinkage,trim", "--", *command, env=environment)
    assert pasting.printed_growth(done.stdout) < pasting.growth(language, "larger-input") / 2
    assert "--apply shrinkage changed 5 runs" in done.report["notes"]
    if language == "python":
        assert place(done.results[0]["memory"]["sessions"][0]["stack"])[0] == "program.py"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--apply shrink -- true", "choose from no-patterns"),
        ("--apply trim --pid 4194305", "needs a command"),
    ],
)
def test_bad_input_gets_a_cause_and_a_next_step(arguments, words, capsys):
    assert main(["watch", *arguments.split()]) == 2
    assert words in capsys.readouterr().err
