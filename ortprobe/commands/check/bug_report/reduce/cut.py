"""Cuts a model down to the fewest nodes that still have the fault."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from onnx import ModelProto, TypeProto, shape_inference

from ortprobe.commands.check.bug_report import jobs
from ortprobe.commands.check.bug_report.reduce import graph
from ortprobe.commands.check.bug_report.reduce.case import Case, external_weights, load_model, save
from ortprobe.commands.check.bug_report.reduce.trials import Trials
from ortprobe.text import plural

# GraphOptimizationLevel. The last adds layouts for this CPU, so its graph is used only if it ends up smaller.
EXTENDED, _ALL = 2, 99


def cut(trials: Trials) -> bool:
    """False if the fault did not show again, even in the whole model.

    The node at fault may exist only after fusion, so the optimised graph is tried first.
    """
    trials.begin_stage()
    if trials.case.size < 2:
        return True
    if trials.attempt(_optimised(trials, EXTENDED)):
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
    # The folder stays, since the new model may point to the weights in it.
    case, folder = trials.case, trials.children.new_folder()
    arguments = save(case, folder), level, folder / "optimised.onnx", bool(external_weights(case.model))
    path = trials.children.ask(trials.sighting.build, jobs.save_optimised, *arguments)
    model = load_model(path) if path else None
    return model and _with_feeds(model, case)


def _with_feeds(model: ModelProto, case: Case) -> Case:
    feeds = {info.name: case.feeds[info.name] for info in model.graph.input if info.name in case.feeds}
    return Case(model, feeds, case.settings)


def _shrink(trials: Trials) -> None:
    while True:
        plain = trials.case.copy()
        if graph.constants_to_weights(plain.model):
            trials.attempt(plain)
        _keep_named_node(trials)
        _remove_nodes(trials)
        if not any(_lift(trials, *body) for body in list(graph.bodies(trials.case.model.graph))):
            return


def _keep_named_node(trials: Trials) -> None:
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
    outputs = graph.results(whole, keep)
    if not outputs:
        return False
    names = graph.cut_values(whole, keep)
    values = trials.values(names)
    types = {name: kind for name, value in values.items() if (kind := graph.type_of(value))}
    if len(types) < len(names):
        types = inferred_types(case.model) | types
    if not all(name in types for name in names):
        return False
    model = graph.part(case.model, keep, {name: types[name] for name in names}, outputs)
    if not trials.attempt(_with_feeds(model, Case(model, case.feeds | values, case.settings))):
        return False
    trials.say(f"cut to {plural(trials.case.size, 'node')}")
    return True


def inferred_types(model: ModelProto) -> dict[str, TypeProto]:
    """For values that no run gives, as when the model crashes."""
    with suppress(shape_inference.InferenceError, ValueError):
        model = shape_inference.infer_shapes(model)
    return {i.name: i.type for i in [*model.graph.value_info, *model.graph.output] if i.HasField("type")}


def _lift(trials: Trials, index: int, attribute: str) -> bool:
    if trials.out_of_time:
        return False
    model = trials.case.copy().model
    graph.lift(model, index, attribute)
    everything = range(len(model.graph.node))
    outputs = graph.results(model.graph, everything)
    if not outputs or not trials.attempt(
        _with_feeds(graph.part(model, everything, {}, outputs), trials.case)
    ):
        return False
    trials.say(f"cut to {plural(trials.case.size, 'node')}, out of a subgraph")
    return True
