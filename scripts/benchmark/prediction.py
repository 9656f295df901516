"""How close `ortprobe profile` comes to real runs of real models, and how long it takes."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from ortprobe.api.library import open_library
from ortprobe.api.session import Session

from . import markdown
from .bench import HERE, ORTPROBE, Bench, BenchmarkError, _support, output_of, progress


@dataclass(frozen=True)
class Case:
    """`model` is a pin, and after a space the file in it."""

    label: str
    model: str
    dims: dict[str, int]
    setting: str = "default"
    concurrency: int = 1

    def path(self) -> Path:
        pin, _, file = self.model.partition(" ")
        downloads = _support("downloads")
        return Path(downloads.find(pin, file) if file else downloads.fetch(pin))

    def flags(self) -> list[str]:
        dims = [f"--dim={name}={size}" for name, size in self.dims.items()]
        return [str(self.path()), *dims, f"--apply={self.setting}", f"--concurrency={self.concurrency}"]


def _text(batch: int, length: int) -> dict[str, int]:
    return {"batch_size": batch, "sequence_length": length}


def _images(*sizes: int) -> dict[str, int]:
    return {f"p2o.DynamicDimension.{axis}": size for axis, size in enumerate(sizes)}


_MINILM, _OCR = "all-MiniLM-L6-v2", "rapidocr-onnxruntime-1.4.4"
_WINDOW = {"feature_size": 80, "encoder_sequence_length": 3000}
_CACHE = {"batch_size": 48, "past_decoder_sequence_length": 400, "encoder_sequence_length_out": 1500}
_SILERO = Case("Silero VAD", "silero-vad-6.3 *_op15.onnx", {"batch": 20000, "sequence": 576})
_CASES = (
    Case("MiniLM", _MINILM, _text(32, 512)),
    Case("MiniLM", _MINILM, _text(200, 60)),
    Case("MiniLM, quantized", f"{_MINILM}-quantized", _text(24, 384)),
    Case("PP-OCRv4 detector", f"{_OCR} *_det_*", _images(2, 1280, 1920)),
    Case("PP-OCRv4 recogniser", f"{_OCR} *_rec_*", _images(24, 1000) | {"x:2": 48}),
    Case("PP-OCR classifier", f"{_OCR} *_cls_*", {"x:0": 500, "x:2": 48, "x:3": 192}),
    Case("Whisper tiny encoder", "whisper-tiny-encoder", {"batch_size": 24} | _WINDOW),
    Case("Whisper tiny decoder with a cache", "whisper-tiny-decoder", _CACHE),
    _SILERO,
    Case("Magika", "magika-1.0.3 *.onnx", {"unk__214": 200}),
    Case("Piper voice", "piper-ljspeech-medium", {"phonemes": 1000}),
    Case("MiniLM, no patterns", _MINILM, _text(16, 384), "no-patterns"),
    Case("MiniLM, no arena", _MINILM, _text(16, 384), "no-arena"),
    Case("MiniLM, 3 runs at once", _MINILM, _text(8, 384), concurrency=3),
    Case("PP-OCRv4 detector, no arena", f"{_OCR} *_det_*", _images(1, 1280, 1280), "no-arena"),
)


def section(bench: Bench, *, quick: bool) -> str:
    header = ["model", "sizes", "largest run", "predicted", "real", "ratio", "whole process"]
    cases, chains = ([_SILERO], (10, 100)) if quick else (list(_CASES), (1_000, 10_000))
    timed = {"MiniLM at 32 by 512": _CASES[0].flags()}
    timed |= {f"a chain of {count:,} nodes": _chain(bench, count) for count in chains}
    return "\n\n".join(
        [
            "## Predicting memory",
            "The RSS that runs add, as `ortprobe profile` predicts it and as the Python package takes it.",
            markdown.table(header, [compare(bench.folder, case) for case in cases]),
            markdown.table(["`ortprobe profile` on", "time", "CPU time"], map(_time, timed.items())),
        ]
    )


def compare(folder: Path, case: Case) -> list[str]:
    """The limit on memory leaves `profile` half of what the real runs added."""
    progress(case.label)
    with Session(open_library(os.environ["ORTPROBE_LIB"]), case.path()) as session:
        np.savez(folder / "inputs.npz", **session.example_inputs(case.dims))
    arguments = [case.path(), folder / "inputs.npz", case.concurrency, case.setting]
    loaded, peak = map(
        int, output_of([sys.executable, *map(str, [HERE / "bare_run.py", *arguments])]).split()
    )
    found = _profile([*case.flags(), f"--max-memory={(loaded + peak) // 2_000_000}MB"])
    run, real = found["run"], f"{(peak - loaded) / 1e6:,.0f} MB"
    start = [case.label, " by ".join(f"{size:,}" for size in case.dims.values())]
    if not run["predicted"]:
        return [*start, "", f"none: {found['notes'][0]}", real, "", ""]
    return [
        *start,
        f"{run['predicted_from_bytes'] / run['tensor_bytes']:.0%}",
        f"{run['added_rss'] / 1e6:,.0f} MB",
        real,
        f"{run['added_rss'] / (peak - loaded):.2f}",
        f"{(found['load']['rss'] + run['added_rss']) / peak:.2f}",
    ]


def _profile(flags: list[str]) -> Any:
    done = subprocess.run([*ORTPROBE, "profile", *flags, "--json=-"], capture_output=True, text=True)
    if not done.stdout:
        raise BenchmarkError(f"ortprobe profile {' '.join(flags)} failed:\n{done.stderr}")
    return json.loads(done.stdout)


def _chain(bench: Bench, count: int) -> list[str]:
    models = _support("models")
    nodes = [helper.make_node(("Sin", "Cos")[i % 2], [f"t{i}"], [f"t{i + 1}"], f"n{i}") for i in range(count)]
    ends = ([models.tensor(name, ["rows", 16])] for name in ("t0", f"t{count}"))
    return [
        str(models.save(models.serialize(nodes, *ends), bench.folder / f"{count}.onnx")),
        "--dim=rows=256",
    ]


def _time(item: tuple[str, list[str]]) -> list[str]:
    progress(item[0])
    before, start = os.times(), time.perf_counter()
    _profile(item[1])
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    return [item[0], markdown.duration(time.perf_counter() - start), markdown.duration(cpu)]
