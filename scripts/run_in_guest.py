"""Runs tests on aarch64, in a Debian guest under qemu-system. This is not part of CI.

    python scripts/run_in_guest.py                                   the quick tier
    python scripts/run_in_guest.py tests/platforms/guest_only.py     Yama, and a cgroup's kills
    python scripts/run_in_guest.py --pages 16k tests/watch -x        other arguments go to pytest

The guest tests the aarch64 wheel of this checkout. It has no network, and sees none of this machine's files.
Emulation is slow, so its disks are made here, by unpacking packages. They stay in the tests' cache.

It needs Debian on x86-64, root, the test and dev extras, and the packages cpio, e2fsprogs,
gcc-aarch64-linux-gnu, mmdebstrap and qemu-system-arm.
"""

from __future__ import annotations

import argparse
import importlib
import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOOLS = ("aarch64-linux-gnu-gcc", "cpio", "mke2fs", "mmdebstrap", "qemu-system-aarch64")
SYSTEM, PYTHON = "bookworm", "3.11"
PACKAGES = "base-files,bash,coreutils,dash,g++,gdb,git,grep,libc-bin,mount,procps,python3,sed,util-linux"
# Debian 12 has no kernel with larger pages.
KERNEL_SYSTEM, KERNELS = "trixie", {"4k": "linux-image-arm64", "16k": "linux-image-arm64-16k"}
MODULES = ("virtio_mmio", "virtio_blk", "crc32c_generic", "ext4")
STATUS = "guest: pytest exited with status "

# The kernel's first program. The system's disk is kept, and so are the fixtures that tests compile on it.
BOOT = """#!/busybox sh
/busybox mkdir -p /dev /system
/busybox mount -t devtmpfs dev /dev
for module in /modules/*; do /busybox insmod $module; done
/busybox mount -t ext4 /dev/vdb /system
/busybox mount -t ext4 /dev/vda /system/work
/busybox cp /busybox /system/work
exec /busybox switch_root /system /bin/bash /work/init
"""
INIT = """
export PATH=/work/packages/bin:/usr/bin:/bin:/usr/sbin:/sbin HOME=/root LANG=C.UTF-8 ORT_DISABLE_TELEMETRY=1
export ORTPROBE_GUEST=1
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t cgroup2 cgroup /sys/fs/cgroup
mount -t devtmpfs dev /dev
mkdir /dev/pts /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin; ln -s fd/1 /dev/stdout; ln -s fd/2 /dev/stderr
mount -t devpts pts /dev/pts
mount -t tmpfs shm /dev/shm
mount -t tmpfs tmp /tmp
/work/busybox ip link set lo up
[ -e /etc/ld.so.cache ] || ldconfig
echo "guest: $(uname -srm), pages of $(getconf PAGESIZE) bytes"
cd /work/checkout
python3 -P -m pytest {arguments} </dev/null 2>&1 | cat
echo "{status}${{PIPESTATUS[0]}}"
sync
/work/busybox poweroff -f
"""


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def unpack(system: str, packages: str, folder: Path) -> None:
    """Unpacks Debian's arm64 packages and all that they depend on. None of their scripts is run."""
    run("mmdebstrap", "--quiet", "--variant=extract", "--arch=arm64", f"--include={packages}", system, folder)


def install(folder: Path, *requirements: str | Path) -> None:
    """Installs wheels for the guest's Python."""
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 37))]
    options = ["--quiet", "--only-binary=:all:", f"--python-version={PYTHON}", f"--target={folder}"]
    options += [f"--platform={tag}_aarch64" for tag in tags]
    run(sys.executable, "-m", "pip", "install", *options, *requirements)


def make_disk(tree: Path, disk: Path, size: str) -> None:
    run("mke2fs", "-q", "-t", "ext4", "-E", "lazy_itable_init=0", "-d", tree, disk, size)


