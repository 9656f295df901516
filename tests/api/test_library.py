"""Finding and opening a library, and every way in which a file can fail to be one."""

import shutil
import sys

import pytest
from support import build, downloads, models
from support.cli import run_ortprobe, run_python

from ortprobe.api.library import Library, open_library
from ortprobe.api.search import find_library
from ortprobe.errors import UnsupportedError, UsageError
from ortprobe.system import library_check as elf


@pytest.fixture(scope="module")
def installed():
    return find_library()


def library_of(folder, code, *flags):
    (folder / "source.c").write_text(code)
    return build.compile_library(folder / "source.c", flags=flags)


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


def test_opening_is_quiet_and_light_and_turns_telemetry_off():
    code = """if True:
        import os, sys
        os.dup2(1, 2)
        from ortprobe.api.search import find_library
        from ortprobe.api.library import open_library
        assert "libonnxruntime" not in open("/proc/self/maps").read()
        library = open_library(find_library())
        assert library.api_version == int(library.version.split(".")[1])
        print(os.environ["ORT_DISABLE_TELEMETRY"], {"onnxruntime", "pycparser"} & set(sys.modules))
    """
    assert run_python(code, env={"ORT_DISABLE_TELEMETRY": None}) == "1 set()\n"


def test_a_collected_library_stays_loaded(installed):
    code = """if True:
        import gc, sys
        from ortprobe.api.library import Library
        raw = Library(sys.argv[1]).raw
        gc.collect()
        print(raw.GetErrorCode(raw.CreateStatus(2, b"")))
    """
    assert run_python(code, installed) == "2\n"


def test_one_library_for_each_file(installed, tmp_path):
    assert open_library(link(tmp_path / "other-name.so", installed)) is open_library(installed)


def test_the_argument_comes_before_the_variable(installed, tmp_path, monkeypatch):
    monkeypatch.setenv("ORTPROBE_LIB", str(tmp_path / "gone.so"))
    assert find_library(installed) == installed
    with pytest.raises(UsageError, match=r"gone\.so does not exist \(named by \$ORTPROBE_LIB\)"):
        find_library()


def test_the_system_comes_after_the_package(tmp_path, monkeypatch):
    stub = library_of(tmp_path, "void OrtGetApiBase(void) {}")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(link(tmp_path / "lib/libonnxruntime.so", stub).parent))
    assert find_library() != stub
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert find_library() == stub


@pytest.mark.parametrize(
    "place",
    [
        "libonnxruntime.so",
        "onnxruntime-linux-x64/lib/libonnxruntime.so.1.2.3",
        ".venv/lib/python3.11/site-packages/onnxruntime/capi/libonnxruntime.so.1",
        "a b ü/libonnxruntime-0123abcd.so.1.17.1",
    ],
)
def test_a_folder_is_searched(installed, tmp_path, place):
    link(tmp_path / place, installed)
    put(tmp_path / "libonnxruntime_providers_shared.so", b"not this one")
    assert find_library(tmp_path) == installed


def test_unusable_neighbours_are_passed_over(installed, tmp_path):
    put(tmp_path / "linux-arm64/libonnxruntime.so", for_machine(installed, 21))
    link(tmp_path / "linux-x64/libonnxruntime.so", installed)
    assert find_library(tmp_path) == installed


def test_copies_are_one_library_but_two_builds_are_not(installed, tmp_path):
    stub = library_of(tmp_path, "void OrtGetApiBase(void) {}")
    shutil.copy(stub, tmp_path / "libonnxruntime.so")
    shutil.copy(stub, tmp_path / "libonnxruntime.so.1.2.3")
    assert find_library(tmp_path).name == "libonnxruntime.so.1.2.3"
    link(tmp_path / "libonnxruntime.so.1", installed)
    with pytest.raises(UsageError, match="several ONNX Runtime libraries"):
        find_library(tmp_path)


def head(path, size):
    with open(path, "rb") as file:
        return file.read(size)


def for_machine(path, number):
    header = head(path, 4096)
    return header[:18] + number.to_bytes(2, "little") + header[20:]


