"""The JVM, which handles SIGSEGV itself and calls from generated code, under `watch`."""

import pytest
from support import build
from support.languages import FIXTURES
from support.watching import assert_clean, installed_runtime, link_flags, only_fault, watch

pytestmark = pytest.mark.downloads


def test_a_jvm_program_runs_and_is_answered_in_javas_words():
    # Named as the native half of ORT's own Java binding is.
    library = build.compile_library(
        FIXTURES / "jvm" / "native.c", flags=link_flags(installed_runtime()), name="libonnxruntime4j_jni.so"
    )
    command = [
        "java",
        "-XX:TieredStopAtLevel=1",
        "-XX:-UsePerfData",
        FIXTURES / "jvm" / "Server.java",
        library,
    ]
    fixed = watch(*command, "fixed")
    assert_clean(fixed)
    assert (fixed.stdout, fixed.results[0]["counts"]["OrtValue"]["released"]) == ("3\n", 400)
    finding = only_fault(watch(*command, "faulty"), kind="leak", resource="OrtValue", count=200)
    assert finding["hint"].startswith("in Java, call `close()` on the OnnxTensor")
