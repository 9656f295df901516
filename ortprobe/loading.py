"""`load`. It stands apart from `runtime` because importing that settles which C++ library the process has."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ortprobe.api.library import cxx_library
from ortprobe.api.library.search import find_library

if TYPE_CHECKING:
    from ortprobe.runtime import Runtime


def load(path: str | os.PathLike[str] | None = None) -> Runtime:
    """Load a library, or the one in a folder.

    The default is $ORTPROBE_LIB, else the onnxruntime package's, else the system's.
    """
    library = find_library(path)
    cxx_library.load_newest([library])
    from ortprobe import runtime

    return runtime.load(library)
