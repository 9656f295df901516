"""Published binaries, fetched into the cache and checked against the pins in `pins/*.toml`.

A pin is a table with a `sha256` and one source:

    pip = "name==version"      optional: python = "3.8", platforms = ["manylinux2014_x86_64"]
    npm = "name@version"
    conda = "name-version-build.conda"      a file of conda-forge's linux-64, or "noarch/..."
    hub = "owner/model", file = "onnx/model.onnx"      on Hugging Face

`keep` lists glob patterns for the members that `unpack` extracts; without it, all are.
A download that fails or has another hash raises: nothing is skipped.
"""

import fnmatch
import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import urllib.request
import zipfile
from pathlib import Path

from support import cache

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

RUNTIMES = (
    "1.10.0",
    "1.12.1",
    "1.14.0",
    "1.15.1",
    "1.16.3",
    "1.17.3",
    "1.20.1",
    "1.22.1",
    "1.23.2",
    "1.32.0",
)

_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux2014_x86_64")


def runtime(version):
    """The `libonnxruntime.so` of one of `RUNTIMES`."""
    return find(f"onnxruntime-{version}", "libonnxruntime.so*")


def headers():
    """The folder with ONNX Runtime 1.26's C and C++ headers."""
    return find("onnxruntime-cpp-1.26.0", "onnxruntime_c_api.h").parent


def minilm():
    return fetch("all-MiniLM-L6-v2")


def extensions(version):
    """The custom-op library of onnxruntime-extensions. It needs libpython's symbols in the process."""
    return find(f"onnxruntime-extensions-{version}", "_*.so")


def onnx_test_data():
    """The `onnx/backend/test/data` folder of the onnx 1.17 wheel."""
    return unpack("onnx-1.17.0") / "onnx" / "backend" / "test" / "data"


def valgrind():
    """A current valgrind's executable. Put its folder first on `PATH`."""
    return unpack("valgrind-3.27.1") / "bin" / "valgrind"


def find(name, pattern):
    """The one unpacked file of the pin `name` that matches `pattern`."""
    found = list(unpack(name).rglob(pattern))
    assert len(found) == 1, f"{pattern} in {name} matches {found}"
    return found[0]


def fetch(name):
    """The pinned file itself."""
    pin = pins()[name]

    def fill(folder):
        _download(pin, folder)
        (file,) = folder.iterdir()
        digest = _sha256(file)
        if digest != pin["sha256"]:
            raise RuntimeError(f"{file.name} has sha256 {digest}, but {name} is pinned to {pin['sha256']}")

    (file,) = cache.entry(f"fetched/{name}-{pin['sha256'][:12]}", fill).iterdir()
    return file


def unpack(name):
    """The folder into which the pinned archive is extracted."""
    pin = pins()[name]
    patterns = pin.get("keep", ["*"])
    key = f"unpacked/{name}-{hashlib.sha256(repr((pin['sha256'], patterns)).encode()).hexdigest()[:12]}"

    def wanted(member):
        return any(fnmatch.fnmatchcase(member, pattern) for pattern in patterns)

    def fill(folder):
        archive = fetch(name)
        if archive.suffix == ".conda":
            _extract_conda(archive, folder, wanted, prefix=cache.root() / key)
        elif archive.suffix == ".whl":
            with zipfile.ZipFile(archive) as wheel:
                wheel.extractall(folder, filter(wanted, wheel.namelist()))
        else:
            with tarfile.open(archive, "r|*") as tar:
                _extract_tar(tar, folder, wanted)

    return cache.entry(key, fill)


@functools.cache
def pins():
    merged = {}
    for path in sorted(Path(__file__).with_name("pins").glob("*.toml")):
        table = tomllib.loads(path.read_text())
        assert not merged.keys() & table.keys(), f"{path.name} pins {merged.keys() & table.keys()} again"
        merged |= table
    return merged


def _download(pin, folder):
    if "pip" in pin:
        platforms = [f"--platform={platform}" for platform in pin.get("platforms", _PLATFORMS)]
        options = ["--no-deps", "--only-binary=:all:", f"--python-version={pin.get('python', '3.11')}"]
        _run([sys.executable, "-m", "pip", "download", *options, *platforms, pin["pip"]], folder)
    elif "npm" in pin:
        _run(["npm", "pack", "--ignore-scripts", "--no-update-notifier", pin["npm"]], folder)
    elif "conda" in pin:
        file = pin["conda"] if "/" in pin["conda"] else f"linux-64/{pin['conda']}"
        _get(f"https://conda.anaconda.org/conda-forge/{file}", folder)
    else:
        hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
        _get(f"{hub}/{pin['hub']}/resolve/main/{pin['file']}", folder)


def _run(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"{shlex.join(command)} failed:\n{done.stderr}")


def _get(url, folder):
    with urllib.request.urlopen(url, timeout=300) as reply, open(folder / url.split("/")[-1], "wb") as file:
        shutil.copyfileobj(reply, file)


def _sha256(path):
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _extract_tar(tar, folder, wanted):
    options = {"filter": "tar"} if hasattr(tarfile, "tar_filter") else {}
    for member in tar:
        if wanted(member.name):
            tar.extract(member, folder, **options)


def _extract_conda(archive, folder, wanted, prefix):
    import zstandard

    with zipfile.ZipFile(archive) as package:
        for part in fnmatch.filter(package.namelist(), "*.tar.zst"):
            stream = zstandard.ZstdDecompressor().stream_reader(package.open(part))
            with tarfile.open(fileobj=stream, mode="r|") as tar:
                _extract_tar(tar, folder, lambda member: member == "info/paths.json" or wanted(member))
    for item in json.loads((folder / "info" / "paths.json").read_text())["paths"]:
        if "prefix_placeholder" in item and (folder / item["_path"]).is_file():
            _relocate(
                folder / item["_path"], item["prefix_placeholder"].encode(), bytes(prefix), item["file_mode"]
            )


def _relocate(path, old, new, mode):
    """Replace the build prefix as conda does: in a binary, each C string keeps its length."""
    data = path.read_bytes()
    if mode == "binary":
        assert len(new) <= len(old), "the cache's path is too long for a conda package"
        pattern = re.escape(old) + b"[^\0]*"
        data = re.sub(pattern, lambda text: text[0].replace(old, new).ljust(len(text[0]), b"\0"), data)
    else:
        data = data.replace(old, new)
    path.write_bytes(data)
