"""The fork server as probes need it: prepared for their runtimes, with folders for each traced child."""

from __future__ import annotations

import importlib
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ortprobe.api.search import preload_libstdcxx
from ortprobe.errors import UsageError
from ortprobe.probes.catalog import plan
from ortprobe.probes.settings import Settings
from ortprobe.system.child import Child, Limits
from ortprobe.system.fork_server import ForkServer
from ortprobe.system.temporary import Workspace, workspace


class Pool:
    """Runs traced jobs. Its `server` starts any other, and its `folders` go away with it."""

    def __init__(self, server: ForkServer, folders: Workspace) -> None:
        self.server, self.folders = server, folders
        self._names = map(str, itertools.count())

    def run_traced(
        self,
        jobs: Iterable[Callable[[Path], object]],
        at_once: int,
        timeout: float,
        *,
        valgrind: bool = False,
    ) -> Iterator[tuple[int, Child, Path]]:
        """Calls each job in a child with a new TMPDIR, and gives it a new directory for its ledger.

        Yields the job's index, its ended child and that directory, which lasts until the next is asked for.
        """
        directories: list[Path] = []

        def start(job: Callable[[Path], object]) -> Child:
            directory, temporary = self._make_directories()
            directories.append(directory)
            environment = {"TMPDIR": str(temporary)}
            if not valgrind:
                return self.server.start(partial(job, directory), environment)
            from ortprobe.probes.valgrind import ENVIRONMENT, command

            return self.server.start_fresh(
                partial(job, directory), environment | ENVIRONMENT, command(directory)
            )

        for index, child in self.server.in_parallel(map(start, jobs), at_once, Limits(timeout)):
            yield index, child, directories[index]
            for directory in (directories[index], self.folders.files / directories[index].name):
                shutil.rmtree(directory, ignore_errors=True)

    def _make_directories(self) -> tuple[Path, Path]:
        name = next(self._names)
        directory, temporary = self.folders.ledgers / name, self.folders.files / name
        try:
            directory.mkdir()
            temporary.mkdir()
            self.folders.share_lock(directory)
        except OSError as error:
            raise UsageError(
                f"cannot write to {directory.parent}: {error.strerror}", "set TMPDIR to a directory with room"
            ) from None
        return directory, temporary


@contextmanager
def pool(
    runtimes: Sequence[Path] = (), plugins: Sequence[Path] = (), preload: Sequence[str] = ()
) -> Iterator[Pool]:
    """Starts a pool. Leaving it kills the children that still run, and removes their files.

    The children get a C++ library that is new enough for `runtimes`, or the default one, and for `plugins`.
    `preload` names further modules that every child needs.
    """
    set_up = partial(preload_libstdcxx, runtimes or [None], plugins)
    with workspace() as folders:
        environment = {"TMPDIR": str(folders.files)}
        with ForkServer(set_up, partial(_warm_up, preload), environment, [folders.lease]) as server:
            yield Pool(server, folders)


def _warm_up(modules: Sequence[str]) -> None:
    """Does once, in the server, the part of a child's start-up that touches no runtime."""
    from ortprobe.api.ffi import compiled_ffi
    from ortprobe.contract import functions, vendor_pairs

    built_in = (str(probe.source) for probe in plan(Settings()))
    for module in ("numpy.random", "ortprobe.probes.child", "ortprobe.probes.search", *built_in, *modules):
        importlib.import_module(module)
    compiled_ffi()
    functions()
    vendor_pairs()
