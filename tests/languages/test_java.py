"""The published ai.onnxruntime: Java's lines, its shutdown, and the faults that are the binding's."""

import pytest
from support import managed
from support.languages import marked, places
from support.watching import assert_clean, faults, only_fault, watch

pytestmark = pytest.mark.downloads

JUNIT = "/usr/share/java/junit4.jar"


def program(*flags):
    """-Xcheck:jni makes the JVM complain, on standard output, of any call that the tracer should not make."""
    return managed.java("Program.java", "-Xcheck:jni", "-XX:TieredStopAtLevel=1", *flags)


def line(marker):
    return marked("java/Program.java", marker)


def test_a_healthy_program_is_clean_though_the_binding_loses_the_options_of_its_model():
    done = watch(*program(), "healthy")
    assert_clean(done)
    assert done.stdout == "done\n"
    assert done.results[0]["counts"]["OrtSessionOptions"]["outstanding"] == 1
    assert [finding for finding in done.findings if finding["evidence"]] == []


@pytest.mark.parametrize("launcher", [(), ("sh", "-c", '"$@"; exit $?', "sh")], ids=["alone", "from a shell"])
def test_sigterm_is_a_stop_though_the_exit_status_is_143(launcher):
    assert_clean(watch(*launcher, *program("-XX:+UseZGC", "-Xmx200m"), "healthy", "stop"))


def test_forgotten_results_have_their_line():
    done = watch(*program(), "forgets")
    finding = only_fault(
        done, kind="leak", resource="OrtValue", count=300, language="java", at_fault="caller"
    )
    assert [place for place in places(finding) if place[0] == "Program.java"][:2] == [
        line("run"),
        line("forgets"),
    ]
    assert f"created by Run at Program.java:{line('run')[1]} in Program.infer\n" in done.stderr
    assert finding["hint"].startswith("in Java, call `close()` on the OnnxTensor")
    assert done.stdout == "done\n"


def test_options_that_the_binding_loses_again_and_again_are_its_fault():
    finding = only_fault(
        watch(*program(), "own-options"), resource="OrtSessionOptions", count=300, at_fault="binding"
    )
    assert line("own-options") in places(finding)
    assert finding["stack"][0]["function"].startswith("Java_ai_onnxruntime_"), "the JVM deletes this library"
    assert "pass your own" in finding["hint"]


def test_the_message_that_the_binding_loses_with_each_exception_is_its_fault():
    finding = only_fault(watch(*program(), "errors"), resource="heap", evidence="lost", at_fault="binding")
    assert finding["hint"].splitlines() == [
        "the fault is in ai.onnxruntime, which should call free; try another version, or report it upstream"
    ]


def test_one_forgotten_session_is_one_finding():
    finding = only_fault(watch(*program(), "forgets-session"), resource="OrtSession", count=1, fails=True)
    assert line("session") in places(finding)


def test_what_only_a_shutdown_hook_closes_was_not_given_back():
    only_fault(
        watch(*program(), "keeps-for-hook"), resource="OrtValue", count=300, held_until="exit", fails=True
    )


def test_what_a_cleaner_closes_is_finalized():
    only_fault(watch(*program(), "cleaner"), resource="OrtValue", count=300, evidence="finalized", fails=True)


def test_a_leak_in_a_junit_test_names_that_test():
    path = managed.java_class_path("ModelTest.java", [JUNIT])
    done = watch("java", "-cp", path, "org.junit.runner.JUnitCore", "ModelTest")
    assert "OK (3 tests)" in done.stdout
    assert [(finding["resource"], finding["count"]) for finding in faults(done)] == [("OrtValue", 1)] * 2
    for marker, test in (("forgets", "forgets"), ("forgets too", "forgetsToo")):
        assert (
            f"ModelTest.java:{marked('java/ModelTest.java', marker)[1]} in ModelTest.{test}\n" in done.stderr
        )


def test_a_server_under_natural_garbage_collection():
    command = managed.java("Program.java", "-Xmx32m")
    assert_clean(managed.watch_server(command, "healthy", 600))
    done = managed.watch_server(command, "forgets", 600)
    finding = only_fault(done, resource="OrtValue", fails=True)
    # The count of what is lost is an estimate, which depends on when garbage was last collected.
    assert done.results[0]["counts"]["OrtValue"]["outstanding"] == 600
    assert line("forgets") in places(finding)
