"""Compiles Java and C# programs against the real bindings, and gives the commands that run them."""

import hashlib
import io
import json
import os
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

from support import cache, clients, downloads
from support.cli import Completed
from support.languages import FIXTURES
from support.watching import installed_runtime, model_folder

# For the compiler and for the programs. Their machine may have no ICU.
os.environ.update(DOTNET_CLI_TELEMETRY_OPTOUT="1", DOTNET_SYSTEM_GLOBALIZATION_INVARIANT="1")

_CSHARP_BINDING = "Microsoft.ML.OnnxRuntime.dll"


def _built(command, sources, fill):
    """A cache folder, which `fill` populates once for each command and each version of its sources."""
    key = hashlib.sha256(repr((command, sources, [path.read_bytes() for path in sources])).encode())
    return cache.entry(f"built/managed-{key.hexdigest()[:20]}", fill)


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def java_binding():
    """ai.onnxruntime as a jar, with its libraries for this system."""

    def fill(folder):
        with zipfile.ZipFile(downloads.fetch("java-binding")) as wheel:
            (name,) = (name for name in wheel.namelist() if name.endswith(".jar"))
            source = zipfile.ZipFile(io.BytesIO(wheel.read(name)))
        with source, zipfile.ZipFile(folder / "onnxruntime.jar", "w") as jar:
            for name in source.namelist():
                if name.startswith("ai/onnxruntime/") and (name.endswith(".class") or "/linux-x64/" in name):
                    jar.writestr(name, source.read(name))

    return _built(downloads.pins()["java-binding"], [], fill) / "onnxruntime.jar"


def java_class_path(source, jars=()):
    """Compiles `source`, a path or a name in fixtures/languages/java."""
    source, path = FIXTURES / "java" / source, os.pathsep.join(map(str, [java_binding(), *jars]))
    command = ["javac", "--release", "17", "-cp", path, source]
    return f"{_built(command, [source], lambda folder: _run(*command, '-d', folder))}{os.pathsep}{path}"


def java(source, *flags):
    """The command that runs the class which is named as its file is. `flags` are for the JVM."""
    return ["java", "-XX:-UsePerfData", *flags, "-cp", java_class_path(source), (FIXTURES / source).stem]


def dotnet():
    """The folder with the `dotnet` command, the compiler and the frameworks."""
    return clients.merged(["dotnet-runtime", "dotnet-aspnetcore", "dotnet-sdk"]) / "lib" / "dotnet"


def _compiler(*flags):
    (compiler,) = dotnet().glob("sdk/*/Roslyn/bincore/csc.dll")
    references = [f"-r:{path}" for path in sorted(dotnet().glob("packs/*/*/ref/*/*.dll"))]
    return [dotnet() / "dotnet", compiler, "-nologo", "-warn:0", *references, *flags]


def csharp_binding():
    """Microsoft.ML.OnnxRuntime as NuGet has it: optimised, and without a PDB."""
    sources = sorted(downloads.unpack("csharp-binding").rglob("*.cs"))
    defines = "-d:NETCOREAPP3_0_OR_GREATER,NET5_0_OR_GREATER"
    command = _compiler("-target:library", "-unsafe", "-optimize", defines, *sources)

    def fill(folder):
        usings = folder / "usings.cs"
        usings.write_text("global using System.IO;\nglobal using System.Reflection;\n")
        _run(*command, usings, f"-out:{folder / _CSHARP_BINDING}")

    return _built(command, [], fill) / _CSHARP_BINDING


def csharp(source, *flags, framework="Microsoft.NETCore.App"):
    """The command that runs `source`, a path or a name in fixtures/languages/csharp, on the installed ORT.

    `flags` are for the compiler. The build is a release build with a PDB, as `dotnet publish` makes.
    """
    source = FIXTURES / "csharp" / source
    command = _compiler("-optimize", "-debug:portable", f"-r:{csharp_binding()}", *flags, source)
    options = {"runtimeOptions": {"framework": {"name": framework, "version": "10.0.0"}}}

    def fill(folder):
        _run(*command, f"-out:{folder / source.stem}.dll")
        (folder / f"{source.stem}.runtimeconfig.json").write_text(json.dumps(options))
        (folder / _CSHARP_BINDING).symlink_to(csharp_binding())
        (folder / "libonnxruntime.so").symlink_to(installed_runtime())

    folder = _built([command, options, installed_runtime()], [source], fill)
    return [dotnet() / "dotnet", folder / f"{source.stem}.dll"]


def watch_server(command, case, requests, *, env=None):
    """Watches a server while four clients ask it for `case`, and then stops it with SIGTERM."""
    with model_folder() as folder, ThreadPoolExecutor(4) as threads:
        report = folder / "report.json"
        watch = [sys.executable, "-m", "ortprobe", "watch", "--json", report, "--", *command, "serve"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(watch, cwd=folder, env=os.environ | (env or {}), **pipes) as process:
            try:
                pid, address = process.stdout.readline().split()
                list(threads.map(partial(_ask, address, case), [requests // 4] * 4))
                os.kill(int(pid), signal.SIGTERM)
                output = process.communicate(timeout=300)
            finally:
                process.kill()
        return Completed(process.returncode, *output, json.loads(report.read_text()))


def _ask(address, case, count):
    with closing(HTTPConnection(address.removeprefix("http://"), timeout=120)) as connection:
        for _ in range(count):
            connection.request("GET", f"/{case}")
            with connection.getresponse() as response:
                assert (response.status, response.read()) == (200, b"")
