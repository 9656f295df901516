"""Builds the programs in fixtures/languages, and finds what they need."""

import functools
import hashlib
import os
import shutil
import subprocess

from support import build, cache, downloads, watching
from support.cli import run_ortprobe

FIXTURES = build.FIXTURES / "languages"


def marked(source, marker):
    return watching.marked(FIXTURES / source, marker)


def places(finding):
    """The file name and line of each frame that has them."""
    return [watching.place([frame]) for frame in finding["stack"] if frame["line"]]


def node_modules(version):
    """The environment in which Node.js finds this onnxruntime-node. Its install script is never run."""
    pins = {"onnxruntime-node": f"node-binding-{version}", "onnxruntime-common": f"node-common-{version}"}
    parts = {name: downloads.unpack(pin) / "package" for name, pin in pins.items()}

    def fill(folder):
        for name, part in parts.items():
            shutil.copytree(part, folder / name, symlinks=True, copy_function=os.link)

    key = hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
    return {"NODE_PATH": str(cache.entry(f"merged/node-{version}-{key}", fill))}


def newest_go():
    """The `go` command of the newest release. The system's is an old one."""
    return downloads.unpack("go") / "go" / "bin" / "go"


def go_environment():
    """The environment in which `go` builds against ORT, and fetches and uploads nothing."""

    def turn_telemetry_off(folder):
        (folder / "go" / "telemetry").mkdir(parents=True)
        (folder / "go" / "telemetry" / "mode").write_text("off")

    library, search_path = watching.link_flags(watching.installed_runtime())
    return {
        "CC": os.environ.get("CC", "cc"),
        "CGO_ENABLED": "1",
        "CGO_CFLAGS": f"-g -O2 -I{build.CDEFS} -I{build.FIXTURES}",
        "CGO_LDFLAGS": f"-L{library.parent} -l:{library.name} {search_path}",
        "GOCACHE": str(cache.root() / "go"),
        "GOFLAGS": "-buildvcs=false",
        "GOPROXY": "off",
        "GOTELEMETRY": "off",
        "GOTOOLCHAIN": "local",
        "XDG_CONFIG_HOME": str(cache.entry("go-settings", turn_telemetry_off)),
    }


def go_server(*flags, go="go"):
    """The program in fixtures/languages/go. It needs no module but its own."""
    source, env = FIXTURES / "go", go_environment()
    files = [*sorted(source.rglob("*.go")), watching.FIXTURES / "common.h"]
    key = hashlib.sha256(repr((go, source, flags, env, [file.read_bytes() for file in files])).encode())

    def fill(folder):
        command = [go, "build", *flags, "-o", folder / "server", "./server"]
        done = subprocess.run(command, cwd=source, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    return cache.entry(f"built/go-{key.hexdigest()[:20]}", fill) / "server"


@functools.cache
def include_flags():
    """The flags that find ortprobe's headers, as a user would get them."""
    return ("-I" + run_ortprobe("include-dir").stdout.strip(),)
