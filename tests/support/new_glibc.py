"""The newest glibc, from Debian unstable.

That archive keeps only its current packages, so none can be pinned. apt checks its signature instead.
"""

import subprocess

from support import cache

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_SOURCE = f"deb [signed-by={_KEYRING}] http://deb.debian.org/debian unstable main"
# The program itself names these. ORT has a DT_RUNPATH of its own, and would find this machine's.
_NEEDED = ["libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"]


def libraries():
    def fill(folder):
        (folder / "lists" / "partial").mkdir(parents=True)
        (folder / "sources.list").write_text(_SOURCE)
        settings = {
            "Etc::SourceList": "sources.list",
            "Etc::SourceParts": "none",
            "State::Lists": "lists",
            "Cache": "",
        }
        apt = [
            "apt-get",
            "-q",
            "-oAcquire::Languages=none",
            "-oAcquire::Retries=3",
            "-oDir::State::status=/dev/null",
        ]
        apt += [f"-oDir::{name}={folder / value}" for name, value in settings.items()]
        subprocess.run([*apt, "update", "--error-on=any"], check=True)
        subprocess.run([*apt, "download", "libc6"], cwd=folder, check=True)
        subprocess.run(["dpkg-deb", "--extract", *folder.glob("libc6_*.deb"), folder], check=True)

    return cache.entry("unpacked/glibc-of-debian-unstable", fill) / "usr" / "lib" / "x86_64-linux-gnu"


def version():
    banner = subprocess.check_output([libraries() / "ld-linux-x86-64.so.2", "--version"], text=True)
    return tuple(map(int, banner.split("version ")[1].split(".")[:2]))


def program_flags():
    """For a program that runs on it."""
    return [
        f"-Wl,--dynamic-linker={libraries()}/ld-linux-x86-64.so.2,--disable-new-dtags,-rpath,{libraries()}",
        ",".join(["-Wl,--push-state,--no-as-needed", *(f"-l:{name}" for name in _NEEDED), "--pop-state"]),
    ]
