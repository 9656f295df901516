"""Places in a program: the frames of a stack, and the nodes of a model's graph."""

from __future__ import annotations

import glob
import os
import re
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from ortprobe.text import printable

# C++ names can run to thousands of characters. Full stacks keep them whole.
_LONGEST_FUNCTION = 90
# Where pip, npm, Go and Cargo put packages. The tracer knows Python's too: see native/python/packages.c.
_PACKAGE = re.compile(
    r".*(?:-packages/([^/.]+)|/node_modules/((?:@[^/]+/)?[^/]+)|/pkg/mod/[^@]*?([^/@]+)@"
    r"|/\.cargo/registry/src/[^/]+/([^/]+?)-\d)"
)
_STANDARD_LIBRARY = re.compile(r"/lib(?:64)?/python3|^<frozen |^node:")


@dataclass(frozen=True)
class Node:
    """A node of the model's graph, as it is after ONNX Runtime has optimised the graph."""

    name: str
    op_type: str


@dataclass(frozen=True)
class Frame:
    """One stack frame. `module` is a file name; a stripped frame has only that and `offset`."""

    module: str | None = None
    function: str | None = None
    file: str | None = None
    line: int | None = None
    offset: int | None = None

    def __str__(self) -> str:
        """All that is known of the frame, for full stacks."""
        source = self.file and (f"{self.file}:{self.line}" if self.line else self.file)
        named = " at ".join(part for part in (self.function, source) if part)
        address = None if self.file and self.module == os.path.basename(self.file) else _address(self)
        return printable(f"{named} ({address})" if named and address else named or address or "unknown")


def is_python(frame: Frame) -> bool:
    return frame.file is not None and (frame.file.endswith(".py") or frame.file.startswith("<"))


def is_javascript(frame: Frame) -> bool:
    return frame.offset is None and re.search(r"\.[cm]?[jt]sx?$", frame.file or "") is not None


@cache
def package_of(path: str) -> str | None:
    """The installed package that a file belongs to, such as "numpy"."""
    if found := _PACKAGE.search(path):
        return next(filter(None, found.groups()))
    # `pip install --target` puts a package into any folder, with its metadata beside it.
    folders = accumulate(path.split("/")[:-1], "{}/{}".format)
    top = next((folder for folder in folders if os.path.exists(f"{folder}/__init__.py")), None)
    return os.path.basename(top) if top and glob.glob(f"{glob.escape(top)}-*.dist-info") else None


def is_standard(frame: Frame) -> bool:
    """Whether it is in the standard library of Python or of Node."""
    return bool(frame.file and _STANDARD_LIBRARY.search(frame.file) and not _PACKAGE.search(frame.file))


def is_installed(frame: Frame) -> bool:
    """Whether it is a package's code or a standard library's, which its users do not edit."""
    return is_standard(frame) or bool(package_of(frame.file or ""))


def bare_function(name: str) -> str:
    """A demangled name without its parameter list."""
    end = name.rfind(")")
    if end < 0 or name[end + 1 :].strip() not in ("", "const", "const &", "&", "&&"):
        return name
    depth = 0
    for index in range(end, 0, -1):
        depth += (name[index] == ")") - (name[index] == "(")
        if depth == 0:
            return name if re.search(r"\boperator$", name[:index]) else name[:index]
    return name


def _near(path: str) -> str:
    """A path below the working directory, as one would type it."""
    try:
        return path.removeprefix(os.getcwd() + os.sep)
    except OSError:
        return path


def _address(frame: Frame) -> str | None:
    if frame.offset is None:
        return frame.module
    return f"{frame.module}+{frame.offset:#x}" if frame.module else f"{frame.offset:#x}"


def place(frame: Frame) -> str:
    """A frame in short: the Python line; or the file, line and function; or the module and offset."""
    where = f"{_near(frame.file)}:{frame.line}" if frame.file and frame.line else _address(frame)
    function = None if is_python(frame) and where else frame.function and bare_function(frame.function)
    if function and len(function) > _LONGEST_FUNCTION:
        function = function[: _LONGEST_FUNCTION - 3] + "..."
    return printable(" in ".join(part for part in (where, function) if part) or "an unknown place")
