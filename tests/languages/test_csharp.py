"""Microsoft.ML.OnnxRuntime on .NET: C#'s lines, finalizers, and the binding's singletons."""

import json

import pytest
from support import managed
from support.languages import marked, places
from support.watching import assert_clean, only_fault, watch

pytestmark = pytest.mark.downloads

RESULT = 256 * 64 * 4
CALLERS = [marked("csharp/Program.cs", "run"), marked("csharp/Program.cs", "forgets")]
# .NET sizes its youngest generation by the processor's cache. These make it large, and small.
RARE_COLLECTIONS = {"DOTNET_GCgen0size": "8000000"}
# Without a maximum, the budget grows after the start, and a short run may end before the next collection.
FREQUENT_COLLECTIONS = {"DOTNET_GCgen0size": "40000", "DOTNET_GCgen0MaxBudget": "40000"}


def program():
    return managed.csharp("Program.cs", framework="Microsoft.AspNetCore.App")


def test_a_healthy_program_is_clean_and_keeps_its_own_startup_hook():
    """It disposes its session in a handler of ProcessExit, which runs on the finalizers' thread."""
    done = watch(*program(), "healthy", env={"DOTNET_STARTUP_HOOKS": program()[1]})
    assert_clean(done)
    assert done.stdout == "hooked\ndone\n"
    assert done.results[0]["counts"]["OrtEnv"]["outstanding"] == 1
    assert [finding for finding in done.findings if finding["evidence"]] == []


def test_forgotten_results_are_one_finding_at_their_line():
    done = watch(*program(), "forgets", env=RARE_COLLECTIONS)
    finding = only_fault(done, kind="leak", resource="OrtValue", count=600, language="c#", at_fault="caller")
    assert places(finding)[:2] == CALLERS
    assert f"Program.cs:{CALLERS[0][1]} in Program.Infer\n" in done.stderr
    causes = [cause["cause"] for cause in done.results[0]["memory"]["causes"]]
    assert causes.count("outputs-kept") + causes.count("leak") == 1


def test_what_a_finalizer_releases_fails_with_its_count_and_the_memory_that_waited():
    done = watch(*program(), "finalized", env=RARE_COLLECTIONS)
    finding = only_fault(done, kind="growth", evidence="finalized", count=600, waiting=None, fails=True)
    assert finding["bytes"] == pytest.approx(200 * RESULT, rel=0.1)
    assert places(finding)[:2] == CALLERS
    assert "`using`" in finding["hint"]
    memory = done.results[0]["memory"]
    (advice,) = memory["advice"]
    assert memory["cause"] == "outputs-kept"
    assert advice.endswith(finding["hint"].removeprefix("in C#, "))


def test_one_forgotten_session_is_one_finding():
    finding = only_fault(watch(*program(), "forgets-session"), resource="OrtSession", count=1, fails=True)
    assert places(finding)[0] == marked("csharp/Program.cs", "session")


def test_what_only_an_exit_handler_disposes_was_not_given_back():
    done = watch(*program(), "keeps-for-exit")
    only_fault(done, resource="OrtValue", count=600, evidence="rising", held_until="exit", fails=True)


def test_what_dotnet_allocates_on_a_thread_of_orts_is_not_orts():
    assert_clean(watch(*program(), "awaits", env=RARE_COLLECTIONS))


def test_a_program_that_refuses_to_load_code_as_a_trimmed_one_does_is_judged_without_lines(tmp_path):
    dotnet, assembly = program()
    settings = json.loads(assembly.with_suffix(".runtimeconfig.json").read_text())
    switch = "System.Runtime.InteropServices.EnableConsumingManagedCodeFromNativeHosting"
    settings["runtimeOptions"]["configProperties"] = {switch: False}
    (tmp_path / "trimmed.json").write_text(json.dumps(settings))
    command = [dotnet, "exec", "--runtimeconfig", tmp_path / "trimmed.json", assembly]
    assert_clean(watch(*command, "healthy"))
    finding = only_fault(watch(*command, "finalized"), evidence="finalized", count=600, stack=[])
    assert "no line of yours is known" in finding["hint"]


def test_an_asp_net_server_under_natural_garbage_collection():
    """SIGTERM makes it return from Main, with its session open."""
    assert_clean(managed.watch_server(program(), "healthy", 2000, env=FREQUENT_COLLECTIONS))
    done = managed.watch_server(program(), "forgets", 5000, env=FREQUENT_COLLECTIONS)
    finding = only_fault(done, resource="OrtValue", evidence="finalized", fails=True)
    assert finding["count"] + (finding["waiting"] or 0) == 5000
    assert places(finding)[:2] == CALLERS
