"""The search for sizes and values that a model runs on."""

import math

import numpy as np
import pytest
from onnx import helper
from support import demanding, models

from ortprobe.errors import OrtError
from ortprobe.inputs.candidates import Candidates, Choice, with_values
from ortprobe.probes.search import _attempt
from ortprobe.probes.settings import Settings

DECODERS = {
    "usual names": {},
    "arithmetic": {"total": "past_sequence_length + 1"},
    "other names": {"new": "t", "past": "cache", "total": "window"},
    "a mask with a name of its own": {"total": "mask_length"},
    "one name for two lengths": {"total": "sequence_length"},
    "no names": {"new": None, "past": None, "total": None},
}


def search(ort, model, dims=None, file=None):
    """The feeds that ran, or None, and all that were tried."""
    tried, ran = [], [None]
    with ort.session(model, threads=1) as session:

        def failure_of(choice):
            assert len(tried) < 500
            feeds = with_values(session.example_inputs((dims or {}) | choice.dims, file), choice.values)
            tried.append(feeds)
            try:
                session.run(feeds)
            except OrtError as error:
                return error.message
            ran.append(feeds)
            return None

        Candidates(session.inputs, dims or {}, file, "model").search(failure_of)
    return ran[-1], tried


def shapes(feeds):
    return {name: list(array.shape) for name, array in feeds.items()}


def test_a_model_that_takes_the_first_guess_runs_once(ort):
    feeds, tried = search(ort, models.matmul("rows"))
    assert (shapes(feeds), len(tried)) == ({"x": [1, 64]}, 1)


@pytest.mark.parametrize(("operator", "values", "runs"), [("Div", {"speed": 4}, 3), ("Mul", {}, 1)])
def test_a_setting_is_raised_while_that_shortens_the_outputs(ort, operator, values, runs):
    with ort.session(demanding.voice(operator), threads=1) as session:
        best, tried = [_attempt(session, Settings(), Choice(), math.inf)], []

        def is_shorter(choice):
            tried.append(_attempt(session, Settings(), choice, best[-1].elements - 1))
            best.extend(tried[-1:] if tried[-1].failure is None else [])
            return tried[-1].failure is None

        Candidates(session.inputs, {}, None, "model").shorten(Choice(), is_shorter)
    assert (best[-1].choice.values, len(tried)) == (values, runs)


def test_two_rules_are_met_in_turn(ort):
    feeds = shapes(search(ort, demanding.voice_detector())[0])
    assert feeds["audio"] == [feeds["state"][1], 512]


def test_axes_that_share_a_placeholder_vary_apart(ort):
    assert shapes(search(ort, demanding.text_reader())[0]) == {"x": [1, 3, 48, 224]}


def test_sizes_are_read_from_the_kernels_errors(ort):
    assert shapes(search(ort, demanding.odd_sizes())[0]) == {"a": [1, 301], "b": [1, 59]}


def test_a_value_follows_a_size_that_the_user_gave(ort):
    feeds, tried = search(ort, demanding.counted(), {"items": 11})
    assert feeds["length"].tolist() == [11]
    assert {each["x"].shape for each in tried} == {(1, 11)}


@pytest.mark.parametrize("names", DECODERS.values(), ids=DECODERS)
def test_a_decoder_gets_lengths_that_agree(ort, names):
    feeds, _ = search(ort, demanding.decoder(**names))
    past = feeds["past_key_values.0.key"].shape[2] * feeds["use_cache_branch"].item()
    assert feeds["attention_mask"].shape[1] == past + feeds["input_ids"].shape[1]


def test_a_decoders_mask_follows_the_lengths_that_the_user_gave(ort):
    feeds, _ = search(ort, demanding.decoder("t", "cache", "window"), {"t": 6, "cache": 23})
    assert feeds["attention_mask"].shape == (1, 29) and feeds["use_cache_branch"].all()


def test_a_branch_is_switched_where_no_size_may_change(ort):
    feeds, _ = search(ort, demanding.decoder("t", "cache", "window"), {"t": 6, "cache": 23, "window": 6})
    assert not feeds["use_cache_branch"].any()


def test_arrays_from_a_file_never_change(ort, tmp_path):
    audio = np.full((3, 512), 7, "f")
    np.savez(tmp_path / "in.npz", audio=audio)
    feeds, tried = search(ort, demanding.voice_detector(), file=tmp_path / "in.npz")
    assert feeds["state"].shape == (1, 3, 4)
    assert all(np.array_equal(each["audio"], audio) for each in tried)


def test_a_size_for_a_placeholder_holds_for_all_its_axes(ort):
    feeds, tried = search(ort, demanding.text_reader(), {"?": 200})
    assert feeds is None and {each["x"].shape[2:] for each in tried} == {(200, 200)}


def test_no_candidate_is_empty_or_huge(ort):
    node = helper.make_node("Identity", ["x"], ["y"])
    model = models.serialize([node], [models.tensor("x", [1, 3, None, None])], [models.tensor("y", None)])
    with ort.session(model) as session:
        candidates, tried = Candidates(session.inputs, {}, None, "model"), []
    candidates.search(lambda choice: tried.append(choice) or "it wants 999999 by 999999")
    sizes = [np.prod(candidates.shapes(choice)["x"]) for choice in tried]
    assert tried[0] == Choice() and len(tried) > 20 and min(sizes) > 0 and max(sizes) < 5e6
