"""Probe ONNX's operator test models for leaks: each one's session life cycle, then its inference.

The models ship in the onnx 1.17 wheel, and not in the newest ones:

    pip install --no-deps --target old-onnx onnx==1.17.0
    python scripts/sweep_onnx_models.py old-onnx/onnx/backend/test/data

The exit status is 0 if every model that the runtime can run is clean, and there is at least one.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from onnx import numpy_helper

import ortprobe
from ortprobe.runtime import Runtime

# Models to a process: enough to make its start-up negligible, and few enough to rerun after a crash.
BATCH = 60
BRIEF_ITERATIONS = 8
FATAL = 4
ONNX_TYPE_SEQUENCE = 2


class Outcome(NamedTuple):
    model: Path
    verdict: str  # clean, unsupported, findings, inconclusive or crashed
    detail: str = ""


def tensor_value(ort: Runtime, stack: ExitStack, tensor: onnx.TensorProto) -> Any:
    """Copies the bytes themselves, which also serves the element types that numpy lacks."""
    api = ort.api
    value = api.CreateTensorAsOrtValue(
        api.GetAllocatorWithDefaultOptions(), list(tensor.dims), tensor.data_type
    )
    stack.callback(api.ReleaseValue, value)
    if tensor.data_type == onnx.TensorProto.STRING:
        api.FillStringTensor(value, list(tensor.string_data))
    elif data := tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data:
        ort.ffi.memmove(api.GetTensorMutableData(value), data, len(data))
    return value


def input_value(ort: Runtime, stack: ExitStack, declared: onnx.TypeProto, data: bytes) -> Any:
    """The `OrtValue*` for one test input, or None for an optional input that is left out."""
    if declared.HasField("optional_type"):
        optional = onnx.OptionalProto.FromString(data)
        for field in ("tensor_value", "sequence_value"):
            if optional.HasField(field):
                inner = getattr(optional, field).SerializeToString()
                return input_value(ort, stack, declared.optional_type.elem_type, inner)
        return None
    if declared.HasField("sequence_type"):
        items = [tensor_value(ort, stack, item) for item in onnx.SequenceProto.FromString(data).tensor_values]
        value = ort.api.CreateValue(items, ONNX_TYPE_SEQUENCE)
        stack.callback(ort.api.ReleaseValue, value)
        return value
    return tensor_value(ort, stack, onnx.TensorProto.FromString(data))


def probe(ort: Runtime, step: Callable[[], object]) -> ortprobe.Report:
    """Probes briefly, and in full only if something rose. A full probe repeats a cheap step 500 times."""
    report = ort.probe(step, iterations=BRIEF_ITERATIONS)
    return report if report.verdict == "clean" else ort.probe(step)


def probe_model(ort: Runtime, env: Any, model: Path) -> Iterator[ortprobe.Report]:
    """Raises `OrtError` if the runtime cannot load or run the model."""
    api, graph = ort.api, onnx.load(model).graph
    with ExitStack() as stack:
        options = api.CreateSessionOptions()
        stack.callback(api.ReleaseSessionOptions, options)
        api.SetIntraOpNumThreads(options, 1)
        api.SetSessionLogSeverityLevel(options, FATAL)
        api.DisableCpuMemArena(options)  # so that every lost block is a heap block with a stack
        session = api.CreateSession(env, model, options)
        stack.callback(api.ReleaseSession, session)
        yield probe(ort, lambda: api.ReleaseSession(api.CreateSession(env, model, options)))

        constants = {initializer.name for initializer in graph.initializer}
        feeds = {}
        for index, info in enumerate(info for info in graph.input if info.name not in constants):
            data = (model.parent / "test_data_set_0" / f"input_{index}.pb").read_bytes()
            if (value := input_value(ort, stack, info.type, data)) is not None:
                feeds[info.name] = value
        outputs = [info.name for info in graph.output]

        def run() -> None:
            for output in api.Run(session, None, list(feeds), list(feeds.values()), outputs):
                api.ReleaseValue(output)

        run()
        yield probe(ort, run)


def judge_model(ort: Runtime, env: Any, model: Path) -> Outcome:
    try:
        for report in probe_model(ort, env, model):
            report.assert_clean()
    except ortprobe.OrtError as error:
        return Outcome(model, "unsupported", str(error))
    except ortprobe.LeakError as error:
        return Outcome(model, "findings" if error.report.verdict == "failed" else "inconclusive", str(error))
    return Outcome(model, "clean")


def judge_batch(library: Path | None, batch: list[Path]) -> list[Outcome]:
    ort = ortprobe.load(library)
    env = ort.api.CreateEnv(FATAL, "sweep")
    gc.freeze()  # a probe collects before each sample, and would spend most of its time on onnx's modules
    try:
        return [judge_model(ort, env, model) for model in batch]
    finally:
        ort.api.ReleaseEnv(env)


def judge_in_child(library: Path | None, batch: list[Path]) -> list[Outcome]:
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            return child.submit(judge_batch, library, batch).result()
    except BrokenProcessPool:
        if len(batch) == 1:
            return [Outcome(batch[0], "crashed")]
        middle = len(batch) // 2
        return judge_in_child(library, batch[:middle]) + judge_in_child(library, batch[middle:])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="searched for model.onnx files beside a test_data_set_0")
    parser.add_argument("--lib", type=Path, help="the runtime, if not the installed one")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes at a time")
    parser.add_argument("-v", "--verbose", action="store_true", help="say why each unsupported model is")
    args = parser.parse_args()
    models = sorted(
        path for path in args.folder.rglob("model.onnx") if (path.parent / "test_data_set_0").is_dir()
    )
    if not models:
        parser.error(f"no test models in {args.folder}; --help says where to get them")
    batches = [models[start : start + BATCH] for start in range(0, len(models), BATCH)]
    totals: Counter[str] = Counter()
    try:
        with ThreadPoolExecutor(max(args.jobs, 1)) as pool:
            for outcomes in pool.map(lambda batch: judge_in_child(args.lib, batch), batches):
                for model, verdict, detail in outcomes:
                    totals[verdict] += 1
                    if verdict != "clean" and (args.verbose or verdict != "unsupported"):
                        print(f"{model.parent.name}: {verdict}\n{detail}\n", flush=True)
    except ortprobe.UsageError as error:
        parser.error(str(error))
    verdicts = ("clean", "unsupported", "findings", "inconclusive", "crashed")
    print(f"{len(models)} models:", ", ".join(f"{totals[verdict]} {verdict}" for verdict in verdicts))
    return 0 if totals.keys() - {"unsupported"} == {"clean"} else 1


if __name__ == "__main__":
    sys.exit(main())
