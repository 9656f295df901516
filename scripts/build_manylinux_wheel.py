"""Builds a wheel that installs with no compiler on Linux with glibc 2.28 or later.

Run it from a checkout with the test and dev extras installed. It needs gcc but no container: every C target
is compiled against conda-forge's copy of glibc 2.28, which is fetched into the tests' cache. For aarch64
it needs Debian's gcc-aarch64-linux-gnu.
"""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def build(machine: str, outdir: Path) -> None:
    sys.path.insert(0, str(ROOT / "tests"))
    old_glibc = importlib.import_module("support.old_glibc")
    flags = shlex.join(old_glibc.compiler_flags(machine))
    # CMake gives these to every target, when it compiles and when it links.
    environment = os.environ | dict.fromkeys(("CFLAGS", "CXXFLAGS", "ASMFLAGS"), flags)
    environment["PATH"] = os.pathsep.join([str(old_glibc.patchelf().parent), *os.get_exec_path()])
    if machine != platform.machine():
        environment["CC"] = f"{machine}-linux-gnu-gcc"
        environment["CMAKE_ARGS"] = f"-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR={machine}"
        environment["_PYTHON_HOST_PLATFORM"] = f"linux-{machine}"

    def run(*arguments: str | Path) -> None:
        subprocess.run([sys.executable, "-m", *arguments], env=environment, check=True)

    with tempfile.TemporaryDirectory() as folder:
        run("build", "--wheel", "--outdir", folder, ROOT)
        # auditwheel refuses a tag if any symbol is too new for it. For another machine it chooses.
        tag = f"manylinux_2_28_{machine}" if machine == platform.machine() else "auto"
        run("auditwheel", "repair", "--plat", tag, "--only-plat", "-w", outdir, *Path(folder).glob("*.whl"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outdir", type=Path, default=ROOT / "dist", help="default: dist")
    parser.add_argument("--machine", choices=["x86_64", "aarch64"], default="x86_64", help="default: x86_64")
    args = parser.parse_args()
    if platform.machine() != "x86_64":
        parser.error("this needs an x86-64 machine; elsewhere, use: pip wheel .")
    try:
        build(args.machine, args.outdir)
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: {error.cmd[2]} failed; its output is above")


if __name__ == "__main__":
    main()
