"""Finds the file in the user's checkout that a frame stands for."""

from __future__ import annotations

import os
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PurePath

# Where package managers put other people's code, which is often inside the checkout.
_DEPENDENCIES = frozenset({"site-packages", "dist-packages", "node_modules", "_deps", "vcpkg_installed"})


def _is_foreign(folder: str) -> bool:
    """Hidden folders have environments and caches, such as .venv and .cargo."""
    return folder in _DEPENDENCIES or (folder.startswith(".") and folder not in (".", ".."))


class Checkout:
    """The repository around the working directory, a GitHub job's workspace, or that directory."""

    def __init__(self) -> None:
        try:
            self._here = Path.cwd()
        except FileNotFoundError:
            self._here = Path(os.devnull)  # it has no files
        roots = (folder for folder in (self._here, *self._here.parents) if os.path.exists(folder / ".git"))
        self.root = next(roots, None) or Path(os.path.realpath(os.getenv("GITHUB_WORKSPACE") or self._here))
        self._found: dict[str, str | None] = {}

    def find(self, file: str | None) -> str | None:
        """The file's path from the root, with links resolved. None if it is not one of the user's own."""
        if not file or "\0" in file:
            return None
        if file not in self._found:
            self._found[file] = self._find(file)
        return self._found[file]

    def _find(self, file: str) -> str | None:
        for path in (self._here / file, self.root / file):
            if os.path.isfile(path):
                return self._inside(Path(os.path.realpath(path)))
        return self._by_ending(PurePath(os.path.normpath(file)).parts)

    def _inside(self, path: Path) -> str | None:
        if not path.is_relative_to(self.root):
            return None
        relative = path.relative_to(self.root)
        return None if any(map(_is_foreign, relative.parent.parts)) else str(relative)

    def _by_ending(self, parts: tuple[str, ...]) -> str | None:
        """A file that was built elsewhere ends with its path in the checkout: /build/app/src/main.c.

        Java names only the end of that path: com/example/App.java. Of several such files, none is taken.
        """
        if any(map(_is_foreign, parts[:-1])):
            return None
        by_length = defaultdict(list)
        for ours in self._by_name.get(parts[-1], []) if parts else []:
            length = min(len(ours), len(parts))
            if ours[-length:] == parts[-length:]:
                by_length[length].append(ours)
        best = by_length[max(by_length, default=0)]
        return self._inside(Path(os.path.realpath(self.root.joinpath(*best[0])))) if len(best) == 1 else None

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[str, ...]]]:
        """The paths of the files of each name. A folder that is no checkout may be a whole disk."""
        paths = defaultdict(list)
        is_checkout = os.path.exists(self.root / ".git") or os.getenv("GITHUB_WORKSPACE")
        for folder, folders, names in os.walk(self.root) if is_checkout else ():
            folders[:] = [name for name in folders if not _is_foreign(name)]
            parts = Path(folder).relative_to(self.root).parts
            for name in names:
                paths[name].append((*parts, name))
        return paths