def make_system(wheel: Path, folder: Path) -> None:
    """Makes the disk with Debian, and with the packages that the wheel and its tests need."""
    tree = folder / "tree"
    unpack(SYSTEM, PACKAGES, tree)
    for name in ("work", "root", "proc", "sys", "dev", "tmp"):
        (tree / name).mkdir(exist_ok=True)
    (tree / "usr/bin/cc").symlink_to("gcc")
    (tree / "usr/bin/c++").symlink_to("g++")
    (tree / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")
    (tree / "etc/hosts").write_text("127.0.0.1 localhost\n")
    packages = tree / f"usr/local/lib/python{PYTHON}/dist-packages"
    install(packages, f"{wheel}[test]")
    for own in packages.glob("*ortprobe*"):
        shutil.rmtree(own)
    (packages / "work.pth").write_text("/work/packages\n")
    run(sys.executable, "-m", "compileall", "-qq", "-s", tree, "-p", "/", tree / f"usr/lib/python{PYTHON}")
    make_disk(tree, folder / "disk", "6G")
    shutil.rmtree(tree)


def with_dependencies(names: Sequence[str], files: dict[str, Path]) -> dict[str, bytes]:
    """Kernel modules in the order in which they load. One that has no file is built in."""
    found: dict[str, bytes] = {}
    for name in filter(files.__contains__, names):
        module = lzma.decompress(files[name].read_bytes())
        needs = re.findall(rb"\0depends=([^\0]*)", module)[0].decode().split(",")
        found |= with_dependencies(needs, files) | {name: module}
    return found


def make_kernel(package: str, folder: Path) -> None:
    """Makes the kernel, and the first file system, which mounts the disks."""
    tree, first = folder / "tree", folder / "first"
    unpack(KERNEL_SYSTEM, f"{package},busybox-static", tree)
    shutil.copy(next(tree.glob("boot/vmlinuz-*")), folder / "kernel")
    (first / "modules").mkdir(parents=True)
    files = {path.name.removesuffix(".ko.xz"): path for path in (tree / "usr/lib/modules").rglob("*.ko.xz")}
    for place, (name, module) in enumerate(with_dependencies(MODULES, files).items()):
        (first / "modules" / f"{place:02}-{name}.ko").write_bytes(module)
    shutil.copy(tree / "usr/bin/busybox", first)
    (first / "init").write_text(BOOT)
    (first / "init").chmod(0o755)
    subprocess.run("find . | cpio --quiet -o -H newc >../initrd", shell=True, cwd=first, check=True)
    shutil.rmtree(tree)


def make_work(wheel: Path, arguments: Sequence[str], folder: Path) -> Path:
    """Makes the disk with the checkout, the installed wheel, and the command to run."""
    tree = folder / "work"
    listed = subprocess.check_output(["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (tree / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, tree / "checkout" / name)
    install(tree / "packages", "--no-deps", wheel)
    command = tree / "packages/bin/ortprobe"
    command.write_text("#!/usr/bin/python3\n" + command.read_text().partition("\n")[2])
    run(sys.executable, "-m", "compileall", "-qq", "-s", tree, "-p", "/work", tree / "checkout/ortprobe")
    (tree / "init").write_text(INIT.format(arguments=shlex.join(arguments), status=STATUS))
    make_disk(tree, folder / "disk", "512M")
    return folder / "disk"


def boot(kernel: Path, system: Path, work: Path) -> int:
    """Runs the guest until it powers off, shows its console, and returns pytest's exit status."""
    command = ["qemu-system-aarch64", "-machine", "virt", "-cpu", "neoverse-n1", "-smp", "1", "-m", "3G"]
    command += ["-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"]
    command += ["-kernel", str(kernel / "kernel"), "-initrd", str(kernel / "initrd")]
    command += ["-append", "console=ttyAMA0 quiet panic=-1 mitigations=off"]
    # The guest numbers the disks from the last.
    for name, disk in {"system": system, "work": work}.items():
        command += ["-drive", f"if=none,id={name},format=raw,cache=unsafe,file={disk}"]
        command += ["-device", f"virtio-blk-device,drive={name}"]
    status = None
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, errors="replace"
    ) as qemu:
        for line in qemu.stdout or ():
            print(line, end="", flush=True)
            if line.startswith(STATUS):
                status = int(line.removeprefix(STATUS))
    if status is None:
        sys.exit("error: the guest stopped before its tests had ended; its console is above")
    return status


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--pages", choices=KERNELS, default="4k", help="the kernel's page size (default: 4k)")
    parser.add_argument("--wheel", type=Path, help="an aarch64 wheel to test (default: build one)")
    args, for_pytest = parser.parse_known_args()
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        parser.error(f"{', '.join(missing)} must be on PATH; --help lists the packages")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.path.insert(0, str(ROOT / "tests"))
    cache = importlib.import_module("support.cache")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            kernel = cache.entry(f"guest/kernel-{args.pages}", partial(make_kernel, KERNELS[args.pages]))
            if not args.wheel:
                builder = ROOT / "scripts" / "build_manylinux_wheel.py"
                run(sys.executable, builder, "--machine=aarch64", f"--outdir={folder}")
            wheel = args.wheel or next(folder.glob("*.whl"))
            system = cache.entry(f"guest/{SYSTEM}", partial(make_system, wheel))
            work = make_work(wheel, for_pytest, folder)
        except subprocess.CalledProcessError as error:
            sys.exit(f"error: {error}; its output is above")
        return boot(kernel, system / "disk", work)


if __name__ == "__main__":
    sys.exit(main())
