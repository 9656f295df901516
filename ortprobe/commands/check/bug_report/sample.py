"""From the user's model to the one in the bug report."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx

from ortprobe.commands.check.bug_report import jobs
from ortprobe.commands.check.bug_report.children import Children
from ortprobe.commands.check.bug_report.folder import MODEL
from ortprobe.commands.check.bug_report.reduce.case import Case, as_text, load_model, save, save_model, walk
from ortprobe.commands.check.bug_report.reduce.cut import EXTENDED, cut
from ortprobe.commands.check.bug_report.reduce.scrub import scrub
from ortprobe.commands.check.bug_report.reduce.trials import STAGE_MINUTES, Trials
from ortprobe.commands.check.bug_report.reduce.values import kept_attributes, replace_values
from ortprobe.commands.check.bug_report.target import Sighting, find_again, kind_of
from ortprobe.commands.check.bug_report.work import WORK
from ortprobe.inputs import models as embedded
from ortprobe.probes.runner.tasks import Probe
from ortprobe.probes.settings import Settings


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
    settings, runs = probe.settings, WORK[kind_of(probe)].runs
    if not settings.models:
        (files / MODEL).write_bytes(embedded.one_node("Relu", ""))
        return Sample(sighting, settings, note="the fault needs no model, so this one is a placeholder")

    feeds, outputs = children.ask(sighting.build, jobs.inputs_and_outputs, settings) or ({}, ())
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
    repeats = cut(trials)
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
        feeds = (children.ask(sighting.build, jobs.inputs_and_outputs, settings) or ({}, ()))[0] | feeds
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
    if not children.ask(sighting.build, jobs.save_optimised, probe.settings, EXTENDED, path, False):
        return None
    result = children.probe(sighting.build, replace(probe, settings=replace(probe.settings, models=(path,))))
    return load_model(path) if result and find_again(sighting, result) else None
