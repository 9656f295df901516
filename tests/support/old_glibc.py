"""glibc 2.28, as RHEL 8 has it: building for it with this machine's compiler, and running on it."""

import hashlib
import shutil
import subprocess

from support import cache, clients

_SYSROOTS = {
    "x86_64": ["glibc-2.28", "kernel-headers-4.18"],
    "aarch64": ["glibc-2.28-aarch64", "kernel-headers-4.18-aarch64"],
}
_CXX_LIBRARIES = ["conda-libstdcxx", "conda-libgcc"]
# The program itself names these. ORT has a DT_RUNPATH of its own, and would find this machine's.
_NEEDED = ["libstdc++.so.6", "libgcc_s.so.1", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"]


def sysroot(machine="x86_64"):
    return clients.merged(_SYSROOTS[machine]) / f"{machine}-conda-linux-gnu" / "sysroot"


def patchelf():
    return clients.merged(["patchelf", *_CXX_LIBRARIES]) / "bin" / "patchelf"


def compiler_flags(machine="x86_64"):
    """Debian's gcc looks in the host's folders before a sysroot's, unless options name the latter."""
    root = sysroot(machine)
    libraries = [f"-B{root}/usr/lib64", f"-L{root}/usr/lib64", f"-L{root}/lib64"]
    return [f"--sysroot={root}", f"-isystem{root}/usr/include", *libraries]


def _loader_and_path():
    libraries = sysroot() / "lib64"
    return libraries / "ld-linux-x86-64.so.2", f"{libraries}:{clients.merged(_CXX_LIBRARIES) / 'lib'}"


def program_flags():
    """For a program that runs on it."""
    loader, path = _loader_and_path()
    return [
        *compiler_flags(),
        *(f"-L{folder}" for folder in path.split(":")),
        f"-Wl,--dynamic-linker={loader},--disable-new-dtags,-rpath,{path}",
        ",".join(["-Wl,--push-state,--no-as-needed", *(f"-l:{name}" for name in _NEEDED), "--pop-state"]),
    ]


def python():
    """A CPython 3.11 that runs on it. The programs that it starts run on this machine's glibc."""
    prefix = clients.python("3.11").parents[1]
    loader, path = _loader_and_path()

    def fill(folder):
        (folder / "lib").symlink_to(prefix / "lib")
        (folder / "bin").mkdir()
        program = shutil.copy(prefix / "bin" / "python3.11", folder / "bin")
        subprocess.run([patchelf(), "--set-interpreter", loader, program], check=True)
        subprocess.run(
            [patchelf(), "--force-rpath", "--set-rpath", f"{path}:{prefix}/lib", program], check=True
        )
        subprocess.run(
            [patchelf(), *(word for name in _NEEDED for word in ("--add-needed", name)), program], check=True
        )

    key = hashlib.sha256(repr((prefix, path, _NEEDED)).encode()).hexdigest()[:12]
    return cache.entry(f"merged/python-on-glibc-2.28-{key}", fill) / "bin" / "python3.11"