BAD_FILES = {
    "does not exist": lambda path, real: path,
    "is a broken link": lambda path, real: link(path, "nowhere"),
    "no ONNX Runtime library in": lambda path, real: path.parent,
    "is empty": lambda path, real: put(path, b""),
    "no ELF header": lambda path, real: put(path, b"<html>404</html>"),
    "Git LFS pointer": lambda path, real: put(path, b"version https://git-lfs.github.com/spec/v1\n"),
    "Windows binary": lambda path, real: put(path, b"MZ\x90"),
    "zip archive": lambda path, real: put(path, b"PK\x03\x04"),
    "truncated: it has 20 bytes": lambda path, real: put(path, head(real, 20)),
    "truncated: it has 100 bytes": lambda path, real: put(path, head(real, 100)),
    "truncated: it has 1,000,000 bytes": lambda path, real: put(path, head(real, 1_000_000)),
    "built for ppc64le": lambda path, real: put(path, for_machine(real, 21)),
    "not ONNX Runtime": lambda path, real: link(path, library_of(path.parent, "int x;")),
    "--custom-ops": lambda path, real: link(path, library_of(path.parent, "void RegisterCustomOps(void) {}")),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named_and_explained(installed, tmp_path, message):
    path = BAD_FILES[message](tmp_path / "libonnxruntime.so", installed)
    with pytest.raises(UsageError, match=message) as caught:
        find_library(path)
    assert str(path) in caught.value.problem
    assert caught.value.remedy


def test_a_bad_file_in_a_folder_is_explained_too(installed, tmp_path):
    put(tmp_path / "lib/libonnxruntime.so", head(installed, 5000))
    with pytest.raises(UsageError, match=r"lib/libonnxruntime\.so is truncated"):
        find_library(tmp_path)


def test_a_missing_dependency_is_named(tmp_path):
    (tmp_path / "needed.c").write_text("void needed(void) {}")
    needed = build.compile_library(tmp_path / "needed.c", flags=["-Wl,-soname,libabsent.so.9"])
    path = library_of(tmp_path, "void needed(void); void OrtGetApiBase(void) { needed(); }", needed)
    with pytest.raises(UsageError) as caught:
        Library(path)
    assert caught.value.problem.startswith(f"cannot load {path}: libabsent.so.9")
    assert caught.value.remedy == "install libabsent.so.9, or add its folder to LD_LIBRARY_PATH"


def test_a_dependency_that_an_older_copy_shadows_gets_a_remedy_that_works(tmp_path):
    def needed(version):
        (tmp_path / f"{version}.map").write_text(f"{version} {{ needed; }};")
        flags = "-Wl,-soname,libneeded.so", f"-Wl,--version-script={tmp_path / version}.map"
        built = library_of(tmp_path, "void needed(void) {}", *flags)
        return put(tmp_path / version / "libneeded.so", built.read_bytes())

    old, new = needed("OLD"), needed("NEW")
    source = "void needed(void); void *OrtGetApiBase(void) { needed(); return 0; }"
    path = put(new.parent / "libonnxruntime.so", library_of(tmp_path, source, new).read_bytes())
    code = """if True:
        import ctypes, sys, ortprobe
        ctypes.CDLL(sys.argv[1])
        try:
            ortprobe.load(sys.argv[2])
        except ortprobe.UsageError as error:
            print(error)
    """
    assert f"start with LD_PRELOAD={new}" in run_python(code, old, path)
    assert "has no working OrtApiBase" in run_python(code, old, path, env={"LD_PRELOAD": new})


@pytest.mark.parametrize("style", ["gnu", "sysv"])
def test_only_defined_symbols_are_exports(tmp_path, style):
    defined = [f"function{number}" for number in range(40)]
    code = "void imported(void);" + "".join(f"void {name}(void) {{ imported(); }}" for name in defined)
    path = library_of(tmp_path, code, f"-Wl,--hash-style={style}")
    assert [
        name for name in [*defined, "imported", "function", "absent"] if elf.exports(path, name)
    ] == defined


def test_the_message_says_what_the_file_was_meant_to_be(tmp_path):
    with pytest.raises(UsageError, match=r"the custom-op library .* is a folder"):
        elf.check_shared_library(tmp_path, "custom-op library")


def test_callback_types_may_have_const_parameters(installed):
    ffi = open_library(installed).ffi

    @ffi.callback("size_t(const struct OrtCustomOp* op)")
    def count(_op):
        return 3

    op = ffi.new("OrtCustomOp*", {"GetInputTypeCount": count})
    assert ffi.cast("size_t(*)(const OrtCustomOp*)", op.GetInputTypeCount)(op) == 3


def test_users_can_declare_more(installed, tmp_path):
    path = library_of(
        tmp_path,
        """#include "ort_api.h"
        typedef struct { int code; } Box;
        int counter;
        void fill(const OrtApi* api, OrtStatus* status, Box* box) { box->code = api->GetErrorCode(status); }
        int read_box(Box* box) { return box->code + counter; }""",
    )
    code = """if True:
        import sys
        from ortprobe.api.library import Library
        ort = Library(sys.argv[1])
        ort.ffi.cdef("typedef struct { int code; } Box; void fill(const OrtApi*, OrtStatus*, Box*);")
        mine, box = ort.ffi.dlopen(sys.argv[2]), ort.ffi.new("Box*")
        mine.fill(ort.raw, ort.api.CreateStatus(7, ""), box)
        ort.ffi.cdef("int read_box(Box*); extern int counter;")
        mine.counter = 10
        kind = ort.ffi.new("OrtMemType*", 9)
        ort.raw.MemoryInfoGetMemType(ort.api.CreateCpuMemoryInfo(0, 0), kind)
        print(mine.read_box(box), ort.ffi.addressof(mine, "counter")[0], ort.ffi.sizeof("Box"), kind[0])
        print(ort.ffi.dlopen(sys.argv[1]).OrtGetApiBase() == ort.dll.OrtGetApiBase())
        ort.ffi.dlclose(mine)
        ort.ffi.cdef("OrtStatus* OrtSessionOptionsAppendExecutionProvider_CPU(OrtSessionOptions*, int);")
        assert not ort.dll.OrtSessionOptionsAppendExecutionProvider_CPU(ort.api.CreateSessionOptions(), 1)
    """
    assert run_python(code, installed, path) == "17 10 4 0\nTrue\n"


@pytest.mark.downloads
def test_an_old_release_works_beside_a_new_one(installed):
    old, new = open_library(downloads.runtime("1.10.0")), open_library(installed)
    assert (old.api_version, old.has("RunAsync"), new.has("RunAsync"), new.has("Nothing")) == (
        10,
        False,
        True,
        False,
    )
    assert old.ffi is new.ffi
    assert old.raw != new.raw
    old.api.ReleaseSessionOptions(old.api.CreateSessionOptions())
    with pytest.raises(UnsupportedError, match=r"CreateGraph needs ONNX Runtime 1\.22 .* this is 1\.10\.0"):
        old.api.CreateGraph()


def test_a_python_module_is_taken_only_where_there_is_no_library(installed, tmp_path):
    (module,) = installed.parent.glob("onnxruntime_pybind11_state*.so")
    link(tmp_path / module.name, module)
    assert find_library(tmp_path) == module
    link(tmp_path / "deeper/libonnxruntime.so", installed)
    assert find_library(tmp_path) == installed


def test_the_python_module_of_an_installed_package_is_the_last_resort(installed, tmp_path):
    (module,) = installed.parent.glob("onnxruntime_pybind11_state*.so")
    link(tmp_path / "onnxruntime/capi" / module.name, module)
    put(tmp_path / "onnxruntime/__init__.py", b"")
    code = """if True:
        import sys
        from ortprobe.api import search
        sys.path.insert(0, sys.argv[1])
        search.loader.library_folders = lambda prefix: []
        print(search.find_library())
    """
    assert run_python(code, tmp_path, env={"ORTPROBE_LIB": None}) == f"{module}\n"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("", "C API was not found"),
        ("extern int PyFuture; int* use = &PyFuture;", "another version of Python"),
    ],
)
def test_a_python_module_that_cannot_be_used_is_explained(tmp_path, code, message):
    path = library_of(tmp_path, code + "void PyInit_onnxruntime_pybind11_state(void) {}")
    script = """if True:
        import sys, ortprobe
        try:
            ortprobe.load(sys.argv[1])
        except ortprobe.UsageError as error:
            print(error)
    """
    assert message in run_python(script, path)


@pytest.mark.downloads
def test_a_wheel_from_before_1_19_is_probed(tmp_path):
    wheel = downloads.unpack("onnxruntime-package-1.16.3")
    model = models.save(models.matmul(), tmp_path / "model.onnx")
    done = run_ortprobe("check", model, "--lib", wheel, "--only", "inference")
    assert done.returncode == 0, done.output
    assert {each["version"] for result in done.results for each in result["runtimes"]} == {"1.16.3"}
    script = put(tmp_path / "mine.py", b"def probe_leak(ort):\n    ort.api.CreateRunOptions()\n")
    done = run_ortprobe("run", script, "--lib", wheel)
    assert [(each["kind"], each["resource"]) for each in done.failing] == [("leak", "OrtRunOptions")]
