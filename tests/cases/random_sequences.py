"""A state machine of valid and invalid API calls, against a plain count of what is outstanding.

It misuses a real runtime, so it runs in a process of its own: `main(library, examples)`.
"""

import contextlib
import json
from collections import Counter

from cases import calls
from cases.calls import Scope
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import models

import ortprobe

BLOCK = "allocator-block"
CREATORS = {
    "OrtCustomOpDomain": lambda m: m.api.CreateCustomOpDomain("test.ops"),
    "OrtEnv": lambda m: m.api.CreateEnv(calls.FATAL, "again"),
    "OrtIoBinding": lambda m: m.api.CreateIoBinding(m.session),
    "OrtMemoryInfo": lambda m: m.api.CreateCpuMemoryInfo(0, 0),
    "OrtModelMetadata": lambda m: m.api.SessionGetModelMetadata(m.session),
    "OrtRunOptions": lambda m: m.api.CreateRunOptions(),
    "OrtSessionOptions": lambda m: m.api.CreateSessionOptions(),
    "OrtStatus": lambda m: m.ort.raw.SessionGetInputTypeInfo(m.session, 99, m.ort.ffi.new("OrtTypeInfo**")),
    "OrtTensorTypeAndShapeInfo": lambda m: m.api.GetTensorTypeAndShape(m.x),
    "OrtTypeInfo": lambda m: m.api.SessionGetInputTypeInfo(m.session, 0),
    "OrtValue": lambda m: calls.new_tensor(m.ort, 4),
    BLOCK: lambda m: m.api.SessionGetInputName(m.session, 0, m.allocator),
}
PLAIN = sorted(CREATORS.keys() - {"OrtEnv", BLOCK})
picks = st.integers(0, 1000)


def agree(reported, modelled):
    assert reported == modelled, f"ortprobe says {reported}, and the model {modelled}"


class Calls(RuleBasedStateMachine):
    def __init__(self, ort, session, x, exercised):
        super().__init__()
        self.ort, self.api, self.session, self.x, self.exercised = ort, ort.api, session, x, exercised
        self.allocator = ort.api.GetAllocatorWithDefaultOptions()
        self.live, self.mistaken, self.created, self.misuse = [], [], Counter(), Counter()
        self.window = contextlib.ExitStack()
        self.tracker = self.window.enter_context(ort.track())

    def add(self, resource, handle):
        self.live.append((resource, handle))
        self.created[resource] += 1

    def held(self, resources):
        return [item for item in self.live if item[0] in resources]

    def pick(self, resources, index):
        held = self.held(resources)
        return held[index % len(held)]

    def give_back(self, resource, handle):
        if resource == BLOCK:
            self.api.AllocatorFree(self.allocator, handle)
        else:
            getattr(self.ort.raw, "Release" + resource.removeprefix("Ort"))(
                self.ort.ffi.cast("void*", handle)
            )

    @rule(resource=st.sampled_from(sorted(CREATORS)))
    def create(self, resource):
        self.add(resource, CREATORS[resource](self))

    @precondition(lambda self: self.live)
    @rule(index=picks)
    def release(self, index):
        self.give_back(*self.live.pop(index % len(self.live)))

    @precondition(lambda self: self.held([BLOCK]))
    @rule(index=picks)
    def free_directly(self, index):
        item = self.pick([BLOCK], index)
        self.live.remove(item)
        self.allocator.Free(self.allocator, item[1])

    @rule(index=picks, preallocated=st.booleans())
    def run(self, index, preallocated):
        if preallocated and self.held(["OrtValue"]):
            self.api.Run(self.session, None, ["x"], [self.x], ["y"], [self.pick(["OrtValue"], index)[1]])
        else:
            self.add("OrtValue", *self.api.Run(self.session, None, ["x"], [self.x], ["y"]))

    @rule()
    def fail_a_run(self):
        with calls.failing():
            self.api.Run(self.session, None, ["x"], [self.x], ["no such output"])
        self.created["OrtStatus"] += 1

    @rule(resource=st.sampled_from(PLAIN))
    def release_null(self, resource):
        self.give_back(resource, self.ort.ffi.NULL)

    @precondition(lambda self: self.held(["OrtTypeInfo"]))
    @rule(index=picks, release=st.booleans())
    def borrow(self, index, release):
        borrowed = self.api.CastTypeInfoToTensorInfo(self.pick(["OrtTypeInfo"], index)[1])
        if release:
            self.give_back("OrtTensorTypeAndShapeInfo", borrowed)
            self.misuse["borrowed-release"] += 1

    @rule()
    def release_the_default_allocator(self):
        self.give_back("OrtAllocator", self.allocator)
        self.misuse["borrowed-release"] += 1

    @precondition(lambda self: self.held(PLAIN))
    @rule(index=picks)
    def release_twice(self, index):
        """At once: after ORT has reused the address, a second release looks like a valid one."""
        resource, handle = item = self.pick(PLAIN, index)
        self.live.remove(item)
        release = getattr(self.ort.raw, "Release" + resource.removeprefix("Ort"))
        release(handle)
        release(handle)
        self.misuse["double-release"] += 1

    @precondition(lambda self: self.held(PLAIN))
    @rule(index=picks, other=st.sampled_from(PLAIN))
    def release_as_another_type(self, index, other):
        """One mistake is one finding: the handle lives on, and is not counted as a leak as well."""
        resource, handle = item = self.pick(PLAIN, index)
        if other != resource:
            self.give_back(other, handle)
            self.misuse["wrong-release"] += 1
            self.live.remove(item)
            self.mistaken.append(item)

    @precondition(lambda self: self.mistaken)
    @rule()
    def make_up_for_a_wrong_release(self):
        self.give_back(*self.mistaken.pop())

    @invariant()
    def the_ledger_agrees(self):
        agree(self.tracker.outstanding(), Counter(resource for resource, _ in self.live))
        agree({name: counts.created for name, counts in self.tracker.counts().items()}, self.created)

    def teardown(self):
        self.window.close()
        leaks, misuse = Counter(), Counter()
        for finding in self.tracker.report.findings:
            if finding.kind == "leak":
                leaks[finding.resource] += finding.count
            else:
                misuse[finding.kind] += finding.count
        expected = Counter(resource for resource, _ in self.live)
        for item in self.live + self.mistaken:
            self.give_back(*item)
        agree((leaks, misuse), (expected, self.misuse))
        assert self.tracker.report.verdict == ("failed" if leaks or misuse else "clean")
        self.exercised.update(self.created + self.misuse)


def main(library, examples):
    """Print how often each type was created and each misuse committed."""
    ort, exercised = ortprobe.load(library), Counter()
    chosen = settings(
        max_examples=examples,
        stateful_step_count=60,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # a runtime that has been misused is no ground for shrinking
        suppress_health_check=list(HealthCheck),
    )
    with Scope(ort) as scope:
        session, x = scope.session(models.relu()), scope.tensor(4)
        run_state_machine_as_test(lambda: Calls(ort, session, x, exercised), settings=chosen)
    print(json.dumps(exercised))
