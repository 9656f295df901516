"""Causes that are easily merged, split or made up. The models are in the working directory."""

import random

from cases.calls import SEQUENCE, Scope


def _bindings(ort, fixed):
    api = ort.api
    with Scope(ort) as outer:
        session, cpu = outer.session("matmul.onnx"), outer.cpu()

        def step():
            with Scope(ort) as scope:
                binding = api.CreateIoBinding(session)
                api.BindInput(binding, "x", scope.tensor(1, 64))
                api.BindOutputToDevice(binding, "y", cpu)
                api.RunWithBinding(session, None, binding)
                if fixed:
                    scope.own(binding)

        yield step


def probe_binding(ort):
    yield from _bindings(ort, fixed=False)


def probe_binding_fixed(ort):
    yield from _bindings(ort, fixed=True)


def probe_sequence(ort):
    with Scope(ort) as scope:
        ort.api.CreateValue([scope.tensor(1, 64), scope.tensor(2, 64)], SEQUENCE)


def probe_sequence_fixed(ort):
    with Scope(ort) as scope:
        scope.own(ort.api.CreateValue([scope.tensor(1, 64), scope.tensor(2, 64)], SEQUENCE))


def _model(api):
    model, graph = api.CreateModel([""], [17]), api.CreateGraph()
    api.AddNodeToGraph(graph, api.CreateNode("Relu", "", "node", ["x"], ["y"], []))
    api.AddGraphToModel(model, graph)
    return model


def probe_model(ort):
    _model(ort.api)


def probe_model_fixed(ort):
    ort.api.ReleaseModel(_model(ort.api))


def _pile(ort, missed):
    pile = []
    yield lambda: pile.append(ort.api.CreateRunOptions())
    for options in pile[missed:]:
        ort.api.ReleaseRunOptions(options)


def probe_off_by_one(ort):
    yield from _pile(ort, missed=1)


def probe_off_by_one_fixed(ort):
    yield from _pile(ort, missed=0)


def probe_random_shapes(ort):
    draw = random.Random(1)
    with Scope(ort) as outer:
        session = outer.session("batched.onnx")

        def step():
            with Scope(ort) as scope:
                scope.run(session, scope.tensor(draw.randint(1, 40), 64))

        yield step
