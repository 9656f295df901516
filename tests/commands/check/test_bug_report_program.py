"""The C program, for each kind of work and of input."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support import models
from support.bug_reports import Folder, faulty, model_of, operators

from ortprobe.commands.check.program import Check, Program, source
from ortprobe.commands.check.target import WORK
from ortprobe.inputs.types import RawArray
from ortprobe.probes import Settings, catalogue

HEAP = Check("main-growth", 100, "heap_bytes", "bytes of heap", 32)


def write(folder, model, work, feeds, outputs=("y",)):
    models.save(model, folder / "model.onnx")
    program = Program(WORK[work], WORK[work].arena, Settings(custom_ops=(operators(),)), feeds, outputs)
    (folder / "reproduce.c").write_text(source(program, HEAP))
    return Folder(folder)


def test_every_probe_of_a_users_file_has_a_program():
    assert set(WORK) == {probe.name for probe in catalogue() if probe.about}


@pytest.mark.downloads
@pytest.mark.parametrize("work", WORK)
def test_each_step_leaks_nothing_by_itself_and_shows_a_leak_that_it_meets(tmp_path, work):
    model = model_of([faulty("Creation", "x", "a"), faulty("Heap", "a", "y")])
    bug = write(tmp_path, model, work, {"x": np.ones(4, np.float32)})
    assert bug.reproduce(operators(fixed=True)) == 0
    assert bug.reproduce(operators()) == (work not in ("custom-ops", "failing-run", "metadata"))


def test_names_stay_text_and_every_kind_of_input_is_built(tmp_path):
    hostile = '*/ "); exit(9); \\ ??/\n\t1 é世 $rate api.Nothing %s'
    tensor = helper.make_tensor_type_proto
    given = {
        hostile: (np.array([1234.5, np.nan, -np.inf, 1e-30], np.float32), tensor(TensorProto.FLOAT, [4])),
        "texts": (np.array([hostile, ""], object), tensor(TensorProto.STRING, [2])),
        "least": (np.array(-(2**63)), tensor(TensorProto.INT64, [])),
        "most": (np.array([2**64 - 1], np.uint64), tensor(TensorProto.UINT64, [1])),
        "flags": (np.array([True, False]), tensor(TensorProto.BOOL, [2])),
        "empty": (np.ones((0, 3)), tensor(TensorProto.DOUBLE, [0, 3])),
        "halves": (np.ones(3, np.float16), tensor(TensorProto.FLOAT16, [3])),
        "raw": (RawArray("bfloat16", (2,), b"1234"), tensor(TensorProto.BFLOAT16, [2])),
        "rows": ([np.ones(2, np.int32)] * 2, helper.make_sequence_type_proto(tensor(TensorProto.INT32, [2]))),
        "scores": (
            {"a": np.float32(1)},
            helper.make_map_type_proto(TensorProto.STRING, tensor(TensorProto.FLOAT, [])),
        ),
    }
    inputs = [helper.make_value_info(name, kind) for name, (_, kind) in given.items()]
    model = model_of([faulty("Picky", hostile)], inputs=inputs)
    bug = write(tmp_path, model, "inference", {name: value for name, (value, _) in given.items()})
    assert bug.tells_the_twins_apart()
