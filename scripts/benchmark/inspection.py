"""`inspect`: its time and its own memory, its agreement with the tracer's ledger, and a busy server."""

from __future__ import annotations

import os
import sys
import time
from typing import Any

from . import markdown
from .bench import HERE, BenchmarkError, _support, output_of, progress

# Cases of tests/fixtures/state/grown.c.
_PROCESSES = {
    "grown": "weights, a grown arena and kept outputs",
    "tree": "small blocks of its own",
    "sessions": "sessions of 4 MB",
    "small-outputs": "kept outputs of 0.5 kB",
}
_RELEASES = ("1.14.0", "1.16.3", "1.20.1", "1.23.2", "1.32.0")
_PACKAGES = ("fastembed==0.10.0", "rapidocr-onnxruntime==1.4.4", "opencv-python-headless==5.1.0.95")
# A part is large from this share of RSS on.
_LARGE = 0.05


def section(*, quick: bool) -> str:
    costs = [_cost(case, scale) for case in _PROCESSES for scale in ((1,) if quick else (1, 10))]
    return "\n\n".join(
        [
            "## Inspecting",
            markdown.table(
                ["the process holds", "its RSS", "time", "CPU time", "ortprobe's peak RSS"], costs
            ),
            markdown.table(
                ["beside the ledger", "RSS", "large parts", "the furthest off", "`other`"],
                [_agreement(name, *program) for name, program in _programs(quick=quick).items()],
            ),
            _busy(5 if quick else 1000),
        ]
    )


# The command, and then its CPU time and peak RSS. `getrusage` would count the RSS of this process too.
_MEASURED = """
import sys, time
from ortprobe.commands import main
from ortprobe.system.linux import status_field
status = main(["inspect", sys.argv[1]])
print(time.process_time(), status_field("self", "VmHWM"))
sys.exit(status)
"""


def _inspect(pid: int) -> list[float]:
    """The seconds that the command took, its CPU time, and its peak RSS in kB."""
    began = time.monotonic()
    figures = output_of([sys.executable, "-c", _MEASURED, str(pid)]).split()[-2:]
    return [time.monotonic() - began, *map(float, figures)]


def _cost(case: str, scale: int) -> list[str]:
    import psutil

    progress(f"inspecting {case} at {scale} times its size")
    with _support("serving").serving(_support("inspecting").native(case, scale)) as server:
        seconds, processor, peak = min(_inspect(server.pid) for _ in range(3))
        rss = psutil.Process(server.pid).memory_info().rss
    times = (markdown.duration(each) for each in (seconds, processor))
    return [_PROCESSES[case], f"{rss / 1e6:,.0f} MB", *times, f"{peak * 1024 / 1e6:.0f} MB"]


def _programs(*, quick: bool) -> dict[str, tuple[list[Any], dict[str, str]]]:
    """Each one's command and environment."""
    inspecting, downloads, clients = (_support(name) for name in ("inspecting", "downloads", "clients"))
    if quick:
        return {"C": (inspecting.native("grown"), {})}

    def install(folder: Any) -> None:
        output_of(
            [sys.executable, "-m", "pip", "install", "-q", "--upgrade", "--target", str(folder), *_PACKAGES]
        )

    installed, script = (
        _support("cache").entry(f"merged/{'-'.join(_PACKAGES)}", install),
        HERE / "real_programs.py",
    )
    packages = {"PYTHONPATH": os.fspath(installed), "HF_HUB_DISABLE_TELEMETRY": "1"}
    speech = downloads.find("silero-vad-6.3", "silero_vad.onnx")
    return {
        **{
            f"C, ORT {each}": (inspecting.native("grown", runtime=downloads.runtime(each)), {})
            for each in _RELEASES
        },
        "fastembed": ([sys.executable, script, "fastembed", installed / "models"], packages),
        "RapidOCR": ([sys.executable, script, "rapidocr_onnxruntime"], packages),
        "sherpa-onnx": (
            [clients.python("3.11"), script, "sherpa_onnx", speech],
            clients.packages("3.11", "sherpa-onnx", "sherpa-onnx-core"),
        ),
        "Node": (["node", inspecting.FIXTURES / "server.js", downloads.minilm()], clients.node_modules()),
    }


def _agreement(name: str, command: list[Any], env: dict[str, str]) -> list[str]:
    """`files` is left out: it has the ledger, of which the snapshot touches more."""
    progress(f"inspecting {name} beside its ledger")
    memory, counted = _support("inspecting").beside_ledger(command, env)
    read, rss = memory["end"]["parts"], memory["end"]["rss"]
    large = [part for part in read if part != "files" and max(read[part], counted[part]) >= _LARGE * rss]
    error, part = max((abs(read[part] / max(counted[part], 1) - 1), part) for part in large)
    return [
        name,
        f"{rss / 1e6:,.0f} MB",
        str(len(large)),
        f"`{part}`, by {error:.1%}",
        f"{read['other'] / rss:.0%}",
    ]


_REPEATED = """
import sys
from ortprobe.commands import main
sys.exit(max(main(["inspect", sys.argv[1]]) for _ in range(int(sys.argv[2]))))
"""


def _busy(count: int) -> str:
    progress(f"{count:,} inspections of a busy server")
    with _support("serving").serving(_support("inspecting").native("busy")) as server:
        output_of([sys.executable, "-c", _REPEATED, str(server.pid), str(count)])
        served = server.tell("count")
        if server.finish():
            raise BenchmarkError(f"the server failed: {server.errors}")
    return (
        f"{count:,} inspections of a server with 3 busy threads all gave an answer. "
        f"It checked each of its {served:,} answers meanwhile, and none was wrong."
    )
