"""Makes the model of a bug report: the fewest of the user's nodes that have the fault, scrubbed."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto

from ortprobe.commands.check import child_jobs
from ortprobe.commands.check.case import (
    MODEL,
    Case,
    as_text,
    bodies,
    constants_to_weights,
    cut_values,
    external_weights,
    extract_part,
    inferred_types,
    lift,
    load_model,
    part_outputs,
    save,
    save_model,
    type_of,
    walk,
    with_model,
)
from ortprobe.commands.check.scrub import kept_attributes, replace_values, scrub
from ortprobe.commands.check.target import WORK, Sighting, find_again, kind_of
from ortprobe.commands.check.trials import STAGE_MINUTES, Children, Trials
from ortprobe.inputs import models as embedded
from ortprobe.probes.catalog import Probe
from ortprobe.probes.settings import Settings
from ortprobe.text import plural

# GraphOptimizationLevel. The last adds layouts for this CPU, so its graph is used only if it ends up smaller.
_EXTENDED, _ALL = 2, 99


@dataclass(frozen=True)
class Sample:
    """The model that was written to the report's files, and the finding as that model has it.

    With `settings` a probe runs it. `values` are the user's own that it still holds, and `texts` the rest of
    the user's, both in words. `origin` has the names that its nodes had. `note` says why it may be large.
    """

    sighting: Sighting
    settings: Settings
    feeds: dict[str, Any] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()
    operators: list[str] = field(default_factory=list)
    origin: list[str] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)
    values: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    note: str | None = None
    is_ort_format: bool = False


def make_sample(
    children: Children, probe: Probe, sighting: Sighting, files: Path, say: Callable[[str], None]
) -> Sample:
    """Writes the model into the folder `files`. `say` gets the progress."""
    settings, runs = probe.settings, WORK[kind_of(probe)].runs
    if not settings.models:
        (files / MODEL).write_bytes(embedded.one_node("Relu", ""))
        return Sample(sighting, settings, note="the fault needs no model, so this one is a placeholder")

    feeds, outputs = children.ask(sighting.build, child_jobs.inputs_and_outputs, settings) or ({}, ())
    bare = replace(settings, models=(), inputs=None, dims={}, values={})
    note: str | None
    model = load_model(settings.models[0]) or _converted(children, probe, sighting)
    if model is None:
        shutil.copyfile(settings.models[0], files / MODEL)
        values = ["the whole model", *(["the inputs, in reproduce.c"] if settings.inputs else [])]
        note = "it is your .ort file as it was, since the fault did not survive a conversion to ONNX"
        return Sample(sighting, settings, feeds, outputs, values=values, note=note, is_ort_format=True)

    feeds = {as_text(name): value for name, value in feeds.items()}
    trials = Trials(children, probe, sighting, Case(model, feeds, bare), say)
    repeats = _cut(trials)
    note = (
        None if repeats else "it is not cut, since the fault did not show again when the probe was repeated"
    )
    if trials.out_of_time:
        note = f"cutting stopped after {STAGE_MINUTES} minutes, so a smaller part may have the fault too"
    origin = [node.name for node in walk(trials.case.model, onnx.NodeProto) if node.name]
    if repeats:
        trials.say("removing names and metadata, and replacing weights")
    texts = scrub(trials, can_try=repeats)
    generated = [] if settings.inputs else list(feeds.values())
    if not runs:  # the program then has no inputs
        generated = list(trials.case.feeds.values())
    values = replace_values(trials, generated, can_try=repeats)

    case = trials.case
    save_model(case, files)
    settings = save(case, children.new_folder())
    feeds = case.feeds
    weights = {weight.name for weight in case.model.graph.initializer}
    if runs and any(info.name not in feeds and info.name not in weights for info in case.model.graph.input):
        # No run gave a value for this input, so the probes generated one.
        feeds = (children.ask(sighting.build, child_jobs.inputs_and_outputs, settings) or ({}, ()))[0] | feeds
    return Sample(
        trials.sighting,
        settings,
        feeds,
        tuple(info.name for info in case.model.graph.output),
        [f"{n.domain}::{n.op_type}".removeprefix("::") for n in walk(case.model, onnx.NodeProto)],
        origin,
        kept_attributes(case),
        values,
        texts,
        note,
    )


def _converted(children: Children, probe: Probe, sighting: Sighting) -> onnx.ModelProto | None:
    """An .ort model as ONNX, if it still has the fault then."""
    path = children.new_folder() / MODEL
    if not children.ask(sighting.build, child_jobs.save_optimised, probe.settings, _EXTENDED, path, False):
        return None
    result = children.probe(sighting.build, replace(probe, settings=replace(probe.settings, models=(path,))))
    return load_model(path) if result and find_again(sighting, result) else None


def _cut(trials: Trials) -> bool:
    """Cuts the case down. False if the fault did not show again, even in the whole model.

    The node at fault may exist only after fusion, so the optimised graph is tried first.
    """
    trials.begin_stage()
    if trials.case.size < 2:
        return True
    if trials.attempt(_optimised(trials, _EXTENDED)):
        trials.say(f"ONNX Runtime optimises the model to {plural(trials.case.size, 'node')}")
    elif not trials.attempt(trials.case):
        return False
    _shrink(trials)
    if trials.case.size > 1 and not trials.out_of_time:
        before = trials.case, trials.sighting
        fused = _optimised(trials, _ALL)
        if fused and _operators(fused.model) != _operators(trials.case.model) and trials.attempt(fused):
            _shrink(trials)
            if trials.case.size >= before[0].size:
                trials.case, trials.sighting = before
    return True


def _operators(model: ModelProto) -> list[tuple[str, str]]:
    return sorted((node.domain, node.op_type) for node in model.graph.node)


def _optimised(trials: Trials, level: int) -> Case | None:
    """The case with the graph that the runtime executes at this level of optimisation."""
    # The folder stays, since the new model may point to the weights in it.
    case, folder = trials.case, trials.children.new_folder()
    arguments = save(case, folder), level, folder / "optimised.onnx", bool(external_weights(case.model))
    path = trials.children.ask(trials.sighting.build, child_jobs.save_optimised, *arguments)
    model = load_model(path) if path else None
    return model and with_model(case, model)


def _shrink(trials: Trials) -> None:
    while True:
        plain = trials.case.copy()
        if constants_to_weights(plain.model):
            trials.attempt(plain)
        _keep_named_node(trials)
        _remove_nodes(trials)
        if not any(_lift(trials, *body) for body in list(bodies(trials.case.model.graph))):
            return


def _keep_named_node(trials: Trials) -> None:
    """Tries the node that the finding names, alone."""
    named, nodes = trials.sighting.finding.node, trials.case.model.graph.node
    if named and len(nodes) > 1:
        alike = [index for index, node in enumerate(nodes) if node.op_type == named.op_type]
        _keep(trials, ([index for index in alike if nodes[index].name == named.name] or alike)[:1])


def _remove_nodes(trials: Trials) -> None:
    """Removes runs of nodes, in ever shorter lengths, until no single node can go."""
    length = len(trials.case.model.graph.node)
    while (count := len(trials.case.model.graph.node)) > 1 and not trials.out_of_time:
        length = (min(length, count) + 1) // 2
        # From the end, since dropping later nodes needs no values for new inputs.
        end = count
        while end > 0 and not trials.out_of_time:
            start = max(end - length, 0)
            removed = _keep(trials, [*range(start), *range(end, len(trials.case.model.graph.node))])
            end = start
            if removed and len(trials.case.model.graph.node) <= length:
                break
        if length == 1 and len(trials.case.model.graph.node) == count:
            return


def _keep(trials: Trials, keep: Sequence[int]) -> bool:
    """Tries these nodes alone. What they got from the others becomes their input, with its real value."""
    case = trials.case
    whole = case.model.graph
    outputs = part_outputs(whole, keep)
    if not outputs:
        return False
    names = cut_values(whole, keep)
    values = trials.values(names)
    types = {name: kind for name, value in values.items() if (kind := type_of(value))}
    if len(types) < len(names):
        types = inferred_types(case.model) | types
    if not all(name in types for name in names):
        return False
    model = extract_part(case.model, keep, {name: types[name] for name in names}, outputs)
    if not trials.attempt(with_model(replace(case, feeds=case.feeds | values), model)):
        return False
    trials.say(f"cut to {plural(trials.case.size, 'node')}")
    return True


def _lift(trials: Trials, index: int, attribute: str) -> bool:
    """Tries a branch or a loop's body in the place of its node."""
    if trials.out_of_time:
        return False
    model = trials.case.copy().model
    lift(model, index, attribute)
    everything = range(len(model.graph.node))
    outputs = part_outputs(model.graph, everything)
    if not outputs or not trials.attempt(
        with_model(trials.case, extract_part(model, everything, {}, outputs))
    ):
        return False
    trials.say(f"cut to {plural(trials.case.size, 'node')}, out of a subgraph")
    return True
